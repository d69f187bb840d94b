"""`list_files`: names and patterns to an indexed list of files."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError, StorageError
from asyncpipe.core.indexed import Index, Indexed, Order, at_once
from asyncpipe.core.locations import digest, identity, is_local, is_web
from asyncpipe.core.node import Plan
from asyncpipe.core.threads import off_loop
from asyncpipe.core.workers import for_each
from asyncpipe.sources.unfinished import refuse_unfinished
from asyncpipe.sources.waiting import unless_stopped
from asyncpipe.storage import local, local_zips, zips
from asyncpipe.storage.config import DEFAULT, File, Storage, checked_storage
from asyncpipe.storage.listing import list_entries
from asyncpipe.storage.names import Glob, parse_all
from asyncpipe.storage.reader import file_version
from asyncpipe.storage.reply import Unproven

Name = str | os.PathLike[str]
Files = Name | Iterable[Name]

UNREAD = "unread"  # In a file log, the version of a file that could not be read to its end.
MISSING = "missing"

_FEW = 64  # So many names are hashed on the loop.
_PROBES = 32


class ListFiles(Indexed):
    kind = "list_files"

    def __init__(self, files: Files, storage: Storage | None = None) -> None:
        super().__init__()
        storage = checked_storage(storage)
        names = list(_names(files))
        # If all were given as Files, they come from a listing.
        self._vouched = all(isinstance(name, File) for name in names)
        if storage is not None:
            names = [File(name, storage) if isinstance(name, File) else name for name in names]
        entries: Any = names if self._vouched else parse_all(names, storage or DEFAULT)
        self.entries: list[Any] = entries
        if not self.entries:
            raise ArgumentError("the list of files is empty")
        listed = Glob not in map(type, self.entries)
        self.known: list[File] | None = self.entries if listed else None
        self.length = len(self.entries) if listed else None

    async def index(self, context: Context) -> Index:
        files, tag = await self._listed(context)
        return Index(Order(len(files), tag), at_once(lambda at: [files[i] for i in at.tolist()]))

    async def files(self, context: Context) -> list[File]:
        return (await self._listed(context))[0]

    def origin(self) -> Any:
        """A glob counts as written, so a new match replaces its cache and leaves no old one."""
        return [
            identity(each) if isinstance(each, File) else _without_secrets(each.pattern)
            for each in self.entries
        ]

    async def _listed(self, context: Context) -> tuple[list[File], str]:
        if self._vouched and len(self.entries) <= _FEW:
            return self.entries, tag_of(self.entries)
        # Every round of a repeat sees the same files.
        listing = context.run_scope.keep(id(self.entries), _Listing)
        found = listing.found or await unless_stopped(context.stop, self._list, context)
        listing.found = found
        if context.files_read is not None and self.known is None:
            context.files_read[tuple(self.entries)] = found[1]
        return found

    async def _list(self, context: Context) -> tuple[list[File], str]:
        files = await list_entries(context, self.entries)
        return files, await off_loop(self._check_and_tag, files)

    def _check_and_tag(self, files: list[File]) -> str:
        # One missing file is the reader's to report or skip, but none at all is a wrong name.
        known = self.known
        if known and all(map(is_local, known)) and not any(map(_exists, known)):
            local.look_at(known[0])
        if known is None:
            refuse_unfinished(files)
        return tag_of(files)


class _Listing:
    found: tuple[list[File], str] | None = None

    def close(self) -> None:
        self.found = None


def _exists(file: File) -> bool:
    return os.path.exists(local.path_of(file)) or any(
        os.path.isfile(local.path_of(archive)) for archive, _ in zips.splits(file)
    )


def _without_secrets(pattern: str) -> str:
    return identity(pattern) if is_web(pattern) else pattern


def tag_of(files: list[File]) -> str:
    return digest(*map(identity, files))


@dataclass(frozen=True)
class Skipped:
    """In a file log: a read was given up, whatever other reads of the same file achieved.

    Its value is `MISSING` if there was no such file, and otherwise `UNREAD`.
    """

    file: File


def note_unread(context: Context, file: File, error: BaseException, *, final: bool = True) -> None:
    """If the error is skipped, a cache has to know, since the file may be there next time.

    Unless it is `final`, a later read of the file makes up for it.
    """
    if (log := context.files_read) is not None:
        log[file] = UNREAD
        if isinstance(error, FileNotFoundError):
            log[Skipped(file)] = MISSING
        elif final:
            log[Skipped(file)] = UNREAD


def _names(files: Any) -> Iterator[str]:
    if isinstance(files, Plan):
        raise ArgumentTypeError(
            "files cannot be a pipeline: write files.interleave(reader) or files.flat_map(reader)"
        )
    many = isinstance(files, Iterable) and not isinstance(files, str | bytes | Mapping)
    if not many or isinstance(files, os.PathLike) or hasattr(files, "read"):
        files = [files]
    elif isinstance(files, set | frozenset):  # Its order differs between processes.
        files = sorted(files, key=str)
    for item in files:
        name = os.fspath(item) if isinstance(item, os.PathLike) else item
        if not isinstance(name, str):
            raise ArgumentTypeError(
                "files must be a path, a URL, a pattern or a list of these, "
                f"not {type(name).__name__}"
            )
        yield name


async def file_versions(context: Context, files: list[File]) -> list[str]:
    """Local files are looked at in one hop, and remote ones several at a time.

    One that cannot be reached is `UNREAD`, and one that could change unseen is `Unproven`.
    """
    versions = await off_loop(_local_versions, files)
    unknown = (index for index, file in enumerate(files) if not is_local(file))

    async def probe(index: int) -> None:
        with suppress(StorageError):
            versions[index] = await file_version(context, files[index])

    await unless_stopped(context.stop, for_each, unknown, probe, _PROBES)
    return versions


def _local_versions(files: list[File]) -> list[str]:
    versions = [UNREAD] * len(files)
    for index, file in enumerate(files):
        with suppress(StorageError):
            if is_local(file) and (found := local_zips.find(file)):
                versions[index] = found[1].version
            elif is_local(file):
                status = local.look_at(file)
                version = local.version_of(status)
                is_stream = not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode))
                versions[index] = Unproven(version) if is_stream else version
    return versions
