"""`fetch`: each path or URL to its bytes."""

import asyncio
import dataclasses
import os
from collections import Counter
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from itertools import accumulate
from typing import Any

from asyncpipe.calls.job import Job
from asyncpipe.calls.node import Calling
from asyncpipe.calls.options import Calls
from asyncpipe.calls.runners import TaskRunner, ThreadRunner
from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError, ElementError, StorageError
from asyncpipe.core.history import History, noted, without_note
from asyncpipe.core.locations import identity, is_local
from asyncpipe.core.node import Node
from asyncpipe.core.origins import Origins
from asyncpipe.core.scope import ending
from asyncpipe.core.threads import off_loop
from asyncpipe.elements.columns import Column, Columns, OnColumns, adapt
from asyncpipe.sources.files import note_unread
from asyncpipe.storage import local, local_zips
from asyncpipe.storage.config import DEFAULT, File, Storage, checked_storage
from asyncpipe.storage.reader import read_remote


class Fetch(Calling):
    kind = "fetch"
    only_calls = False
    keeps_history = True

    def __init__(
        self,
        source: Node,
        storage: Storage | None,
        calls: Calls,
        input_col: Columns = None,
        output_col: Column = None,
    ) -> None:
        if calls.executor is not None:
            raise ArgumentError("fetch takes no executor: it chooses threads or tasks by itself")
        self.storage = checked_storage(storage)
        self._adapt = partial(adapt, input_col=input_col, output_col=output_col)
        fn = self._adapt(_fetch)
        if isinstance(fn, OnColumns) and len(fn.inputs) != 1:
            raise ArgumentError("fetch takes one input_col: for several, call fetch once for each")
        super().__init__(source, fn, dataclasses.replace(calls, name=calls.name or self.kind))

    def run(self, context: Context, state: State) -> Stream:
        failures = _Failures(context, self.calls.retries)
        origins = context.shared.run_scope.keep(Origins, Origins)
        on_task = self._adapt(partial(_read_any, context, self.storage, origins, failures))
        on_thread = self._adapt(partial(_read_local, context, self.storage, origins))
        if not context.lineage.replayed:
            return self._read_each(context, state, on_task, on_thread)
        state, history = without_note(state)
        reads = partial(_noting_async, on_task), partial(_noting, on_thread)
        return _with_history(self._read_each(context, state, *reads), history)

    def _read_each(self, context: Context, state: State, on_task: Any, on_thread: Any) -> Stream:
        runner = partial(_FilesOnThreads, context, on_thread, self._all_local)
        return self.call_each(
            context, state, on_task, is_ours=True, runner=None if self.calls.one_by_one else runner
        )

    def _all_local(self, elements: list[Any]) -> bool:
        try:
            if isinstance(self.fn, OnColumns):
                column = self.fn.inputs[0]
                elements = [element[column] for element in elements]
            return all(map(is_local, map(os.fspath, elements)))
        except Exception:  # The call itself will say what is wrong with the element.
            return False


class _FilesOnThreads(TaskRunner):
    """Reads local files many to a hop, on threads, until the first URL comes; then uses tasks."""

    def __init__(
        self, context: Context, read: Callable[[Any], Any], all_local: Callable[[list[Any]], bool]
    ) -> None:
        super().__init__(context)
        self._threads = ThreadRunner(local_zips.keeping_open)
        self._read = read
        self._all_local = all_local
        self._remote = False

    def submit(self, job: Job) -> None:
        self._remote = self._remote or not self._all_local(job.items)
        self.placement = TaskRunner.placement if self._remote else ThreadRunner.placement
        if self._remote:
            super().submit(job)
        else:
            job.fn, self._threads.limit = self._read, self.limit
            self._threads.submit(job)

    async def close(self) -> None:
        self._threads.close()
        await super().close()


class _Failures:
    """Tells a cache downstream of each attempt that failed, and whether it was the last."""

    def __init__(self, context: Context, retries: int) -> None:
        self._context, self._retries = context, retries
        self._counts: Counter[File] = Counter()

    def note(self, file: File, error: BaseException) -> None:
        # A timeout arrives as a cancel. So does the stage's end, which drops only unwanted reads.
        if self._context.files_read is not None and asyncio.current_task() not in ending:
            self._counts[file] += 1
            note_unread(self._context, file, error, final=self._counts[file] > self._retries)


async def _fetch(name: Any) -> bytes:
    """Stands for the reads in a fingerprint. Stored caches depend on its name and defaults."""
    raise NotImplementedError


async def _read_any(
    context: Context,
    storage: Storage | None,
    origins: Origins,
    failures: _Failures,
    name: Any,
    notes: list[History] | None = None,
) -> bytes:
    location = os.fspath(name) if isinstance(name, str | os.PathLike) else name
    if not isinstance(location, str):
        raise ElementError(
            f"fetch needs a path or a URL, and this is a {type(name).__name__}; "
            "if it holds one, say where with input_col="
        )
    file = File(location, storage)
    try:
        if is_local(location):  # Noted here, since the thread goes on after a timeout.
            content, get_version = await off_loop(local.read_any, location, file.storage)
            version = get_version()
        else:
            content, version = await read_remote(context, file)
    except (Exception, asyncio.CancelledError) as error:
        failures.note(file, error)
        raise
    _note(context, file, version, notes)
    origins.note(content, location)
    return content


def _read_local(
    context: Context,
    storage: Storage | None,
    origins: Origins,
    name: Any,
    notes: list[History] | None = None,
) -> bytes:
    path = os.fspath(name)
    storage = storage or (name.storage if type(name) is File else DEFAULT)
    try:
        content, get_version = local.read_any(path, storage)
    except StorageError as error:
        note_unread(context, File(path, storage), error)
        raise
    if notes is not None or context.files_read is not None:
        _note(context, File(path, storage), get_version(), notes)
    origins.note(content, path)
    return content


def _note(context: Context, file: File, version: str, notes: list[History] | None) -> None:
    if context.files_read is not None:
        context.files_read[file] = version
    if notes is not None:
        notes.append(History.of_file(identity(file), version))


def _noting(read: Callable[..., Any], element: Any) -> tuple[Any, History]:
    notes: list[History] = []
    return read(element, notes), notes[0]


async def _noting_async(read: Callable[..., Any], element: Any) -> tuple[Any, History]:
    notes: list[History] = []
    return await read(element, notes), notes[0]


async def _with_history(pairs: Stream, history: History) -> Stream:
    """A replay fetches the files again, so the position has to say what they were."""
    async with aclosing(pairs):
        async for items, after, _ in pairs:
            sums = list(accumulate([file for _, file in items], History.plus, initial=history))
            history = sums[-1]
            yield Chunk([element for element, _ in items], partial(_state, sums, after))
            del items


def _state(sums: list[History], after: After, index: int) -> State:
    return noted(after(index), sums[index + 1])
