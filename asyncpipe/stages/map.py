"""`map`: a function applied to each element, wherever and however concurrently it was asked."""

from asyncpipe.calls.node import Calling
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.traits import Needs


class Map(Calling):
    kind = "map"
    takes_batches = True

    def run(self, context: Context, state: State) -> Stream:
        return self.call_each(context, state, self.fn)

    def needs_of_input(self, needs: Needs) -> Needs:
        return super().needs_of_input(needs)._replace(last=needs.last and self.calls.ordered)
