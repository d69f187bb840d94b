"""What all the reads of a run share: connections, stores, caches and timers."""

import asyncio
import importlib
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from asyncpipe.core.context import Context
from asyncpipe.core.locations import is_web
from asyncpipe.core.threads import off_loop
from asyncpipe.storage import cloud
from asyncpipe.storage.cache import FileCache
from asyncpipe.storage.config import DEFAULT, File, Storage
from asyncpipe.storage.http import Http
from asyncpipe.storage.quota import Quota
from asyncpipe.storage.reply import BLOCK, Backend
from asyncpipe.storage.watchdog import Watchdog

T = TypeVar("T")

_MOST_KEPT = 64  # A service may be sent the names of any number of buckets.


def _default_transport() -> Any:
    return importlib.import_module("asyncpipe.storage.aiohttp_transport").AiohttpTransport()


def _client_backend(client: Any) -> Http:
    return Http(importlib.import_module("asyncpipe.storage.httpx_transport").HttpxTransport(client))


class Session:
    """One for each run, whatever the number of `Storage`s, which lanes may make as they go."""

    def __init__(self) -> None:
        self.quota = Quota()
        self.extra_connections = 0
        self.block_size = BLOCK  # For the next request, whose connection buffers two such blocks.
        self._transport: Any = None
        self._http: Http | None = None
        self._backends: dict[Hashable, Any] = {}
        self._loading = asyncio.Lock()
        self._watchdogs: dict[float | None, Watchdog] = {}
        self._caches: dict[tuple[str, int], FileCache] = {}

    async def backend(self, file: File) -> Backend:
        """Libraries, certificates and credentials are loaded on a thread, and only once."""
        storage = file.storage
        if not is_web(file):
            root = cloud.split(file)[0]
            key = root, repr(storage.options)
            return await self._load(
                key, partial(cloud.Bucket, root, storage, partial(self.web, DEFAULT))
            )
        return await self.web(storage)

    async def web(self, storage: Storage) -> Http:
        if storage.client is not None:
            return await self._load(storage.client, partial(_client_backend, storage.client))
        if self._http is None:
            async with self._loading:
                self._transport = self._transport or await off_loop(_default_transport)
                self._http = Http(self._transport)
        self._transport.block_size = self.block_size
        return self._http

    async def _load(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._backends:
            async with self._loading:
                if key not in self._backends:
                    if len(self._backends) >= _MOST_KEPT:
                        del self._backends[next(iter(self._backends))]
                    self._backends[key] = await off_loop(make)
        found: T = self._backends[key]
        return found

    def watchdog(self, timeout: float | None) -> Watchdog:
        if timeout not in self._watchdogs:
            self._watchdogs[timeout] = Watchdog(timeout)
        return self._watchdogs[timeout]

    def cache(self, storage: Storage) -> FileCache | None:
        if storage.cache_dir is None:
            return None
        key = str(storage.cache_dir), storage.cache_size
        if key not in self._caches:
            self._caches[key] = FileCache(*key)
        return self._caches[key]

    async def close(self) -> None:
        for watchdog in self._watchdogs.values():
            watchdog.close()
        self._backends.clear()
        self.quota.close()
        if self._transport is not None:
            await self._transport.close()


def session_of(context: Context) -> Session:
    return context.shared.run_scope.keep(Session, Session)
