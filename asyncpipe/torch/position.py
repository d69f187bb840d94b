"""Where all the ranks of a Loader stand, and its stored form."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from asyncpipe.core.errors import StateError

FORMAT_VERSION = 1

# A run's `state_dict()`, or why the run has none, or None for a rank that has not told its state.
RankState = dict[str, Any] | str | None


class Position(NamedTuple):
    epoch: int
    states: Sequence[RankState] = ()  # By rank. Before the epoch has begun, only for their seeds.
    begun: bool = False
    ended: bool = False  # It is known that the epoch has nothing more to give.
    steps: int = 0  # How many elements each rank has received in the epoch.
    length: int | None = None  # Of the Loader that counted those steps.

    @property
    def refusal(self) -> str:
        """Why some rank could not go on from its state."""
        return next((state for state in self.states if isinstance(state, str)), "")

    def steps_out_of(self, length: int | None) -> int:
        """The steps taken, in an epoch of another length, as on another number of ranks.

        This errs low, since a trainer that counts up to the length would otherwise stop early.
        """
        if not (length and self.length) or length == self.length:
            return self.steps
        return self.steps * (length - 1) // self.length

    def stored(self) -> dict[str, Any]:
        """Flat, and with the same keys at any position.

        torch.distributed.checkpoint stores nested dicts key by key, and reads only the keys that
        the state of a new Loader has. So the ranks' states are one string.
        """
        states = json.dumps(list(self.states))
        return {"loader_version": FORMAT_VERSION, **self._asdict(), "states": states}


def read_position(state: Any) -> Position:
    """From the state of a Loader or of a run, or from a list of those, one for each rank."""
    if not (isinstance(state, list | tuple) and state):
        return _read_one(state)
    positions = [_read_one(each) for each in state]
    if len({(position.epoch, position.begun) for position in positions}) > 1:
        raise StateError("the states are not all from the same epoch of the same job")
    states = [each for position in positions for each in position.states]
    ended = all(position.ended for position in positions)
    if all(position.states == positions[0].states for position in positions):
        states = list(positions[0].states)
    return positions[0]._replace(states=distinct(states), ended=ended)


def distinct(states: Sequence[RankState]) -> list[RankState]:
    """Each known state once. Ranks that share their data, as in tensor parallelism, have one."""
    return list({json.dumps(state): state for state in states if state is not None}.values())


def _read_one(state: Any) -> Position:
    if not (isinstance(state, Mapping) and "epoch" in state):
        raise StateError(
            f"state must be what loader.state_dict() gave, or a list of those, not {state!r:.80}"
        )
    if "loader_version" not in state:
        return Position(state["epoch"], [dict(state)], begun=True)
    if state["loader_version"] != FORMAT_VERSION:
        raise StateError(
            f"the Loader's state has format version {state['loader_version']!r}, and this "
            f"asyncpipe reads up to {FORMAT_VERSION}: upgrade asyncpipe"
        )
    damaged = StateError("the state was changed or damaged after state_dict() gave it")
    try:
        position = Position(*[state[field] for field in Position._fields])
        position = position._replace(states=json.loads(state["states"]))
        epochs = {each["epoch"] for each in position.states if isinstance(each, dict)}
    except (KeyError, TypeError, ValueError):
        raise damaged from None
    if position.begun and epochs - {position.epoch}:
        raise damaged
    return position
