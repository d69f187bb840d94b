"""The one stream of calls, behind `map`, `filter`, `fetch`, collating and the making of lanes."""

from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial
from itertools import chain, compress, count, pairwise, repeat
from operator import truth
from time import perf_counter
from types import CoroutineType
from typing import Any, NamedTuple, cast

import numpy as np

from asyncpipe.calls.around import around_calls, awaited_inside
from asyncpipe.calls.dispatch import Abandoned, Dispatcher, Outcome
from asyncpipe.calls.fusion import Computed, Fusion, Halted, Step
from asyncpipe.calls.job import Failure, are_flags
from asyncpipe.calls.ledgers import AnyOrder, InOrder, Ledger
from asyncpipe.calls.options import Calls
from asyncpipe.calls.placement import Placement
from asyncpipe.calls.runners import Runner
from asyncpipe.calls.tickets import Call, Tickets, call_isolated
from asyncpipe.core import faults
from asyncpipe.core.chunk import Chunk, State, Stream
from asyncpipe.core.context import Context, Input
from asyncpipe.core.scope import cancellable, is_our_cancel
from asyncpipe.core.spans import Span
from asyncpipe.core.stopping import Stopped
from asyncpipe.elements.reuse import Guard

_FEW = 256  # Below this, calling NumPy costs more than it saves.
_VERDICT_SECONDS = 0.01


class Function(NamedTuple):
    """What to call for each element, and what to make of its result."""

    fn: Callable[[Any], Any]
    is_async: bool = False
    is_filter: bool = False  # The element itself is given, if the result is true.
    key: int | None = None  # If set, `fn` receives `(element, key, position)`.
    is_ours: bool = False  # It gives new values, and uses no context variables.
    is_guarded: bool = True  # Unless it is ours or a filter, it may reuse what it gives.
    is_cheap: bool = False  # Making it again costs little, so stop() need not prevent it.
    bare: bool = False  # The state is upstream's alone.
    runner: Callable[[], Runner] | None = None  # In place of the one that the options ask for.
    device: Any = None  # Where the elements are.
    batch_size: int = 0  # Of the next stage, if that can use results that lie side by side.
    fusion: tuple[object, int] | None = None


async def call_each(
    context: Context, source: Input, state: State, function: Function, calls: Calls
) -> Stream:
    """The results for the elements of `source`. Raises `Stopped` as that does."""
    stream = _Stream(context, source, state, function, calls)
    spans = context.scope.streams[stream] = stream.ledger.spans
    span = None
    while function.fusion and (span := await anext(spans, None)) and stream.is_computed(span):
        chunk, error = await stream.deliver_computed(span)
        del span
        if chunk is not None:
            yield chunk
            del chunk
        if error is not None:
            raise error
    if function.fusion and span is None:
        return
    dispatcher = stream.start([span] if span else [])
    del span
    while outcomes := await stream.collect():
        chunk, error = await stream.deliver(outcomes)
        del outcomes
        if chunk is not None:
            yield chunk
            del chunk
        if error is not None:
            raise error
        if calls.buffer_size is not None:
            dispatcher.lent = 0
            dispatcher.dispatch()


class _Stream:
    """A task feeds the dispatcher, and `deliver` makes chunks of what comes back."""

    _dispatcher: Dispatcher

    def __init__(
        self, context: Context, source: Input, state: State, function: Function, calls: Calls
    ) -> None:
        self._context, self._function, self._calls = context, function, calls
        self._around = around_calls(context, function.device)
        self._tickets = Tickets(context, source) if calls.served else None
        self._isolates = calls.served and not function.is_ours
        may_reuse = function.is_guarded and not (function.is_ours or function.is_filter)
        self._guard = context.learned(Guard) if may_reuse else None
        self._fusion: Fusion | None = None
        self._is_asked = self._is_fed = False
        self._error: BaseException | None = None
        self._verdict_due = 0.0
        self.ledger: Ledger
        if self._tickets is not None:
            self.ledger = self._tickets
        elif calls.ordered:
            self.ledger = InOrder(context, source, state, bare=function.bare)
            if function.fusion is not None:
                step = self._step(self.ledger.done)
                self._fusion = Fusion.join(context, function.fusion[0], step)
        else:
            self.ledger = AnyOrder(context, source, state)

    def _step(self, position: int) -> Step:
        function, positions = self._function, count(position)
        assert function.fusion is not None

        def numbered(element: Any) -> Any:
            return function.fn((element, function.key, next(positions)))

        fn = function.fn if function.key is None else numbered
        tolerant = self._calls.on_error != "raise"
        return Step(function.fusion[1], fn, function.is_filter, tolerant, self._context.meter)

    def start(self, first: list[Span]) -> Dispatcher:
        context, function, calls = self._context, self._function, self._calls
        placement = Placement(context, calls, self._around)
        if self._fusion is not None and self._fusion.was_used:
            runner = self._fusion.thread(self._around)  # The function stays where it began.
        elif function.runner is not None:
            runner = placement.owned(function.runner())
        else:
            runner = placement.runner(is_async=function.is_async)
        if calls.ordered:
            runner.batch = function.batch_size
        self._dispatcher = placement.dispatcher(
            runner,
            partial(call_isolated, function.fn) if self._isolates else function.fn,
            may_be_async=not function.is_ours,
            ordered=calls.ordered and not calls.served,
            tolerant=calls.served or calls.on_error != "raise",
            keep_inputs=function.is_filter,
            guard=self._guard,
        )
        if self._tickets is not None:
            self._dispatcher.wanted = self._tickets.are_wanted
        context.stop.listeners.add(self._halt_if_due)
        context.scope.defer(partial(context.stop.listeners.discard, self._halt_if_due))
        context.spawn(self._feed(first))
        return self._dispatcher

    def _halt_if_due(self) -> None:
        """At stop(), the busiest stage so far halts, and quicker ones finish what it gave.

        So little work is thrown away, and none that could not be done again.
        """
        context, dispatcher = self._context, self._dispatcher
        if dispatcher.is_halted or self._function.is_cheap or context.status.may_be_live:
            return
        if context.meter.busy_seconds >= context.meter.busiest_upstream():
            dispatcher.halt()
            dispatcher.room.wake()
            dispatcher.supply.wake()

    async def _feed(self, first: list[Span]) -> None:
        dispatcher, ledger, status = self._dispatcher, self.ledger, self._context.status
        admitted: list[tuple[int, list[Any]]] = []
        try:
            async with aclosing(ledger.spans) as source:
                while True:
                    while not (first or dispatcher.is_halted) and (
                        not dispatcher.wants_input
                        or (status.on_demand and (dispatcher.held or not self._is_asked))
                        or (ledger.full and dispatcher.held)
                    ):
                        await dispatcher.room.wait()
                    if (span := first.pop() if first else await anext(source, None)) is None:
                        return
                    if self._context.stop.requested:
                        self._halt_if_due()
                    if dispatcher.is_halted:  # Read on, so that the calls upstream can finish.
                        continue
                    admitted += self._admit(span)
                    while admitted and span.stop >= ledger.checked_at:
                        dispatcher.submit(*admitted.pop(0))
                    del span
        except BaseException as error:
            self._error = error
            if is_our_cancel(error):
                raise
        finally:
            self._is_fed = True
            dispatcher.supply.wake()

    def _admit(self, span: Span) -> list[tuple[int, list[Any]]]:
        """The arguments of the calls to make, in runs that each have their position."""
        items, first = span.rows, span.start
        if self._function.key is not None:
            items = list(zip(items, repeat(self._function.key), count(first)))
        if self._isolates:
            items = list(map(Call, items, span.tickets or ()))
        runs = self.ledger.admit(span)
        if runs == [(first, span.stop)]:
            return [(first, items)]
        return [(start, items[start - first : stop - first]) for start, stop in runs]

    async def collect(self) -> list[Outcome]:
        """The next outcomes; none at the end."""
        dispatcher = self._dispatcher
        while True:
            if self._context.stop.requested:
                self._halt_if_due()
            if outcomes := dispatcher.collect():
                break
            if self._is_fed and not dispatcher.held:
                if dispatcher.is_halted or self._error is not None:
                    raise Stopped if dispatcher.is_halted or not self._error else self._error
                return []
            self._is_asked = True
            dispatcher.room.wake()
            await dispatcher.supply.wait()
        self._is_asked = False
        if self._guard is not None:
            await self._restore_originals(self._guard, outcomes)
        return outcomes

    async def _restore_originals(self, guard: Guard, outcomes: list[Outcome]) -> None:
        """The first results wait a moment, to learn if they can be delivered without a copy."""
        dispatcher, context = self._dispatcher, self._context
        is_waited_for = context.status.on_demand or self._calls.served
        while guard.is_undecided and not is_waited_for:
            self._verdict_due = self._verdict_due or perf_counter() + _VERDICT_SECONDS
            left = self._verdict_due - perf_counter()
            if left <= 0 or (self._is_fed and not dispatcher.is_working):
                break
            await dispatcher.supply.wait(left)
        is_last = self._is_fed and not dispatcher.is_working and not context.lineage.path
        for outcome in outcomes:
            guard.restore(outcome.results, is_last=is_last)

    def is_computed(self, span: Span) -> bool:
        assert self._function.fusion is not None
        return type(span.items) is Computed and span.items.last >= self._function.fusion[1]

    async def deliver_computed(self, span: Span) -> tuple[Chunk | None, BaseException | None]:
        """This stage's part of what the fused thread has done."""
        assert self._function.fusion is not None
        block, place = span.items, self._function.fusion[1]
        runs, error = self.ledger.admit(span), None
        kept: Sequence[int] = range(span.start, span.stop)
        items: list[Any] = block
        if block.has_halted:
            kept, items = [], []
            for position, item in enumerate(block, span.start):
                if type(item) is Halted and item.place == place:
                    if item.result is False:
                        continue
                    outputs, error = await self._settle(position, item)
                    if error is not None:
                        break
                    if not outputs:
                        continue
                    item = outputs[0]
                self._context.meter.failures_in_a_row = 0
                kept.append(position)
                items.append(item)
        else:
            self._context.meter.failures_in_a_row = 0
        after = self.ledger.deliver(runs, kept)
        return Chunk(block.after(place, items), after) if items else None, error

    async def _settle(
        self, position: int, halted: Halted
    ) -> tuple[list[Any], BaseException | None]:
        """The output, if any, of a fused call that failed or has yet to be awaited."""
        result = halted.result
        if type(result) is CoroutineType:
            try:
                result = await cancellable(awaited_inside(self._around, result))
                if not self._function.is_filter:
                    return [result], None
                return [halted.element] if result else [], None
            except BaseException as error:
                if is_our_cancel(error):
                    raise
                result = Failure(error)
        return [], await self._report(position, halted.element, result)

    async def deliver(self, outcomes: list[Outcome]) -> tuple[Chunk | None, BaseException | None]:
        """The chunk that the outcomes make, and the error to raise after it."""
        is_filter, error = self._function.is_filter, None
        runs: list[tuple[int, int]] = []
        places: list[Sequence[int]] = []
        items: list[Any] = []
        for start, inputs, results, failed, _ in outcomes:
            positions: Sequence[int] = range(start, start + len(results))
            runs.append((start, start + len(results)))
            if self._isolates:
                inputs = [call.argument for call in inputs]
            if _to_flags(results, failed) if is_filter else failed:
                good, error = await self._report_failures(start, inputs, results)
                positions = [start + index for index in good]
                inputs, results = [inputs[i] for i in good], [results[i] for i in good]
            else:
                self._context.meter.failures_in_a_row = 0
            if is_filter:
                positions, results = _chosen(positions, results), list(compress(inputs, results))
            places.append(positions)
            if items:
                items += results
            else:
                items = results
            if error is not None:
                break
        kept, tickets = places[0] if len(places) == 1 else _chained(places), None
        if self._tickets is not None:
            tickets = self._tickets.hand_on(kept, worked_on=not self._function.is_cheap)
        after = self.ledger.deliver(runs, kept)
        return Chunk(items, after, tickets) if items else None, error

    async def _report_failures(
        self, start: int, inputs: list[Any], results: list[Any]
    ) -> tuple[list[int], BaseException | None]:
        """The indices of the good results, up to the first error that must be raised."""
        good = []
        for index, result in enumerate(results):
            if type(result) is not Failure:
                good.append(index)
                self._context.meter.failures_in_a_row = 0
                continue
            element = inputs[index] if self._function.key is None else inputs[index][0]
            if (error := await self._report(start + index, element, result)) is not None:
                return good, error
        return good, None

    async def _report(self, position: int, element: Any, failure: Failure) -> BaseException | None:
        """The error to raise, unless the element is skipped or its ticket fails."""
        ticket = self._tickets.waiting.pop(position, None) if self._tickets else None
        if ticket is not None and type(failure.error) is Abandoned:
            ticket.fail(failure.error)
            return None
        on_error, where = (
            "raise" if failure.fatal else self._calls.on_error,
            f"at element {position}",
        )
        try:
            await faults.report(self._context, on_error, failure.error, element, where, ticket)
        except BaseException as error:
            if is_our_cancel(error):
                raise
            return error
        return None


def _to_flags(results: list[Any], failed: bool) -> bool:
    """Turn a predicate's results into True, False and failures. Says if there may be failures."""
    if not failed:
        if are_flags(results):
            return False
        with suppress(Exception):  # The slow way below finds which result raised.
            results[:] = map(truth, results)
            return False
    results[:] = map(_flag, results)
    return True


def _flag(result: Any) -> Any:
    try:
        return result if type(result) is Failure else bool(result)
    except Exception as error:  # An array, say, which is neither true nor false.
        return Failure(error)


def _chosen(positions: Sequence[int], flags: list[Any]) -> Sequence[int]:
    if type(positions) is range and len(flags) > _FEW:
        chosen: Any = np.flatnonzero(np.frombuffer(bytearray(flags), np.uint8) > 0)
        return cast("Sequence[int]", chosen + positions.start)
    return list(compress(positions, flags))


def _chained(places: list[Sequence[int]]) -> Sequence[int]:
    """The positions as one sequence; still a range if they are consecutive."""
    if all(type(place) is range for place in places):
        first, last = places[0][0], places[-1][-1]
        if all(a[-1] + 1 == b[0] for a, b in pairwise(places)):
            return range(first, last + 1)
    if any(isinstance(place, np.ndarray) for place in places):
        return cast("Sequence[int]", np.concatenate(places, dtype=np.int64, casting="unsafe"))
    return list(chain.from_iterable(places))
