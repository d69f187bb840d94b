"""`sample`: elements of an indexed source, drawn by weight and with replacement."""

import copy
import hashlib
from typing import Any

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.indexed import Reordering, index_of, require_index
from asyncpipe.core.node import Node
from asyncpipe.core.order import Indices, Order
from asyncpipe.core.randomness import derive, draws_at, fractions
from asyncpipe.core.taking import Index
from asyncpipe.core.threads import off_loop
from asyncpipe.core.traits import Needs
from asyncpipe.index.shuffling import WINDOW_BYTES, shuffled


class Sample(Reordering):
    kind = "sample"

    def __init__(self, source: Node, weights: Any, count: int, seed: int | None) -> None:
        require_index("sample()", source)
        self._bounds = _summed(weights)
        digest = hashlib.blake2b(self._bounds.data, digest_size=8).hexdigest()
        super().__init__(source, weights=digest, count=count)
        self._count = self.length = count
        if source.length is not None:
            self._check_length(int(source.length))
        self.declare_random(seed)
        self.declare(reshuffled=True)

    def _check_length(self, length: int) -> None:
        if length != len(self._bounds):
            raise ArgumentError(
                f"sample needs a weight for each of the {length:,} elements, "
                f"not {len(self._bounds):,}"
            )

    async def index(self, context: Context) -> Index:
        index = await index_of(self.source, context.descend(ranks=1, sliced=False))
        source, key = index.order, context.random_key(self)
        self._check_length(source.length)

        def drawn(positions: Indices) -> Indices:
            points = fractions(draws_at(key, positions.astype(np.uint64))) * self._bounds[-1]
            found: Indices = self._bounds[:-1].searchsorted(points, "right")
            return found

        if source.blocks is None:
            return index._replace(order=source.through(self._count, drawn))

        # Over files the same draws are put in order, and then shuffled by blocks.
        def in_order() -> Order:
            assert source.blocks is not None
            chosen, whole = np.sort(drawn(np.arange(self._count))), source.blocks(source.length)
            order = source.through(self._count, chosen.__getitem__)
            return order.with_blocks(whole.moved(chosen.searchsorted(whole.edges), self._count))

        async def take_copies(indices: Indices) -> Block:
            """Each is a record of its own, as if it had been read again."""
            items = await index.take(indices)
            return await off_loop(lambda: list(map(copy.deepcopy, blocks.rows(items))))

        order = await off_loop(in_order)
        order = await shuffled(context, order, derive(key, "order"), WINDOW_BYTES, None)
        return index._replace(order=order, take=take_copies)

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.moved()._replace(held=True)


def _summed(weights: Any) -> np.ndarray[Any, np.dtype[np.float64]]:
    try:
        values = np.asarray(weights, np.float64)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.ndim != 1 or not (np.all(values >= 0) and 0 < values.sum() < np.inf):
        raise ArgumentError(
            "weights must be a list or array with a finite number from 0 up for each element, "
            "and not all 0"
        )
    return np.cumsum(values)
