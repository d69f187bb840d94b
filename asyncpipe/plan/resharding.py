"""Resuming on another number of ranks.

Level ranks have together consumed a prefix of the sequence that `shard` deals out, so the new
ranks deal out the rest.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from asyncpipe.core.chunk import State
from asyncpipe.core.errors import StateError
from asyncpipe.core.node import Node
from asyncpipe.stages.sharding import Shard

Saved = Mapping[str, Any]

_ONE_TO_ONE = ("map", "random_map", "fetch", "batch", "padded_batch", "groups")


def earlier_ranks(node: Node, states: Sequence[Saved]) -> list[Saved] | None:
    """The states by rank, if they are all the ranks of this pipeline under another shard count."""
    shards = [each for each in node.walk() if isinstance(each, Shard)]
    if not shards:
        return None
    stages, shard = node.signature(), shards[-1]
    ranks = []
    for rank in range(len(states)):
        then = Shard(shard.source, len(states), rank, shard.remainder).describe()
        expected = [then if line == shard.describe() else line for line in stages]
        ranks += [state for state in states if state["stages"] == expected][:1]
    return ranks if len(ranks) == len(states) else None


def redeal(node: Node, ranks: list[Saved]) -> tuple[int, State]:
    """How many elements the earlier ranks consumed, and the position to start a new rank from."""
    wrappers, shard = _down_to(node, Shard)
    _down_to(shard.source, None)
    if len({(rank["epoch"], rank["dealt"]) for rank in ranks}) > 1:
        raise _refusal("the states are not all from the same epoch of the same job")
    positions = [rank["position"] for rank in ranks]
    for _ in range(wrappers):
        positions = [position and position[1] for position in positions]
    counts = [position[0 if shard.indexed else 2] if position else 0 for position in positions]
    dealt = ranks[0]["dealt"] + sum(counts)
    furthest = max((p for p in positions if p), key=lambda position: position[0], default=None)
    level = counts == sorted(counts, reverse=True) and counts[0] - counts[-1] <= 1
    if not level or (furthest and not shard.indexed and furthest[0] > dealt):
        raise _refusal(f"the ranks were not level: they had received {counts} elements")
    if furthest is None:
        return dealt, None
    position = [0, furthest[1]] if shard.indexed else [furthest[0], furthest[1], 0]
    for _ in range(wrappers):
        position = [0, position, 0]
    return dealt if shard.indexed else furthest[0], position


def _down_to(node: Node, kind: type[Shard] | None) -> tuple[int, Any]:
    """Descend to a shard, or to an indexed stage; and count the maps, which wrap the state."""
    wrappers = 0
    while not (isinstance(node, kind) if kind else node.indexed):
        if node.replays or not (node.transparent or node.kind in _ONE_TO_ONE):
            raise _refusal(
                "that needs an indexed source, with only map, random_map, batch and prefetch "
                f"around shard, and this pipeline has {node.name}"
            )
        wrappers += not (node.transparent or node.kind == "groups")
        node = node.source
    return wrappers, node


def _refusal(reason: str) -> StateError:
    return StateError(
        f"cannot resume on another number of ranks: {reason}. Resume on as many ranks as before, "
        "or start the next epoch with iterate(epoch=...)"
    )
