"""`from_iterable` over anything but a sequence. It resumes by reading from the start."""

from collections.abc import AsyncIterable
from contextlib import suppress
from typing import Any

from asyncpipe.calls.iterables import count_elements, read_iterable, traits_of
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import PipelineError
from asyncpipe.core.node import Node, Plan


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
        lists = read_iterable(context, self, self._source, state or 0, singly=singly)
        return count_elements(context, lists, state or 0, live=self.traits.live)
