"""Resharding a stage that holds elements, and resumes by a `Replay` of its input."""

from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from asyncpipe.core import handover
from asyncpipe.core.chunk import Chunk, State, Stream, counted, tagged
from asyncpipe.core.context import Context
from asyncpipe.core.handover import ENDED, Change, Debt
from asyncpipe.core.history import without_note
from asyncpipe.core.node import Node
from asyncpipe.core.replay import Bookmark

AnyNode = TypeVar("AnyNode", bound=Node)


def newest_state(saved: State) -> State:
    """From a bookmark, the input's state at the newest element that was read."""
    if isinstance(saved, dict) and "newest" in saved:
        return saved["newest"]
    if stretch(saved):
        raise handover.refusal("the state is of format version 1, and a stage in it held elements")
    return Bookmark(*without_note(saved)[0] or ()).oldest_state


def stretch(saved: State) -> int:
    """How many elements a bookmark reads again."""
    mark = Bookmark(*without_note(saved)[0] or ())
    return mark.newest - mark.oldest


def starting_at(state: State) -> State:
    """The bookmark of a stage that holds nothing yet."""
    return Bookmark(0, state)


class Until(Node):
    """The first `count` elements of its input, with that one's states."""

    kind = "until"

    def __init__(self, source: Node, count: int) -> None:
        super().__init__(source)
        self._count, self.needs = count, source.needs._replace(consumer=None)

    def describe(self, needs: Any = None) -> str:
        return ""

    async def run(self, context: Context, state: State) -> Stream:
        left = self._count
        # So that a few records of indexed files cost their own blocks, and not a whole window.
        source = context.shared.plan(self.source, self.source.needs._replace(most=left))
        async with aclosing(context.open_ahead(source, state)) as stream:
            while left and (chunk := await anext(stream, None)):
                yield chunk.cut(0, left)
                left -= min(left, len(chunk.items))


def bookmark_in(state: State) -> State:
    return without_note(state)[0][0]


def newest_states(states: list[State]) -> list[State]:
    return handover.parts_of(states, lambda state: newest_state(state[0]))


def up_to_newest(node: AnyNode, state: State) -> AnyNode:
    """The stage, with an input that ends where the state's bookmark does."""
    twin = node.copy()
    twin.inputs = (Until(node.source, stretch(bookmark_in(state))),)
    return twin


class Holding(Node):
    """Its state is a list that starts with a bookmark, and whose other fields have defaults.

    When its input ends, it gives all that it holds.
    """

    def owes(self, state: State) -> bool:
        return state is not None and stretch(bookmark_in(state)) > 0

    def hand_over(self, states: list[State], change: Change) -> State:
        return [starting_at(handover.convert(self.source, newest_states(states), change))]

    def leftovers(self, context: Context, state: State) -> Stream:
        return context.open_ahead(up_to_newest(self, state), state, 1)


class Gathering(Node):
    """A `Holding` stage that would give what it holds in short groups, so it takes that back."""

    takes_back = True

    async def held(self, context: Context, state: State) -> list[Any]:
        """The elements of its input, or their rests, that it holds at this state."""
        raise NotImplementedError

    def hand_over(self, states: list[State], change: Change) -> State:
        debts = self.debts(states, change)
        return [starting_at(handover.convert_input(self, newest_states(states), debts, change))]

    def debts(self, states: list[State], change: Change) -> list[Debt]:
        return [
            Debt(change.former(self.source, rank), [state, 0])
            for rank, state in enumerate(states)
            if state is not None and state is not ENDED and stretch(bookmark_in(state))
        ]

    async def leftovers(self, context: Context, state: State) -> Stream:
        saved, given = state
        if elements := (await up_to_newest(self, saved).held(context, saved))[given:]:
            yield Chunk(elements, partial(tagged, saved, partial(counted, given)))
