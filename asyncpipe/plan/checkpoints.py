"""The stored form of a position.

Version 2 adds notes to the positions (see `core.history`). A position of version 1 is one without
notes, so it is read as it is.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any

from asyncpipe.core import handover
from asyncpipe.core.chunk import After, State
from asyncpipe.core.context import Lineage
from asyncpipe.core.errors import StateError
from asyncpipe.core.history import checksum
from asyncpipe.core.node import Node, require_resumable, seeds_of
from asyncpipe.core.randomness import Seed
from asyncpipe.core.replay import trimmed
from asyncpipe.plan import epochs, landmarks, resharding
from asyncpipe.plan.landmarks import Landmarks
from asyncpipe.plan.resharding import Saved

FORMAT_VERSION = 2
_FIELDS = {"version", "stages", "epoch", "numbered", "seeds", "dealt", "position", "check"}
_sorted_json = json.JSONEncoder(sort_keys=True).encode
_WAY_OUT = "Restore the pipeline as it was, or start that epoch over with iterate(epoch=...)"


@dataclass(frozen=True)
class Pass:
    """Where one run starts."""

    node: Node
    lineage: Lineage
    seeds: dict[Seed, int]
    position: State
    landmarks: Landmarks  # As they were before any function could edit the elements.

    def adopt_seeds(self) -> None:
        """Later passes go on with the seeds that a saved run had drawn."""
        for seed, value in self.seeds.items():
            seed.value = value

    def save(self, received: tuple[After, int] | None) -> dict[str, Any]:
        require_resumable(self.node.traits.unresumable)
        position = self.position if received is None else received[0](received[1])
        # The state shares nothing with the run, or with another state.
        saved = self._constant_fields.copy()
        saved["stages"], saved["seeds"] = saved["stages"].copy(), saved["seeds"].copy()
        saved["position"] = json.loads(json.dumps(trimmed(position, self._can_hand_over)))
        if self.landmarks and saved["position"] is not None:
            saved["landmarks"] = list(map(list, self.landmarks))
        saved["check"] = _check(saved)
        return saved

    @cached_property
    def _can_hand_over(self) -> bool:
        return bool(self.node.traits.shards or handover.mixes(self.node))

    @cached_property
    def _constant_fields(self) -> dict[str, Any]:
        """Worked out once, since a Loader on several ranks saves at every step."""
        fields = {
            "version": FORMAT_VERSION,
            "stages": self.node.signature(),
            "indexed": _count_indexed(self.node, self.lineage.version),
            "epoch": self.lineage.epoch,
            "numbered": self.lineage.numbered,
            "seeds": [value for seed, value in self.seeds.items() if seed.drawn],
            "dealt": self.lineage.dealt,
        }
        if self.lineage.version != FORMAT_VERSION:
            fields["began_in"] = self.lineage.version
        return fields


def _count_indexed(node: Node, version: int) -> int:
    return sum(each.goes_by_index(version) for each in node.walk())


def _check_indexed(node: Node, saved: Saved) -> None:
    """A stage that leaves no trace in the signature still ends an index, and so changes states."""
    count = _count_indexed(node, resharding.began_in(saved))
    if saved.get("indexed", count) != count:
        raise StateError(
            "the state is from a pipeline with a prefetch or progress more or less between an "
            f"indexed source and a later take, skip or shard. {_WAY_OUT}"
        )


def _check(saved: Saved) -> int:
    fields = [saved["epoch"], saved["seeds"], saved["dealt"], saved["position"]]
    if saved["version"] == 1:
        return checksum(fields)
    return zlib.crc32(_sorted_json([*fields, saved.get("began_in")]).encode())


def begin(node: Node, epoch: int | None, state: Any) -> list[Pass]:
    """Count a pass. There are several if only the lanes can tell which state is this rank's."""
    candidates = [] if state is None else _fitting(node, state)
    # States that differ in them are of ranks that each have a list of their own.
    if len({repr(saved.get("landmarks")) for saved in candidates}) == 1:
        landmarks.check(node, candidates[0].get("landmarks", ()))
    lineage = epochs.count_pass(node, epoch, candidates[0] if candidates else None)
    if candidates:
        lineage = lineage._replace(version=resharding.began_in(candidates[0]))
    seeds = {seed: seed.value for seed in seeds_of(node)}
    drawn = [seed for seed in seeds if seed.drawn]
    if any(len(saved["seeds"]) != len(drawn) for saved in candidates):
        raise StateError(f"the state is from a pipeline with other random stages. {_WAY_OUT}")
    make = partial(Pass, node, lineage, landmarks=landmarks.of(node))
    passes = [
        make(seeds | dict(zip(drawn, saved["seeds"], strict=True)), saved["position"])
        for saved in candidates
    ]
    if len(passes) == 1:
        passes[0].adopt_seeds()
    return passes or [make(seeds, None)]


def _fitting(node: Node, state: Any) -> list[Saved]:
    require_resumable(node.traits.unresumable)
    is_list = isinstance(state, Sequence) and not isinstance(state, str | bytes) and state
    states = [_validated(each) for each in (state if is_list else [state])]
    stages = node.signature()
    if own := [each for each in states if each["stages"] == stages]:
        if len({(each["epoch"], each["numbered"], each["dealt"]) for each in own}) > 1:
            raise several_fit()
        _check_indexed(node, own[0])
        return own
    if resharding.is_alike(states[0]["stages"], stages):
        _check_indexed(node, states[0])
    if converted := resharding.converted(node, states):
        return [converted]
    pairs = zip_longest(states[0]["stages"], stages, fillvalue="nothing")
    then, now = next(pair for pair in pairs if pair[0] != pair[1])
    way_out = _WAY_OUT
    if then.startswith("shard(") and now.startswith("shard("):
        way_out = "Give each rank its own state, or the list of every rank's"
    raise StateError(
        f"the state is from another pipeline: it had {then} where this has {now}. {way_out}"
    )


def several_fit() -> StateError:
    return StateError("several of the states fit this rank: give each rank its own state")


def _validated(state: Any) -> Saved:
    if isinstance(state, Mapping) and "loader_version" in state:
        raise StateError("this is a Loader's state: give it to Loader(pipe).load_state_dict")
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError(
            f"state must be what run.state_dict() gave, or a list of those, not {state!r:.80}"
        )
    if state["version"] not in range(1, FORMAT_VERSION + 1):
        raise StateError(
            f"the state has format version {state['version']!r}, and this asyncpipe reads up to "
            f"{FORMAT_VERSION}: upgrade asyncpipe"
        )
    try:
        is_whole = state.keys() >= _FIELDS and state["check"] == _check(state)
    except (KeyError, TypeError):
        is_whole = False
    if not is_whole:
        raise StateError("the state was changed or damaged after state_dict() gave it")
    return state
