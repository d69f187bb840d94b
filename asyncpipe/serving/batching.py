"""The batches of a service, each formed as late as it can be."""

from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from asyncpipe.calls.around import around_calls
from asyncpipe.core import faults
from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import NO_STATE, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ElementError
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.node import Node
from asyncpipe.core.spans import Span
from asyncpipe.core.threads import off_loop_if
from asyncpipe.elements.grouping import Rule
from asyncpipe.elements.scheduler import schedule
from asyncpipe.serving.backlog import SHARE, Entry, still_wanted
from asyncpipe.serving.batch_tickets import BatchTicket
from asyncpipe.serving.isolation import alike
from asyncpipe.serving.line import Failed, Line
from asyncpipe.serving.requests import ServedRequests
from asyncpipe.stages.batch import LIGHT_BYTES, Batch

_OVERTAKEN = 256  # A rare bucket leaves, full or not, once this many requests have passed it.
_LONE_CALLER = 8


class ServedBatch(Node):
    """A full batch leaves if there is room for it, and a partial one only if the model is idle."""

    def __init__(self, batch: Batch) -> None:
        self.kind = batch.kind
        super().__init__(batch.source)
        self._batch, self.line = batch, Line()
        self.appetite = batch.grouping.rule().appetite
        # With no work before the batch, callers join its line themselves.
        self._is_first = isinstance(batch.source, ServedRequests) and batch.key is None
        if isinstance(batch.source, ServedRequests) and self._is_first:
            batch.source.inbox = self.line

    def run(self, context: Context, state: State) -> Stream:
        batch = self._batch
        self.line.batch = context.meter
        if batch.is_ours or batch.collate is list:
            return self._collated_here(context)
        return batch.collated(context, self._as_chunks, None, batch.collator(context))

    async def _as_chunks(self, context: Context, state: State) -> Stream:
        async with aclosing(self._groups(context)) as groups:
            async for items, ticket in groups:
                yield Chunk([items], NO_STATE, [ticket])
                del items, ticket

    async def _collated_here(self, context: Context) -> Stream:
        """Our own collates need no stream of calls, whose hops would delay a lone request."""
        batch, collate = self._batch, self._batch.collator(context)
        around = around_calls(context, self.traits.device)

        def collated(items: list[Any]) -> Any:
            with around():
                return collate(items)

        async with aclosing(self._groups(context)) as groups:
            async for items, ticket in groups:
                items = self._elements(items)
                try:
                    is_light = batch.collate is list or weigh_all(items) < LIGHT_BYTES
                    result = await off_loop_if(not is_light, collated, items)
                except Exception as error:
                    await faults.report(context, "raise", error, items, "at a batch", ticket)
                else:
                    yield Chunk([result], NO_STATE, [ticket])
                    del result
                del items, ticket

    def _elements(self, items: list[Any]) -> list[Any]:
        return items if self._batch.key is None else [element for _, element in items]

    async def _groups(self, context: Context) -> AsyncGenerator[tuple[list[Any], Any], None]:
        batch, line, rule = self._batch, self.line, self._batch.grouping.rule()
        source = None
        if batch.key is len:
            source = _with_lengths(context, context.open(self.source, None))
        elif not self._is_first:
            source = batch.elements(context, None)
        intake = _Intake(context, source, line, rule)
        steps = schedule(rule, intake, batch.grouping.timeout or 0.0, intake.expects_company)
        async with aclosing(steps):
            async for _ in steps:
                entries, part_of = intake.next_group(rule)
                if len(entries) > 1 and batch.is_ours and part_of is None:
                    entries = self._without_misfits(entries)
                if entries:
                    line.sizes[len(entries)] += 1
                    yield [item for item, _ in entries], BatchTicket(line, entries, part_of)
                del entries

    def _without_misfits(self, entries: list[Entry]) -> list[Entry]:
        """Those that would change the type of the first, or not stack with it, go after it."""
        elements = self._elements([item for item, _ in entries])
        groups = alike(elements, pads=self._batch.collate is not None)
        if len(groups) == 1:
            return entries
        first, *others = [[entries[index] for index in group] for group in groups]
        self.line.regrouped += [(group, None) for group in others]
        return first


class _Intake:
    """Requests stay in the line, where they can still be reordered, until a batch needs them."""

    def __init__(self, context: Context, source: Stream | None, line: Line, rule: Rule) -> None:
        self._context, self._line, self.changed = context, line, line.changed
        self._buffer = None
        if source is None:
            self._requests = context.meter.child(0, ServedRequests.kind, ServedRequests.kind)
        else:
            self._buffer = Buffer(context, source, rule.appetite, arrived=line.changed)
        self._regrouped: tuple[Chunk, Failed | None] | None = None
        self._held: Counter[float] = Counter()  # The priorities in a rule that has buckets.
        self._jumps = self._alone_in_a_row = 0
        self._is_overdue = False  # The next group has been overtaken enough.

    async def offer(self, rule: Rule) -> bool:
        line, buffer = self._line, self._buffer
        while True:
            wants_more = line.count < 2 * rule.appetite or line.takes_all
            if buffer is not None and buffer.ready and wants_more:
                if (chunk := buffer.take()) is None:
                    return False
                line.add_chunk(chunk)
                del chunk
            line.is_forming = bool(rule.full) or rule.oldest is not None
            if not line.has_room:
                await line.changed.wait()
                continue
            while line.count and not rule.full and not line.regrouped:
                await self._add(rule, line.take(rule.appetite - _count_held(rule)))
            oldest = rule.oldest
            line.is_forming = bool(rule.full) or oldest is not None
            if line.regrouped:
                entries, part_of = line.regrouped.popleft()
                self._regrouped = _as_group(entries), part_of
                rule.full.appendleft(self._regrouped[0])
            elif oldest is not None and rule.position - oldest > max(_OVERTAKEN, 4 * rule.appetite):
                rule.full.appendleft(rule.flush())
                self._is_overdue = True
            if rule.full or buffer is None or not buffer.ready:
                return True

    def may_flush(self, rule: Rule) -> bool:
        is_idle = not rule.full and self._line.is_idle
        if not is_idle:
            self._alone_in_a_row = 0
        return is_idle

    def expects_company(self) -> bool:
        """Not while each request finds the model idle and goes alone."""
        return self._buffer is not None or self._alone_in_a_row < _LONE_CALLER

    async def _add(self, rule: Rule, offered: list[Entry]) -> None:
        context, start = self._context, rule.position
        try:
            _add_to(rule, offered)
        except ElementError as error:
            item, ticket = offered[rule.position - start]
            self._line.put_back(offered[rule.position - start + 1 :])
            offered = offered[: rule.position - start]
            await faults.report(context, "raise", error, item, "at a request", ticket)
        if self._buffer is None:
            self._requests.elements += len(offered)
        if rule.keyed:
            self._held.update([ticket.priority for _, ticket in offered])

    def next_group(self, rule: Rule) -> tuple[list[Entry], Failed | None]:
        """Once `rule.full` has one. It is empty if all its callers have left."""
        group, part_of = rule.full.popleft(), None
        entries = _entries(group)
        self._alone_in_a_row = self._alone_in_a_row + 1 if len(entries) == 1 else 0
        if self._regrouped is not None and group is self._regrouped[0]:
            part_of, self._regrouped = self._regrouped[1], None
        elif rule.keyed:
            may_yield = len(self._held) > 1 and not self._is_overdue
            if may_yield and _priority(entries) < max(self._held):
                entries = self._most_urgent(rule, entries)
            self._is_overdue = False
            self._held -= Counter([ticket.priority for _, ticket in entries])
        return still_wanted(entries), part_of

    def _most_urgent(self, rule: Rule, due: list[Entry]) -> list[Entry]:
        """A bucket with a higher priority leaves in place of the one that is due, full or not."""
        groups = [due, *map(_entries, rule.full)]
        rule.full.clear()
        while rule.oldest is not None:
            groups.append(_entries(rule.flush()))
        groups.sort(key=lambda entries: min(ticket.arrived for _, ticket in entries))
        self._jumps += 1
        chosen = max(groups, key=_priority) if self._jumps % SHARE else groups[0]
        _add_to(rule, [entry for group in groups if group is not chosen for entry in group])
        return chosen


async def _with_lengths(context: Context, source: Stream) -> Stream:
    """The commonest key, which is not worth a hop to a thread."""
    async with aclosing(source):
        async for chunk in source:
            pairs, tickets = [], []
            for item, ticket in zip(chunk.items, chunk.tickets or (), strict=True):
                try:
                    pairs.append((len(item), item))
                    tickets.append(ticket)
                except Exception as error:
                    await faults.report(context, "raise", error, item, "at a request", ticket)
            if pairs:
                yield Chunk(pairs, NO_STATE, tickets)
            del chunk, item, ticket, pairs, tickets


def _count_held(rule: Rule) -> int:
    return 0 if rule.keyed or rule.oldest is None else rule.position - rule.oldest


def _add_to(rule: Rule, entries: list[Entry]) -> None:
    if entries:
        items, tickets = [item for item, _ in entries], [ticket for _, ticket in entries]
        rule.add(Span(items, tickets, rule.position, rule.position + len(items), NO_STATE))


def _priority(entries: list[Entry]) -> float:
    return max(ticket.priority for _, ticket in entries)


def _as_group(entries: list[Entry]) -> Chunk:
    return Chunk([[item for item, _ in entries]], NO_STATE, [[ticket for _, ticket in entries]])


def _entries(group: Chunk) -> list[Entry]:
    """A chunk holds one group here, since the rule is offered no more than one needs."""
    return list(zip(group.items[0], (group.tickets or [])[0], strict=True))
