"""The elements of a chunk. Stages that only move them use these functions, and make no rows."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

# A list, or an object with `len`, slicing, and the methods `take`, `concat` and `rows`.
Block = Any


def rows(block: Block) -> list[Any]:
    """The elements themselves, as a user's function receives them."""
    listed: list[Any] = block if isinstance(block, list) else block.rows()
    return listed


def take(block: Block, indices: Sequence[int]) -> Block:
    return [block[index] for index in indices] if isinstance(block, list) else block.take(indices)


def concat(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    if len(set(map(type, blocks))) == 1 and not isinstance(blocks[0], list):
        return blocks[0].concat(blocks[1:])
    joined: list[Any] = []
    for block in blocks:
        joined += rows(block)
    return joined


def places_of(blocks: Sequence[Block]) -> list[list[int]]:
    """Where the elements of each block stand in their `concat`."""
    return [list(range(*ends)) for ends in pairwise(accumulate(map(len, blocks), initial=0))]
