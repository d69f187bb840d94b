"""A Dask cluster as the executor of `map`."""

import asyncio
import uuid
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

from asyncpipe.core import checks
from asyncpipe.core.errors import ArgumentTypeError, require

__all__ = ["DaskExecutor"]

T = TypeVar("T")

_distributed = require("distributed", "dask")
_OPTIONS = ("allow_other_workers", "priority", "resources", "workers")


class DaskExecutor(Executor):
    """Runs a `map` on the workers of a `distributed.Client`, blocking or asynchronous.

        pipe.map(decode_shard, executor=DaskExecutor(client))

    The output is the same as on any other executor, and Dask runs a lost worker's elements again.
    Elements travel in groups that take about `job_seconds` to compute, since a task costs Dask
    some milliseconds. `workers`, `allow_other_workers`, `resources` and `priority` go to
    `Client.submit`. The client stays yours to close.
    """

    def __init__(self, client: Any, *, job_seconds: float = 0.1, **options: Any) -> None:
        if not isinstance(client, _distributed.Client):
            raise ArgumentTypeError(
                f"client must be a distributed.Client, not {type(client).__name__}: "
                "pass Client(cluster) or Client(address)"
            )
        for name in options:
            checks.choice("each option of DaskExecutor", name, *_OPTIONS)
        self.job_seconds = checks.number("job_seconds", job_seconds)
        self._client = client
        self._options = options

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        # A key of its own, or Dask would merge equal calls; a partial, or it would look for tasks
        # among the arguments.
        key = f"asyncpipe-{uuid.uuid4().hex}"
        task = self._client.submit(partial(fn, *args, **kwargs), key=key, **self._options)
        return asyncio.run_coroutine_threadsafe(_result(task), self._client.loop.asyncio_loop)


async def _result(task: Any) -> Any:
    # A client fetches many results in one task of its own. A cancel that reached that task would
    # fail all later fetches, the user's too.
    fetching = asyncio.ensure_future(task)
    fetching.add_done_callback(partial(_release, task))
    try:
        return await asyncio.shield(fetching)
    finally:
        if not task.done():
            task.release()  # Dask cancels it, which ends the fetching.


def _release(task: Any, fetching: asyncio.Future[Any]) -> None:
    task.release()
    if not fetching.cancelled():
        fetching.exception()  # If nobody waits any more, asyncio need not log it.
