"""`filter`: the elements for which a function is true."""

from asyncpipe.calls.node import Calling
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context


class Filter(Calling):
    kind = "filter"
    takes_batches = True
    one_for_one = False  # So its length is unknown.

    def run(self, context: Context, state: State) -> Stream:
        # The stream of calls runs `fn` as `map`'s options say, and keeps the position.
        return self.call_each(context, state, self.fn, is_filter=True)
