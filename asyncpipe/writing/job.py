"""`write`: a pipeline into parts, each committed together with the pipeline's state."""

import asyncio
import logging
import math
import os
import sys
from typing import Any

from asyncpipe.core import checks
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError, PipelineError
from asyncpipe.core.locations import is_local, scheme, shown
from asyncpipe.core.node import Node, require_resumable
from asyncpipe.core.threads import off_loop
from asyncpipe.run import Run
from asyncpipe.stages.progress import Progress
from asyncpipe.storage.cloud import CLOUDS
from asyncpipe.storage.config import DEFAULT, File, Storage, checked_storage
from asyncpipe.writing import bucket, encoders, resuming
from asyncpipe.writing.destination import Destination
from asyncpipe.writing.disk import Disk
from asyncpipe.writing.filling import Filler, Limits, Part
from asyncpipe.writing.identity import Identity, hash_of_names, look_at_files, rank_of, shared_order
from asyncpipe.writing.journal import Job, Journal, Record
from asyncpipe.writing.parts import End, Parts
from asyncpipe.writing.signals import deferring_signals, until_passed_on

CANCEL_SECONDS = 5.0  # How long the calls in progress may go on after `awrite` is cancelled.

logger = logging.getLogger("asyncpipe")


class Writing:
    """One call of `write` or `awrite`. Only those two methods differ; the others block."""

    def __init__(
        self,
        node: Node,
        folder: Any,
        format: str,
        *,
        compression: str | None,
        max_rows: int | None,
        max_bytes: int,
        max_seconds: float | None,
        storage: Storage | None,
        progress: bool | None,
    ) -> None:
        self._node = node
        self._format, self._compression = format, encoders.checked_compression(format, compression)
        self._limits = Limits(
            None if max_rows is None else checks.integer("max_rows", max_rows),
            checks.integer("max_bytes", max_bytes),
            None if max_seconds is None else checks.number("max_seconds", max_seconds),
        )
        own = folder.storage if isinstance(folder, File) else DEFAULT
        self._storage = checked_storage(storage) or own
        self._destination = _destination(folder, self._storage, self._limits)
        if progress is None:
            progress = bool(sys.stderr and sys.stderr.isatty())
        self._shows_progress = checks.flag("progress", progress)
        if not resuming.is_live(node):
            require_resumable(node.traits.unresumable)
        self._has_ended = False

    def run(self) -> list[File]:
        if (run := self._open()) is not None:
            with deferring_signals(run.stop):
                try:
                    with run:
                        for element in run:
                            self._commit(run, element)
                finally:
                    self._close()
        return self._files()

    async def arun(self) -> list[File]:
        if (run := await off_loop(self._open)) is not None:
            with deferring_signals(run.stop):
                # A task of its own, so that a cancel of the caller's cannot tear a commit.
                task = asyncio.create_task(self._drive(run), name="asyncpipe")
                try:
                    await asyncio.wait([task])
                except asyncio.CancelledError:
                    run.stop()
                    self._parts.deadline.set_in(CANCEL_SECONDS)
                    await _wind_down(task)
                    raise
                task.result()
            if not self._has_ended:
                await until_passed_on()
        return self._files()

    async def _drive(self, run: Run[Part | End]) -> None:
        try:
            async with run:
                async for element in run:
                    await off_loop(self._commit, run, element)
        finally:
            await off_loop(self._close)

    def _open(self) -> Run[Part | End] | None:
        """The run that goes on from the last commit, or None if the job is finished."""
        node, (ranks, rank) = self._node, rank_of(self._node)
        encoder = encoders.load(self._format)(self._compression, rank if ranks > 1 else None)
        identity = self._identity = Identity(node)
        job = Job(self._format, self._compression, ranks, identity.sources)
        if ranks > 1:
            job = job._replace(order=shared_order(node), files=look_at_files(node, hash_of_names))
        journal = self._journal = Journal(self._destination, job, rank, encoder.suffix)
        journal.read()
        self._record = Record(
            stages=tuple(node.signature()),
            references=identity.references,
            is_endless=resuming.goes_on_by_itself(node),
        )
        resuming.check(node, journal, identity)
        last, run = journal.last or Record(), None
        self._has_ended = journal.is_finished
        if not self._has_ended:
            encoder.restore(last.layout)
            self._filler = Filler(journal, encoder, self._limits)
            self._parts = Parts(
                self._with_progress(last.rows),
                self._filler,
                self._limits.seconds,
                columns=encoder.takes_columns,
            )
            # Always the first epoch, so that the same command gives the same output.
            run = Run[Part | End](self._parts, None if last.state else 0, last.state, None)
            resuming.warn_of_loss(node, self._limits.seconds)
        journal.recover()
        return run

    def _with_progress(self, done: int) -> Node:
        if not self._shows_progress:
            return self._node
        length = self._node.length
        options = {"desc": "writing", "unit": " rows", "initial": done}
        if length is not None and math.isfinite(length):
            options["total"] = length
        return Progress(self._node, options)

    def _commit(self, run: Run[Part | End], element: Part | End) -> None:
        journal = self._journal
        if isinstance(element, Part):
            state = None if self._node.traits.unresumable else run.state_dict()
            record = self._record._replace(rows=element.rows, state=state, layout=element.layout)
            journal.commit(record, element.draft, element.sidecar)
            return
        if not self._record.is_endless:  # A queue may have more the next time.
            rows = journal.last.rows if journal.last else 0
            journal.commit(self._record._replace(rows=rows, inputs=element.inputs))
        self._has_ended = True

    def _close(self) -> None:
        self._filler.close()
        self._journal.discard_drafts()
        self._identity.note_changes()

    def _files(self) -> list[File]:
        journal, folder = self._journal, self._destination.location
        if not self._has_ended:  # The program's own handler took the signal, and did not raise.
            raise PipelineError(
                f"a signal stopped the writing of {folder}. What was done has been committed"
            )
        names = map(journal.part_name, range(journal.parts))
        return [File(f"{folder}/{name}", self._storage) for name in names]


async def _wind_down(task: asyncio.Task[None]) -> None:
    """Wait for the last commit. Another cancel gives it up."""
    import anyio  # Loaded late, since only a cancel needs it.

    with anyio.CancelScope(shield=True):  # An anyio scope would cancel each further await.
        try:
            await task
        except Exception as error:
            logger.warning("a write that was cancelled also failed: %r", error)


def _destination(folder: Any, storage: Storage, limits: Limits) -> Destination:
    name = os.fspath(folder) if isinstance(folder, os.PathLike) else folder
    if not isinstance(name, str):
        raise ArgumentTypeError(f"folder must be a path or a URL, not {type(folder).__name__}")
    if name and is_local(name):
        return Disk(name)
    if scheme(name) not in CLOUDS:
        raise ArgumentError(
            f"cannot write to {shown(name)!r}: give a path, or a URL that begins with file://, "
            "s3://, gs:// or az://"
        )
    if limits.bytes > bucket.MOST_BYTES:
        raise ArgumentError("in an object store, max_bytes can be at most 4 GiB")
    return bucket.Bucket(name, storage)
