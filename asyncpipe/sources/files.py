"""`list_files`: names and patterns to an indexed list of files."""

import asyncio
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError
from asyncpipe.core.indexed import Indexed, View
from asyncpipe.core.node import Plan
from asyncpipe.core.scope import Scope
from asyncpipe.core.threads import off_loop
from asyncpipe.storage import local
from asyncpipe.storage.config import (
    DEFAULT,
    File,
    Storage,
    checked_storage,
    digest,
    identity,
    is_local,
)
from asyncpipe.storage.listing import Glob, parse, resolve
from asyncpipe.storage.reader import file_version

Name = str | os.PathLike[str]
Files = Name | Iterable[Name]

_FEW = 64  # So many names are hashed on the loop.
_PROBES = 32


class ListFiles(Indexed):
    kind = "list_files"

    def __init__(self, files: Files, storage: Storage | None = None) -> None:
        super().__init__()
        storage = checked_storage(storage)
        self.entries: list[Any] = []
        self._vouched = True  # All were given as Files, so they come from a listing.
        for name in _names(files):
            if isinstance(name, File):
                self.entries.append(name if storage is None else File(name, storage))
            else:
                self.entries += parse(name, storage or DEFAULT)
                self._vouched = False
        if not self.entries:
            raise ArgumentError("the list of files is empty")
        listed = Glob not in map(type, self.entries)
        self.known: list[File] | None = self.entries if listed else None
        self.length = len(self.entries) if listed else None

    async def view(self, context: Context) -> View:
        if self._vouched and len(self.entries) <= _FEW:
            return _view(self.entries)
        listing = context.home.keep(self, _Listing)  # Every round of a repeat sees the same files.
        if listing.view is None:
            listing.view = await off_loop(self._list)
        return listing.view

    def _list(self) -> View:
        # One missing file is the reader's to report or skip, but none at all is a wrong name.
        known = self.known
        if known and all(map(is_local, known)) and not any(map(_exists, known)):
            local.look_at(known[0])
        return _view(resolve(self.entries))

    async def versions(self, context: Context) -> list[str]:
        """The version of each file, in order."""
        view = await self.view(context)
        return await file_versions(context, list(view.take(view.indices(0, view.length))))


class _Listing:
    view: View | None = None

    def close(self) -> None:
        self.view = None


def _exists(file: File) -> bool:
    return os.path.exists(local.path_of(file))


def _view(files: list[File]) -> View:
    tag = digest(*map(identity, files))
    return View(len(files), lambda indices: [files[index] for index in indices.tolist()], tag)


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
    """Local files are looked at in one hop, and remote ones several at a time."""
    versions = await off_loop(_local_versions, files)
    unknown = (index for index, file in enumerate(files) if not is_local(file))
    errors: list[Exception] = []

    async def probe() -> None:
        try:
            while not errors and (index := next(unknown, None)) is not None:
                versions[index] = await file_version(context, files[index])
        except Exception as error:
            errors.append(error)

    scope = Scope()
    try:
        await asyncio.wait([scope.spawn(probe()) for _ in range(_PROBES)])
    finally:
        await scope.close()
    if errors:
        raise errors[0]
    return versions


def _local_versions(files: list[File]) -> list[str]:
    return [local.version_of(local.look_at(file)) if is_local(file) else "" for file in files]
