"""What a shuffle buffer holds: elements in numbered slots, as a list or as columns."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.threads import off_loop_if

if TYPE_CHECKING:
    from asyncpipe.core.blocks import Indices

T = TypeVar("T")

_BYTES_ON_THE_LOOP = 1 << 20


class Slots:
    """`count` of `size` slots are in use. A resumed run starts with some that hold nothing real."""

    def __init__(self, size: int, count: int) -> None:
        self.count = count
        self._size = size
        self._items: Block = []  # As columns, it has room for more than `count`.

    @property
    def element_bytes(self) -> int:
        return weigh_all(self._items) // (len(self._items) or 1)

    async def prepare(self, block: Block) -> Block:
        """Make room for the block, and give it in the form that the slots have."""
        items, room = self._items, min(self._size, self.count + len(block))
        if not len(items) and isinstance(block, list):
            self._items = [None] * self.count
        elif not isinstance(items, list) or not items:
            is_alike = blocks.form_of(items) == blocks.form_of(block)
            if is_alike and room <= len(items):
                return block
            is_large = weigh_all(block) * room > _BYTES_ON_THE_LOOP * len(block)
            return await off_loop_if(is_large, self._adapt, block, room)
        return blocks.rows(block)

    def _adapt(self, block: Block, room: int) -> Block:
        items = self._items if len(self._items) else block.take(np.zeros(1, np.int64))
        items, block = blocks.alike([items, block])
        if isinstance(items, list):
            del items[self.count :]
        elif len(items) < room or not len(self._items):
            capacity = self._size
            while capacity // 2 >= room:
                capacity //= 2
            # The spare slots repeat an element, so that every slot holds a valid one.
            items = items.take(np.arange(capacity).clip(max=len(items) - 1))
        self._items = items
        return block

    def append(self, block: Block) -> None:
        if isinstance(block, list):
            self._items += block
        else:
            self._items.put(np.arange(self.count, self.count + len(block)), block)
        self.count += len(block)

    def exchange(self, slots: Indices, block: Block) -> Block:
        """One after another, each element takes its slot, and what was there comes out."""
        items = self._items
        if isinstance(items, list):
            out: Any = []
            for slot, item in zip(slots.tolist(), block, strict=True):
                out.append(items[slot])
                items[slot] = item
            return out
        out = items.take(slots)
        items.put(slots, block)
        # Where a slot was drawn again, the element before comes out, and the last one stays.
        earlier, later, is_last = _repeats(slots)
        if len(later):
            out.put(later, block.take(earlier))
            items.put(slots[later[is_last]], block.take(later[is_last]))
        return out

    def remove(self, slots: Indices) -> Block:
        """For the end, when no element will take their place."""
        out = blocks.take(self._items, slots)
        if isinstance(out, list):
            blocks.put(self._items, slots, [None] * len(out))
        return out


async def where_best(block: Block, move: Callable[[], T]) -> T:
    """Large arrays are moved on a thread, which frees the loop for the stages around."""
    is_large = not isinstance(block, list) and block.arrays and block.nbytes > _BYTES_ON_THE_LOOP
    return await off_loop_if(is_large, move)


def _repeats(slots: Indices) -> tuple[Indices, Indices, Any]:
    """The pairs of successive draws of one slot, and whether each pair is that slot's last."""
    bits = len(slots).bit_length()
    keys = np.sort(slots << bits | np.arange(len(slots)))  # Much quicker than a stable argsort.
    ordered = keys >> bits
    goes_on = np.append(ordered[1:] == ordered[:-1], False)
    pairs, mask = np.flatnonzero(goes_on), (1 << bits) - 1
    return keys[pairs] & mask, keys[pairs + 1] & mask, ~goes_on[pairs + 1]
