"""Keeps results right where the user's code fills one buffer again and again, or clears it.

Plain Python uses each result before it asks for the next, and a pipeline works ahead. So of the
first results, the parts that their maker can still reach are copied and watched. If one changes,
the copies are delivered, and so are copies of all later ones. If none does, the originals are, and
from then on only the end of each job is checked. A change that is found too late is an error.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any, Literal

from asyncpipe.core.errors import ElementError
from asyncpipe.elements import lifetimes, snapshots
from asyncpipe.elements.snapshots import Copies

WATCHED_CALLS = 8  # So a ring of this many buffers is noticed.

_CALLS_WITH_NEW_RESULTS = 64
_MOST_SUSPECTS = 64
_LARGE = 8 << 20
_LARGEST = 256 << 20  # A part this large is a table that many results refer to.
_REST = 30  # After a check of a job, this many times as long passes before the next.
_SLOW_LOOK_SECONDS = 0.0002

# What becomes of a result that has to be delivered before anything is known of its maker.
Undecided = Literal["original", "copy arrays", "copy"]


class Reused(ElementError):
    """Earlier results may be wrong as well, so this is never skipped."""


class NoResult:
    """A marker among the results, which says nothing about them."""

    __slots__ = ()


class _Suspect:
    """A part of a result, and what it held when last seen."""

    def __init__(self, part: Any, is_out: bool = True) -> None:
        self.part = part
        self.address, self.can_copy = snapshots.address_of(part), snapshots.can_copy(part)
        self.is_out = is_out  # It has been delivered itself, so a change is too late.
        self.look()

    def look(self) -> None:
        self.twin = snapshots.snapshot(self._content(), {})

    def _content(self) -> Any:
        part = self.part
        if self.can_copy:
            return part
        with suppress(TypeError):
            return bytes(memoryview(part))
        return snapshots.fields_of(part)

    @property
    def has_changed(self) -> bool:
        try:
            content = self._content()
            if not self.can_copy and isinstance(content, dict):  # A new attribute is a cache.
                content = {name: content.get(name) for name in self.twin}
            return not snapshots.is_unchanged(content, self.twin)
        except Exception:  # It has been closed or released.
            return not self.is_out


class Guard:
    """For one function or iterator. Any thread may call it.

    While `checks_all`, each call goes through `call`. Results go through `settle` on delivery.
    With `strict`, as in a service, it never stops checking, and arrays are always copied.
    """

    def __init__(self, *, strict: bool = False) -> None:
        self.checks_all = True
        self._is_strict = strict
        self._copies_all = self._has_watched = self._has_survivor = self._is_too_late = False
        self._suspects: deque[_Suspect] = deque(maxlen=_MOST_SUSPECTS)
        self._waiting: dict[int, tuple[Any, list[_Suspect]]] = {}  # Results not yet delivered.
        self._clean_calls: dict[int, float] = defaultdict(float)  # Each thread may have a buffer.
        self._sliced: list[Any] = []
        self._last_parts: list[Any] = []
        self._constants: set[int] = set()
        self._next_check = self._next_look = 0.0
        self._error: Reused | None = None
        self._lock = threading.RLock()

    @property
    def is_undecided(self) -> bool:
        """Whether results would do better to wait for more calls."""
        return self.checks_all and not self._copies_all and bool(self._waiting)

    @property
    def knows_nothing(self) -> bool:
        return self.is_undecided and not self._has_survivor

    @property
    def steps_wanted(self) -> int:
        """How many to make in one job, so that the first results need not be copies."""
        return WATCHED_CALLS + 1 if self.is_undecided or not self._clean_calls else 1

    def start_over(self) -> None:
        """The maker has changed, so what it let go of proved nothing."""
        if self._suspects:
            self._clean_calls.clear()

    def call(self, fn: Callable[[Any], Any], argument: Any) -> Any:
        self.before_call()
        return self.after_call([fn(argument)], argument)

    def before_call(self) -> None:
        """What a later stage has done to a result meanwhile is not the maker's doing."""
        if self._suspects:
            with self._lock, suppress(Exception):
                for suspect in self._suspects:
                    if suspect.is_out:
                        suspect.look()

    def after_call(self, box: list[Any], argument: Any) -> Any:
        """The result, which comes in a box so that its references can be counted."""
        if not self.checks_all or isinstance(box[0], NoResult):
            return box[0]
        parts, copies = _parts_to_watch(box, argument), {}
        if type(box[0]) not in snapshots.SCALARS:
            copies = self._check_iterators(box[0])
        if not self._copies_all:
            with self._lock:
                self._watch(box[0], parts)
        for part in parts:
            if self._copies_all or (self._is_strict and snapshots.is_array(part)):
                with suppress(Exception):
                    snapshots.snapshot(part, copies)
        if not copies:
            return box[0]
        result = snapshots.with_copies(box[0], copies)
        with self._lock:  # `settle` will be given the new result, and finds its parts by that.
            if not self._copies_all and (entry := self._waiting.pop(id(box[0]), None)):
                self._waiting[id(result)] = result, entry[1]
        return result

    def _check_iterators(self, result: Any) -> Copies:
        sliced, self._sliced = self._sliced, lifetimes.sliced_iterators(result)
        if any(this is last for this in self._sliced for last in sliced):
            raise Reused(
                "these elements are slices of one iterator, which must be read in order, but the "
                "pipeline works ahead of them. Give lists instead"
            )
        groups = lifetimes.read_groups(result)
        self._copies_all |= bool(groups)
        return groups

    def _watch(self, result: Any, parts: list[Any]) -> None:
        again = set(map(snapshots.address_of, parts))
        changed = [each for each in self._suspects if each.has_changed]
        for suspect in changed:
            is_safe = suspect.can_copy and not (suspect.is_out or self._is_too_late)
            if is_safe:
                self._copies_all = True
            elif suspect.address in again:
                self._suspects.clear()
                raise _reused(suspect.part)
        if self._copies_all:
            self._suspects.clear()
            return
        self._has_survivor |= bool(self._suspects)
        if parts and not self._has_watched:
            self._has_watched = True
            self._clean_calls.clear()
        thread = threading.get_ident()
        self._clean_calls[thread] += self._progress(parts)
        if self._is_strict:  # Its arrays are copied, and only the last of the rest are kept.
            parts = [part for part in parts if not snapshots.is_array(part)]
            self._suspects.clear()
        elif self._clean_calls[thread] >= WATCHED_CALLS:
            self._constants |= again
            self.checks_all, self._last_parts = False, parts
            self._suspects.clear()
            self._waiting.clear()
            return
        with suppress(Exception):
            if suspects := [_Suspect(part, is_out=False) for part in parts[:_MOST_SUSPECTS]]:
                self._suspects += suspects
                self._waiting.setdefault(id(result), (result, suspects))

    def _progress(self, parts: list[Any]) -> float:
        """How far one more call that changed nothing goes towards trust."""
        if not self._suspects:
            return 0 if parts else WATCHED_CALLS / _CALLS_WITH_NEW_RESULTS
        if any(map(snapshots.is_array, parts)) and sum(map(snapshots.size_of, parts)) > _LARGE:
            return WATCHED_CALLS / 2  # Their copies take memory.
        return 1

    def before_job(self) -> list[_Suspect] | None:
        """None if this job is not to be checked as a whole."""
        if self.checks_all or (began := perf_counter()) < self._next_check:
            return None
        suspects = []
        with suppress(Exception):
            suspects = list(map(_Suspect, self._last_parts))
        self._next_check = began + _REST * (perf_counter() - began)
        return suspects

    def after_job(self, results: list[Any], argument: Any, before: list[_Suspect] | None) -> None:
        """Looks for a buffer that has only now begun to change, or to come again."""
        ends = [each for each in results[-WATCHED_CALLS:] if not isinstance(each, NoResult)][-2:]
        if self.checks_all or not ends or type(ends[-1]) in snapshots.SCALARS:
            return
        if (began := perf_counter()) < self._next_look and before is None:
            return
        self._look_at_ends(ends, argument, before)
        if (seconds := perf_counter() - began) > _SLOW_LOOK_SECONDS:  # Results with many parts.
            self._next_check = self._next_look = began + _REST * seconds

    def _look_at_ends(self, ends: list[Any], argument: Any, before: list[_Suspect] | None) -> None:
        parts = _parts_to_watch(ends[-1:], argument, known=2)
        again = set(map(snapshots.address_of, parts))
        earlier = _parts_to_watch(ends[:-1], None, known=2) if parts else []
        repeated = again & set(map(snapshots.address_of, [*earlier, *self._last_parts]))
        for suspect in before or ():
            if suspect.address in again and suspect.has_changed:
                self._error = _reused(suspect.part)
        self._last_parts = parts
        is_new = repeated - self._constants and len(self._constants) < _MOST_SUSPECTS
        if parts and (is_new or not self._has_watched):
            with self._lock, suppress(Exception):
                self.checks_all, self._has_watched = True, True
                self._is_too_late |= bool(repeated)
                self._clean_calls.clear()
                self._suspects += map(_Suspect, parts[:_MOST_SUSPECTS])

    def settle(self, results: list[Any], undecided: Undecided, *, is_kept: bool = True) -> None:
        """Put copies among results that are about to be delivered, where those are needed.

        Without `is_kept`, nobody uses the results any more once the next call is made.
        """
        if self._error is not None:
            raise self._error
        if not self._waiting:
            return
        with self._lock:
            for index, result in enumerate(results):
                if (entry := self._waiting.pop(id(result), None)) is None:
                    continue
                copies = {}
                for suspect in entry[1]:
                    if suspect.can_copy and self._needs_copy(suspect, undecided):
                        copies[id(suspect.part)] = snapshots.snapshot(suspect.twin, {})
                    else:
                        suspect.is_out = is_kept
                results[index] = snapshots.with_copies(result, copies)

    def _needs_copy(self, suspect: _Suspect, undecided: Undecided) -> bool:
        if self._copies_all or self._is_strict or undecided == "copy" or suspect.has_changed:
            return True
        is_risky = snapshots.is_array(suspect.part) and not self._has_survivor
        return undecided == "copy arrays" and is_risky


def _parts_to_watch(box: list[Any], argument: Any, known: int = 0) -> list[Any]:
    """What came in with the argument is for an earlier stage to protect."""
    try:
        if parts := snapshots.borrowed_parts(box, known):
            given = set(map(snapshots.owner_of, snapshots.parts_of(argument)))
            parts = [part for part in parts if snapshots.owner_of(part) not in given]
            # Any other object within a result may be a client or a counter, which rightly change.
            parts = [
                part
                for part in parts
                if part is box[0] or snapshots.can_copy(part) or snapshots.is_dataclass(part)
            ]
        parts = [part for part in parts if snapshots.size_of(part) < _LARGEST]
        list(map(snapshots.address_of, parts))
    except Exception:  # Looking at a result must never fail it.
        return []
    return parts


def _reused(part: Any) -> Reused:
    return Reused(
        f"the same {type(part).__name__} was given again with other content, while earlier "
        "elements may still refer to it. Give a new one, or a copy, each time"
    )
