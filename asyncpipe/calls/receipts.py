"""How `on_done` learns that a message is finished with.

Each element that came of a message has a ticket: a `Receipt`, or a list of tickets. Whoever
consumes the element, or drops it on purpose, releases that. One that is discarded is never
released, so forgetting a ticket can delay `on_done` but never bring it early.
"""

import asyncio
import contextvars
import inspect
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from asyncpipe.core.context import Context
from asyncpipe.core.scope import Scope, Signal, cancellable, is_our_cancel
from asyncpipe.core.threads import raisable

_MOST_WAITING = 1024
_CLOSING_SECONDS = 5.0

logger = logging.getLogger("asyncpipe")


class Receipt:
    """Once all its `holders` have released it, `then` is released or, if a function, called."""

    __slots__ = ("holders", "then")

    def __init__(self, then: Any, holders: int = 1) -> None:
        self.then, self.holders = then, holders


def release(ticket: Any) -> None:
    tickets = [ticket]  # A stack, since receipts may form a long chain.
    while tickets:
        ticket = tickets.pop()
        if type(ticket) is list:
            tickets += reversed(ticket)
        elif type(ticket) is Receipt:
            ticket.holders -= 1
            if not ticket.holders:
                tickets.append(ticket.then)
                ticket.then = None
        elif callable(ticket):
            ticket()


class Acknowledgements:
    """Makes the `on_done` calls of one run, on the loop, and awaits the async ones in turn.

    The first error stops the sources, since the consumer may be waiting for one that is idle.
    """

    def __init__(self) -> None:
        self._waiting: deque[Awaitable[Any]] = deque()
        self._error: BaseException | None = None
        self._stop_calling = False
        self._scope, self._changed = Scope(), Signal()

    def open(self, context: Context) -> None:
        self._stop, self._variables = context.stop, contextvars.copy_context()
        context.scope.defer(self._close)

    def acknowledge(self, fn: Callable[[Any], Any], message: Any) -> None:
        if self._stop_calling:
            return
        try:
            result = self._variables.run(fn, message)
        except Exception as error:
            self._fail(error)
            return
        if inspect.isawaitable(result):
            self._waiting.append(result)
            if len(self._waiting) == 1:
                self._variables.run(self._scope.spawn, self._await_all())

    async def _await_all(self) -> None:
        try:
            while self._waiting and not self._stop_calling:
                await cancellable(self._waiting[0])
                self._waiting.popleft()
                self._changed.wake()
        except BaseException as error:
            if is_our_cancel(error):
                raise
            self._fail(error)
        finally:
            self._stop_calling |= bool(self._waiting)
            self._changed.wake()

    def _fail(self, error: BaseException) -> None:
        self._error, self._stop_calling = raisable(error), True
        self._error.add_note("asyncpipe: in on_done")
        self._stop.announce()

    def check(self) -> None:
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    async def catch_up(self, behind: int = _MOST_WAITING) -> None:
        """Wait until no more than so many are left to await."""
        while len(self._waiting) > behind and not self._stop_calling:
            await self._changed.wait()

    async def _close(self) -> None:
        """After a `break` or an error, what was consumed before it should still be acknowledged."""
        try:
            async with asyncio.timeout(_CLOSING_SECONDS):
                await self.catch_up(0)
        except TimeoutError:
            logger.warning("the run closed with %d on_done calls unfinished", len(self._waiting))
        finally:
            self._stop_calling = True
            await self._scope.close()
            for unfinished in self._waiting:
                if inspect.iscoroutine(unfinished):
                    unfinished.close()
            if self._error is not None:
                logger.warning("on_done failed while the run was closing: %r", self._error)
