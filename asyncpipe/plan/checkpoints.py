"""Which epoch a pass is, and the stored form of its position."""

import json
import threading
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from asyncpipe.core.chunk import After, State
from asyncpipe.core.context import Lineage
from asyncpipe.core.errors import StateError
from asyncpipe.core.node import Node
from asyncpipe.core.randomness import Seed
from asyncpipe.core.spans import checksum
from asyncpipe.plan import resharding
from asyncpipe.stages.sharding import needs_epoch

FORMAT_VERSION = 1
_FIELDS = {"version", "stages", "epoch", "numbered", "seeds", "dealt", "position", "check"}
_WAY_OUT = "Restore the pipeline as it was, or start that epoch over with iterate(epoch=...)"

_counting = threading.Lock()


class Pass(NamedTuple):
    """Where one run starts."""

    node: Node
    lineage: Lineage
    seeds: dict[Seed, int]
    position: State

    def save(self, received: tuple[After, int] | None) -> dict[str, Any]:
        _require_resumable(self.node)
        position = self.position if received is None else received[0](received[1])
        saved: dict[str, Any] = {
            "version": FORMAT_VERSION,
            "stages": self.node.signature(),
            "epoch": self.lineage.epoch,
            "numbered": self.lineage.numbered,
            "seeds": [seed for dice, seed in self.seeds.items() if dice.drawn],
            "dealt": self.lineage.dealt,
            "position": json.loads(json.dumps(position)),  # Shares nothing with the run.
        }
        saved["check"] = _check(saved)
        return saved


def _require_resumable(node: Node) -> None:
    if reason := node.traits.unresumable:
        raise StateError(f"this pipeline cannot be resumed: {reason}")


def _check(saved: Mapping[str, Any]) -> int:
    return checksum([saved["epoch"], saved["seeds"], saved["dealt"], saved["position"]])


def begin(node: Node, epoch: int | None, state: Any) -> Pass:
    """Count a pass. Its epoch is the highest that any of its random stages has reached."""
    random = list(dict.fromkeys(each.dice for each in node.walk() if each.dice is not None))
    drawn = [dice for dice in random if dice.drawn]
    saved = None if state is None else _restore(node, state, len(drawn))
    numbered = saved["numbered"] if saved else epoch is not None
    if node.traits.needs_epoch and not numbered:
        raise needs_epoch(node.traits.needs_epoch)
    counters = random or [node.passes]
    with _counting:
        if saved:
            epoch = saved["epoch"]
            for dice, seed in zip(drawn, saved["seeds"], strict=True):
                dice.seed = seed
        if epoch is None:
            epoch = max(dice.next_epoch for dice in counters)
        for dice in counters:
            dice.next_epoch = epoch + 1
        seeds = {dice: dice.seed for dice in random}
    lineage = Lineage(epoch, numbered, dealt=saved["dealt"] if saved else 0)
    return Pass(node, lineage, seeds, saved and saved["position"])


def _restore(node: Node, state: Any, drawn_seeds: int) -> Mapping[str, Any]:
    _require_resumable(node)
    is_list = isinstance(state, Sequence) and not isinstance(state, str | bytes) and state
    states = [_validated(each) for each in (state if is_list else [state])]
    stages = node.signature()
    own = [each for each in states if each["stages"] == stages]
    if len(own) > 1:
        raise StateError("several of the states fit this rank: give one state for each rank")
    saved = own[0] if own else None
    if saved is None and (ranks := resharding.earlier_ranks(node, states)):
        dealt, position = resharding.redeal(node, ranks)
        saved = {**ranks[0], "dealt": dealt, "position": position}
    if saved is None:
        pairs = zip_longest(states[0]["stages"], stages, fillvalue="nothing")
        then, now = next(pair for pair in pairs if pair[0] != pair[1])
        ranks_changed = then.startswith("shard(") and now.startswith("shard(")
        way_out = (
            "Give each rank its own state, or the list of every rank's"
            if ranks_changed
            else _WAY_OUT
        )
        raise StateError(
            f"the state is from another pipeline: it had {then} where this has {now}. {way_out}"
        )
    if len(saved["seeds"]) != drawn_seeds:
        raise StateError(f"the state is from a pipeline with other random stages. {_WAY_OUT}")
    return saved


def _validated(state: Any) -> Mapping[str, Any]:
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError(
            f"state must be what run.state_dict() gave, or a list of those, not {state!r:.80}"
        )
    if state["version"] != FORMAT_VERSION:
        raise StateError(
            f"the state has format version {state['version']!r}, and this asyncpipe reads "
            f"{FORMAT_VERSION}: upgrade asyncpipe"
        )
    if not state.keys() >= _FIELDS or state["check"] != _check(state):
        raise StateError("the state was changed or damaged after state_dict() gave it")
    return state
