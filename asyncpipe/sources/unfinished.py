"""Refuses to list a folder whose `write` has not ended, since its rows are then too few."""

import contextlib
import json
import posixpath
import re
from typing import Any

from asyncpipe.core.errors import StateError, StorageError
from asyncpipe.core.locations import is_web, shown
from asyncpipe.storage import listing
from asyncpipe.storage.config import File

_PART = re.compile(r"(.*)/part-(?:\d{5,}-)?\d{8,}\.[a-z0-9.]+")


def refuse_unfinished(files: list[File]) -> None:
    """This blocks. Parts without their records are ordinary files, and pass."""
    folders = {
        File(match[1], file.storage)
        for file in files
        if "/part-" in file and not is_web(file) and (match := _PART.fullmatch(file))
    }
    for folder in sorted(folders):
        with contextlib.suppress(StorageError, ValueError, LookupError):
            if ranks := _unfinished_ranks(folder):
                raise StateError(
                    f"{shown(folder)} lacks rows, because its write has not finished on ranks "
                    f"{ranks[:20]}. Wait for it, or run it again. To read the parts that are "
                    "there, name them in a list or a brace range, with no wildcard"
                )


def _unfinished_ranks(folder: File) -> list[int]:
    job = _load(File(f"{folder}/_asyncpipe/job", folder.storage))
    records = listing.resolve(listing.parse(f"{folder}/_asyncpipe/*/*.commit", folder.storage))
    last = {int(posixpath.basename(posixpath.dirname(file))): file for file in records}
    return [rank for rank in range(job["ranks"]) if rank not in last or _goes_on(_load(last[rank]))]


def _goes_on(record: Any) -> bool:
    """The record of the end has no part."""
    return record["staged"] is not None and not record["is_endless"]


def _load(file: File) -> Any:
    with file.open() as stream:
        return json.load(stream)
