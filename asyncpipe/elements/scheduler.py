"""When a batch leaves that is not full: the one rule for timeouts and for services."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from time import perf_counter
from typing import Protocol

from asyncpipe.core.scope import Signal
from asyncpipe.elements.grouping import Rule


class Intake(Protocol):
    """Where the elements come from, and whether the next stage has room for a partial batch."""

    changed: Signal

    async def offer(self, rule: Rule) -> bool:
        """Add what is ready, until a group is complete. False at the end."""

    def may_flush(self, rule: Rule) -> bool: ...


async def schedule(
    rule: Rule, intake: Intake, timeout: float, expects_company: Callable[[], bool] = lambda: True
) -> AsyncGenerator[None, None]:
    """Yields whenever `rule.full` has a group to give."""
    arrivals: deque[tuple[int, float]] = deque()  # When the rule reached each position.
    has_waited = False
    while await intake.offer(rule):
        oldest, left = rule.oldest, None
        if not arrivals or arrivals[-1][0] != rule.position:
            arrivals.append((rule.position, perf_counter()))
        while arrivals and (oldest is None or arrivals[0][0] <= oldest):
            arrivals.popleft()
        if arrivals and rule.position >= rule.replayed_until and intake.may_flush(rule):
            left = arrivals[0][1] + timeout - perf_counter()
        if left is not None and left <= 0:
            if not (rule.full or has_waited) and expects_company():
                has_waited = True
                await asyncio.sleep(0)  # What is merely a pass of the loop away is ready too.
                continue
            rule.full.append(rule.flush())
        if rule.full:
            has_waited = False
            yield
        else:
            await intake.changed.wait(left)
