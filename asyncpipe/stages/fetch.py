"""`fetch`: each path or URL to its bytes."""

import dataclasses
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from asyncpipe.calls.job import Job
from asyncpipe.calls.options import Calls
from asyncpipe.calls.runners import Runner, TaskRunner, ThreadRunner
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError, ElementError
from asyncpipe.core.node import Node
from asyncpipe.core.threads import off_loop
from asyncpipe.elements.columns import Column, Columns, OnColumns, adapt
from asyncpipe.stages.mapping import Map
from asyncpipe.storage import local
from asyncpipe.storage.config import DEFAULT, File, Storage, checked_storage, is_local
from asyncpipe.storage.reader import read_remote


class Fetch(Map):
    kind = "fetch"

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

    def function(self, context: Context) -> Callable[[Any], Any]:
        return self._adapt(partial(_fetch, context, self.storage))

    def runner(self, context: Context) -> Runner:
        if self.calls.one_by_one:
            return TaskRunner(context)
        read = self._adapt(partial(_read_local, context, self.storage))
        return _FilesOnThreads(context, read, self._all_local)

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
    return await read_remote(context, File(location, storage))


def _read_local(context: Context, storage: Storage | None, name: Any) -> bytes:
    path = os.fspath(name)
    storage = storage or (name.storage if type(name) is File else DEFAULT)
    if context.files_read is not None:
        context.files_read[File(path, storage)] = local.version_of(local.look_at(path))
    return local.read_whole(path, storage)
