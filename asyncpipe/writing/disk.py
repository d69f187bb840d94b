"""An output folder on this machine."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from asyncpipe.core import atomic
from asyncpipe.core.errors import StorageError
from asyncpipe.storage.local import path_of
from asyncpipe.storage.reply import Forbidden
from asyncpipe.writing.destination import Listing

_WRITEBACK_BYTES = 4 << 20


@contextmanager
def writing_to(place: str) -> Iterator[None]:
    """Turns the system's errors into ours."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        kind = Forbidden if isinstance(error, PermissionError) else StorageError
        ours = kind(f"cannot write to {place}: {error.strerror or error}")
        ours.errno = error.errno
        raise ours from None


class _EagerFile(io.FileIO):
    """Has the system start on its content early, so that little is left for the final sync."""

    _started = 0

    def write(self, data: Any, /) -> int:
        written = super().write(data)
        if (
            hasattr(os, "posix_fadvise")
            and (size := self.tell() - self._started) > _WRITEBACK_BYTES
        ):
            with suppress(OSError):
                os.posix_fadvise(self.fileno(), self._started, size, os.POSIX_FADV_DONTNEED)
            self._started += size
        return written


class Disk:
    def __init__(self, folder: str) -> None:
        self.location = self.spool = os.path.abspath(os.path.expanduser(path_of(folder)))

    def _path(self, name: str) -> str:
        return os.path.join(self.location, name)

    def prepare(self, scratch: str) -> None:
        folder = os.path.dirname(self._path(scratch))
        with writing_to(self.location):
            os.makedirs(folder, exist_ok=True)
        self.draft(scratch).close()
        self.delete(scratch)
        for parent in os.path.dirname(folder), self.location, os.path.dirname(self.location):
            atomic.sync_folder(parent)

    def list(self, folder: str) -> Listing:
        found, path = Listing([], []), self._path(folder)
        with writing_to(self.location), suppress(FileNotFoundError), os.scandir(path) as entries:
            for entry in entries:
                (found.folders if entry.is_dir() else found.files).append(entry.name)
        return found

    def read(self, name: str) -> bytes | None:
        with (
            writing_to(self.location),
            suppress(FileNotFoundError),
            open(self._path(name), "rb") as file,
        ):
            return file.read()
        return None

    def draft(self, name: str) -> IO[bytes]:
        with writing_to(self.location):
            return io.BufferedWriter(_EagerFile(self._path(name), "xb"))

    def stage(self, name: str, draft: IO[bytes]) -> None:
        with writing_to(self.location):
            atomic.close_durably(draft)
        atomic.sync_folder(os.path.dirname(self._path(name)))

    def discard(self, name: str, draft: IO[bytes]) -> None:
        with suppress(OSError):
            draft.close()
        with suppress(OSError):
            self.delete(name)

    def create(self, name: str, content: bytes, scratch: str) -> bytes:
        path = self._path(name)
        try:
            with writing_to(self.location):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with self.draft(scratch) as file:
                    file.write(content)
                    atomic.close_durably(file)
                atomic.link_if_absent(self._path(scratch), path)
        except StorageError:
            # The name is taken. The writer that took it may have cleared our scratch file away too.
            if (found := self.read(name)) is None:
                raise
            return found
        finally:
            self.delete(scratch)
        atomic.sync_folder(os.path.dirname(path))
        return content

    def publish(self, staged: str, name: str) -> bool:
        with writing_to(self.location), suppress(FileNotFoundError):
            os.replace(self._path(staged), self._path(name))
        atomic.sync_folder(self.location)
        return os.path.exists(self._path(name))

    def delete(self, name: str) -> None:
        with writing_to(self.location), suppress(FileNotFoundError):
            os.unlink(self._path(name))
