"""S3, Cloud Storage and Azure as a back end, through obstore."""

import atexit
import os
import re
import sys
import threading
from collections.abc import Awaitable, Callable
from datetime import timedelta
from time import monotonic, sleep
from typing import Any
from urllib.parse import quote

from asyncpipe.core import engine
from asyncpipe.core.errors import ArgumentError, StorageError, require
from asyncpipe.core.locations import scheme, scrubbed, shown
from asyncpipe.core.threads import off_loop
from asyncpipe.storage import credentials
from asyncpipe.storage.config import File, Storage
from asyncpipe.storage.folders import has_suffix
from asyncpipe.storage.http import Http
from asyncpipe.storage.reply import (
    BLOCK,
    BadRange,
    ByteRange,
    NotFound,
    Reply,
    Route,
    Stamp,
    Transient,
    refusal,
)

CLOUDS = {"s3": "s3", "s3a": "s3", "gs": "gs", "az": "az", "abfs": "az", "abfss": "az"}

_STATUS = re.compile(r"status code: (\d{3})")
_STATUSES = {
    "FileNotFoundError": 404,
    "NotFoundError": 404,
    "NotModifiedError": 304,
    "PermissionDeniedError": 403,
    "UnauthenticatedError": 401,
}
_FOREVER = timedelta(days=365)
_WARY_SECONDS = 60
_EXIT_SECONDS, _QUIET_SECONDS = 2.0, 0.05
_NO_RANGE, _NO_LENGTH = "Received non-partial response", "Content-Length Header missing"
_EMPTY_RANGE = "bytes 0--1/0"  # Azurite's answer to any range of an empty object.
_first_user: list[int] = []


@atexit.register
def _let_obstore_leave() -> None:
    """Its threads are still in Python when a future is done, and come back for a cancelled one.

    One that wants the GIL while the interpreter ends kills the process, and obstore has no way
    to stop them. So wait until no thread that Python did not start has been seen for a moment.
    """
    if _first_user != [os.getpid()]:
        return
    engine._bridge.close_all()  # Runs that are still open would go on making requests.
    began = last_seen = monotonic()
    while monotonic() < min(began + _EXIT_SECONDS, last_seen + _QUIET_SECONDS):
        sleep(0.001)
        ours = {each.ident for each in threading.enumerate() if "Dummy" not in type(each).__name__}
        if sys._current_frames().keys() - ours:
            last_seen = monotonic()


def split(location: str) -> tuple[str, str]:
    """The bucket's URL and the key, which is taken as written: `%`, `#` and `?` mean nothing."""
    name = scheme(location)
    if name not in CLOUDS:
        raise ArgumentError(
            f"cannot read {shown(location)}: give a path, or a URL that begins with "
            "file://, http://, https://, s3://, gs://, az:// or hf://"
        )
    bucket, _, key = location[len(name) + 3 :].partition("/")
    if not bucket or ":" in bucket:
        raise ArgumentError(
            f"write an object as {name}://bucket/key, and give any credentials as "
            "Storage(options=...) or in the environment"
        )
    return f"{name}://{bucket}", key


def connect(root: str, storage: Storage, *, listing: bool = False) -> Any:
    """The store for a bucket. This blocks, since it loads libraries and may look for credentials.

    Reads leave retries and timeouts to our reader. A listing's pages are retried by obstore.
    """
    stores = require("obstore.store", "cloud")
    _first_user.append(os.getpid())
    del _first_user[1:]
    if _first_user[0] != os.getpid():
        raise StorageError("an object store cannot be used on both sides of a fork: use spawn")
    options = _options_of(storage)
    timeout = timedelta(seconds=storage.timeout) if listing and storage.timeout else _FOREVER
    # obstore only ever uses plain HTTP for an endpoint that was given so.
    client = {"allow_http": True, "timeout": timeout} | options.pop("client_options", {})
    retry = {"max_retries": storage.retries if listing else 0}
    try:
        if (cloud := CLOUDS[scheme(root)]) == "s3":
            options = credentials.for_s3(options)
        elif cloud == "az":
            options = credentials.for_azure(_without_account(root, options))
        return stores.from_url(root, client_options=client, **{"retry_config": retry} | options)
    except (StorageError, ImportError):
        raise
    except Exception as error:
        raise StorageError(f"cannot open {root}: {_reason(error)}") from None


def _options_of(storage: Storage) -> dict[str, Any]:
    """None, as from `os.getenv`, means that an option is not given."""
    options = dict(storage.options or {})
    options = dict(options.pop("config", None) or {}) | options
    return {name: value for name, value in options.items() if value is not None}


def _without_account(root: str, options: dict[str, Any]) -> dict[str, Any]:
    """`abfss://container@account...` names the account, and obstore refuses to hear it twice."""
    if not (account := root.partition("@")[2].partition(".")[0]):
        return options
    given = credentials.settings_of(options).get("account_name", account)
    if given.lower() != account.lower():
        raise StorageError(f"{root} is in the account {account}, but account_name is {given}")
    return {k: v for k, v in options.items() if credentials.short_name(k) != "account_name"}


def _reason(error: Exception) -> str:
    reason = scrubbed(str(error).partition("\n\nDebug source")[0])[:500]
    if "redirect without LOCATION" in reason:
        reason += "; name the bucket's region with Storage(options={'region': ...})"
    return reason


def failure(location: str, error: Exception) -> Exception:
    """What an error of obstore's means. Only its text tells most statuses."""
    kind, reason = type(error).__name__, _reason(error)
    status = _STATUS.search(reason)
    if kind in _STATUSES or status:
        return refusal(location, int(status[1]) if status else _STATUSES[kind], reason)
    if kind == "GenericError" and "redirect" not in reason and "ertificate" not in str(error):
        return Transient(reason)
    return StorageError(f"cannot read {shown(location)}: {reason}")


class Bucket:
    """Made on a thread, and used on the loop. `web` gives the run's own HTTP client."""

    def __init__(self, root: str, storage: Storage, web: Callable[[], Awaitable[Http]]) -> None:
        self._store = connect(root, storage)
        self._web = web
        self._google: credentials.GoogleAccess | None = None
        self.wary_until = 0.0

    async def get(
        self, file: File, byte_range: ByteRange | None, unless: str, route: Route
    ) -> Reply:
        options: dict[str, Any] = {"if_none_match": unless} if unless else {}
        if byte_range is not None:
            options["range"] = {"offset": byte_range[0]} if byte_range[1] is None else byte_range
        try:
            result = await self._store.get_async(split(file)[1], options=options)
        except Exception as error:
            if scheme(file) == "gs" and (_NO_RANGE in str(error) or _NO_LENGTH in str(error)):
                return await self._get_transcoded(file, byte_range, unless)
            raise _explained(file, error) from None
        meta, start = result.meta, None if byte_range is None else result.range[0]
        stamp = Stamp(meta["e_tag"] or "", meta["last_modified"].isoformat(), meta["size"])
        encoding = result.attributes.get("Content-Encoding", "")
        # Each piece costs a hop, but a break loses the unfinished one, so it makes them small.
        stream = result.stream(min_chunk_size=1 if monotonic() < self.wary_until else BLOCK // 2)
        return Reply(_Body(self, stream), stamp, start, True, encoding)

    async def _get_transcoded(self, file: File, byte_range: ByteRange | None, unless: str) -> Reply:
        """Cloud Storage inflates a gzip-encoded object, and then gives no length and no range.

        obstore refuses such a reply, so the object is read like any URL.
        """
        options = _options_of(file.storage)
        self._google = self._google or await off_loop(credentials.GoogleAccess, options)
        url = f"{self._google.base_url}/{quote(file.partition('://')[2])}"
        web, headers = await self._web(), await self._google.headers()
        return await web.request(file, url, headers, byte_range, unless, Route())


def _explained(file: File, error: Exception) -> Exception:
    if _NO_RANGE in str(error) or _EMPTY_RANGE in str(error):
        return BadRange()  # The reader then asks for the whole.
    meaning = failure(file, error)
    if isinstance(meaning, NotFound) and (file.endswith(".parquet") or not has_suffix(file)):
        return NotFound(f"{meaning}. If it is a folder, write {shown(file)}/")
    return meaning


class _Body:
    def __init__(self, bucket: Bucket, stream: Any) -> None:
        self._bucket = bucket
        self._stream = stream

    async def read(self) -> bytes:
        try:
            return bytes(await anext(self._stream))
        except StopAsyncIteration:
            return b""
        except BaseException as error:  # A stall arrives as a cancel.
            self._bucket.wary_until = monotonic() + _WARY_SECONDS
            if not isinstance(error, Exception):
                raise
            raise Transient(_reason(error)) from None

    async def aclose(self) -> None:
        self._stream = None  # Dropping it closes the connection.
