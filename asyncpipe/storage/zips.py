"""The names and the format of a zip's members, with no I/O. `zipfile` reads the directory."""

import functools
import importlib
import re
import stat
import struct
import sys
import threading
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

from asyncpipe.core.errors import StorageError
from asyncpipe.core.locations import digest, is_web, shown
from asyncpipe.storage.folders import select
from asyncpipe.storage.reply import NotFound

MAGIC = b"PK\x03\x04"
HEADER = struct.Struct("<4s22xHH")  # Before each member: the lengths of its name and its extras.
STORED, _DEFLATE, _BZIP2, _LZMA, _ZSTD = 0, 8, 12, 14, 93

_SEAM = re.compile(r"(?<=[^/]\.zip)[/\\]" if sys.platform == "win32" else r"(?<=[^/]\.zip)/", re.I)
_URL_ESCAPES = str.maketrans({"%": "%25", "?": "%3F", "#": "%23"})
_LONGEST_HEADER = HEADER.size + 2 * 0xFFFF
_ENCRYPTED, _UTF_8 = 0x1, 0x800
_MOST_REMEMBERED = 1_000_000  # Members, of all directories but the newest.


class Member(NamedTuple):
    archive_version: str
    start: int  # Of its header.
    end: int  # Its data does not go beyond this.
    packed: int
    size: int
    crc: int
    method: int
    refusal: str  # Why it cannot be read, if so.

    @property
    def version(self) -> str:
        """By content, so that it outlives a copy of the archive or a change to other members."""
        return digest(self.crc, self.size)


Directory = dict[str, Member]


def is_zip(location: str) -> bool:
    return _path_and_query(location)[0][-4:].lower() == ".zip"


def splits(location: str) -> Iterator[tuple[str, str]]:
    """Each way to read a name as an archive and a member. A folder, too, may be called a.zip."""
    if ".zip" in location.lower():
        path, query = _path_and_query(location)
        first = path.find("/", path.index("://") + 3) if "://" in path else 0  # Past any host.
        is_url = is_web(location) or location[:7].lower() == "file://"
        for seam in _SEAM.finditer(path, first + 1) if first >= 0 else ():
            member = path[seam.end() :].replace("\\", "/")
            yield path[: seam.start()] + query, unquote(member) if is_url else member


def may_be_member(location: str) -> bool:
    return ".zip" in location.lower() and any(splits(location))


def joined(archive: str, members: list[str]) -> list[str]:
    """The names that `splits` takes apart."""
    if not is_web(archive):
        return [f"{archive}/{member}" for member in members]
    path, query = _path_and_query(archive)
    return [f"{path}/{member.translate(_URL_ESCAPES)}{query}" for member in members]


def _path_and_query(location: str) -> tuple[str, str]:
    path, mark, query = location.partition("?") if is_web(location) else (location, "", "")
    return path, mark + query


def read_directory(archive: str, version: str, file: Any) -> Directory:
    """The files in an archive, given as a seekable file. Of two with one name, the last counts."""
    import zipfile

    try:
        with zipfile.ZipFile(file) as opened:
            infos, last = opened.infolist(), opened.start_dir
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
        raise StorageError(f"{shown(archive)} is not a whole zip archive: {error}") from None
    starts = sorted(info.header_offset for info in infos)
    ends = dict(zip(starts, [*starts[1:], last], strict=False))
    directory = {}
    for info in infos:
        if (name := _name(info)) and name[-1] != "/":
            start, packed = info.header_offset, info.compress_size
            end = min(ends[start], start + _LONGEST_HEADER + packed)
            facts = packed, info.file_size, info.CRC, info.compress_type, _refusal(info)
            directory[name] = Member._make((version, start, end, *facts))
    return directory


def _name(info: Any) -> str:
    """macOS writes UTF-8 without saying so, and some Windows tools write backslashes."""
    name: str = info.filename
    if not name.isascii() and not info.flag_bits & _UTF_8:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/").removeprefix("./").lstrip("/")


def _refusal(info: Any) -> str:
    if info.flag_bits & _ENCRYPTED:
        return "it has a password"
    if stat.S_ISLNK(info.external_attr >> 16):
        return "it is a symbolic link"
    if info.compress_type not in (STORED, _DEFLATE, _BZIP2, _LZMA, _ZSTD):
        name = "Deflate64" if info.compress_type == 9 else f"method {info.compress_type}"
        return f"it is compressed with {name}"
    if info.compress_size > 2 * info.file_size + _LONGEST_HEADER:  # So a limit on one bounds both.
        return "the zip's directory gives it impossible sizes"
    return ""


class Directories:
    """Those read lately, by the archive's name and version, for all the runs of a process."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Directory] = {}  # The oldest first.
        self._members = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Directory | None:
        return self._known.get(key)

    def read(self, key: Hashable, archive: str, version: str, file: Any) -> Directory:
        """This blocks. Threads that want the same directory wait for the first to read it."""
        with self._lock:
            if key not in self._known:
                directory = read_directory(archive, version, file)
                while self._members > _MOST_REMEMBERED:
                    self._members -= len(self._known.pop(next(iter(self._known))))
                self._known[key] = directory
                self._members += len(directory)
            return self._known[key]


directories = Directories()


def member_of(directory: Directory, archive: str, name: str) -> Member:
    if name not in directory:
        raise NotFound(f"cannot read {shown(archive)}/{name}: the zip has no such member")
    return directory[name]


def only_member(directory: Directory, archive: str) -> Member:
    """Of an archive that is read as one file. A README, or what macOS adds, does not count."""
    names = list(directory) if len(directory) == 1 else select("", directory)
    if len(names) == 1:
        return directory[names[0]]
    if not names:
        raise StorageError(f"{shown(archive)} is a zip that holds no data file")
    examples = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
    raise StorageError(
        f"{shown(archive)} is a zip of {len(names):,} files ({examples}): name one, as in "
        f"{shown(archive)}/{names[0]}, or write a glob, or {shown(archive)}/ for all"
    )


def data_start(name: str, member: Member, header: bytes) -> int:
    """How far past `member.start` the data begins, given the bytes from there on."""
    if member.refusal:
        raise StorageError(f"cannot read {shown(name)}: {member.refusal}. Unpack the zip first")
    if len(header) >= HEADER.size:
        magic, name_length, extra_length = HEADER.unpack_from(header)
        offset: int = HEADER.size + name_length + extra_length
        if magic == MAGIC and member.start + offset + member.packed <= member.end:
            return offset
    raise _damaged(name, "it is not where the zip's directory says")


def unpack(name: str, member: Member, stretch: bytes) -> bytes:
    """A whole member, from the archive's bytes between its start and its end."""
    offset = data_start(name, member, stretch)
    unpacker = Unpacker(name, member)
    content = unpacker.unpack(memoryview(stretch)[offset : offset + member.packed], member.size)
    unpacker.finish()
    return content


class Unpacker:
    """Inflates a member a bounded piece at a time, and never to more than its stated size."""

    __slots__ = ("_crc", "_decompressor", "_member", "_name", "left")

    def __init__(self, name: str, member: Member) -> None:
        self._name, self._member = name, member
        self._decompressor: Any = None
        self._crc = 0
        self.left = member.size

    @property
    def hungry(self) -> bool:
        inner = self._decompressor
        return inner is None or bool(inner.needs_input or inner.eof)

    def unpack(self, data: bytes | memoryview, most: int) -> bytes:
        """`data` is empty unless this is hungry. Stored data comes back whole."""
        method = self._member.method
        if method == STORED or not self.left:
            piece = bytes(data[: self.left])
        else:
            try:
                if self._decompressor is None:
                    self._decompressor, data = _decompressor(method, data)
                piece = self._decompressor.decompress(data, min(most, self.left))
            except Exception as error:  # Each library has a type of its own.
                raise _damaged(self._name, str(error)) from None
        self._crc = _module("isal.isal_zlib").crc32(piece, self._crc)
        self.left -= len(piece)
        return piece

    def finish(self) -> None:
        if self.left or self._crc != self._member.crc:
            raise _damaged(self._name, "it is cut short" if self.left else "its CRC is wrong")


_module = functools.cache(importlib.import_module)


def _decompressor(method: int, data: bytes | memoryview) -> tuple[Any, bytes | memoryview]:
    """One for the method, and the first data as that wants it."""
    if method == _DEFLATE:
        isal = _module("isal.igzip_lib")
        return isal.IgzipDecompressor(isal.DECOMP_DEFLATE), data
    if method == _BZIP2:
        return _module("bz2").BZ2Decompressor(), data
    if method == _ZSTD:
        zstd = _module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
        return zstd.ZstdDecompressor(), data
    # A zip has four bytes before LZMA's five of settings. A .lzma file has the size after them.
    lzma, unknown_size = _module("lzma"), b"\xff" * 8
    return lzma.LZMADecompressor(lzma.FORMAT_ALONE), b"".join([data[4:9], unknown_size, data[9:]])


def _damaged(name: str, reason: str) -> StorageError:
    return StorageError(f"{shown(name)} is damaged: {reason}")
