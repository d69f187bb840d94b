"""What the reader of one file has to know about the other files that it was given with."""

import asyncio
import glob
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial

from asyncpipe.core.context import Context
from asyncpipe.core.locations import is_web
from asyncpipe.core.threads import off_loop
from asyncpipe.formats import partitions
from asyncpipe.formats.partitions import Partition
from asyncpipe.sources.files import Files, ListFiles
from asyncpipe.storage.config import File, Storage
from asyncpipe.storage.listing import Glob, list_entries
from asyncpipe.storage.reply import NotFound


class _TextKeys:
    """The keys of which some folder has a value that is no integer. Found once in a run."""

    def __init__(self) -> None:
        self.finding = asyncio.Lock()
        self.found: set[str] | None = None

    def close(self) -> None:
        pass


class FileSet:
    """`types` are those that the user gave for the columns in the names of folders."""

    def __init__(self, files: Files, storage: Storage | None, types: Mapping[str, type]) -> None:
        if isinstance(files, list | Iterator) and not hasattr(files, "read"):
            files = list(files)  # It is gone through more than once.
        self.files = files
        self._storage, self.types = storage, types
        # It is what `interleave` hands a reader, which then knows nothing of the others.
        self.is_one_of_many = isinstance(files, File)
        self._above = _named_folders(files if isinstance(files, list | tuple | set) else [files])

    async def listed(self, context: Context) -> list[File]:
        listing = await off_loop(ListFiles, self.files, self._storage)
        return listing.known or await listing.files(context.replace(files_read=None))

    async def partitions_of(self, context: Context, file: File) -> dict[str, Partition]:
        above = self._above
        if self.is_one_of_many and file.root:
            above = set(partitions.segments(file.root))
        found = partitions.in_path(file, above)
        texts = {key for key, text in found.items() if not partitions.is_integer(text)}
        if found.keys() - texts - self.types.keys():
            texts |= await self._text_keys(context, file)
        return {
            key: Partition(
                key, text, self.types.get(key, str if key in texts else int), key in self.types
            )
            for key, text in found.items()
        }

    async def _text_keys(self, context: Context, file: File) -> set[str]:
        """One of many goes by the files of its data set, so that all lanes agree."""
        owner: Hashable = self
        listed = self.listed
        if self.is_one_of_many:
            if file.root is None or is_web(file):  # There is no folder that could be listed.
                return set()
            peers = _peers_of(file, file.root)
            owner, listed = peers, partial(_matches, peers)
        keys = context.shared.run_scope.keep(owner, _TextKeys)
        async with keys.finding:
            if keys.found is None:
                keys.found = await off_loop(_text_keys_among, await listed(context))
            return keys.found


def _peers_of(file: File, root: str) -> Glob:
    """The files that lie below the same root, in folders with the same keys."""
    folders = [name.partition("=") for name in file.relative.split("/")[:-1]]
    below = [f"{glob.escape(key)}=*" if equals else "*" for key, equals, _ in folders]
    above = [glob.escape(root.rstrip("/"))] if root else []
    return Glob("/".join([*above, *below, "*"]), file.storage)


async def _matches(peers: Glob, context: Context) -> list[File]:
    with suppress(NotFound):  # A wildcard passes over hidden names.
        return await list_entries(context, [peers])
    return []


def _text_keys_among(files: list[File]) -> set[str]:
    pairs = (pair for file in files for pair in partitions.in_path(file).items())
    return {key for key, text in pairs if not partitions.is_integer(text)}


def _named_folders(names: Iterable[object]) -> set[str]:
    """The folders that the user wrote in every name. A file from a listing has no such part."""
    common: set[str] | None = None
    for name in names:
        is_written = isinstance(name, str | os.PathLike) and not isinstance(name, File)
        own = set(partitions.segments(str(name))) if is_written and "=" in str(name) else set()
        if not (common := own if common is None else common & own):
            break
    return common or set()
