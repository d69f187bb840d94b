"""`shard`, and the rule that comes with it: all ranks must see the same sequence before it."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError, PipelineError
from asyncpipe.core.indexed import Indexed, View
from asyncpipe.core.node import ENDLESS, Node
from asyncpipe.core.spans import Span, spans

if TYPE_CHECKING:
    from asyncpipe.core.indexed import Indices


def refuse_disagreement(node: Node) -> None:
    if reason := node.traits.disagreement:
        raise ArgumentError(
            f"before shard() every rank must see the same elements in the same order, but {reason}"
        )


def needs_epoch(stage: str) -> ArgumentError:
    return ArgumentError(
        f"{stage} comes before shard() and changes with the epoch, so all ranks must agree on the "
        "epoch. Number the passes with pipeline.iterate(epoch=n) or with repeat(), or keep one "
        "order with shuffle(reshuffle=False)"
    )


class Shard(Indexed):
    """As a stream, its state is `[inputs read, upstream's state there, elements given]`."""

    kind = "shard"

    def __init__(self, source: Node, num_shards: int, index: int, remainder: str) -> None:
        refuse_disagreement(source)
        super().__init__(source, num_shards=num_shards, index=index, remainder=remainder)
        self.num_shards, self.index, self.remainder = num_shards, index, remainder
        self.flushes = self.traits.batched or (remainder == "pad" and not self.indexed)
        traits = self.traits
        self.declare(
            shards=(*traits.shards, (num_shards, index)),
            needs_epoch=traits.needs_epoch or traits.varies,
        )
        length = source.length
        self.length = length if length is None or length == ENDLESS else self._share(int(length))

    def _share(self, total: int) -> int:
        rounded_up = {"drop": 0, "keep": self.num_shards - 1 - self.index}
        return (total + rounded_up.get(self.remainder, self.num_shards - 1)) // self.num_shards

    def _upstream(self, context: Context) -> Context:
        lineage = context.lineage
        epoch = lineage.epoch if lineage.numbered else 0
        return context.descend(epoch=epoch, before_shard=True, dealt=0)

    def _check_enough(self, total: int, context: Context) -> None:
        """Fail on every rank at once, where some would otherwise wait for the others forever."""
        endless = self.remainder == "keep" and context.lineage.rounds == ENDLESS
        if 0 < total < self.num_shards and (self.remainder == "drop" or endless):
            raise PipelineError(
                f"there are {self.num_shards} shards but only {total} elements, so some ranks "
                "would get nothing. Shard the records rather than the files, or use remainder='pad'"
            )

    async def view(self, context: Context) -> View:
        view, dealt = await self.source_view(self._upstream(context)), context.lineage.dealt
        self._check_enough(view.length, context)

        def own(positions: Indices) -> Indices:
            places = positions * self.num_shards + (dealt + self.index)
            return places % view.length if self.remainder == "pad" else places

        return view.through(self._share(max(0, view.length - dealt)), own)

    async def stream(self, context: Context, state: State) -> Stream:
        read, upstream, given = state or (0, None, 0)
        ranks, dealt = self.num_shards, context.lineage.dealt
        # With equal counts an element is held until its round, one for each rank, is complete.
        lag = 0 if self.remainder == "keep" else ranks - 1 - self.index
        held: list[Any] = []  # The end of the input so far, from the start of its last round.
        span: Span | None = None
        async for span in spans(
            self._upstream(context).open(self.source, upstream), read, upstream
        ):
            items, start = held + span.items, span.start - len(held)
            first = (dealt + self.index - start) % ranks
            own = items[first : max(0, len(items) - lag) : ranks]
            due = start + first + lag + 1
            if own and due <= span.start:  # Given with the previous span.
                own, due = own[1:], due + ranks
            if self.remainder != "keep":
                held = items[len(items) - (span.stop - dealt) % ranks :]
            if own:
                yield Chunk(own, partial(_state, span.at, due, ranks, given))
                given += len(own)
        if span is not None and not context.stop.requested:
            self._check_enough(span.stop, context)
        if span is not None and held and self.remainder == "pad":
            yield Chunk(
                [held[self.index % len(held)]], partial(_state, span.at, span.stop, 0, given)
            )


def _state(at: After, first: int, step: int, given: int, index: int) -> State:
    read = first + index * step
    return [read, at(read), given + index + 1]
