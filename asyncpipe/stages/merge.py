"""`merge`: the elements of several pipelines, as they arrive."""

from collections import deque

from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import NO_STATE, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node, known_lengths
from asyncpipe.core.scope import Signal
from asyncpipe.core.stopping import Status, Stopped
from asyncpipe.core.traits import Needs


class Merge(Node):
    kind = "merge"

    def __init__(self, *sources: Node) -> None:
        super().__init__(*sources, inputs=len(sources))
        self.length = self.measure()
        reason = "merge gives elements in the order in which they arrive"
        self.declare(unordered=reason, unresumable=f"{reason}; mix and concatenate can be resumed")

    def measure(self) -> float | None:
        return sum(lengths) if (lengths := known_lengths(self.inputs)) else None

    async def run(self, context: Context, state: State) -> Stream:
        arrived, has_stopped = Signal(), False
        inputs = deque(_buffered(context, *each, arrived) for each in enumerate(self.inputs))
        while inputs:
            for buffer in inputs:
                if not buffer.ready:
                    buffer.ask()
            if (ready := next((buffer for buffer in inputs if buffer.ready), None)) is None:
                await arrived.wait()
                continue
            inputs.remove(ready)
            try:
                chunk = ready.take(everything=False)
            except Stopped:  # The others still have what they took to give.
                chunk, has_stopped = None, True
            if chunk is not None:
                inputs.append(ready)  # Last in line, so that a busy input starves no other.
                yield Chunk(chunk.items, NO_STATE)
            del chunk
        if has_stopped:
            raise Stopped

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.merged()._replace(held=True)


def _buffered(context: Context, slot: int, source: Node, arrived: Signal) -> Buffer:
    """An input that may be live is read only when asked, whatever the others are."""
    own = context.replace(status=Status(consumer=context.status))
    own.status.on_demand = source.traits.on_demand
    return Buffer(own, own.open_ahead(source, None, slot), arrived=arrived, optional=True)
