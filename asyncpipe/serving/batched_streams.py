"""A batch that passes through `flat_map`, whose function gives one row for each caller a step."""

import contextvars
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import numpy as np

from asyncpipe.calls.dispatch import Abandoned
from asyncpipe.calls.tickets import Skipped
from asyncpipe.core import tree
from asyncpipe.core.errors import Overloaded, PipelineError
from asyncpipe.core.memory import weigh_all
from asyncpipe.elements.snapshots import is_unchanged
from asyncpipe.serving.batch_tickets import BatchTicket
from asyncpipe.serving.streams import Part, is_end
from asyncpipe.serving.tickets import ServedTicket, Terms

_BYTES_REMEMBERED = 4 << 20  # Of each caller's outputs.
_BYTES_BEHIND = 64 << 20  # By which a reader may trail the quickest one of its batch.
_BYTES_A_PART = 256


class _History:
    """What a caller has been given. If its batch fails, a second run must give the same first."""

    def __init__(self) -> None:
        self.count = 0
        self._rows: list[Any] | None = []
        self._bytes = 0

    @property
    def is_whole(self) -> bool:
        return self._rows is not None

    def add(self, row: Any, weight: int) -> None:
        self.count += 1
        self._bytes += weight
        if self._bytes > _BYTES_REMEMBERED:
            self._rows = None
        elif self._rows is not None:
            self._rows.append(row)

    def has(self, index: int, row: Any) -> bool:
        if self._rows is None:
            return False
        pairs = zip_longest(tree.leaves(row), tree.leaves(self._rows[index]), fillvalue=(None, 0))
        return all(new[0] == old[0] and _is_same(new[1], old[1]) for new, old in pairs)


def _is_same(new: Any, old: Any) -> bool:
    if isinstance(new, np.generic) and isinstance(old, np.generic):
        return new.tobytes() == old.tobytes()
    return is_unchanged(new, old)


def _interrupted() -> PipelineError:
    return PipelineError(
        "the batch of this stream failed, and running it again could not repeat the outputs that "
        "were sent already"
    )


class BatchedStream:
    """Stands to `flat_map` for a batch, as a `Part` does for one request.

    A step is dealt out before the next is made, so the steps stay in order.
    """

    def __init__(self, batch: BatchTicket, on_change: Callable[[], None]) -> None:
        self.batch, self._on_change = batch, on_change
        self._members: list[Part] = batch.members
        self._steps = self._most_ahead = 0
        self._is_dealing = False
        self.variables, batch.worked_on = batch.variables, True
        for member in self._members:
            member.on_change, member.history = on_change, member.history or _History()

    @property
    def abandoned(self) -> bool:
        return self.batch.has_landed or all(member.abandoned for member in self._members)

    @property
    def has_room(self) -> bool:
        """The quickest reader sets the pace, so that a slow one holds up nobody."""
        if self._is_dealing:
            return False
        if any(member.has_room and not member.abandoned for member in self._members):
            return True
        self.batch.give_way()
        return False

    def branch(self, variables: contextvars.Context, most_ahead: int, weight: int) -> "Step":
        self._is_dealing, self._most_ahead = True, most_ahead
        return Step(self, variables)

    def deal(self, rows: list[Any]) -> tuple[list[Any], list[ServedTicket]]:
        self.batch.check_count(rows)
        if not self._steps:
            self.batch.note_start()
        weight = _BYTES_A_PART + weigh_all(rows) // len(rows)
        kept: list[Any] = []
        tickets: list[ServedTicket] = []
        for row, member in zip(rows, () if self.batch.has_landed else self._members, strict=False):
            if member.abandoned:
                continue
            if self._steps < member.history.count:
                if not member.history.has(self._steps, row):
                    member.fail(_interrupted())
            elif is_end(row):
                member.finish()
            elif len(member.outputs or ()) > max(member.ahead, _BYTES_BEHIND // weight):
                member.fail(Overloaded("this stream was read too slowly to keep up with its batch"))
            else:
                member.history.add(row, weight)
                kept.append(row)
                tickets.append(member.branch(member.variables.copy(), self._most_ahead, weight))
        self._steps += 1
        self.end_step()
        return kept, tickets

    def end_step(self) -> None:
        self._is_dealing = False
        self._on_change()

    def finish(self) -> None:
        if self.batch.has_landed:
            return
        self._let_go()
        self.batch.land()
        for member in self._members:
            if not member.abandoned and self._steps < member.history.count:
                member.fail(_interrupted())
            member.finish()

    def fail(self, error: BaseException, **how: bool) -> None:
        if self.batch.has_landed:
            return
        self._let_go()
        for member in self._members if len(self._members) > 1 else ():
            if not (member.abandoned or member.history.is_whole):
                member.fail(_interrupted())
        self.batch.fail(error, **how)
        self._on_change()

    def _let_go(self) -> None:
        for member in self._members:
            member.on_change = None


class Step(ServedTicket):
    """The ticket of one step, from `flat_map` to `unbatch`."""

    __slots__ = ("_stream",)

    def __init__(self, stream: BatchedStream, variables: contextvars.Context) -> None:
        super().__init__(Terms(stream.batch.arrived, stream.batch.priority), variables)
        self._stream = stream

    def __len__(self) -> int:
        return len(self._stream.batch)

    @property
    def abandoned(self) -> bool:
        return self._stream.abandoned

    def deal(self, rows: list[Any]) -> tuple[list[Any], list[ServedTicket]]:
        return self._stream.deal(rows)

    def fail(self, error: BaseException, **how: bool) -> None:
        if type(error) in (Skipped, Abandoned):
            self._stream.end_step()
        else:
            self._stream.fail(error, **how)
