"""What tells one job from another, so that a folder never passes for the output of another."""

import stat
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from asyncpipe.calls.node import function_name
from asyncpipe.core.chunk import Chunk, State, Stream, constant
from asyncpipe.core.context import Context
from asyncpipe.core.locations import digest, is_local
from asyncpipe.core.node import Node
from asyncpipe.core.threads import off_loop
from asyncpipe.core.traits import Needs
from asyncpipe.core.tree import leaves
from asyncpipe.run import Run
from asyncpipe.sources.arrays import FromArrays
from asyncpipe.sources.files import UNREAD, file_versions, tag_of
from asyncpipe.sources.stored_arrays import Reader, StoredArray
from asyncpipe.storage import local
from asyncpipe.storage.config import File
from asyncpipe.writing.hashes import SAMPLES, hash_of, map_behind
from asyncpipe.writing.references import Named, hashes_of

_Hashing = Callable[[Context, list[File]], Awaitable[str | None]]

_MOST_REMOTE = 4096  # Files that are asked for their versions.
_MOST_HASHED_FILES, _MOST_HASHED_BYTES = 1024, 64 << 20

# A run may change what it was given, as a counter or a map that edits its rows does. That does not
# make another job, so these lead from the hash after a run back to the one before.
_data_before: weakref.WeakKeyDictionary[Node, dict[str, str]] = weakref.WeakKeyDictionary()
_reference_before: dict[tuple[str, str], str] = {}


def rank_of(node: Node) -> tuple[int, int]:
    """How many ranks there are, and which this is. A shard of a shard counts as one among all."""
    ranks, rank = 1, 0
    for count, index in node.traits.shards:
        ranks, rank = ranks * count, rank * count + index
    return ranks, rank


def shared_order(node: Node) -> str:
    """A hash of the stages before `shard`, in which all ranks must agree."""
    shards = [each for each in node.walk() if each.kind == "shard"]
    return digest(
        [each.source.signature(Needs()) for each in shards if not each.source.traits.shards]
    )


class Identity:
    """Made before a run. `sources` is the same on all ranks, and `references` need not be."""

    def __init__(self, node: Node) -> None:
        self._node = node
        sources = [each for each in node.walk() if not each.inputs]
        self._data = {}
        for source in sources:
            now = _hash_of_data(source)
            self._data[source] = _data_before.get(source, {}).get(now, now)
        named = [{k: v for k, v in each.settings.items() if k != "shard"} for each in sources]
        self.sources = digest(named, [(s.kind, s.origin(), self._data[s]) for s in sources])
        self._now = hashes_of(_given(node))
        self.references = {
            name: _reference_before.get((name.rstrip("#"), now), now)
            for name, now in self._now.items()
        }

    def first_change(self, stored: dict[str, str]) -> str | None:
        """A name that only one side has is part of something that differs, or that a run filled."""
        for name, now in self._now.items():
            if stored.get(name, now) not in (now, self.references[name]):
                return name.rstrip("#")
        return None

    def note_changes(self) -> None:
        """After the run."""
        if any(any(map(callable, each.content)) for each in self._node.walk()):
            for source, before in self._data.items():
                _data_before[source] = {_hash_of_data(source): before}
        for name, now in hashes_of(_given(self._node)).items():
            if (before := self.references.get(name, now)) != now:
                _reference_before[name.rstrip("#"), now] = before


def _contents(node: Node) -> list[Any]:
    return node.columns if isinstance(node, FromArrays) else list(node.content)


def _is_data(part: Any) -> bool:
    return type(part) in (list, tuple, range) or isinstance(part, np.ndarray | StoredArray)


def _is_mapped(part: Any) -> bool:
    return isinstance(part, np.ndarray) and map_behind(part) is not None


def _is_large_map(part: Any) -> bool:
    return _is_mapped(part) and bool(part.nbytes > _MOST_HASHED_BYTES)


def _hash_of_data(source: Node) -> str:
    return digest([_hash_of_part(part) for part in _contents(source) if _is_data(part)])


def _hash_of_part(part: Any) -> str:
    """Of a large file only some rows count. Unlike its time, they are the same on all machines."""
    if not (_is_mapped(part) or isinstance(part, StoredArray)):
        return hash_of(part)
    step = 1 if part.nbytes <= _MOST_HASHED_BYTES else len(part) // SAMPLES + 1
    if _is_mapped(part):
        return hash_of(np.array(part[::step]))
    with closing(Reader(part)) as reader:
        return hash_of(reader.take(np.arange(0, len(part), step)) if len(part) else None)


def _given(node: Node) -> Iterator[Named]:
    """The functions, options and objects of all stages, but for data that `sources` covers."""
    for each in node.walk():
        if isinstance(each, FromArrays):
            yield "the keys of from_arrays", [path for path, _ in leaves(each.content)]
        for part in _contents(each):
            if callable(part):
                yield f"the function {function_name(part)}", part
            elif each.inputs or not _is_data(part) or _is_large_map(part):
                yield f"what {each.kind} was given", part


async def files_of(context: Context, node: Node) -> list[File]:
    """Those that the pipeline names or lists."""
    return [file for each in node.walk() for file in await each.files(context)]


async def hash_of_files(context: Context, files: list[File]) -> str | None:
    """Of their names and versions. None if none of them is there."""
    on_disk, remote = await off_loop(_local_and_remote, files)
    versions = await off_loop(_hashes_if_small, on_disk) or await file_versions(context, on_disk)
    versions += await file_versions(context, remote[:: len(remote) // _MOST_REMOTE + 1])
    if set(versions) == {UNREAD}:
        return None
    return await off_loop(lambda: digest(tag_of(files), versions))


def _local_and_remote(files: list[File]) -> tuple[list[File], list[File]]:
    return list(filter(is_local, files)), [file for file in files if not is_local(file)]


def _hashes_if_small(files: list[File]) -> list[str]:
    """By content, a file that was only copied or made again is still the same."""
    if len(files) <= _MOST_HASHED_FILES:
        with suppress(OSError):  # One is missing, or is a member of a zip.
            found = list(map(local.look_at, files))
            are_regular = all(stat.S_ISREG(each.st_mode) for each in found)
            if are_regular and sum(each.st_size for each in found) <= _MOST_HASHED_BYTES:
                paths = (Path(local.path_of(file)) for file in files)
                return [str(google_crc32c.value(path.read_bytes())) for path in paths]
    return []


async def hash_of_names(context: Context, files: list[File]) -> str:
    return await off_loop(tag_of, files)


def look_at_files(node: Node, hash_with: _Hashing) -> str | None:
    """Outside a run, so it blocks. None if the input has gone, as that of a finished job may."""
    found = list(Run[str | None](_Looking(node, hash_with), 0, None, None))
    return found[0] if found else None


class _Looking(Node):
    """Gives a hash of a pipeline's files as its one element, without running that."""

    kind = "write"

    def __init__(self, node: Node, hash_with: _Hashing) -> None:
        super().__init__()
        self._node, self._hash_with = node, hash_with

    async def run(self, context: Context, state: State) -> Stream:
        with suppress(OSError):
            found = await self._hash_with(context, await files_of(context, self._node))
            yield Chunk([found], partial(constant, None))
