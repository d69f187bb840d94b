"""`map(batch_size=)` in a service."""

from contextlib import aclosing

from asyncpipe.calls.around import around_calls
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.serving.isolation import own_rows
from asyncpipe.stages.map import Map


class ListMap(Map):
    """One call serves several requests, so its results may be views of one array."""

    def __init__(self, node: Map) -> None:
        self.__dict__ = node.__dict__.copy()

    async def run(self, context: Context, state: State) -> Stream:
        around = around_calls(context, self.traits.device)
        async with aclosing(super().run(context, state)) as chunks:
            async for chunk in chunks:
                with around():
                    chunk = chunk._replace(items=own_rows(chunk.rows))
                yield chunk
                del chunk
