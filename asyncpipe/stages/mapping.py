"""`map`: a function applied to each element, wherever and however concurrently it was asked."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import aclosing, nullcontext
from itertools import chain, pairwise
from types import CoroutineType
from typing import Any, cast

import numpy as np

from asyncpipe.calls.attempts import Attempt, Attempts, call_on, within
from asyncpipe.calls.dispatch import Abandoned, Dispatcher, Outcome
from asyncpipe.calls.job import Failure, is_async
from asyncpipe.calls.ledgers import AnyOrder, InOrder
from asyncpipe.calls.options import Calls, around_calls, awaited_inside, plain_runner
from asyncpipe.calls.runners import Runner, TaskRunner
from asyncpipe.core import faults
from asyncpipe.core.chunk import NO_STATE, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import Dropped
from asyncpipe.core.node import Node
from asyncpipe.core.scope import is_our_cancel
from asyncpipe.core.spans import Span
from asyncpipe.elements.columns import unwrapped
from asyncpipe.serving.isolation import Call, call_isolated


def function_name(fn: Callable[..., Any]) -> str:
    fn = unwrapped(fn)
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__)).replace("<lambda>", "lambda")


class Map(Node):
    """Subclasses change what is called (`function`, `arguments`) or what comes of it (`select`)."""

    kind = "map"
    per_request = True
    selects = False  # Whether `select` is used.
    never_async = False  # Saves looking through the results for coroutines.
    builtin = False  # The function is ours, and cheap to run again.

    def __init__(self, source: Node, fn: Callable[..., Any], calls: Calls, **settings: Any) -> None:
        self.replays = not calls.ordered
        super().__init__(source, **settings)
        self.fn, self.calls = fn, calls
        self.content = (fn,)
        self.is_async = is_async(unwrapped(fn))
        calls.check_fits(is_async=self.is_async, on_device=source.traits.device is not None)
        self.name = calls.name or f"{self.kind}({function_name(fn)})"
        self.length = source.length if calls.on_error == "raise" else None
        self.bounded = calls.buffer_size is not None
        if calls.concurrency != 1 or self.bounded:
            self.declare(on_demand=False)
        if not calls.ordered:
            self.settings["ordered"] = False
            self.declare(unordered=f"{self.name} has ordered=False")
        self.declare_on_error(calls.on_error)

    @property
    def concurrency(self) -> int:
        """How many calls may run at once, as far as is known now."""
        return self.calls.concurrency or self.learned or 1

    @property
    def stackable(self) -> bool:
        """Whether a batch that follows may use the memory in which the results arrive."""
        calls = self.calls
        plain = not (self.selects or calls.one_by_one or self.bounded)
        return calls.executor == "process" and plain

    def function(self, context: Context) -> Callable[[Any], Any]:
        return self.fn

    def runner(self, context: Context) -> Runner:
        if self.is_async:
            return TaskRunner(context)
        return plain_runner(self.calls.executor, context, self)

    def arguments(self, context: Context, span: Span) -> list[Any]:
        """What the function is called with, one for each element."""
        return span.items

    def element(self, argument: Any) -> Any:
        """The inverse of `arguments`, for `on_error`."""
        return argument

    def vet(self, results: list[Any], failed: bool) -> bool:
        """Turn results that `select` could not use into failures, and say if there may be any."""
        return failed

    def select(
        self, positions: Sequence[int], inputs: list[Any], results: list[Any]
    ) -> tuple[Sequence[int], list[Any]]:
        """The outputs, and the position of the input that each stands for."""
        raise NotImplementedError

    async def run(self, context: Context, state: State) -> Stream:
        running = _Running(self, context, state)
        dispatcher = running.dispatcher
        while True:
            while not (outcomes := dispatcher.collect()):
                if running.fed and not dispatcher.held:
                    if running.error is not None:
                        raise running.error
                    return
                running.asked = True
                dispatcher.room.wake()
                await dispatcher.supply.wait()
            running.asked = False
            chunk, error = await running.deliver(outcomes)
            del outcomes
            if chunk is not None:
                yield chunk
                del chunk
            if error is not None:
                raise error
            if self.bounded:
                dispatcher.lent = 0
                dispatcher.dispatch()


class _Running:
    """One opening of a map: a task feeds the dispatcher, and `deliver` makes chunks."""

    def __init__(self, node: Map, context: Context, state: State) -> None:
        self._node, self._context = node, context
        self._serving = context.shared.serving
        self._isolated = self._serving and not node.never_async and node.fn is not list
        self._isolated &= node.kind != "fetch"
        self._tickets: dict[int, Any] = {}
        self._ledger: InOrder | AnyOrder
        ordered = node.calls.ordered and not self._serving
        if ordered:
            self._ledger = InOrder(context, node.source, state, bare=node.transparent)
        else:
            self._ledger = AnyOrder(context, node.source, state)
        self.asked = self.fed = False
        self.error: BaseException | None = None
        self.dispatcher = self._make_dispatcher(ordered)
        context.spawn(self._feed())

    def _make_dispatcher(self, ordered: bool) -> Dispatcher:
        node, context, calls = self._node, self._context, self._node.calls
        fn = node.function(context)
        if self._isolated:
            fn = functools.partial(call_isolated, fn)
        if context.lineage.rounds and not node.is_async:  # The same workers for every round.
            runner = context.home.keep((context.meter, node), lambda: node.runner(context))
        else:
            runner = node.runner(context)
            context.scope.defer(runner.close)
        runner.limit = calls.concurrency or 1
        if node.stackable and ordered:
            runner.batch = context.batch
        plain, may_promote = runner, False
        on_threads = calls.executor in (None, "thread") and not (calls.timeout or calls.rate)
        if isinstance(runner, TaskRunner):
            fn = self._attempted(self._awaiting(fn))
        elif calls.one_by_one and not on_threads:
            runner = self._task_runner(plain)
            runner.placement = plain.placement
            fn = self._attempted(functools.partial(self._call_on, plain, runner, fn))
        else:
            may_promote = not node.never_async
            if_async = self._awaiting(functools.partial(_settled, fn))
            if calls.retries:
                fn = functools.partial(self._attempts.blocking, fn, if_async)
        dispatcher = Dispatcher(
            context, runner, fn,
            buffer_size=calls.buffer_size, ordered=ordered, keep_inputs=node.selects,
            tolerant=self._serving or calls.on_error != "raise",
            tuned=node if calls.concurrency is None else None,
        )  # fmt: skip
        if self._serving:
            dispatcher.wanted = self._wanted
        if may_promote:
            dispatcher.promote = functools.cache(lambda: self._promoted(plain, if_async))
        return dispatcher

    def _promoted(self, plain: Runner, fn: Attempt) -> tuple[Runner, Attempt]:
        runner = self._task_runner(plain)
        self._context.scope.defer(self.dispatcher.close)  # Empties the jobs before the runner ends.
        return runner, self._attempted(fn)

    def _task_runner(self, like: Runner) -> Runner:
        runner = TaskRunner(self._context)
        runner.limit = like.limit
        self._context.scope.defer(runner.close)
        return runner

    def _awaiting(self, fn: Attempt) -> Attempt:
        timeout, around = self._node.calls.timeout, around_calls(self._context, self._node.source)
        if around is not nullcontext:
            return lambda item: within(timeout, awaited_inside(around, fn(item)))
        return fn if timeout is None else lambda item: within(timeout, fn(item))

    @functools.cached_property
    def _attempts(self) -> Attempts:
        calls = self._node.calls
        attempts = Attempts(self._context.meter, calls.retries, calls.retry_on, calls.rate)
        self._context.scope.defer(attempts.close)
        return attempts

    def _attempted(self, fn: Attempt) -> Attempt:
        calls = self._node.calls
        return functools.partial(self._attempts.awaiting, fn) if calls.retries or calls.rate else fn

    async def _call_on(self, plain: Runner, tasks: Runner, fn: Any, item: Any) -> Any:
        plain.limit = tasks.limit or 1
        job = await call_on(plain, fn, item, self._node.calls.timeout)
        self._context.meter.cpu_seconds += job.cpu_seconds
        if type(result := job.results[0]) is CoroutineType:
            return await self._awaiting(lambda _: result)(item)
        return result

    def _wanted(self, start: int, count: int) -> bool:
        tickets = self._tickets
        return not any(tickets[at].abandoned for at in range(start, start + count) if at in tickets)

    async def _feed(self) -> None:
        node, dispatcher, ledger = self._node, self.dispatcher, self._ledger
        on_demand = node.traits.on_demand and not self._serving
        checked_at = ledger.checked_at if isinstance(ledger, AnyOrder) else 0
        admitted: list[tuple[int, list[Any]]] = []
        try:
            async with aclosing(ledger.spans) as source:
                while True:
                    while (
                        not dispatcher.wants_input
                        or (on_demand and (dispatcher.held or not self.asked))
                        or (ledger.full and dispatcher.held)
                    ):
                        await dispatcher.room.wait()
                    if (span := await anext(source, None)) is None:
                        return
                    if span.tickets:
                        self._tickets.update(enumerate(span.tickets, span.start))
                    items = node.arguments(self._context, span)
                    if self._isolated:
                        items = list(map(Call, items, span.tickets or ()))
                    runs = [(span.start, span.stop)] if self._serving else ledger.admit(span)
                    if runs == [(span.start, span.stop)]:
                        admitted.append((span.start, items))
                    else:
                        admitted += [(a, items[a - span.start : b - span.start]) for a, b in runs]
                    if span.stop >= checked_at:
                        while admitted:
                            dispatcher.submit(*admitted.pop(0))
                    del span, items
        except BaseException as error:
            self.error = error
            if is_our_cancel(error):
                raise
        finally:
            self.fed = True
            dispatcher.supply.wake()

    async def deliver(self, outcomes: list[Outcome]) -> tuple[Chunk | None, BaseException | None]:
        """The chunk that the outcomes make, and the error to raise after it."""
        node, error = self._node, None
        runs: list[tuple[int, int]] = []
        places: list[Sequence[int]] = []
        items: list[Any] = []
        for start, inputs, results, failed, _ in outcomes:
            positions: Sequence[int] = range(start, start + len(results))
            runs.append((start, start + len(results)))
            if self._isolated:
                inputs = [call.argument for call in inputs]
            if node.vet(results, failed):
                good, error = await self._route_failures(start, inputs, results)
                positions = [start + index for index in good]
                inputs, results = [inputs[i] for i in good], [results[i] for i in good]
            else:
                self._context.meter.failures_in_a_row = 0
            if node.selects:
                positions, results = node.select(positions, inputs, results)
            places.append(positions)
            if items:
                items += results
            else:
                items = results
            if error is not None:
                break
        kept = places[0] if len(places) == 1 else _chained(places)
        if self._serving:
            tickets = self._hand_on(runs, kept)
            return Chunk(items, NO_STATE, tickets) if items else None, error
        after = self._ledger.deliver(runs, kept)
        return Chunk(items, after) if items else None, error

    async def _route_failures(
        self, start: int, inputs: list[Any], results: list[Any]
    ) -> tuple[list[int], BaseException | None]:
        """The indices of the good results, up to the first error that must be raised."""
        node, context, good = self._node, self._context, []
        for index, result in enumerate(results):
            if type(result) is not Failure:
                good.append(index)
                context.meter.failures_in_a_row = 0
                continue
            ticket = self._tickets.pop(start + index, None)
            if ticket is not None and type(result.error) is Abandoned:
                ticket.fail(result.error)
                continue
            on_error = "raise" if result.fatal else node.calls.on_error
            element, where = node.element(inputs[index]), f"at element {start + index}"
            try:
                await faults.report(context, on_error, result.error, element, where, ticket)
            except BaseException as error:
                if is_our_cancel(error):
                    raise
                return good, error
        return good, None

    def _hand_on(self, runs: list[tuple[int, int]], kept: Sequence[int]) -> list[Any]:
        tickets = [self._tickets.pop(position) for position in kept]
        if not (self._node.builtin or self._node.transparent):
            for ticket in tickets:
                ticket.worked_on = True
        if self._node.selects:
            for start, stop in runs:
                for position in range(start, stop):
                    if (ticket := self._tickets.pop(position, None)) is not None:
                        ticket.fail(Dropped(f"{self._node.name} dropped this request"))
        return tickets


async def _settled(fn: Callable[[Any], Any], item: Any) -> Any:
    result = fn(item)
    return await result if inspect.iscoroutine(result) else result


def _chained(places: list[Sequence[int]]) -> Sequence[int]:
    """The positions as one sequence; still a range if they are consecutive."""
    if all(type(place) is range for place in places):
        first, last = places[0][0], places[-1][-1]
        if all(a[-1] + 1 == b[0] for a, b in pairwise(places)):
            return range(first, last + 1)
    if any(isinstance(place, np.ndarray) for place in places):
        return cast("Sequence[int]", np.concatenate(places, dtype=np.int64, casting="unsafe"))
    return list(chain.from_iterable(places))
