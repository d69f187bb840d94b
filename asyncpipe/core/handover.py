"""Going on from the states of a pipeline that had other ranks, or other weights in a `mix`.

Each stage converts its own states, in `hand_over`. A stage that held elements starts empty, from
the newest position that it had read. What it held is **owed**: before its own elements it gives
those of the former stage, resumed with an input that ends at that position. The debts are a note on
the state, so they survive later checkpoints and later changes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.errors import StateError
from asyncpipe.core.history import NO_HISTORY, without_note
from asyncpipe.core.randomness import Seed

if TYPE_CHECKING:
    from asyncpipe.core.context import Context
    from asyncpipe.core.node import Node

ENDED: State = type("Ended", (), {})()  # The state of a rank that has used this stream up.


def refusal(reason: str) -> StateError:
    return StateError(
        f"cannot resume on another number of ranks, or with other weights: {reason}. Resume the "
        "pipeline as it was, or start the next epoch with iterate(epoch=...)"
    )


class Former(NamedTuple):
    """How some stages were built before. With 0 ranks, the shards were as they are.

    Without `seeds`, so were the seeds.
    """

    ranks: int = 0
    rank: int = 0
    weights: Sequence[list[float]] = ()  # Of each mix, in the order of `walk`.
    seeds: Sequence[int] = ()  # In the same order. Each rank may have drawn its own.


class Change(NamedTuple):
    """`hand_over` gets one state for each of `old_ranks`. If that is 0, it gets this rank's own."""

    old_ranks: int
    ranks: int
    rank: int
    old_weights: Mapping[Node, list[float]]
    old_seeds: Sequence[Mapping[Seed, int]]  # The drawn ones, for each of the states.
    dealt: int
    version: int

    def ranks_differ(self, node: Node) -> bool:
        return bool(self.old_ranks and node.traits.shards)

    def affects(self, node: Node) -> bool:
        return self.ranks_differ(node) or any(
            self.old_weights[mix] != mix.settings["weights"] for mix in mixes(node)
        )

    def former(self, node: Node, rank: int) -> Former:
        weights = [self.old_weights[mix] for mix in mixes(node)]
        drawn = self.old_seeds[rank]
        seeds = [drawn.get(each.seed, each.seed.value) for each in node.walk() if each.seed]
        return Former(self.old_ranks, rank, weights, seeds)

    def for_one(self) -> Change:
        """For stages that were the same on all ranks, and so have one state."""
        return self._replace(old_ranks=0, ranks=1, rank=0)


def mixes(node: Node) -> list[Node]:
    return [each for each in node.walk() if each.kind == "mix"]


def as_before(node: Node, former: Former) -> Node:
    """A copy of the stages up to `node`, as they were."""
    weights, seeds = iter(former.weights), iter(former.seeds)

    def rebuilt(node: Node) -> Node:
        twin = node.copy()
        twin.inputs, twin.fusion = tuple([rebuilt(source) for source in node.inputs]), None
        if node.kind == "mix":
            twin.settings = node.settings | {"weights": next(weights)}
        if node.seed and former.seeds:
            twin.seed = Seed(next(seeds))
        if former.ranks and node.traits.shards:
            twin.declare(shards=(former[:2],))
            twin.length = twin.measure()
        return twin

    return rebuilt(node)


class Debt(NamedTuple):
    former: Former
    state: State


class _Note(NamedTuple):
    # Stages that leave no trace share their input's state, so a note says whose it is: by the
    # length of that stage's signature, and by whether the debts are those of its consumer.
    stages: int
    is_consumers: bool
    debts: list[Debt]


def _owing(state: State, note: _Note) -> State:
    return {"at": state, "history": NO_HISTORY, "owed": note} if note.debts else state


def _split(state: State, node: Node, is_consumers: bool) -> tuple[State, list[Debt]]:
    """The state without that kind of debts, and the debts."""
    if type(state) is dict and "owed" in state and (is_consumers or node.describe()):
        note = _Note(*state["owed"])
        if (note.stages, note.is_consumers) == (len(node.signature()), is_consumers):
            return state["at"], [Debt(Former(*former), at) for former, at in note.debts]
    return state, []


def _dealt(
    node: Node,
    states: list[State],
    change: Change,
    is_consumers: bool,
    convert: Callable[[list[State]], tuple[State, list[Debt]]],
) -> State:
    """The converted state, with this rank's share of the old debts and the new."""
    pairs = [_split(state, node, is_consumers) for state in states]
    state, new = convert([state for state, _ in pairs])
    debts = []
    for rank, (_, old) in enumerate(pairs):
        for former, at in old:
            if change.old_ranks and not former.ranks:
                former = former._replace(ranks=change.old_ranks, rank=rank)
            debts.append(Debt(former, at))
    own = [*new, *debts][change.rank :: change.ranks]
    return _owing(state, _Note(len(node.signature()), is_consumers, own))


def convert(node: Node, states: list[State], change: Change) -> State:
    """This rank's state of `node`. Stages call this, and not `hand_over`, for their inputs."""
    if all(state is None for state in states):
        return None
    if all(state is ENDED for state in states):
        return ENDED
    if not change.affects(node):
        if change.old_ranks:
            raise refusal(f"{node.name} is not sharded, so the ranks stand at unrelated places")
        return states[0]
    if len(node.traits.shards) > 1 and change.old_ranks:
        raise refusal("it has one shard after another")

    def converted(states: list[State]) -> tuple[State, list[Debt]]:
        holders = [(rank, s) for rank, s in enumerate(states) if s is not ENDED and node.owes(s)]
        return node.hand_over(states, change), [Debt(change.former(node, r), s) for r, s in holders]

    return _dealt(node, states, change, False, converted)


def convert_input(node: Node, states: list[State], debts: list[Debt], change: Change) -> State:
    """The same for the input of `node`, which is to get back some elements that it had read."""

    def converted(states: list[State]) -> tuple[State, list[Debt]]:
        return convert(node.source, states, change), debts

    return _dealt(node.source, states, change, True, converted)


def convert_parts(
    node: Node, states: list[State], change: Change, part: Callable[[State], State]
) -> State:
    """For an input whose state is `part` of its consumer's."""
    return convert(node, parts_of(states, part), change)


def parts_of(states: list[State], part: Callable[[State], State]) -> list[State]:
    return [s if s is None or s is ENDED else part(without_note(s)[0]) for s in states]


def started(states: list[State]) -> list[Any]:
    """Without their notes, the states of the ranks that are in the midst of the stream."""
    return [without_note(s)[0] for s in states if s is not None and s is not ENDED]


def resume(node: Node, context: Context, state: State) -> Stream:
    """Opens a stage whose state has a note of debts, which may be those of one upstream."""
    consumer = node.needs.consumer
    for is_consumers in (True, False) if consumer else (False,):
        own, debts = _split(state, node, is_consumers)
        if debts:
            note = _Note(len(node.signature()), is_consumers, debts)
            return _paying(node, context, own, note)
    return node.run(context, state)


async def _paying(node: Node, context: Context, state: State, note: _Note) -> Stream:
    for number, debt in enumerate(note.debts):
        former = as_before(node, debt.former)
        if note.is_consumers:
            assert node.needs.consumer is not None
            source, former = former, node.needs.consumer.copy()
            former.inputs = (source,)
        rest = note._replace(debts=note.debts[number:])
        async with aclosing(former.leftovers(context, debt.state)) as stream:
            async for items, after, _ in stream:
                yield Chunk(items, partial(_state, state, rest, after))
                del items
    if not note.is_consumers:  # The next stages have done their own work, and must go on to.
        node = node.copy()
        node.fusion = None
    async with aclosing(node.resume(context, state)) as stream:
        async for chunk in stream:
            yield chunk
            del chunk


def _state(state: State, note: _Note, after: After, index: int) -> State:
    first, *rest = note.debts
    return _owing(state, note._replace(debts=[first._replace(state=after(index)), *rest]))
