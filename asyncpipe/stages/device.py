"""The copy that `prefetch(device=...)` makes, and what every stage that fills a GPU shares."""

from collections.abc import Callable
from functools import partial
from typing import Any

from asyncpipe.calls.options import Calls
from asyncpipe.calls.runners import Around
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node
from asyncpipe.cuda.consumer import Consumer, Target, choose
from asyncpipe.cuda.delivery import Delivery
from asyncpipe.cuda.leaves import as_tensors
from asyncpipe.stages.mapping import Map


def to_device(source: Node, device: Any, framework: str) -> Node:
    """On the CPU, arrays stay NumPy's unless tensors were asked for."""
    target = choose(device, framework)
    if target is not None:
        return ToDevice(source, target)
    return ToTensors(source) if framework == "torch" else source


class ToTensors(Map):
    kind = "to_tensors"
    transparent = builtin = True

    def __init__(self, source: Node) -> None:
        super().__init__(source, as_tensors, Calls(name=self.kind))


class Delivering(Map):
    """A map whose results are on the GPU `target`, if it has one."""

    def __init__(
        self, source: Node, fn: Any, calls: Calls, target: Target | None, **settings: Any
    ) -> None:
        super().__init__(source, fn, calls, **settings)
        self.target = target
        if target is not None:
            self.declare(device=self)

    def bind(self) -> Consumer | None:
        return None if self.target is None else Consumer(self.target)

    def around(self, context: Context) -> Around:
        consumer: Consumer = context.shared.bound[self]
        return consumer.current

    def delivery(self, context: Context) -> Delivery:
        make = partial(Delivery, context.shared.bound[self], context.shared.budget.limit)
        return context.home.keep((self, Delivery), make)


class ToDevice(Delivering):
    kind = "to_device"
    transparent = builtin = True

    def __init__(self, source: Node, target: Target) -> None:
        # Two at once, so that one is staged while the other crosses the link.
        calls = Calls(concurrency=2, buffer_size=2, name=self.kind)
        super().__init__(_PassAllocator(source), Delivery.send, calls, target)

    def function(self, context: Context) -> Callable[[Any], Any]:
        return self.delivery(context).send

    def run(self, context: Context, state: State) -> Stream:
        return super().run(context.replace(allocate=self.delivery(context).allocator), state)


class _PassAllocator(Node):
    """Has a batch just before the copy stacked straight into pinned memory."""

    kind = "pin"
    inner = transparent = per_request = True

    def __init__(self, source: Node) -> None:
        super().__init__(source)
        self.length = source.length

    def run(self, context: Context, state: State) -> Stream:
        return context.open(self.source, state, allocate=context.allocate)
