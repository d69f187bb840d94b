"""`map`: a function applied to each element, wherever and however concurrently it was asked."""

from collections.abc import Callable
from typing import Any

from asyncpipe.calls.node import Calling
from asyncpipe.calls.options import Calls
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node
from asyncpipe.core.traits import Needs


class Map(Calling):
    kind = "map"
    takes_batches = takes_seed = True

    def __init__(self, source: Node, fn: Callable[..., Any], calls: Calls) -> None:
        super().__init__(source, fn, calls)
        if calls.seed is not None:
            self.declare_random(calls.seed)

    def run(self, context: Context, state: State) -> Stream:
        if self.seed is None:
            return self.call_each(context, state, self.fn)
        from asyncpipe.calls.processes.seeding import Seeded  # Late, since it loads numpy.random.

        return self.call_each(context, state, self.fn, Seeded, key=context.random_key(self))

    def needs_of_input(self, needs: Needs) -> Needs:
        return super().needs_of_input(needs)._replace(last=needs.last and self.calls.ordered)
