"""The elements of a chunk. Stages that only move them use these functions, and make no rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

Indices = np.ndarray[tuple[Any, ...], np.dtype[np.int64]]
Block = Any  # A list of elements, or a `Columnar`.
Path = tuple[Any, ...]  # The keys that lead to a part of an element.


class Stacking(NamedTuple):
    """A collate, in the parts that a `Columnar` needs."""

    allocate: Callable[..., Any]
    of_rows: Callable[[list[Any], Path], Any]  # For what the block cannot stack by itself.
    finish: Callable[[Any, Path], Any] = lambda stacked, path: stacked  # For what it has stacked.


class Columnar:
    """Elements held in arrays, with no Python object for each. It stands for exactly `rows()`.

    The kinds are in `elements/columnar.py`. Only a stage whose needs say so is given one.
    """

    __slots__ = ()

    fields = 1  # How many arrays or lists a batch of it has.
    blocks_thread = False  # Reading it may wait for a disk.
    awaits_rows = False  # It is only a compact way to wait in a buffer, and has no `put`.

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, part: slice) -> Self:
        raise NotImplementedError

    @property
    def form(self) -> object:
        """Equal for the blocks that `concat` and `put` can combine."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        raise NotImplementedError

    @property
    def width(self) -> int:
        """About how many Python objects a row takes."""
        return 1

    def rows(self) -> list[Any]:
        raise NotImplementedError

    def take(self, indices: Indices) -> Self:
        """A new block, which its owner may `put` into."""
        raise NotImplementedError

    def put(self, indices: Indices, block: Self) -> None:
        raise NotImplementedError

    def concat(self, others: Sequence[Self]) -> Self:
        raise NotImplementedError

    @property
    def arrays(self) -> list[Any] | None:
        """If they are all that it holds: arrays whose first axis runs over its elements."""
        return None

    def blank(self, count: int) -> Self:
        """For a block with `arrays`: one of its form whose elements are still to be written."""
        raise NotImplementedError

    def stack(self, how: Stacking, path: Path) -> Any:
        """What the collate makes of `rows()`, in memory of its own."""
        return how.of_rows(self.rows(), path)

    @classmethod
    def in_one_form(cls, blocks: Sequence[Any]) -> list[Block]:
        """For blocks of this class whose forms differ."""
        return [block.rows() for block in blocks]


def rows(block: Block) -> list[Any]:
    """The elements themselves, as a user's function receives them."""
    listed: list[Any] = block if isinstance(block, list) else block.rows()
    return listed


def form_of(block: Block) -> object:
    return None if isinstance(block, list) else (type(block), block.form)


def alike(blocks: Sequence[Block]) -> Sequence[Block]:
    """The same elements in blocks of one form. Lists are the last resort."""
    if len(set(map(form_of, blocks))) == 1:
        return blocks
    if len(set(map(type, blocks))) == 1:
        unified: list[Block] = blocks[0].in_one_form(blocks)
        return unified
    return list(map(rows, blocks))


def take(block: Block, indices: Indices) -> Block:
    if isinstance(block, list):
        return [block[index] for index in indices.tolist()]
    return block.take(indices)


def put(block: Block, indices: Indices, other: Block) -> None:
    """Overwrite some elements of a block that came from `take`, with those of one that is alike."""
    if not isinstance(block, list):
        block.put(indices, other)
        return
    for index, item in zip(indices.tolist(), other, strict=True):
        block[index] = item


def concat(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    first, *others = alike(blocks)
    if not isinstance(first, list):
        return first.concat(others)
    joined = first.copy()
    for block in others:
        joined += block
    return joined


def stack(block: Block, how: Stacking, path: Path = ()) -> Any:
    return how.of_rows(block.copy(), path) if isinstance(block, list) else block.stack(how, path)


def merge(blocks: Sequence[Block], owners: Indices) -> Block:
    """All their elements, each block's in order, with `blocks[owners[i]]` giving the i-th."""
    # A stable sort of small integers is a radix sort.
    small = owners.astype(np.min_scalar_type(len(blocks)))
    return _spread([block for block in blocks if len(block)], np.argsort(small, kind="stable"))


def in_places(parts: list[tuple[Block, Indices]]) -> Block:
    """One block, from several that each come with the ascending places of their elements."""
    if len(parts) == 1:
        return parts[0][0]
    return _spread([items for items, _ in parts], np.concatenate([places for _, places in parts]))


def _spread(blocks: Sequence[Block], places: Indices) -> Block:
    """Their elements, the i-th of all at `places[i]`."""
    sources = np.empty(len(places), np.int64)
    sources[places] = np.arange(len(places))
    return take(concat(blocks), sources)
