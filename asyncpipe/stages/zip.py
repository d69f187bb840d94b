"""`zip`: tuples of one element from each pipeline."""

import asyncio
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

from asyncpipe.core import blocks, handover
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.cursor import InputCursor
from asyncpipe.core.errors import ArgumentError, PipelineError
from asyncpipe.core.handover import Change
from asyncpipe.core.indexed import Joining, index_of
from asyncpipe.core.locations import digest
from asyncpipe.core.node import ENDLESS, Node, known_lengths
from asyncpipe.core.order import Indices, Order
from asyncpipe.core.stopping import Stop, Stopped
from asyncpipe.core.taking import Index, Part, Releases, combined
from asyncpipe.core.traits import Needs
from asyncpipe.elements.fields import as_tuples

_PARTNER_SECONDS = 1.0  # How long stop() waits for a live input to complete a tuple.
_ENDLESS_ITERATORS = (itertools.count, itertools.cycle, itertools.repeat)


class Zip(Joining):
    kind = "zip"

    def __init__(self, *sources: Node) -> None:
        super().__init__(*sources, inputs=len(sources))
        _refuse_unlike_shuffles(sources)
        self.length = self.measure()
        # By position, a damaged record or a change of ranks cannot shift one input on another.
        self.indexed = self.joins and (self.traits.has_gaps or bool(self.traits.shards))

    def measure(self) -> float | None:
        return min(lengths) if (lengths := known_lengths(self.inputs)) else None

    async def index(self, context: Context) -> Index:
        if self.length == ENDLESS:  # The passes of the inputs never end together, to be cut at.
            context = context.descend(ranks=1)
        parts = [
            Part(await index_of(source, context.descend(sliced=True))) for source in self.inputs
        ]
        orders = [part.index.order for part in parts]
        length = min(each.length for each in orders)

        async def take(positions: Indices) -> Block:
            found: list[Block] = []
            for part in parts:
                found.append(await part.peek(positions))
                positions = positions[: len(found[-1]) or 1]
            for part in parts:
                part.drop(len(positions))
            is_whole = all(map(len, found))
            return as_tuples([items[: len(positions)] for items in found]) if is_whole else []

        async def expect(positions: Indices) -> Releases:
            return [release for part in parts for release in await part.expect(positions)]

        order = Order(
            length,
            digest(*(each.tag for each in orders)),
            blocks=next((each.blocks for each in orders if each.blocks), None),
            settles=(lambda count: length) if any(each.settles for each in orders) else None,
        )
        return combined(order, take, expect, [part.index for part in parts])

    def hand_over_stream(self, states: list[State], change: Change) -> State:
        if change.ranks_differ(self):
            raise handover.refusal("the inputs of zip would no longer be in step. Shard after it")
        pairs = zip(self.inputs, states[0], strict=True)
        return [handover.convert(source, [state], change) for source, state in pairs]

    async def stream(self, context: Context, state: State) -> Stream:
        stops = [Stop() for _ in self.inputs]
        cursors = [
            InputCursor(context.replace(stop=stops[slot]), source, state and state[slot], slot)
            for slot, source in enumerate(self.inputs)
        ]

        # No message should be taken and then find no partner. So the inputs whose end is known are
        # asked first, and those that give only on demand last.
        def turn(slot: int) -> tuple[bool, bool]:
            return self.inputs[slot].length is None, self.inputs[slot].traits.on_demand

        slots = range(len(cursors))
        in_turn = sorted(slots, key=turn)
        partners: list[Stop] = []  # Of live inputs that go on after stop().

        def pass_stop_on() -> None:
            """It spares the inputs that are less likely to be live, or that cannot be ahead."""
            if any(stop.requested for stop in stops):
                return
            pairs = zip(self.inputs, cursors, strict=True)
            ranks = [(source.traits.live, cursor.status.may_be_live) for source, cursor in pairs]
            first, *others = [slot for slot in in_turn if ranks[slot] == max(ranks)]
            stops[first].announce()
            for slot in others:
                if self.inputs[slot].traits.on_demand and any(ranks[slot]):
                    partners.append(stops[slot])
                else:
                    stops[slot].announce()
            if partners:
                context.spawn(end_the_wait())

        async def end_the_wait() -> None:
            """Once a partner has not come for a whole period."""
            before = None
            while before != (now := (context.meter.elements, is_waiting)) or not is_waiting:
                before = now
                await asyncio.sleep(_PARTNER_SECONDS)
            for stop in partners:
                stop.announce()

        context.on_stop(pass_stop_on)
        is_waiting = True
        try:
            while True:
                if context.stop.requested:  # The loop may not have been told yet.
                    pass_stop_on()
                is_waiting = True
                for slot in in_turn if context.status.may_be_live else slots:
                    if not await cursors[slot].refill():
                        return
                is_waiting = False
                count = min(cursor.available for cursor in cursors)
                after = partial(_state, [(cursor.at, cursor.offset) for cursor in cursors])
                yield Chunk(as_tuples([cursor.take(count) for cursor in cursors]), after)
        except Stopped:
            unpaired = [
                element
                for source, cursor in zip(self.inputs, cursors, strict=True)
                if cursor.available and _can_lose(source)
                for element in blocks.rows(cursor.take(cursor.available))
            ]
            if unpaired:  # Raised at the very end, once the later stages have given what they hold.
                context.shared.run_scope.defer(partial(_report, unpaired))
            raise

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.moved()._replace(held=True, most=needs.most)


def _can_lose(node: Node) -> bool:
    """Whether what it has given is gone. What `on_done` was not called for will come again."""
    if node.kind == "on_done" or not node.traits.live:
        return False
    if node.inputs:
        return any(map(_can_lose, node.inputs))
    return not any(isinstance(each, _ENDLESS_ITERATORS) for each in node.content)


def _report(unpaired: list[Any]) -> None:
    error = PipelineError(
        f"zip had taken {len(unpaired)} live element(s) that found no partner before stop() gave "
        "up waiting. All else has been delivered, and they are in this error's `unpaired`. With "
        "on_done, a broker can send them again instead"
    )
    vars(error)["unpaired"] = unpaired
    raise error


def _refuse_unlike_shuffles(sources: Sequence[Node]) -> None:
    """Equal seeds keep arrays in step, but each set of files has blocks of its own."""
    shuffles = [n for source in sources for n in source.walk() if n.kind == "shuffle" and n.indexed]
    for one, other in itertools.combinations(shuffles, 2):
        is_like = one is not other and one.settings["seed"] == other.settings["seed"] is not None
        if is_like and (one.traits.in_blocks or other.traits.in_blocks):
            raise ArgumentError(
                "the same seed does not shuffle different files alike: write zip(a, b).shuffle() "
                "to keep them in step, or give the shuffles different seeds"
            )


def _state(places: list[tuple[After, int]], index: int) -> State:
    return [at(offset + index + 1) for at, offset in places]
