"""The layout that a writer leaves beside a part, so that the part needs no scan.

For each part of JSONL, WebDataset or TFRecord, a writer makes a `Cutter`, and calls `add(ends)` as
it goes, with the offset just past each record in the uncompressed content. For JSONL it also passes
the records' line numbers, from 1. It then stores `sidecar(...)` under `sidecar_name(part's name)`,
relative to the part's folder. Parquet and arrays describe themselves, and need none.
"""

import posixpath

from asyncpipe.core.context import Context
from asyncpipe.core.errors import StorageError
from asyncpipe.core.locations import is_local
from asyncpipe.core.threads import off_loop
from asyncpipe.index.cutting import Cutter
from asyncpipe.index.layout import Layout
from asyncpipe.index.store import SUFFIX, decoded, encoded
from asyncpipe.storage import local
from asyncpipe.storage.config import File
from asyncpipe.storage.reader import open_random, read_remote

PART_PREFIX = "part-"  # No other file's sidecar is looked for.


def sidecar_name(part: str) -> str:
    return f"_index/{part}{SUFFIX}"


def sidecar(reader: str, cutter: Cutter, size: int, stored_size: int, *, compressed: bool) -> bytes:
    """`reader` is a name such as "read_jsonl". `size` is before any compression."""
    return encoded({f"{reader} {stored_size}": cutter.layout("", size, seeks=not compressed)})


async def written_layout(context: Context, reader: str, file: File) -> Layout | None:
    folder, name = posixpath.split(file)
    if not name.startswith(PART_PREFIX) or "?" in name:
        return None
    place = File(posixpath.join(folder, sidecar_name(name)), file.storage)
    try:
        if is_local(place):
            content, _ = await off_loop(local.read_whole, place, place.storage)
        else:
            content, _ = await read_remote(context, place)
    except StorageError:
        return None
    opened = await open_random(context, file)
    layout = decoded(content, place).get(f"{reader} {opened.size}")
    return layout and layout._replace(version=opened.version, is_written=True)
