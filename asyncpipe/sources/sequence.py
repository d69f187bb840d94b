"""`from_iterable` over a sequence."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import getitem
from typing import Any

import numpy as np

from asyncpipe.calls.around import around_calls
from asyncpipe.calls.iterators import Lookups
from asyncpipe.core.context import Context
from asyncpipe.core.indexed import Index, Indexed, Indices, Order, at_once
from asyncpipe.core.randomness import Seed
from asyncpipe.core.threads import off_loop
from asyncpipe.elements.reuse import WATCHED_CALLS
from asyncpipe.sources.samplers import EpochForwarder

_FEW = 256  # For no more, looking for a slice would cost what it saves.


class FromSequence(Indexed):
    kind = "from_iterable"

    def __init__(self, data: Sequence[Any], read_ahead: bool | None) -> None:
        super().__init__()
        self._data, self.content, self.length = data, (data,), len(data)
        # Any other __getitem__ is the user's code, and may read files.
        self._is_plain = type(data) in (list, tuple, range, str, bytes, np.ndarray)
        self._epochs = EpochForwarder(data)
        if self._epochs.targets:
            self.seed = Seed(0)  # Counts the passes of all pipelines that are built on this one.
        self.declare(on_demand=read_ahead is False, makes_calls=not self._is_plain)

    def in_memory(self) -> tuple[int, Callable[[int], Any]] | None:
        data = self._data
        return (len(data), data.__getitem__) if type(data) in (list, tuple, np.ndarray) else None

    async def index(self, context: Context) -> Index:
        data = self._data
        if self._epochs.targets:
            await off_loop(self._epochs.forward, context.lineage)
        order = Order(len(data), tag=len(data))
        if self._is_plain:
            return Index(order, at_once(partial(_elements, data)))
        thread, look_up = Lookups(context, around_calls(context)), partial(getitem, data)
        return Index(
            order, lambda at: thread.first_few(look_up, at.tolist()), least=WATCHED_CALLS + 1
        )


def _elements(data: Sequence[Any], indices: Indices) -> list[Any]:
    if type(data) is list and len(indices) > _FEW and (np.diff(indices) == 1).all():
        found = data[indices[0] : indices[-1] + 1]
        if len(found) == len(indices):  # A list that has shrunk is left to raise below.
            return found
    return [data[index] for index in indices.tolist()]
