"""Driving a parser over one file, on the loop or ahead of it on threads."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import NO_STATE, Chunk, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import FormatError, StorageError
from asyncpipe.core.locations import shown
from asyncpipe.core.threads import POOL, off_loop
from asyncpipe.formats.base import (
    Fault,
    Format,
    Job,
    Output,
    Records,
    Source,
    run_jobs,
)
from asyncpipe.sources.feed import Feed

_ON_LOOP_BYTES = 32 << 10  # So small a file is parsed sooner than a thread would answer.
_JOBS_AHEAD = 3
_MOST_JOB_BYTES_A_STEP = 2 << 20
_JOB_GROWTH = 4  # About how many times its text a job holds: copies, offsets and columns.
_PIECE_BYTES = 128 << 10  # What taking one output of a job counts as, in the loop's work.


@dataclass(frozen=True, slots=True)
class _Started:
    """A job on its thread. The memory budget counts its `nbytes`."""

    outputs: Future[Iterable[Records | Fault]]
    nbytes: int


class Parsing:
    def __init__(
        self,
        context: Context,
        form: Format,
        feed: Feed,
        source: Source,
        parser: Iterator[Output | None],
    ) -> None:
        self._context, self._format, self._feed = context, form, feed
        self._source, self._parser = source, parser
        self._is_starved = self._is_done = False

    async def outputs(self) -> AsyncGenerator[list[Records] | Fault, None]:
        """The faults, and between them the records that should travel as one chunk."""
        context, source = self._context, self._source
        outputs = self._whole_step()
        while True:
            count = 0
            for group in _grouped(outputs):
                count += 0 if isinstance(group, Fault) else sum(len(each.items) for each in group)
                yield self._skippable(group) if isinstance(group, Fault) else group
                del group
            if self._is_done:
                return
            del outputs
            if fault := await self._show(count):
                yield fault
                return
            if self._format.parses_off_loop and source.offset + len(source.view) > _ON_LOOP_BYTES:
                break
            await context.shared.wait_to_parse(len(source.view))
            if self._format.content:
                outputs = await off_loop(self._whole_step)
            else:
                outputs = self._whole_step()
        # The stage's scope owns the task that reads ahead, and a job that is left just finishes.
        ahead = Buffer(context, self._start_jobs(), _JOBS_AHEAD)
        while chunk := await ahead.get(everything=False):
            for output in await _outputs_of(chunk.items[0]):
                context.stop.check()
                yield self._skippable(output) if isinstance(output, Fault) else [output]
                del output
                await context.shared.wait_to_parse(_PIECE_BYTES)
            del chunk

    async def _start_jobs(self) -> Stream:
        """The rest of the parser's outputs, one in each chunk, with the jobs started."""
        while True:
            count = 0
            for output in await off_loop(self._step):
                if isinstance(output, Job):
                    count += output.records
                    output = _Started(POOL.submit(output.run), _JOB_GROWTH * output.nbytes)
                yield Chunk([output], NO_STATE)
            if self._is_done:
                return
            if fault := await self._show(count):
                yield Chunk([fault], NO_STATE)
                return

    def _step(self) -> list[Any]:
        """What the bytes in view give, or a part of that if the parser had gathered many."""
        outputs, job_bytes = [], 0
        for output in self._parser:
            self._is_starved = output is None
            if output is None:
                break
            outputs.append(output)
            job_bytes += output.nbytes if isinstance(output, Job) else 0
            if job_bytes > _MOST_JOB_BYTES_A_STEP:
                break
        else:
            self._is_done = True
        return outputs

    def _whole_step(self) -> list[Any]:
        return list(run_jobs(self._step()))

    def _skippable(self, fault: Fault) -> Fault:
        if fault.fatal:
            raise FormatError(f"{shown(self._feed.file)}, offset {fault.offset}: {fault.cause}")
        return fault

    async def _show(self, records: int) -> Fault | None:
        """Puts more bytes in view if the parser waits, or gives the fault that ends the file."""
        if not self._is_starved:
            self._context.stop.check()
            return None
        try:
            await self._feed.show(self._source, records)
        except (FormatError, StorageError) as error:
            problem = error if isinstance(error, StorageError) else None
            return Fault(str(error), self._source.offset, last=True, error=problem)
        return None


async def _outputs_of(work: _Started | Records | Fault) -> Iterable[Records | Fault]:
    return await asyncio.wrap_future(work.outputs) if isinstance(work, _Started) else [work]


def _grouped(outputs: list[Any]) -> Iterator[list[Records] | Fault]:
    for kind, run in groupby(outputs, type):
        group = list(run)
        yield from [group] if kind is Records else group
