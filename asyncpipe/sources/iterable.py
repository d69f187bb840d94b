"""`from_iterable` over anything but a sequence. It resumes by reading from the start."""

import inspect
from collections.abc import AsyncIterable, Iterable, Iterator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from asyncpipe.calls.iterables import count_elements, read_iterable, traits_of
from asyncpipe.calls.iterators import is_container
from asyncpipe.core.chunk import After, State, Stream
from asyncpipe.core.context import Context, Lineage
from asyncpipe.core.errors import PipelineError
from asyncpipe.core.history import NO_HISTORY, History, noted, without_note
from asyncpipe.core.node import Node, Plan
from asyncpipe.core.randomness import Seed
from asyncpipe.sources.samplers import COMPARED, EpochForwarder, Opening, refuse_unshared_order


class FromIterable(Node):
    """`source` is an iterable, sync or async, or a function that makes one for each pass."""

    kind = "from_iterable"
    starts_fusion = True

    def __init__(self, source: Any, read_ahead: bool | None, *, live: bool = False) -> None:
        super().__init__()
        self._source, self.content, self.traits = source, (source,), traits_of(source)
        self._passes: list[None] = []
        if live:
            self.declare(live=True, unresumable="a live source has no position to return to")
        elif hasattr(source, "__len__") and not isinstance(source, Plan | type):
            with suppress(TypeError):  # A DataLoader has __len__ even where it has no length.
                self.length = len(source)
        self._epochs = EpochForwarder(None if live else source)
        if self._epochs.targets:
            self.seed = Seed(0)  # Counts the passes of all pipelines that are built on this one.
        # An object such as a sampler or a dataset, as opposed to a function or a container.
        is_object = isinstance(source, Iterable) and not isinstance(source, type | AsyncIterable)
        self._is_generator = inspect.isgeneratorfunction(source)
        is_object = is_object and not (live or is_container(source))
        self._is_async_generator = inspect.isasyncgenfunction(source) and not live
        self._is_compared = is_object or self._is_generator or self._is_async_generator
        self._chooses = read_ahead is None
        if read_ahead is None:
            self.singly = live and isinstance(source, AsyncIterable)
        else:
            self.singly = not read_ahead
            self.declare(on_demand=self.singly, may_be_live=self.traits.may_be_live or self.singly)

    def run(self, context: Context, state: State) -> Stream:
        if self.traits.live and self._passes:
            raise PipelineError(
                "this source is a one-shot iterator, and an earlier pass has used it. For several "
                "passes, give from_iterable a list, or the generator function without calling it"
            )
        self._passes[:] = [None]
        singly = self.singly and not (self._chooses and self.needs.buffered)
        count, history = without_note(state)
        # A checkpoint of version 1 has no digest, and its pass was not told the epoch.
        is_version_1 = bool(count) and history == NO_HISTORY
        if self._is_compared and not is_version_1:
            return self._compared(context, count or 0, history.endings, singly)
        if not self._is_compared:
            self._epochs.forward(context.lineage)
        return self._read(context, self._source, count or 0, singly)

    def _read(self, context: Context, source: Any, skip: int, singly: bool) -> Stream:
        lists = read_iterable(context, self, source, skip, singly=singly)
        return count_elements(context, lists, skip, live=self.traits.live)

    async def _compared(self, context: Context, skip: int, digest: int, singly: bool) -> Stream:
        opening = Opening(self._source, skip, digest)
        source: Any = partial(self._open, context.lineage, opening)
        if self._is_async_generator:
            source = opening.watch_async(self._source())
        stream = self._read(context, source, skip, singly)
        async with aclosing(stream):
            async for chunk in stream:
                yield chunk._replace(after=partial(_with_digest, opening.digests, chunk.after))
                del chunk

    def _open(self, lineage: Lineage, opening: Opening) -> Iterator[Any]:
        """On the iterator's thread, since all of this runs the user's code."""
        if self._is_generator:
            return opening.watch(self._source())
        self._epochs.forward(lineage)
        if lineage.before_shard:
            refuse_unshared_order(self._source)
        return opening.watch(iter(self._source))


def _with_digest(digests: list[int], after: After, index: int) -> State:
    count = after(index)
    return noted(count, History(endings=digests[min(count, COMPARED)]))
