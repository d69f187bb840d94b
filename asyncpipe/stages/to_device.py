"""The copy that `prefetch(device=...)` makes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from asyncpipe.calls.function import Function
from asyncpipe.calls.options import Calls
from asyncpipe.calls.stream import call_each
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context, Shared
from asyncpipe.core.node import Node, Passing
from asyncpipe.core.traits import Needs
from asyncpipe.cuda.consumer import Consumer, Target, choose
from asyncpipe.cuda.delivery import Delivery
from asyncpipe.cuda.leaves import as_tensors


def to_device(source: Node, device: Any, framework: str) -> Node:
    """On the CPU, arrays stay NumPy's unless tensors were asked for."""
    target = choose(device, framework)
    if target is not None:
        return ToDevice(source, target)
    return ToTensors(source) if framework == "torch" else source


def bind_device(shared: Shared, target: Target) -> None:
    if target not in shared.devices:
        shared.devices[target] = Consumer(target)


def delivery_to(context: Context, target: Target, stage: Calls) -> Delivery:
    make = partial(Delivery, context.shared.devices[target], context.shared.budget.limit)
    return context.run_scope.keep((stage.tuning, Delivery), make)


class ToTensors(Passing):
    kind = "to_tensors"
    splits = True

    def __init__(self, source: Node) -> None:
        super().__init__(source)
        self.calls = Calls()

    def run(self, context: Context, state: State) -> Stream:
        return self._convert(context, state, as_tensors)

    def _convert(self, context: Context, state: State, fn: Callable[[Any], Any]) -> Stream:
        device = self.source.traits.device
        function = Function(fn, is_ours=True, is_cheap=True, bare=True, device=device)
        return call_each(context, self.source.open_ahead, state, function, self.calls)

    def needs_of_input(self, needs: Needs) -> Needs:
        return Needs(most_ahead=needs.most_ahead, most=needs.most, last=needs.last)


class ToDevice(ToTensors):
    kind = "to_device"

    def __init__(self, source: Node, target: Target) -> None:
        super().__init__(source)
        self._target, self.content = target, (target.framework,)
        # Two at once, so that one is staged while the other crosses the link.
        self.calls = Calls(concurrency=2, buffer_size=2)
        self.declare_buffer()
        self.declare(device=target)

    def bind(self, shared: Shared) -> None:
        bind_device(shared, self._target)

    def run(self, context: Context, state: State) -> Stream:
        return self._convert(context, state, self._delivery(context).send)

    def _delivery(self, context: Context) -> Delivery:
        return delivery_to(context, self._target, self.calls)

    def _allocator(self, context: Context) -> Callable[..., Any]:
        return self._delivery(context).allocator

    def needs_of_input(self, needs: Needs) -> Needs:
        """A batch just before the copy is stacked straight into pinned memory."""
        return super().needs_of_input(needs)._replace(allocator=self._allocator)
