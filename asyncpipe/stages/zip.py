"""`zip`: tuples of one element from each pipeline."""

from functools import partial

from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.cursor import InputCursor
from asyncpipe.core.node import Node, known_lengths
from asyncpipe.core.stopping import Stop
from asyncpipe.core.traits import Needs
from asyncpipe.elements.fields import as_tuples


class Zip(Node):
    kind = "zip"

    def __init__(self, *sources: Node) -> None:
        super().__init__(*sources, inputs=len(sources))
        self.length = min(lengths) if (lengths := known_lengths(sources)) else None

    async def run(self, context: Context, state: State) -> Stream:
        stops = [Stop() for _ in self.inputs]
        cursors = [
            InputCursor(context.replace(stop=stops[slot]), source, state and state[slot], slot)
            for slot, source in enumerate(self.inputs)
        ]

        # No message may be taken and then find no partner: stop() spares the inputs that are less
        # likely to be live, and those whose end is known are asked first.
        def pass_stop_on() -> None:
            if any(stop.requested for stop in stops):
                return
            pairs = zip(self.inputs, cursors, strict=True)
            ranks = [(source.traits.live, cursor.status.may_be_live) for source, cursor in pairs]
            for stop, rank in zip(stops, ranks, strict=True):
                if rank == max(ranks):
                    stop.announce()

        context.on_stop(pass_stop_on)
        slots = range(len(cursors))
        known_first = sorted(slots, key=lambda slot: self.inputs[slot].length is None)
        while True:
            if context.stop.requested:  # The loop may not have been told yet.
                pass_stop_on()
            for slot in known_first if context.status.may_be_live else slots:
                if not await cursors[slot].refill():
                    return
            count = min(cursor.available for cursor in cursors)
            after = partial(_state, [(cursor.at, cursor.offset) for cursor in cursors])
            yield Chunk(as_tuples([cursor.take(count) for cursor in cursors]), after)

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.moved()._replace(held=True, most=needs.most)


def _state(places: list[tuple[After, int]], index: int) -> State:
    return [at(offset + index + 1) for at, offset in places]
