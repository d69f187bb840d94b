"""What every reader does with its files: read them in turn, or through an index."""

import os
from collections.abc import Callable
from typing import Any

from asyncpipe.pipeline import Pipeline
from asyncpipe.sources.files import Files, ListFiles
from asyncpipe.sources.records import FileNode, ReadFiles
from asyncpipe.storage.config import File, Storage

IndexOption = bool | str | os.PathLike[str]


def read_files(
    files: Files, storage: Storage | None, index: IndexOption, read: Callable[[File, int], FileNode]
) -> Pipeline[Any]:
    listed = ListFiles(files, storage)
    if listed.known is not None and len(listed.known) == 1:
        return Pipeline(read(listed.known[0], 0))
    return Pipeline(ReadFiles(listed, read))
