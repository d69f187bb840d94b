"""A stream of calls whose input is read by a task of its own, so that the calls can run ahead."""

from contextlib import aclosing
from functools import partial
from itertools import count, repeat
from time import perf_counter
from typing import Any

from asyncpipe.calls.around import around_calls
from asyncpipe.calls.batches import Batches
from asyncpipe.calls.departures import Departures
from asyncpipe.calls.dispatch import Dispatcher, Outcome
from asyncpipe.calls.function import Function
from asyncpipe.calls.fusion import Fusion, Step
from asyncpipe.calls.ledgers import AnyOrder, InOrder, Ledger
from asyncpipe.calls.options import Calls
from asyncpipe.calls.outputs import Delivery, Outputs
from asyncpipe.calls.placement import Placement
from asyncpipe.calls.tickets import Call, Tickets, call_isolated
from asyncpipe.core import faults
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context, Input
from asyncpipe.core.scope import is_our_cancel
from asyncpipe.core.spans import Span
from asyncpipe.core.stopping import Stopped
from asyncpipe.elements.reuse import Guard, Reused

_VERDICT_SECONDS = 0.02


async def working_ahead(
    context: Context, source: Input, state: State, function: Function, calls: Calls
) -> Stream:
    stream = CallStream(context, source, state, function, calls)
    while (delivery := await stream.next()) is not None:
        chunk, error = delivery
        del delivery
        if chunk is not None:
            yield chunk
            del chunk
        if error is not None:
            raise error


class CallStream:
    """A task feeds the dispatcher, and `next` waits for what comes back."""

    _dispatcher: Dispatcher
    _placement: Placement
    _batches: Batches | None = None

    def __init__(
        self, context: Context, source: Input, state: State, function: Function, calls: Calls
    ) -> None:
        self._context, self._function, self._calls = context, function, calls
        self._around = around_calls(context, function.device)
        self._tickets = Tickets(context, source) if calls.served else None
        self._isolates = calls.isolates and not function.is_ours
        may_reuse = function.is_guarded and not (function.is_ours or function.is_filter)
        self._guard = None
        if may_reuse:
            self._guard = Guard(strict=True) if calls.served else context.learned(Guard)
        self._fusion: Fusion | None = None
        self._has_started = self._is_asked = self._is_fed = False
        self._error: BaseException | None = None
        self._verdict_due = 0.0
        self._ledger: Ledger
        if self._tickets is not None:
            self._ledger = self._tickets
        elif calls.ordered:
            self._ledger = InOrder(context, source, state, bare=function.bare)
            if function.fusion is not None:
                step = self._step(self._ledger.done)
                self._fusion = Fusion.join(context, function.fusion[0], step)
        else:
            self._ledger = AnyOrder(context, source, state)
        context.scope.streams[self] = self._ledger.spans
        self._outputs = Outputs(context, function, calls, self._ledger, self._around)

    async def next(self) -> Delivery | None:
        if not self._has_started:
            first = []
            # A fused stage needs no dispatcher for as long as its calls have been made upstream.
            if self._fusion is not None:
                if (span := await anext(self._ledger.spans, None)) is None:
                    return None
                if self._outputs.is_computed(span):
                    return await self._outputs.of_computed(span)
                first.append(span)
                del span
            self._start()
            self._context.spawn(self._feed(first))
        elif self._calls.buffer_size is not None:  # The last delivery has been taken.
            self._dispatcher.lent = 0
            if self._function.ahead is not None:
                self._dispatcher.buffer_size = self._function.ahead()
            self._dispatcher.dispatch()
        outcomes = await self._collect()
        if not outcomes and (self._dispatcher.is_halted or self._error is not None):
            raise Stopped if self._dispatcher.is_halted or not self._error else self._error
        if self._batches is not None:
            outcomes = await self._batches.of_elements(outcomes)
        return await self._outputs.of_outcomes(outcomes) if outcomes else None

    def _step(self, position: int) -> Step:
        function, positions = self._function, count(position)
        assert function.fusion is not None

        def numbered(element: Any) -> Any:
            return function.fn((element, function.key, next(positions)))

        fn = function.fn if function.key is None else numbered
        return Step(function.fusion[1], fn, function.is_filter, self._context.meter)

    def _start(self) -> None:
        context, function, calls = self._context, self._function, self._calls
        departures = Departures(context, self._tickets) if self._tickets else None
        placement = self._placement = Placement(context, function, calls, self._around, departures)
        if self._fusion is not None and self._fusion.was_used:
            runner = self._fusion.thread(self._around)  # The function stays where it began.
        elif function.runner is not None:
            runner = placement.owned(function.runner())
        else:
            runner = placement.runner(is_async=function.is_async)
        if calls.ordered:
            runner.batch = function.batch_size
        skips, size = calls.on_error != "raise", calls.batch_size
        self._dispatcher = placement.dispatcher(
            runner,
            partial(call_isolated, function.fn) if self._isolates else function.fn,
            may_be_async=not function.is_ours,
            ordered=calls.ordered and not calls.served,
            tolerant=calls.served or skips or bool(size),
            keep_inputs=function.is_filter or bool(size),
            guard=self._guard,
        )
        if size:
            self._batches = Batches(
                context, self._dispatcher, size, skips=skips, served=calls.served
            )
            if departures is not None:
                departures.positions = self._batches.positions
        context.on_stop(self._halt_if_due)
        self._has_started = True

    def _halt_if_due(self) -> None:
        """At stop(), the busiest stage so far halts, and quicker ones finish what it gave.

        So little work is thrown away, and none that could not be done again.
        """
        context, dispatcher = self._context, self._dispatcher
        if dispatcher.is_halted or self._function.is_cheap or context.status.may_be_live:
            return
        if context.meter.busy_seconds >= context.meter.busiest_upstream():
            dispatcher.halt()
            self._placement.halt()
            dispatcher.room.wake()
            dispatcher.supply.wake()

    async def _feed(self, first: list[Span]) -> None:
        dispatcher, ledger, status = self._dispatcher, self._ledger, self._context.status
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
                        (self._batches or dispatcher).submit(*admitted.pop(0))
                    del span
        except BaseException as error:
            self._error = error
            if is_our_cancel(error):
                raise
        finally:
            if self._batches is not None and not (self._error and is_our_cancel(self._error)):
                self._batches.flush()
            self._is_fed = True
            dispatcher.supply.wake()

    def _admit(self, span: Span) -> list[tuple[int, list[Any]]]:
        """The arguments of the calls to make, in runs that each have their position."""
        items, first = span.rows, span.start
        if self._function.key is not None:
            positions = map(place, count(first)) if (place := self._ledger.place) else count(first)
            items = list(zip(items, repeat(self._function.key), positions))
        if self._isolates:
            items = list(map(Call, items, span.tickets or ()))
        runs = self._ledger.admit(span)
        self._outputs.admit(span)
        if runs == [(first, span.stop)]:
            return [(first, items)]
        return [(start, items[start - first : stop - first]) for start, stop in runs]

    @property
    def _is_feeding(self) -> bool:
        return not self._is_fed

    async def _collect(self) -> list[Outcome]:
        """The next outcomes; none at the end."""
        dispatcher = self._dispatcher
        while True:
            if self._context.stop.requested:
                self._halt_if_due()
            if outcomes := dispatcher.collect():
                break
            if not (dispatcher.held or self._is_feeding):
                return []
            self._is_asked = True
            dispatcher.room.wake()
            await dispatcher.supply.wait(self._batches.flush_if_due() if self._batches else None)
        self._is_asked = False
        if self._guard is not None:
            await self._settle(self._guard, outcomes)
        return outcomes

    async def _settle(self, guard: Guard, outcomes: list[Outcome]) -> None:
        """The first results wait for a few more calls, which show if they need to be copies."""
        dispatcher, context = self._dispatcher, self._context
        while guard.is_undecided and not self._calls.served:
            self._verdict_due = self._verdict_due or perf_counter() + _VERDICT_SECONDS
            left = self._verdict_due - perf_counter()
            if not dispatcher.is_working and (self._is_fed or context.status.on_demand):
                break
            waits_for_one = dispatcher.is_calling and guard.knows_nothing and self._calls.ordered
            if left <= 0 and not waits_for_one:
                break
            await dispatcher.supply.wait(left if left > 0 else None)
            if self._calls.buffer_size is None and not outcomes[-1].failed:
                outcomes += dispatcher.collect()
        # No call follows while these are in use, if the input has ended or waits to be asked.
        has_ended = self._is_fed and not context.lineage.path
        is_asked = context.status.on_demand and not self._function.held
        is_safe = not dispatcher.is_working and (has_ended or is_asked)
        try:
            for outcome in outcomes:
                guard.settle(
                    outcome.results, "original" if is_safe else "copy arrays", is_kept=not is_safe
                )
        except Reused as error:
            raise faults.locate(error, context, f"from element {outcomes[0].start} on") from None
