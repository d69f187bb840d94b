"""Keeps results right where the user's code fills one buffer again and again, or clears it.

Plain Python uses each result before it asks for the next, and a pipeline works ahead. So the first
results of a function or an iterator are copied, as far as it can still reach them, and watched.
If one changes, all later ones are copied too. If none does, the originals are delivered, and only
a sample is checked from then on.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from asyncpipe.core.errors import ElementError
from asyncpipe.elements import snapshots
from asyncpipe.elements.snapshots import Copies

WATCHED_CALLS = 8  # So a ring of this many buffers is noticed.

_CALLS_WITH_NEW_RESULTS = 64
_LARGE = 8 << 20
_LARGEST = 256 << 20  # A part this large is a table that many results refer to.
_REST = 100  # Checking a sample takes about a hundredth of the time.


class NoResult:
    """A marker among the results, which says nothing about them."""

    __slots__ = ()


class _Suspect:
    """A part of a result, and what it held then."""

    def __init__(self, part: Any, delivery: object = None) -> None:
        self.box = [part]
        self._delivery = delivery  # Holds the part once more, for as long as this does.
        self.memory = snapshots.memory_of(part)
        self.is_copied = snapshots.can_copy(part)
        self._twin = snapshots.snapshot(self._content(), {})

    def _content(self) -> Any:
        return self.box[0] if self.is_copied else snapshots.fields_of(self.box[0])

    @property
    def has_changed(self) -> bool:
        return not snapshots.is_unchanged(self._content(), self._twin)


class Guard:
    """For one function or iterator. Any thread may call it."""

    def __init__(self) -> None:
        self.checks_all = True
        self._copies_all = False
        self._has_watched = False
        self._suspects: deque[_Suspect] = deque(maxlen=WATCHED_CALLS**2)
        self._clean_calls: dict[int, float] = defaultdict(
            float
        )  # By thread, since each may have a buffer.
        self._originals: dict[int, tuple[Any, Any]] = {}  # Each copy and original, by the copy.
        self._sampled: list[Any] = []
        self._next_sample = 0.0
        self._lock = threading.Lock()

    @property
    def is_undecided(self) -> bool:
        """Whether results are waiting to be told if they need to be copies."""
        return self.checks_all and bool(self._originals)

    def call(self, fn: Callable[[Any], Any], argument: Any) -> Any:
        before = self.before_call()
        return self.after_call([fn(argument)], argument, before)

    def before_call(self) -> list[_Suspect] | None:
        """None unless this call is a sample."""
        if self.checks_all or (began := perf_counter()) < self._next_sample:
            return None
        suspects = [_Suspect(part) for part in self._sampled]
        self._next_sample = began + _REST * (perf_counter() - began)
        return suspects

    def after_call(self, box: list[Any], argument: Any, before: list[_Suspect] | None) -> Any:
        """The result to deliver. It comes in a box, so that its references can be counted."""
        if (not self.checks_all and before is None) or isinstance(box[0], NoResult):
            return box[0]
        began = perf_counter()
        parts = _parts_to_watch(box, argument)
        if groups := snapshots.read_groups(box[0]):
            self._decide(copies_all=True)
        if self._copies_all:
            for part in parts:
                snapshots.snapshot(part, groups)
            return snapshots.with_copies(box[0], groups)
        if self.checks_all or (parts and not self._has_watched):
            with self._lock:
                return self._watch(box[0], parts)
        _refuse_changed(before or [], parts)
        self._sampled = parts
        self._next_sample = max(self._next_sample, began + _REST * (perf_counter() - began))
        return box[0]

    def _watch(self, result: Any, parts: list[Any]) -> Any:
        self.checks_all = True
        if parts and not self._has_watched:
            self._has_watched = True
            self._clean_calls.clear()
        _refuse_changed([each for each in self._suspects if not each.is_copied], parts)
        if any(each.is_copied and each.has_changed for each in self._suspects):
            self._decide(copies_all=True)
        # What its maker has let go of can no longer change.
        kept = [each for each in self._suspects if snapshots.is_borrowed(each.box, known=1)]
        progress: float = 1 if kept else WATCHED_CALLS / 2
        if (
            kept and sum(map(snapshots.size_of, parts)) > _LARGE
        ):  # Few of these are held, twice each.
            progress = WATCHED_CALLS / 3
        if not self._suspects:
            progress = 0 if parts else WATCHED_CALLS / _CALLS_WITH_NEW_RESULTS
        self._clean_calls[threading.get_ident()] += progress
        if not self._copies_all and self._clean_calls[threading.get_ident()] >= WATCHED_CALLS:
            self._decide(copies_all=False)
            return result
        copies: Copies = {}
        for part in parts:
            snapshots.snapshot(part, copies)
        secured = snapshots.with_copies(result, copies)
        if not self._copies_all:
            delivery = secured, result
            self._suspects += [_Suspect(part, delivery) for part in parts[:WATCHED_CALLS]]
            if secured is not result:
                self._originals[id(secured)] = delivery
        return secured

    def _decide(self, *, copies_all: bool) -> None:
        self.checks_all = self._copies_all = copies_all
        self._suspects.clear()
        if copies_all:
            self._originals = {}

    def restore(self, results: list[Any], *, is_last: bool = False) -> None:
        """Put the originals back among results about to be delivered, if they have proved safe."""
        if not self._originals:
            return
        with self._lock:
            is_safe = not self.checks_all
            if is_last and not is_safe:
                is_safe = not any(each.has_changed for each in self._suspects)
            for index, result in enumerate(results):
                if (pair := self._originals.pop(id(result), None)) is not None and is_safe:
                    results[index] = pair[1]


def _parts_to_watch(box: list[Any], argument: Any) -> list[Any]:
    """What came in with the argument is for an earlier stage to protect."""
    if parts := snapshots.borrowed_parts(box):
        given = set(map(snapshots.memory_of, snapshots.parts_of(argument)))
        parts = [part for part in parts if snapshots.memory_of(part) not in given]
        # Of other objects, only a whole result counts: a part may be a client or a counter.
        parts = [part for part in parts if part is box[0] or snapshots.can_copy(part)]
    return [part for part in parts if snapshots.size_of(part) < _LARGEST]


def _refuse_changed(suspects: list[_Suspect], parts: list[Any]) -> None:
    again = set(map(snapshots.memory_of, parts))
    for suspect in suspects:
        if suspect.memory in again and suspect.has_changed:
            raise Reused(
                f"the same {type(suspect.box[0]).__name__} was given again with other content, "
                "while earlier elements may still refer to it. Give a new one, or a copy, each time"
            )


class Reused(ElementError):
    """Earlier results may be wrong as well, so this is never skipped."""
