"""An output folder in S3, Cloud Storage or Azure.

A part is spooled to a nameless local file and sent in one request. A multipart upload that is
killed would leave pieces that no listing shows, and that are paid for until someone finds them.
"""

import dataclasses
import logging
import mmap
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import IO, Any, TypeVar

from asyncpipe.core.backoff import backoff
from asyncpipe.core.errors import StorageError
from asyncpipe.storage import cloud, download
from asyncpipe.storage.config import Storage
from asyncpipe.storage.reply import NotFound, Transient
from asyncpipe.writing.destination import Listing
from asyncpipe.writing.disk import writing_to

T = TypeVar("T")

MOST_BYTES = 4 << 30  # A request may carry 5 GiB, and a part can end a little past its limit.
_BYTES_A_TIMEOUT = 2 << 20

logger = logging.getLogger("asyncpipe")


class Bucket:
    def __init__(self, folder: str, storage: Storage) -> None:
        self._root, key = cloud.split(folder)
        self._prefix = key.strip("/") + "/" if key.strip("/") else ""
        self.location = f"{self._root}/{self._prefix}".rstrip("/")
        self.spool = tempfile.gettempdir()
        self._storage = storage
        self._stores: dict[int, Any] = {}
        self._largest = 0  # Of the parts so far. Copying one takes time too.
        self._sent = ""  # The last draft that may have reached the store.

    def _store(self, size: int) -> Any:
        """obstore's timeout covers a whole request, so a large one needs a longer timeout."""
        patience = 1
        while patience * _BYTES_A_TIMEOUT < size:
            patience *= 4
        if patience not in self._stores:
            timeout = self._storage.timeout and self._storage.timeout * patience
            storage = dataclasses.replace(self._storage, retries=0, timeout=timeout)
            self._stores[patience] = cloud.connect(self._root, storage, listing=True)
        return self._stores[patience]

    def _request(self, name: str, send: Callable[[Any, str], T], size: int = 0) -> T:
        """`send(store, key)`, tried again after a passing fault. It must be safe to repeat."""
        store, place = self._store(size), f"{self.location}/{name}"
        attempts = count(1)
        while True:
            try:
                return send(store, self._prefix + name)
            except Exception as error:
                fault = error if isinstance(error, Transient) else cloud.failure(place, error)
            if isinstance(fault, StorageError):
                raise type(fault)(str(fault).replace("cannot read", "cannot write to", 1))
            if (failures := next(attempts)) > self._storage.retries:
                raise StorageError(
                    f"cannot write to {place}: {fault} "
                    f"(tried {failures} times; Storage(retries=...) sets how often)"
                )
            delay = backoff(failures, download.FIRST_DELAY, download.LONGEST_DELAY)
            logger.info("trying %s again in %.1f s: %s", place, delay, str(fault))
            time.sleep(delay)

    def prepare(self, scratch: str) -> None:
        self.create(scratch, b"first", scratch)
        if self.create(scratch, b"second", scratch) == b"second":
            logger.warning(
                "%s ignores conditional writes, so nothing stops two writers of one rank: "
                "make sure that only one runs at a time",
                self._root,
            )
        self.delete(scratch)

    def list(self, folder: str) -> Listing:
        found = self._request(folder, lambda store, key: store.list_with_delimiter(key or None))
        own = (self._prefix + folder).rstrip("/")  # A console makes a folder as an empty object.
        files = [each["path"] for each in found["objects"] if each["path"] != own]
        return Listing(
            [key.rpartition("/")[2] for key in files],
            [key.rpartition("/")[2] for key in found["common_prefixes"]],
        )

    def read(self, name: str) -> bytes | None:
        with suppress(NotFound):
            return self._request(name, lambda store, key: bytes(store.get(key).bytes()))
        return None

    def draft(self, name: str) -> IO[bytes]:
        with writing_to(self.spool):
            return tempfile.TemporaryFile()

    def stage(self, name: str, draft: IO[bytes]) -> None:
        with writing_to(self.spool), draft:
            draft.flush()
            # Mapped, so that obstore's copy is the only one in memory.
            content = mmap.mmap(draft.fileno(), 0, access=mmap.ACCESS_READ)
        self._largest, self._sent = max(self._largest, len(content)), name
        self._request(
            name,
            lambda store, key: store.put(key, memoryview(content), use_multipart=False),
            len(content),
        )

    def discard(self, name: str, draft: IO[bytes]) -> None:
        with suppress(OSError):
            draft.close()
        if name == self._sent:
            with suppress(Exception):  # One attempt, since the store may be why we are giving up.
                self._store(0).delete(self._prefix + name)

    def create(self, name: str, content: bytes, scratch: str) -> bytes:
        def send(store: Any, key: str) -> bytes:
            try:
                store.put(key, content, mode="create")
            except Exception as error:
                if type(error).__name__ not in ("AlreadyExistsError", "PreconditionError"):
                    raise
            else:
                return content
            try:  # It may be our own, from an attempt whose reply was lost.
                return bytes(store.get(key).bytes())
            except FileNotFoundError:
                raise Transient("another write of it is under way") from None

        return self._request(name, send, len(content))

    def publish(self, staged: str, name: str) -> bool:
        try:
            self._request(
                name,
                lambda store, key: store.copy(self._prefix + staged, key),
                self._largest or MOST_BYTES // 16,
            )
        except NotFound:
            try:
                self._request(name, lambda store, key: store.head(key))
            except NotFound:
                return False
        self.delete(staged)
        return True

    def delete(self, name: str) -> None:
        with suppress(NotFound):
            self._request(name, lambda store, key: store.delete(key))
