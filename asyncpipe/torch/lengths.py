"""A Loader's length, which follows its files and its ranks."""

from asyncpipe.core.node import ENDLESS, Node, found_length

UNKNOWN = -1


class Lengths:
    def __init__(self, node: Node, given: int | None, *, takes_least: bool) -> None:
        self._node, self._given, self._takes_least = node, given, takes_least
        self.of_ranks: list[int] = []  # As they last told each other; empty until they have met.

    def own(self, *, afresh: bool = False) -> int | None:
        """By the files of the latest run, or with `afresh` by those that are there now."""
        length = found_length(self._node, afresh=afresh) if self._given is None else self._given
        return None if length is None or length == ENDLESS else int(length)

    def to_send(self) -> int:
        return UNKNOWN if (length := self.own()) is None else length

    def steps(self) -> int | None:
        """How many steps the loop takes."""
        if not self.of_ranks:
            return self.own()
        if UNKNOWN in self.of_ranks:
            return None
        return min(self.of_ranks) if self._takes_least else max(self.of_ranks)
