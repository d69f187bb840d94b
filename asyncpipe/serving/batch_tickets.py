"""The ticket of a batch, and what becomes of its callers when it fails."""

import contextvars
import logging
from asyncio import Future
from operator import attrgetter
from time import perf_counter
from typing import Any

from asyncpipe.calls.dispatch import Abandoned
from asyncpipe.calls.tickets import Skipped
from asyncpipe.core.errors import ElementError
from asyncpipe.serving.backlog import Entry
from asyncpipe.serving.line import Failed, Line
from asyncpipe.serving.tickets import Request, ServedTicket, Terms

_ALWAYS_LOGGED = 10  # After so many failed batches, only every power of two is.
_INPUTS_LOGGED = 4  # Of one batch.
_is_abandoned = attrgetter("abandoned")

logger = logging.getLogger("asyncpipe")


class BatchTicket(ServedTicket):
    """The callers in one batch. If it fails, each half goes round again as a batch of its own."""

    __slots__ = (
        "_entries",
        "_formed",
        "_line",
        "_part_of",
        "_replies",
        "has_landed",
        "is_in_flight",
        "members",
    )

    def __init__(self, line: Line, entries: list[Entry], part_of: Failed | None) -> None:
        self.members: list[Any] = [ticket for _, ticket in entries]
        priority = max(member.priority for member in self.members) if line.is_ranked else 0
        # The variables are the service's own, and so no caller's.
        super().__init__(Terms(self.members[0].arrived, priority), contextvars.copy_context())
        self._line, self._entries, self._formed = line, entries, perf_counter()
        self._part_of = part_of
        # The model's thread asks between two calls who has left, and these answer the quickest.
        self._replies = [member.reply for member in self.members if type(member) is Request]
        self.is_in_flight, self.has_landed = True, False
        line.in_flight += 1

    @property
    def abandoned(self) -> bool:
        # Until work has gone into it, a batch is cheap to form again without those who left.
        left = (
            map(Future.done, self._replies) if self._replies else map(_is_abandoned, self.members)
        )
        return all(left) if self.worked_on else any(left)

    def __len__(self) -> int:
        return len(self.members)

    def deal(self, rows: list[Any]) -> tuple[list[Any], list[ServedTicket]]:
        """The rows that go on, and their tickets."""
        self.check_count(rows)
        self.note_start()
        self.land()
        return rows, self.members

    def check_count(self, rows: list[Any]) -> None:
        if len(rows) != len(self.members):
            raise ElementError(
                f"a batch of {len(self.members)} requests gave {len(rows)} results: between batch "
                "and unbatch, each function must return one result for each input, in order. "
                "A tuple stands for fields, so return a list of results"
            )

    def note_start(self) -> None:
        """A request's time in the queue ends when work on its first batch begins."""
        started = self.started or self._formed  # A worker process does not tell.
        for member in self.members:
            if not member.was_batched:
                member.started, member.was_batched = started, True

    def fail(self, error: BaseException, *, singly: bool = False, is_fault: bool = True) -> None:
        """With `singly`, no smaller batch of several can be trusted either."""
        if self.has_landed:
            return
        line, entries, whole = self._line, self._entries, self._part_of
        self.land()
        if type(error) is Abandoned and whole is None:
            line.put_back(entries)
        elif type(error) is Abandoned:
            line.regrouped.appendleft((entries, whole))
        elif len(entries) == 1:
            if whole is not None and whole.logs_left:
                whole.logs_left -= 1
                _log_culprit(entries[0], whole.size, error)
            entries[0][1].fail(error)
        else:
            if whole is None:
                is_logged = is_fault and type(error) is not Skipped and self._log_failure(error)
                whole = Failed(len(entries), _INPUTS_LOGGED if is_logged else 0)
            size = 1 if singly else (len(entries) + 1) // 2
            line.regrouped += [(entries[i : i + size], whole) for i in range(0, len(entries), size)]
        line.changed.wake()

    def _log_failure(self, error: BaseException) -> bool:
        count = self._line.failures = self._line.failures + 1
        if count > _ALWAYS_LOGGED and count.bit_count() > 1:
            return False
        logger.warning(
            "a batch of %d requests failed, and runs again in parts (%d so far): %r",
            len(self.members), count, error,
        )  # fmt: skip
        return True

    def give_way(self) -> None:
        """No longer keep later batches from leaving."""
        if self.is_in_flight:
            self.is_in_flight = False
            self._line.make_way()

    def land(self) -> None:
        self.has_landed, self._entries, self._replies = True, [], []
        self.give_way()


def _log_culprit(entry: Entry, among: int, error: BaseException) -> None:
    """In the caller's context, for its request id. What a caller sent stays out of the log."""
    entry[1].variables.copy().run(
        logger.warning,
        "found a bad input in a batch of %d requests: %s",
        among,
        "; ".join([repr(error), *getattr(error, "__notes__", ())]),
    )
