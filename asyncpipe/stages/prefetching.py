"""Stages that change nothing but when the work is done, or how it is shown."""

import importlib
import math
from typing import Any

from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node
from asyncpipe.core.threads import off_loop

_ENOUGH_BYTES = 256 << 20


class Prefetch(Node):
    kind = "prefetch"
    transparent = per_request = True

    def __init__(self, source: Node, size: int | None) -> None:
        super().__init__(source)
        self._size = size
        self.length = source.length
        self.declare(on_demand=False)

    async def run(self, context: Context, state: State) -> Stream:
        stream = context.open(self.source, state)
        if context.shared.serving:  # Requests that wait here could no longer join a batch.
            async for chunk in stream:
                yield chunk
            return
        buffer = Buffer(context, stream, self._size, enough_bytes=_ENOUGH_BYTES)
        # One chunk at a time, so that what the consumer holds is not a second buffer.
        while (ready := await buffer.get(everything=False)) is not None:
            yield ready
            del ready


class Gathered(Node):
    """Merges the chunks that arrive while the next stage is busy, to spare it a hop for each."""

    kind = "gather"
    inner = True

    async def run(self, context: Context, state: State) -> Stream:
        buffer = Buffer(context, context.open(self.source, state))
        while (chunk := await buffer.get()) is not None:
            yield chunk
            del chunk


class Progress(Node):
    kind = "progress"
    transparent = per_request = True

    def __init__(self, source: Node, options: dict[str, Any]) -> None:
        super().__init__(source)
        self._options = options
        self.length, self.bounded = source.length, source.bounded

    async def run(self, context: Context, state: State) -> Stream:
        known = state is None and not context.lineage.dealt and math.isfinite(self.length or 0)
        tqdm = (await off_loop(importlib.import_module, "tqdm.auto")).tqdm
        with tqdm(**{"total": self.length if known else None, **self._options}) as bar:
            async for chunk in context.open(self.source, state, allocate=context.allocate):
                bar.update(len(chunk.items))
                yield chunk
                del chunk
