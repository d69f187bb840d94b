"""What a position remembers of the way to it, so that a replay can tell if it went another way.

A stage's state says where it stands, but not which files it has finished with. That is kept in
notes: `{"at": state, ...}` may stand wherever a state does. A note's history is a few sums, so it
stays small however long the run, and the history of a position is the sum over all its notes.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from asyncpipe.core.chunk import After, State, constant, refused
from asyncpipe.core.errors import StateError
from asyncpipe.core.locations import identity, shown

_PRIME = (1 << 47) - 115  # Small enough for JSON readers that hold numbers as doubles.
_ASIDE = ("history", "newest", "owed")  # Parts of a note that are not on the way to its position.


class History(NamedTuple):
    versions: int = 0  # The sum of a hash of each file's name and version.
    weighted: int = 0  # The same, with each term multiplied by a hash of the name alone.
    endings: int = 0  # The sum of a hash of the last state of each input that is used up.
    gaps: int = 0  # How many caches of version 1, which kept no history, the way has led through.

    @classmethod
    def of_file(cls, identity: str, version: str) -> History:
        term = zlib.crc32((identity + version).encode()) + 1
        return cls(term, term * int(identity, 16) % _PRIME)

    def plus(self, other: Sequence[int], times: int = 1) -> History:
        return History(
            (self[0] + times * other[0]) % _PRIME,
            (self[1] + times * other[1]) % _PRIME,
            (self[2] + times * other[2]) % _PRIME,
            (self[3] + times * other[3]) % _PRIME,
        )

    def minus(self, other: History) -> History:
        return self.plus(other, -1)

    def differs_by(self, saved: History) -> History | None:
        """None if they cannot be compared. A checkpoint of version 1 has no history either."""
        return None if saved == NO_HISTORY or saved.gaps or self.gaps else self.minus(saved)

    def changed_file(self, versions: Mapping[str, str]) -> str | None:
        """In the difference of two histories: which of these files is the one that changed.

        Its two sums then differ by a factor that is the hash of its name. A file of another
        length may also have brought one more file into the stretch, or left one out.
        """
        by_hash = {int(identity, 16) % _PRIME: identity for identity in versions}
        files = [History.of_file(*each) for each in versions.items()]
        for difference in self, *map(self.plus, files), *map(self.minus, files):
            if difference.versions:
                factor = difference.weighted * pow(difference.versions, -1, _PRIME) % _PRIME
                if factor in by_hash:
                    return by_hash[factor]
        return None


NO_HISTORY = History()


def noted(state: State, history: History) -> State:
    return state if history == NO_HISTORY else {"at": state, "history": list(history)}


def with_note(history: History, after: After) -> After:
    return after if history == NO_HISTORY else partial(_noted_after, history, after)


def _noted_after(history: History, after: After, index: int) -> State:
    return noted(after(index), history)


def without_note(state: State) -> tuple[State, History]:
    if not isinstance(state, dict):
        return state, NO_HISTORY
    return state["at"], History(*state["history"])


def history_of(state: State) -> History:
    total, unseen = NO_HISTORY, [state]
    while unseen:
        part = unseen.pop()
        if type(part) is dict:
            total = total.plus(part["history"])
            unseen += [value for key, value in part.items() if key not in _ASIDE]
        elif isinstance(part, (list, tuple)):
            unseen += part
    return total


def checksum(state: State) -> int:
    """Of the state without its notes, which version 1 of the checkpoints does not have."""
    return zlib.crc32(json.dumps(_bare(state)).encode())


def _bare(state: Any) -> Any:
    if isinstance(state, dict):
        return _bare(state["at"])
    return list(map(_bare, state)) if isinstance(state, (list, tuple)) else state


class Finished(NamedTuple):
    """What remains of the inputs or lanes that a stage has used up, and dropped from its state."""

    history: History = NO_HISTORY
    refusal: str = ""  # Why one of them could not be read again exactly.

    def including(self, after: After, index: int) -> Finished:
        """With one more input, whose last state is `after(index)`."""
        try:
            last = after(index)
        except StateError as error:
            return self._replace(refusal=self.refusal or str(error))
        if last is None or isinstance(last, int):  # A plain iterable has nothing to remember.
            return self
        return self.plus(history_of(last).plus(History(endings=checksum(last))))

    def plus(self, endings: Sequence[int], times: int = 1) -> Finished:
        return Finished(self.history.plus(endings, times), self.refusal)

    def noted(self, state: State) -> State:
        return self.mark(partial(constant, state))(0)

    def mark(self, after: After) -> After:
        return partial(refused, self.refusal) if self.refusal else with_note(self.history, after)


class FileLog(dict[Any, str]):
    """The files that the stages upstream have opened, and their listings, each with its version.

    What is entered here is also entered in the log of a stage further downstream.
    """

    def __init__(self, outer: FileLog | None = None) -> None:
        super().__init__()
        self._outer = outer
        self._is_open = True

    def __setitem__(self, file: Any, version: str) -> None:
        if self._is_open:
            super().__setitem__(file, version)
        if self._outer is not None:
            self._outer[file] = version

    def by_identity(self) -> dict[str, tuple[str, str]]:
        """The name to show, and the version, of each file."""
        entries = self.copy().items()  # A read on a thread may be adding one.
        files = [(file, version) for file, version in entries if isinstance(file, str)]
        return {identity(file): (shown(file), version) for file, version in files}

    def close(self) -> None:
        self._is_open = False
        self.clear()
