"""Resharding a stage that holds elements, and resumes by a `Replay` of its input."""

from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from asyncpipe.core import handover
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.handover import Change
from asyncpipe.core.history import without_note
from asyncpipe.core.node import Node
from asyncpipe.core.replay import Bookmark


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
        async with aclosing(context.open_ahead(self.source, state)) as stream:
            while left and (chunk := await anext(stream, None)):
                yield chunk.cut(0, left)
                left -= min(left, len(chunk.items))


def up_to_newest(node: Node, saved: State) -> Node:
    """The stage, with an input that ends where the bookmark does."""
    twin = node.copy()
    twin.inputs = (Until(node.source, stretch(saved)),)
    return twin


class Holding(Node):
    """Its state is a list that starts with a bookmark, and whose other fields have defaults.

    When its input ends, it gives all that it holds.
    """

    def owes(self, state: State) -> bool:
        return state is not None and stretch(_bookmark(state)) > 0

    def hand_over(self, states: list[State], change: Change) -> State:
        return self.hand_over_through(handover.convert, states, change)

    def hand_over_through(
        self,
        convert: Callable[[Node, list[State], Change], State],
        states: list[State],
        change: Change,
    ) -> State:
        inputs = handover.parts_of(states, lambda state: newest_state(state[0]))
        return [starting_at(convert(self.source, inputs, change))]

    def leftovers(self, context: Context, state: State) -> Stream:
        return context.open_ahead(up_to_newest(self, _bookmark(state)), state, len(self.inputs))


def _bookmark(state: State) -> State:
    return without_note(state)[0][0]
