"""`fetch`: each path or URL to its bytes."""

import dataclasses
import os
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
from asyncpipe.core.errors import ArgumentError, ElementError
from asyncpipe.core.history import FileLog, History, noted, without_note
from asyncpipe.core.locations import is_local
from asyncpipe.core.node import Node
from asyncpipe.core.threads import off_loop
from asyncpipe.elements.columns import Column, Columns, OnColumns, adapt
from asyncpipe.sources.files import noting_failure
from asyncpipe.storage import local
from asyncpipe.storage.config import DEFAULT, File, Storage, checked_storage
from asyncpipe.storage.reader import read_remote


class Fetch(Calling):
    kind = "fetch"
    only_calls = False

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
        if not context.lineage.replayed:
            reads = [
                self._adapt(partial(fn, context, self.storage)) for fn in (_fetch, _read_local)
            ]
            return self._read_each(context, state, *reads)
        return self._with_versions(context, *without_note(state))

    def _read_each(self, context: Context, state: State, on_task: Any, on_thread: Any) -> Stream:
        runner = partial(_FilesOnThreads, context, on_thread, self._all_local)
        return self.call_each(
            context, state, on_task, is_ours=True, runner=None if self.calls.one_by_one else runner
        )

    async def _with_versions(self, context: Context, state: State, history: History) -> Stream:
        """A replay fetches the files again, so the position has to say what they were."""
        on_task = partial(_fetch_noted, self._adapt, context, self.storage)
        on_thread = partial(_read_noted, self._adapt, context, self.storage)
        async with aclosing(self._read_each(context, state, on_task, on_thread)) as stream:
            async for pairs, after, _ in stream:
                sums = list(accumulate([file for _, file in pairs], History.plus, initial=history))
                history = sums[-1]
                yield Chunk([element for element, _ in pairs], partial(_state, sums, after))
                del pairs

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
        self._threads = ThreadRunner()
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


async def _fetch(context: Context, storage: Storage | None, name: Any) -> bytes:
    location = os.fspath(name) if isinstance(name, str | os.PathLike) else name
    if not isinstance(location, str):
        raise ElementError(
            f"fetch needs a path or a URL, and this is a {type(name).__name__}; "
            "if it holds one, say where with input_col="
        )
    if is_local(location):
        return await off_loop(_read_local, context, storage, location)
    file = File(location, storage)
    with noting_failure(context, file):
        return await read_remote(context, file)


def _read_local(context: Context, storage: Storage | None, name: Any) -> bytes:
    path = os.fspath(name)
    storage = storage or (name.storage if type(name) is File else DEFAULT)
    if context.files_read is None:
        return local.read_whole(path, storage)
    with noting_failure(context, file := File(path, storage)):
        context.files_read[file] = local.version_of(local.look_at(path))
        return local.read_whole(path, storage)


async def _fetch_noted(place: Any, context: Context, storage: Storage | None, element: Any) -> Any:
    log = FileLog(context.files_read)
    element = await place(partial(_fetch, context.replace(files_read=log), storage))(element)
    return element, log.history()


def _read_noted(place: Any, context: Context, storage: Storage | None, element: Any) -> Any:
    log = FileLog(context.files_read)
    element = place(partial(_read_local, context.replace(files_read=log), storage))(element)
    return element, log.history()


def _state(sums: list[History], after: After, index: int) -> State:
    return noted(after(index), sums[index + 1])
