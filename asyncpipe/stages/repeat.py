"""`repeat`: several passes as one."""

from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.node import ENDLESS, Node
from asyncpipe.core.succession import one_after_another
from asyncpipe.core.traits import Needs


class Repeat(Node):
    kind = "repeat"

    def __init__(self, source: Node, count: int | None) -> None:
        if source.traits.live and count not in (0, 1):
            raise ArgumentError(
                "a live source has no second pass to repeat: give from_iterable a list or a "
                "generator function, or put cache() before repeat()"
            )
        super().__init__(source, count=count)
        self._rounds = ENDLESS if count is None else count
        if 0 in (source.length, count):
            self.length = 0
        elif source.length is not None:
            self.length = source.length * self._rounds
        elif count is None:
            self.length = ENDLESS
        ignores = self.traits.ignores_epoch or self.traits.needs_epoch
        self.declare(varies="", needs_epoch="", ignores_epoch=ignores, reshuffled=False)
        self.declare(repeats=True)

    def run(self, context: Context, state: State) -> Stream:
        path, rounds = context.lineage.path, self._rounds * (context.lineage.rounds or 1)

        def open_round(number: int, state: State) -> Stream:
            return context.descend(path=(*path, number), rounds=rounds).open(self.source, state)

        return one_after_another(context, state, self._rounds, open_round)

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.moved()
