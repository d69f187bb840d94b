"""The stage that a Loader adds when an element is still in use while the next one is read."""

from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node, Passing
from asyncpipe.core.traits import Needs


class Held(Passing):
    """Has the stages before it copy an array that the user's code would overwrite."""

    kind = "Loader"

    def __init__(self, source: Node) -> None:
        super().__init__(source)
        self.bounded, self.passes = source.bounded, source.passes

    def run(self, context: Context, state: State) -> Stream:
        return context.open_ahead(self.source, state)

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs._replace(held=True)
