"""What a stage declares when it calls a function for each element."""

import functools
from collections.abc import Callable
from concurrent.futures import Executor
from types import CoroutineType
from typing import Any

from asyncpipe.calls.function import Function
from asyncpipe.calls.job import is_async
from asyncpipe.calls.ledgers import hand_over_calls
from asyncpipe.calls.options import Calls
from asyncpipe.calls.per_worker import PerWorker, Replicas
from asyncpipe.calls.stream import call_each
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError
from asyncpipe.core.handover import Change
from asyncpipe.core.holding import Holding
from asyncpipe.core.node import Node
from asyncpipe.core.traits import Needs
from asyncpipe.elements.batched import Batched
from asyncpipe.elements.columns import unwrapped


def function_name(fn: Callable[..., Any]) -> str:
    fn = unwrapped(fn)
    if isinstance(fn, PerWorker):
        fn = fn.make
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__)).replace("<lambda>", "lambda")


class Calling(Holding):
    """Declares what follows from `map`'s options. Its `run` returns `self.call_each(...)`."""

    servable = True
    one_for_one = True  # Each element gives one, unless its call fails.
    calls: Calls
    takes_batches = False  # It has the option batch_size.
    takes_seed = False  # It has the option seed.
    only_calls = True  # It does nothing but call the user's function.

    def __init__(self, source: Node, fn: Callable[..., Any], calls: Calls, **settings: Any) -> None:
        super().__init__(source, **settings)
        if calls.batch_size and not self.takes_batches:
            raise ArgumentTypeError(
                f"batch_size is an option of map and filter, not of {self.kind}"
            )
        if calls.seed is not None and not self.takes_seed:
            raise ArgumentTypeError(f"seed is an option of map, not of {self.kind}")
        self.fn = Batched(fn) if calls.batch_size else fn
        self.calls, self.content = calls, (fn,)
        inner = unwrapped(fn)
        self._make = inner.make if isinstance(inner, PerWorker) else None
        if self._make is not None and isinstance(calls.executor, Executor):
            raise ArgumentError(
                "per_worker cannot number the workers of your own Executor: use executor='thread' "
                "or 'process', or give your pool an initializer"
            )
        self.is_async = is_async(self._make or inner)
        calls.check_fits(is_async=self.is_async, on_device=source.traits.device is not None)
        self.name = calls.name or f"{self.kind}({function_name(fn)})"
        self.length = self.measure()
        self.bounded = calls.buffer_size is not None
        is_exact = self.one_for_one and calls.ordered and calls.on_error == "raise"
        self.splits = is_exact and calls.rate is None
        self.declare(makes_calls=True)
        if calls.works_ahead:
            self.declare_buffer()
        if not calls.ordered:
            self.declare_replay()
            self.settings["ordered"] = False
            self.declare(unordered=f"{self.name} has ordered=False")
        self.declare_on_error(calls.on_error)

    @property
    def is_plain(self) -> bool:
        """Whether any one thread may do its work, element by element."""
        return self.only_calls and self.calls.is_plain and not (self.is_async or self._make)

    @property
    def stacks(self) -> bool:
        """Whether its results arrive side by side, for the batch that follows."""
        return self.one_for_one and self.calls.stacks and bool(self.needs.batch_size)

    def call_each(
        self,
        context: Context,
        state: State,
        fn: Any,
        wrap: Callable[[Any], Any] | None = None,
        **how: Any,
    ) -> Stream:
        """Calls `fn`, or `wrap(fn)`. `how` are the further fields of a `Function`."""
        if self._make is not None:
            how["replicas"] = self._replicas(context, self._make)
            fn = how["replicas"].within(fn)
        if wrap is not None:
            fn = wrap(fn)
        batch_size = self.needs.batch_size if self.stacks else 0
        usual = {
            "is_async": self.is_async,
            "device": self.source.traits.device,
            "held": self.needs.held,
            "is_stage": self.only_calls,
        }
        function = Function(fn, batch_size=batch_size, fusion=self.fusion, **usual | how)
        return call_each(context, self.source.open_ahead, state, function, self.calls)

    def _replicas(self, context: Context, make: Callable[[int], Any]) -> Replicas:
        split, on_loop = context.lineage.split, self.calls.executor == "loop"
        copy = (split.worker, split.workers) if split else ()
        new = functools.partial(Replicas, make, on_loop, *copy)
        if context.lineage.rounds:  # The workers are the same for every round.
            return context.run_scope.keep((context.meter, self.calls.tuning, Replicas), new)
        replicas = new()
        context.scope.defer(replicas.close)
        return replicas

    def needs_of_input(self, needs: Needs) -> Needs:
        calls = self.calls
        is_exact = self.one_for_one and calls.on_error == "raise" and calls.ordered
        most = needs.most if is_exact else None
        if calls.works_ahead:
            return Needs(most_ahead=calls.buffer_size, most=most, buffered=True)
        return needs.passed_on()._replace(most=most)

    def measure(self) -> float | None:
        return self.source.length if self.one_for_one and self.calls.on_error == "raise" else None

    def owes(self, state: State) -> bool:
        return not self.calls.ordered and super().owes(state)

    def hand_over(self, states: list[State], change: Change) -> State:
        if self.calls.ordered:
            return hand_over_calls(self.source, states, change)
        return super().hand_over(states, change)


def keyed(
    context: Context, state: State, source: Node, fn: Callable[[Any], Any], *, served: bool = False
) -> Stream:
    """`(fn(element), element)` for each element."""

    def with_key(element: Any) -> Any:
        key = fn(element)
        return _later(key, element) if type(key) is CoroutineType else (key, element)

    function = Function(with_key, is_guarded=False, device=source.traits.device)
    return call_each(context, source.open_ahead, state, function, Calls(served=served))


async def _later(key: Any, element: Any) -> tuple[Any, Any]:
    return await key, element
