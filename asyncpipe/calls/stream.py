"""The one stream of calls, behind `map`, `filter`, `fetch`, collating and the making of lanes."""

from asyncpipe.calls.function import Function
from asyncpipe.calls.on_demand import OnDemand
from asyncpipe.calls.options import Calls
from asyncpipe.calls.working_ahead import working_ahead
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context, Input


def call_each(
    context: Context, source: Input, state: State, function: Function, calls: Calls
) -> Stream:
    """The results for the elements of `source`. Raises `Stopped` as that does."""
    holds_none = calls.ordered and not (calls.served or calls.batch_size or calls.buffer_size)
    if context.status.on_demand and holds_none and not (function.fusion or context.lineage.split):
        return OnDemand(context, source, state, function, calls).chunks()
    return working_ahead(context, source, state, function, calls)
