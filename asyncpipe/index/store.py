"""An index as a file: a header, and the compressed layouts by key.

The header has a magic word, the format version and a checksum. One file can serve several readers
and lists of files, since a key tells both the reader's settings and the file.
"""

import asyncio
import logging
import os
import struct
import zlib
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec

from asyncpipe.core.atomic import AtomicFile
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError, StorageError
from asyncpipe.core.locations import digest, identity, is_local, is_web, shown
from asyncpipe.core.threads import off_loop
from asyncpipe.index.layout import Layout
from asyncpipe.storage import cloud, local
from asyncpipe.storage.config import File
from asyncpipe.storage.reader import read_remote

Layouts = dict[str, Layout]

FORMAT_VERSION = 1
SUFFIX = ".index"
_MAGIC = b"APINDEX\0"
_HEADER = struct.Struct("<8sII")
_LOCK_POLL_SECONDS = 0.05

logger = logging.getLogger("asyncpipe")


def encoded(layouts: Mapping[str, Layout]) -> bytes:
    body = zlib.compress(msgspec.msgpack.encode(layouts), 3)
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, zlib.crc32(body)) + body


def decoded(content: bytes, place: str) -> Layouts:
    """Nothing if it is damaged or of another version, so that it is built again."""
    with suppress(struct.error, zlib.error, msgspec.DecodeError):
        body = content[_HEADER.size :]
        if _HEADER.unpack_from(content) == (_MAGIC, FORMAT_VERSION, zlib.crc32(body)):
            return msgspec.msgpack.decode(zlib.decompress(body), type=Layouts)
    logger.warning("the index %s is damaged or of another version, and is built again", place)
    return {}


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "asyncpipe", "index")


class Store:
    """Where one reader keeps its index. One at a URL also has a copy in the user's cache folder."""

    def __init__(self, place: File | None, name: str) -> None:
        """`name` is that of the file, unless `place` is one and not a folder."""
        self._remote: File | None = None
        self._is_chosen = place is not None and is_local(place)
        if place is None:
            self._path = _cache_folder() / (name + SUFFIX)
        elif self._is_chosen:
            self._path = Path(local.path_of(place))
            if place.endswith("/") or self._path.is_dir():
                self._path /= name + SUFFIX
        else:
            self._remote = File(place + name + SUFFIX, place.storage) if place[-1] == "/" else place
            self._path = _cache_folder() / (digest(identity(self._remote)) + SUFFIX)
        self._can_write = True
        self._can_publish = self._remote is not None and not is_web(self._remote)

    async def load(self) -> Layouts:
        return await off_loop(self._read)

    def _read(self) -> Layouts:
        try:
            return decoded(self._path.read_bytes(), str(self._path))
        except OSError:
            return {}

    async def load_remote(self, context: Context) -> Layouts | None:
        """None if the index has no URL."""
        if self._remote is None:
            return None
        try:
            content, _ = await read_remote(context, self._remote)
        except FileNotFoundError:
            return {}
        self._can_publish &= _MAGIC.startswith(content[: len(_MAGIC)])
        return await off_loop(decoded, content, shown(self._remote))

    async def save(self, layouts: Layouts) -> None:
        if self._can_write:
            await off_loop(self._write, layouts.copy())

    def _write(self, layouts: Layouts) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if self._is_chosen:
                self._move_other_file_aside()
            temporary = AtomicFile(self._path, f".{self._path.name}")
            try:
                temporary.file.write(encoded(layouts))
                if self._is_chosen:  # It is for others to read too.
                    os.chmod(temporary.file.name, self._path.parent.stat().st_mode & 0o666)
                temporary.commit()
            except BaseException:
                temporary.discard()
                raise
        except OSError as error:
            self._can_write = False
            logger.warning("the index cannot be kept, so each program builds it anew: %s", error)

    def _move_other_file_aside(self) -> None:
        """What stands there may be no damaged index, but a file of the user's."""
        with suppress(FileNotFoundError):
            with self._path.open("rb") as file:
                head = file.read(len(_MAGIC))
            if not _MAGIC.startswith(head):
                aside = self._path.with_name(f"{self._path.name}.{os.urandom(4).hex()}.old")
                self._path.rename(aside)
                logger.warning("%s was no index, and is now %s", self._path, aside.name)

    async def publish(self, layouts: Layouts) -> None:
        """Not to a web server, which takes no uploads, nor over an object that is no index."""
        if self._remote is not None and self._can_publish:
            try:
                await off_loop(_upload, self._remote, layouts)
            except StorageError as error:
                logger.warning("the index is kept only on this machine: %s", error)

    @asynccontextmanager
    async def locked(self, context: Context) -> AsyncIterator[None]:
        """Keeps other builders waiting. The system frees the lock if this one is killed."""
        descriptor = None
        try:
            # Without a place to write or a file system that locks, each builds for itself.
            with suppress(OSError, ImportError):
                import fcntl  # Late, since Windows has none.

                self._path.parent.mkdir(parents=True, exist_ok=True)
                lock = self._path.with_name(f".{self._path.name}.lock")
                descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
                while True:
                    with suppress(BlockingIOError):
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        break
                    context.stop.check()
                    await asyncio.sleep(_LOCK_POLL_SECONDS)
            yield
        finally:
            if descriptor is not None:
                with suppress(OSError):  # A process that was forked meanwhile shares the lock.
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
                os.close(descriptor)

    def refuse_to_overwrite(self, files: list[File]) -> None:
        """A damaged index is replaced, so a slip of the pen must not name one of the data files."""
        own = self._remote or os.path.abspath(self._path)
        if self._remote or self._is_chosen:
            for file in files:
                if own == (os.path.abspath(local.path_of(file)) if is_local(file) else file):
                    raise ArgumentError(
                        f"index= names {shown(file)}, which is among the files to read. Keep the "
                        "index elsewhere, or end its name with .index"
                    )


def _upload(file: File, layouts: Layouts) -> None:
    root, key = cloud.split(file)
    store = cloud.connect(root, file.storage, listing=True)
    try:
        store.put(key, encoded(layouts))
    except Exception as error:
        raise StorageError(str(cloud.failure(file, error))) from None
