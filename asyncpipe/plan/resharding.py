"""Resuming on another number of ranks. Each stage answers for its own state, in `reshard`."""

from collections.abc import Mapping, Sequence
from typing import Any

from asyncpipe.core.chunk import State
from asyncpipe.core.node import Node
from asyncpipe.core.ranks import cannot_reshard
from asyncpipe.stages.shard import Shard

Saved = Mapping[str, Any]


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
    stage, is_before_shard = node, False
    while not (is_before_shard and stage.indexed):
        if not stage.reshards or (is_before_shard and isinstance(stage, Shard)):
            raise cannot_reshard(
                "that needs an indexed source, with only map, random_map, batch and prefetch "
                f"around shard, and this pipeline has {stage.name}"
            )
        is_before_shard, stage = is_before_shard or isinstance(stage, Shard), stage.source
    if len({(rank["epoch"], rank["dealt"]) for rank in ranks}) > 1:
        raise cannot_reshard("the states are not all from the same epoch of the same job")
    return node.reshard([rank["position"] for rank in ranks], ranks[0]["dealt"])
