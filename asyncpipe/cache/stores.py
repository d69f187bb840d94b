"""Where `cache` keeps a pass: as frames of pickles, in memory or in one file.

The file is the frames, a JSON index, the index's length, and a marker with the format version.
It is written under another name and renamed when whole.
"""

import contextlib
import json
import os
import struct
import zlib
from pathlib import Path
from typing import Any

from asyncpipe.core import descriptors
from asyncpipe.core.atomic import SUFFIX, AtomicFile, is_abandoned
from asyncpipe.core.errors import FormatError

FORMAT_VERSION = 2
_MARKER = b"asyncpipe cache"
_TAIL = struct.Struct(f"<Q{len(_MARKER)}sI")


class Stored:
    """A complete pass. `facts` says what it was made from."""

    version = FORMAT_VERSION

    def __init__(self, counts: list[int], facts: dict[str, Any], frames: list[bytes]) -> None:
        self.counts = counts
        self.facts = facts
        self._frames = frames

    def frame(self, index: int) -> bytes:
        return self._frames[index]

    def close(self) -> None:
        pass


class MemoryWriter:
    def __init__(self) -> None:
        self.counts: list[int] = []
        self._frames: list[bytes] = []

    def write(self, frame: bytes, count: int) -> None:
        self._frames.append(frame)
        self.counts.append(count)

    def commit(self, facts: dict[str, Any]) -> Stored | None:
        return Stored(self.counts, facts, self._frames)

    def discard(self) -> None:
        pass


class StoredFile(Stored):
    """Stays readable when another process replaces the file. Every method blocks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with contextlib.ExitStack() as undo:
            self._file = file = undo.enter_context(descriptors.retrying(lambda: path.open("rb")))
            file.seek(-_TAIL.size, os.SEEK_END)
            length, marker, version = _TAIL.unpack(file.read())
            if marker == _MARKER and version > FORMAT_VERSION:
                raise FormatError(
                    f"{path} has format version {version}, from a newer asyncpipe: "
                    "upgrade, or give cache() another folder"
                )
            file.seek(-_TAIL.size - length, os.SEEK_END)
            index = json.loads(file.read(length))
            super().__init__(index["counts"], index["facts"], [])
            self._places, self.version = index["frames"], version
            undo.pop_all()

    def frame(self, index: int) -> bytes:
        offset, length, checksum = self._places[index]
        self._file.seek(offset)
        frame = self._file.read(length)
        if zlib.crc32(frame) != checksum:
            self._path.unlink(missing_ok=True)
            raise FormatError(
                f"the cache {self._path} is damaged at offset {offset}. "
                "It has been removed, and the next pass builds it again"
            )
        return frame

    def close(self) -> None:
        self._file.close()


def open_stored(path: Path) -> Stored | None:
    try:
        return StoredFile(path)
    except FormatError:
        raise
    except (OSError, ValueError, LookupError, OverflowError, TypeError):  # Absent, or cut short.
        return None


class FileWriter(MemoryWriter):
    """Every method blocks."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._places: list[tuple[int, int, int]] = []
        path.parent.mkdir(parents=True, exist_ok=True)
        for part in path.parent.glob(f"{path.name}.*{SUFFIX}"):
            with contextlib.suppress(OSError):
                if is_abandoned(part, part.stat().st_mtime):
                    part.unlink()
        self._part = AtomicFile(path, path.name)
        self._file = self._part.file

    def write(self, frame: bytes, count: int) -> None:
        self._places.append((self._file.tell(), len(frame), zlib.crc32(frame)))
        self._file.write(frame)
        self.counts.append(count)

    def commit(self, facts: dict[str, Any]) -> None:
        index = json.dumps({"counts": self.counts, "frames": self._places, "facts": facts}).encode()
        self._file.write(index + _TAIL.pack(len(index), _MARKER, FORMAT_VERSION))
        self._part.commit()

    def discard(self) -> None:
        self._part.discard()
