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

    async def outputs(self) -> AsyncGenerator[list[Records] | Fault, None]:
        """The faults, and between them the records that should travel as one chunk."""
        context, source = self._context, self._source
        outputs = self._whole_step()
        while True:
            count = 0
            for kind, run in groupby(outputs, type):
                if kind is Records:
                    records = list(run)
                    count += sum(len(each.items) for each in records)
                    yield records
                    del records
                elif kind is Fault:
                    for fault in run:
                        yield fault
            if not outputs or outputs[-1] is not None:
                return
            del outputs, run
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
                yield output if isinstance(output, Fault) else [output]
                del output
                await context.shared.wait_to_parse(_PIECE_BYTES)
            del chunk

    async def _start_jobs(self) -> Stream:
        """The rest of the parser's outputs, one in each chunk, with the jobs started."""
        while True:
            count = 0
            for output in await off_loop(self._step):
                if output is None:
                    break
                if isinstance(output, Job):
                    count += output.records
                    output = _Started(POOL.submit(output.run), _JOB_GROWTH * output.nbytes)
                yield Chunk([output], NO_STATE)
            else:
                return
            if fault := await self._show(count):
                yield Chunk([fault], NO_STATE)
                return

    def _step(self) -> list[Any]:
        """What the bytes in view give, ending in None unless the file is done."""
        return list(_until_starved(self._parser))

    def _whole_step(self) -> list[Any]:
        return list(run_jobs(_until_starved(self._parser)))

    async def _show(self, records: int) -> Fault | None:
        """Puts more bytes in view, or gives the fault that ends the file."""
        try:
            await self._feed.show(self._source, records)
        except (FormatError, StorageError) as error:
            problem = error if isinstance(error, StorageError) else None
            return Fault(str(error), self._source.offset, last=True, error=problem)
        return None


async def _outputs_of(work: _Started | Records | Fault) -> Iterable[Records | Fault]:
    return await asyncio.wrap_future(work.outputs) if isinstance(work, _Started) else [work]


def _until_starved(parser: Iterator[Output | None]) -> Iterator[Output | None]:
    for output in parser:
        yield output
        if output is None:
            return
