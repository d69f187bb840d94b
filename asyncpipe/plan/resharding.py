"""Recognising the states of this pipeline on other ranks, or with other weights in a `mix`."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from asyncpipe.core import handover
from asyncpipe.core.handover import Change
from asyncpipe.core.node import Node, seeds_of
from asyncpipe.stages.shard import Shard

Saved = Mapping[str, Any]

_SHARD = re.compile(r"(?<=^shard\()num_shards=(\d+), index=(\d+)")
_WEIGHTS = re.compile(r"(?<=^mix\(weights=)\[.*?\]")


def _without(pattern: re.Pattern[str], stages: Sequence[str]) -> list[str]:
    return [pattern.sub("", line) for line in stages]


def _shards(stages: Sequence[str]) -> set[tuple[int, int]]:
    return {(int(found[1]), int(found[2])) for found in map(_SHARD.search, stages) if found}


def _weights(stages: Sequence[str]) -> list[list[float]]:
    return [json.loads(found[0]) for found in map(_WEIGHTS.search, stages) if found]


def is_alike(then: Sequence[str], now: Sequence[str]) -> bool:
    """Whether two signatures differ at most in ranks and weights."""
    return _without(_SHARD, _without(_WEIGHTS, then)) == _without(_SHARD, _without(_WEIGHTS, now))


def converted(node: Node, states: Sequence[Saved]) -> Saved | None:
    """A state for this pipeline, if these differ from it only in ranks and weights."""
    stages = _without(_WEIGHTS, node.signature())
    own = [each for each in states if _without(_WEIGHTS, each["stages"]) == stages]
    ranks = _by_rank(stages, states)
    if len(own) == 1 and not (ranks and _is_mixed_before_shard(node)):
        return _handed_over(node, own, 0, (1, 0))
    if ranks:
        return _handed_over(node, ranks, len(ranks), _shards(stages).pop())
    return None


def _is_mixed_before_shard(node: Node) -> bool:
    return any(isinstance(each, Shard) and handover.mixes(each) for each in node.walk())


def _by_rank(stages: list[str], states: Sequence[Saved]) -> list[Saved]:
    """Nothing, unless they are the states of all ranks of one job."""
    found = {}
    for state in states:
        if is_alike(then := state["stages"], stages) and len(_shards(then)) == 1:
            found[_shards(then).pop()] = state
    wanted = [(len(states), rank) for rank in range(len(states))]
    is_whole = sorted(found) == wanted and len(_shards(stages)) == 1
    return [found[each] for each in wanted] if is_whole else []


def _handed_over(node: Node, old: list[Saved], old_ranks: int, new: tuple[int, int]) -> Saved:
    def job(state: Saved) -> str:
        return repr([state["epoch"], state["dealt"], began_in(state), _weights(state["stages"])])

    drawn = [seed for seed in seeds_of(node) if seed.drawn]
    if len(set(map(job, old))) > 1 or any(len(each["seeds"]) != len(drawn) for each in old):
        raise handover.refusal("the states are not all from the same epoch of the same job")
    first = old[new[1] % len(old)]
    change = Change(
        old_ranks,
        *new,
        old_weights=dict(zip(handover.mixes(node), _weights(first["stages"]), strict=True)),
        old_seeds=[dict(zip(drawn, each["seeds"], strict=True)) for each in old],
        dealt=first["dealt"],
        version=began_in(first),
    )
    position = handover.convert(node, [each["position"] for each in old], change)
    # Through JSON, so that it is just what a later run would read.
    position = json.loads(json.dumps(position))
    return {**first, "dealt": 0 if old_ranks else first["dealt"], "position": position}


def began_in(state: Saved) -> int:
    """The format version under which the pass began, and in whose terms its positions stay."""
    return int(state.get("began_in", state["version"]))
