"""What the planner makes of `batch` over arrays: each batch is gathered by its indices at once."""

from typing import Any

from asyncpipe.core.chunk import Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.indexed import Indexed
from asyncpipe.core.node import Node
from asyncpipe.core.pace import Pace
from asyncpipe.sources.arrays import FromArrays
from asyncpipe.stages.batch import LIGHT_BYTES, Batch

_MOST_INDICES = 1 << 15


class Gather(Node):
    """The same batches and states as `batch`, whose input is `arrays` in some order."""

    kind = "batch"

    def __init__(self, batch: Batch, arrays: FromArrays) -> None:
        super().__init__(batch.source)
        self._batch, self._arrays, self.traits = batch, arrays, batch.traits

    def run(self, context: Context, state: State) -> Stream:
        gather = self._arrays.gatherer(self._batch.allocator(context))
        return self._batch.collated(context, self._indices, state, gather, self._is_light)

    def _is_light(self, indices: Any) -> bool:
        arrays = self._arrays
        return not arrays.on_disk and len(indices) * arrays.element_bytes < LIGHT_BYTES

    async def _indices(self, context: Context, state: State) -> Stream:
        source, size, pace = self.source, self._batch.size, Pace(context)
        assert isinstance(source, Indexed)
        order, _, element_bytes, _ = await source.index(context)
        position = order.resume(state)
        own = context.meter.child(0, source.name, source.kind)
        meters = [own, *source.meters(own)]
        rest = (order.length - position) % size if self._batch.grouping.drop_remainder else 0
        while position < order.length - rest:
            context.stop.check()
            batches = min(pace.next_size(size * element_bytes), _MOST_INDICES // size + 1)
            indices = order.indices(position, min(batches * size, order.length - rest - position))
            for meter in meters:
                meter.elements += len(indices)
            groups = [indices[start : start + size] for start in range(0, len(indices), size)]
            yield Chunk(groups, order.after(position, size))
            position += len(indices)
