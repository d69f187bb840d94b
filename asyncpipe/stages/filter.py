"""`filter`: the elements for which a function is true."""

from asyncpipe.calls.node import Calling
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context


class Filter(Calling):
    kind = "filter"
    one_for_one = False

    def run(self, context: Context, state: State) -> Stream:
        return self.call_each(context, state, self.fn, is_filter=True)
