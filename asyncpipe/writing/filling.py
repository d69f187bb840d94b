"""Rows into parts. Where a part ends depends on its rows alone, and not on how they arrive."""

import threading
from time import sleep, thread_time
from typing import Any, NamedTuple

from asyncpipe.core.blocks import Block
from asyncpipe.core.errors import ElementError, PipelineError
from asyncpipe.core.pace import resize
from asyncpipe.writing.disk import writing_to
from asyncpipe.writing.encoders.base import Encoder, Piece
from asyncpipe.writing.journal import Draft, Journal


class Limits(NamedTuple):
    rows: int | None
    bytes: int
    seconds: float | None


class Part(NamedTuple):
    """Whole, and ready for its commit."""

    draft: Draft
    rows: int  # In this part and all before it.
    layout: Any
    sidecar: bytes | None


class Filler:
    """Fills one part after another. Its methods block, and are meant for a thread."""

    def __init__(self, journal: Journal, encoder: Encoder, limits: Limits) -> None:
        self._journal, self._encoder, self._limits = journal, encoder, limits
        self._total = journal.last.rows if journal.last else 0
        self._draft: Draft | None = None
        self._rows = self._bytes = 0  # In the open part.
        self._step = 1  # Rows to encode at once: so few that the loop soon gets the GIL back.
        self._is_closed = False
        self._lock = threading.Lock()
        self.is_full = False
        self.misfit: ElementError | None = None  # Why the next row cannot be written.

    def add(self, block: Block) -> int:
        """Write rows until the part is full or one does not fit the format; gives how many."""
        done = 0
        with self._lock, writing_to(self._journal.destination.spool):
            while done < len(block) and not (self.is_full or self.misfit or self._is_closed):
                room = self._limits.rows - self._rows if self._limits.rows else self._step
                done += self._add_some(block[done : done + min(self._step, room)])
        return done

    def _add_some(self, block: Block) -> int:
        began = thread_time()
        try:
            piece = self._encoder.encode(block, self._total)
        except Exception as error:
            # Halving finds the very row, at no cost to those that fit.
            self._step = max(1, len(block) // 2)
            if len(block) == 1:
                self.misfit = self._misfit(error)
            return 0
        seconds = thread_time() - began
        count = self._write(piece)
        self._step = resize(self._step, count, seconds, self._encoder.seconds)
        if seconds > self._encoder.seconds / 2:
            sleep(0)  # Hands over the GIL, for which the loop would otherwise wait 5 ms at a time.
        return count

    def _write(self, piece: Piece) -> int:
        count = int(piece.ends.searchsorted(self._limits.bytes - self._bytes, "right"))
        if self._draft is None:
            count = max(1, count)  # A row that is larger than the limit has a part to itself.
            self._draft = self._journal.draft()
            self._encoder.begin(self._draft.file)
        elif piece.needs_new_part:
            count = 0
        if count:
            self._encoder.write(piece, count)
            self._bytes += int(piece.ends[count - 1])
            self._rows += count
            self._total += count
        is_at_limit = self._rows == self._limits.rows or self._bytes >= self._limits.bytes
        self.is_full = is_at_limit or count < len(piece.ends)
        return count

    def _misfit(self, error: Exception) -> ElementError:
        misfit = ElementError(f"cannot write row {self._total} as {self._encoder.format}: {error}")
        misfit.__cause__ = None if isinstance(error, PipelineError) else error
        return misfit

    def finish(self) -> Part:
        """End the open part."""
        with self._lock, writing_to(self._journal.destination.spool):
            assert self._draft is not None
            sidecar = self._encoder.end()
            part = Part(self._draft, self._total, self._encoder.layout, sidecar)
            self._draft, self._rows, self._bytes, self.is_full = None, 0, 0, False
            return part

    def close(self) -> None:
        """Give up the open part, once a call that was abandoned on its thread has returned."""
        self._is_closed = True
        with self._lock:
            self._encoder.close()
