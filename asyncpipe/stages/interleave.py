"""`interleave`: several lanes read at once, and merged in an order that timing does not change."""

from collections import deque
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from typing import Any, Literal

from asyncpipe.calls.function import Function
from asyncpipe.calls.job import is_async
from asyncpipe.calls.ledgers import hand_over_calls
from asyncpipe.calls.node import function_name
from asyncpipe.calls.options import Calls
from asyncpipe.calls.stream import call_each
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.handover import Change
from asyncpipe.core.holding import Holding, newest_states, starting_at
from asyncpipe.core.node import Node
from asyncpipe.core.traits import Needs
from asyncpipe.elements.columns import unwrapped
from asyncpipe.lanes.cycle import interleave
from asyncpipe.lanes.failures import or_failed
from asyncpipe.lanes.opening import declare_lanes
from asyncpipe.lanes.pool import CALLS_AHEAD, Ahead, Interleaving


class Interleave(Holding):
    kind = "interleave"

    def __init__(
        self,
        source: Node,
        fn: Callable[[Any], Any],
        how: Interleaving,
        executor: Literal["process"] | None,
    ) -> None:
        super().__init__(source, cycle_length=how.cycle_length, block_length=how.block_length)
        self._fn, self.content, self.name = fn, (fn,), f"interleave({function_name(fn)})"
        self._how = how._replace(remote=executor == "process")
        if self._how.remote:
            Calls("process").check_fits(is_async=False, on_device=source.traits.device is not None)
        # A message that is taken early is lost at a break, and makes stop() slow.
        self._ahead = how.cycle_length if source.traits.may_be_live else CALLS_AHEAD
        self._ahead = 1 if source.traits.live else self._ahead
        declare_lanes(self)
        self.declare_buffer()
        self.declare(makes_calls=True)
        self.declare_on_error(how.on_error)
        if not how.ordered:
            self.settings["ordered"] = False
            self.declare(unordered=f"{self.name} has ordered=False")

    def run(self, context: Context, state: State) -> Stream:
        inputs: deque[Any] | None = deque() if callable(self._how.on_error) else None
        return interleave(context, self, partial(self._lanes, inputs), state, self._how, inputs)

    def _lanes(self, inputs: deque[Any] | None, context: Context, state: State) -> Stream:
        if self._how.remote:
            from asyncpipe.lanes.remote_lane import RemoteLane

            make = partial(RemoteLane, self._fn, owner=self._how.tuning)
            function, calls = Function(make, is_ours=True), Calls("loop", buffer_size=self._ahead)
        else:
            fn, awaits = self._fn, is_async(unwrapped(self._fn))
            if self._how.on_error != "raise":
                fn = or_failed(fn, is_async=awaits)
            function = Function(fn, awaits, device=self.traits.device)
            calls = Calls(buffer_size=self._ahead)
        ahead = None if self.source.traits.may_be_live else context.learned(Ahead)
        function = function._replace(is_cheap=True, ahead=ahead)
        source = self.source.open_ahead if inputs is None else partial(self._noted, inputs)
        return call_each(context, source, state, function, calls)

    async def _noted(self, inputs: deque[Any], context: Context, state: State) -> Stream:
        """The input, with each element kept until its lane opens, for a function as `on_error`."""
        async with aclosing(context.open_ahead(self.source, state)) as stream:
            async for chunk in stream:
                inputs += chunk.rows
                yield chunk
                del chunk

    def hand_over(self, states: list[State], change: Change) -> State:
        calls = hand_over_calls(self.source, newest_states(states), change)
        return [starting_at(calls), [None] * self._how.cycle_length]

    def needs_of_input(self, needs: Needs) -> Needs:
        return Needs(most_ahead=self._ahead)
