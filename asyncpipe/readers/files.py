"""What every reader does with its files: read them in turn, or through an index."""

import os
from collections.abc import Callable
from typing import Any

from asyncpipe.core.errors import ArgumentTypeError
from asyncpipe.pipeline import Pipeline
from asyncpipe.sources.file_or_folder import FileOrFolder
from asyncpipe.sources.files import Files, ListFiles
from asyncpipe.sources.records import FileNode, ReadFiles
from asyncpipe.storage.config import DEFAULT, File, Storage
from asyncpipe.storage.names import needs_listing

IndexOption = bool | str | os.PathLike[str]


def read_files(
    files: Files, storage: Storage | None, index: IndexOption, read: Callable[[File, int], FileNode]
) -> Pipeline[Any]:
    listed = ListFiles(files, storage)
    if index is not False:
        from asyncpipe.sources.indexed_files import IndexedFiles  # Late, to keep the import quick.

        return Pipeline(IndexedFiles(listed, read, _place_of(index, storage)))
    if listed.known is not None and len(listed.known) == 1:
        return Pipeline(read(listed.known[0], 0))
    several, first = ReadFiles(listed, read), listed.entries[0]
    if len(listed.entries) == 1 and not needs_listing(first.pattern):
        return Pipeline(FileOrFolder(read(File(first.pattern, first.storage), 0), several))
    return Pipeline(several)


def _place_of(index: IndexOption, storage: Storage | None) -> File | None:
    if index is True:
        return None
    place = os.fspath(index) if isinstance(index, os.PathLike) else index
    if not isinstance(place, str) or not place:
        raise ArgumentTypeError(f"index must be True, False, a path or a URL, not {index!r}")
    return place if isinstance(place, File) else File(place, storage or DEFAULT)
