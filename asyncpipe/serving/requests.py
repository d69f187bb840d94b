"""What a service adds to the ordinary stages: its source, its tickets, and when a batch leaves."""

import asyncio
import contextvars
from collections import Counter, deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from asyncpipe.calls.dispatch import Abandoned
from asyncpipe.core import faults
from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import NO_STATE, Chunk, State, Stream, Ticket
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError, ElementError
from asyncpipe.core.node import Node
from asyncpipe.core.pace import Pace
from asyncpipe.core.scope import Signal
from asyncpipe.core.spans import Span
from asyncpipe.elements.grouping import Rule

_MOST_AT_ONCE = 64
_OVERTAKEN = 256  # A rare bucket leaves, full or not, once this many requests have passed it.


Entry = tuple[Any, Ticket]


class Backlog:
    """Requests that wait for a stage to take them."""

    def __init__(self) -> None:
        self.waiting: deque[Entry] = deque()
        self.changed = Signal()

    def take(self, count: int) -> list[Entry]:
        """The oldest, unless those are close to their deadlines: then the newest.

        In strict order an overloaded service would only ever start requests about to expire.
        """
        waiting = self.waiting
        taken: list[Entry] = []
        while waiting and _has_left(waiting[0][1]):
            waiting.popleft()
        pop = waiting.pop if len(waiting) > count and waiting[0][1].late else waiting.popleft
        while waiting and len(taken) < count:
            if not _has_left((entry := pop())[1]):
                taken.append(entry)
        return taken

    def purge(self) -> None:
        self.waiting = deque(entry for entry in self.waiting if not _has_left(entry[1]))


class Requests(Node):
    kind = "requests"
    per_request = True

    def __init__(self) -> None:
        super().__init__()
        self.declare(live=True, unresumable="a service has no position")

    async def run(self, context: Context, state: State) -> Stream:
        if not context.shared.serving:
            raise ArgumentError("requests() is the input of a service: end the pipeline in serve()")
        inbox: Backlog = context.shared.bound[self]
        # Few at a time for slow stages, so that the rest can still be reordered.
        pace = Pace(context.meter)
        while True:
            while not inbox.waiting:
                await inbox.changed.wait()
            if taken := inbox.take(min(pace.next_size(), _MOST_AT_ONCE)):
                yield Chunk([item for item, _ in taken], NO_STATE, [ticket for _, ticket in taken])
                del taken


class Gate(NamedTuple):
    """What a service tells one of its batch stages."""

    width: Callable[[], int]  # How many batches the last function before unbatch takes at once.
    depth: Callable[[], int]  # How many all the functions up to there take together.
    line: "Line"


class Line(Backlog):
    """The requests that wait for a batch, and the count of batches between here and unbatch."""

    def __init__(self) -> None:
        super().__init__()
        self.alone: deque[Entry] = deque()
        self.in_flight = 0
        self.sizes: Counter[int] = Counter()


class BatchTicket:
    """The callers in one batch. If it fails, each goes round again in a batch of their own."""

    __slots__ = ("_items", "_line", "_members", "variables", "worked_on")
    late = False

    def __init__(self, line: Line, items: list[Any], members: list[Ticket]) -> None:
        self._line, self._items, self._members = line, items, members
        self.worked_on = False
        self.variables = contextvars.copy_context()  # The service's own, and so no caller's.
        line.in_flight += 1

    @property
    def abandoned(self) -> bool:
        # Until work has gone into it, a batch is cheap to form again without those who left.
        left = [member.abandoned for member in self._members]
        return all(left) if self.worked_on else any(left)

    def __len__(self) -> int:
        return len(self._members)

    def fail(self, error: BaseException) -> None:
        entries = list(zip(self._items, self._land(), strict=True))
        if type(error) is Abandoned:
            self._line.waiting.extendleft(reversed(entries))
        elif len(entries) > 1:
            self._line.alone += entries
        else:
            entries[0][1].fail(error)

    def dissolve(self, results: int) -> list[Ticket]:
        """The members, in order, if there is one result for each."""
        if results != len(self._members):
            raise ElementError(
                f"a batch of {len(self._members)} requests gave {results} results: between batch "
                "and unbatch, each function must return one result for each input, in order. "
                "A tuple stands for fields, so return a list of results"
            )
        return self._land()

    def _land(self) -> list[Ticket]:
        self._line.in_flight -= 1
        self._line.changed.wake()
        return self._members


async def batch_requests(context: Context, node: Node, rule: Rule, timeout: float) -> Stream:
    """Form each batch as late as possible: a full one if there is room, a part only if idle."""
    gate: Gate = context.shared.bound[node]
    line = gate.line
    buffer = Buffer(context, context.open(node.source, None), rule.appetite, arrived=line.changed)
    since, settled = None, False
    while True:
        if buffer.ready and len(line.waiting) < 2 * rule.appetite:
            if (chunk := buffer.take()) is None:
                return
            line.waiting += zip(chunk.items, chunk.tickets or (), strict=True)
            del chunk
        entries, wait = None, None
        if line.in_flight <= gate.depth():
            while line.waiting and not rule.full and not line.alone:
                await _offer(context, rule, line)
            oldest = rule.oldest
            since = None if oldest is None else since or perf_counter()
            if line.alone:
                entries = [line.alone.popleft()]
            elif oldest is not None and rule.position - oldest > max(_OVERTAKEN, 4 * rule.appetite):
                entries = _entries(rule.flush())
            elif rule.full:
                entries, since = _entries(rule.full.popleft()), None
            elif buffer.ready:
                continue
            elif since is not None and line.in_flight < gate.width():
                wait = since + timeout - perf_counter()
                if wait <= 0 and not settled:
                    settled = True
                    await asyncio.sleep(0)
                    continue
                if wait <= 0:
                    entries = _entries(rule.flush())
        if entries is None:
            await line.changed.wait(wait)
            continue
        settled = False
        if live := [entry for entry in entries if not _has_left(entry[1])]:
            items, members = [item for item, _ in live], [member for _, member in live]
            line.sizes[len(live)] += 1
            yield Chunk([items.copy()], NO_STATE, [BatchTicket(line, items, members)])
            del items, members
        del entries, live


def _has_left(ticket: Ticket) -> bool:
    if not ticket.abandoned:
        return False
    ticket.fail(Abandoned())
    return True


def _entries(group: Chunk) -> list[Entry]:
    """A chunk holds one group here, since the rule is offered no more than one needs."""
    return list(zip(group.items[0], (group.tickets or [])[0], strict=True))


async def _offer(context: Context, rule: Rule, line: Line) -> None:
    held = 0 if rule.keyed or rule.oldest is None else rule.position - rule.oldest
    offered = line.take(rule.appetite - held)
    items, tickets, start = [e[0] for e in offered], [e[1] for e in offered], rule.position
    try:
        rule.add(Span(items, tickets, start, start + len(items), NO_STATE))
    except ElementError as error:
        index = rule.position - start
        line.waiting.extendleft(reversed(offered[index + 1 :]))
        await faults.report(context, "raise", error, items[index], "at a request", tickets[index])
