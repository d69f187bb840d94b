"""Refuses to list a folder whose `write` has not ended, or whose parts are not all there."""

import contextlib
import glob
import json
import posixpath
import re
from collections import Counter
from typing import Any

from asyncpipe.core.errors import StateError, StorageError
from asyncpipe.core.locations import is_web, shown
from asyncpipe.storage import listing
from asyncpipe.storage.config import File

_PART = re.compile(r"(.*)/part-(?:\d{5,}-)?\d{8,}\.[a-z0-9.]+")


def refuse_unfinished(files: list[File]) -> None:
    """This blocks. Parts without their records are ordinary files, and pass."""
    folders = Counter(
        File(match[1], file.storage)
        for file in set(files)
        if "/part-" in file and not is_web(file) and (match := _PART.fullmatch(file))
    )
    for folder, listed in sorted(folders.items()):
        with contextlib.suppress(StorageError, ValueError, LookupError):
            if reason := _what_is_missing(folder, listed):
                raise StateError(
                    f"{shown(folder)} lacks rows, because {reason}. To read the parts that are "
                    "there, name them in a list or a brace range, with no wildcard"
                )


def _what_is_missing(folder: File, listed: int) -> str | None:
    job = _load(File(f"{folder}/_asyncpipe/job", folder.storage))
    records = _matches(folder, "_asyncpipe/*/*.commit")
    last = {int(posixpath.basename(posixpath.dirname(file))): file for file in records}
    ends = {rank: _load(file) for rank, file in last.items()}
    if any(record["is_endless"] for record in ends.values()):
        return None
    # The record of a rank's end has no part.
    if ranks := [rank for rank in range(job["ranks"]) if rank not in ends or ends[rank]["staged"]]:
        return f"its write has not finished on ranks {ranks[:20]}. Wait for it, or run it again"
    written = len(records) - len(ends)
    # A glob may have picked only some of them.
    if listed < written and (present := len(_matches(folder, "part-*"))) < written:
        return (
            f"only {present} of its {written} parts are there. If that is meant, delete _asyncpipe"
        )
    return None


def _matches(folder: File, pattern: str) -> list[File]:
    return listing.resolve([listing.Glob(f"{glob.escape(folder)}/{pattern}", folder.storage)])


def _load(file: File) -> Any:
    with file.open() as stream:
        return json.load(stream)
