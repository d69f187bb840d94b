"""From globs and folders to the files that they stand for."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, closing
from typing import Any, TypeVar

from asyncpipe.core.context import Context
from asyncpipe.core.locations import is_hub, is_local, is_web, shown
from asyncpipe.core.threads import off_loop
from asyncpipe.storage import archives, folders, hub, local, local_zips, zips
from asyncpipe.storage.buckets import Buckets
from asyncpipe.storage.config import File, Pin, Storage
from asyncpipe.storage.names import Glob, needs_listing, parse
from asyncpipe.storage.patterns import Size, checked_glob, has_wildcard
from asyncpipe.storage.portal import OwnPortal, Portal
from asyncpipe.storage.reply import NotFound

__all__ = ["Glob", "NoMatch", "list_entries", "parse", "resolve"]

T = TypeVar("T")


class NoMatch(NotFound):
    """A glob or a folder gave no file."""


async def list_entries(context: Context, entries: Sequence[File | Glob]) -> list[File]:
    """The files of each entry, in order."""
    async with aclosing(Portal(asyncio.get_running_loop(), context)) as portal:
        return await off_loop(_Listing(portal).files, entries)


def resolve(entries: Sequence[File | Glob]) -> list[File]:
    """The same outside a run. This blocks."""
    with closing(_Listing(None)) as listing:
        return listing.files(entries)


class _Listing:
    """Works on a thread. It reaches the Hub and remote zips through the loop."""

    def __init__(self, portal: Portal | None) -> None:
        self._portal = portal
        self._buckets = Buckets()
        self._trees: dict[tuple[str, bool], dict[str, Pin]] = {}
        self._pins: dict[tuple[str, str], Pin] = {}

    def _call(self, fn: Callable[..., Awaitable[T]], *args: Any) -> T:
        self._portal = self._portal or OwnPortal()
        return self._portal.call(fn, *args)

    def close(self) -> None:
        if isinstance(self._portal, OwnPortal):
            self._portal.close()

    def files(self, entries: Sequence[File | Glob]) -> list[File]:
        files: list[File] = []
        listed: dict[Glob, list[File]] = {}
        repeated = Size()
        for entry in entries:
            if isinstance(entry, File):
                files.append(self._pinned(entry))
                continue
            if entry in listed:  # Braces such as {,}{,} give one glob many times.
                repeated = repeated.plus(Size(len(listed[entry])))
            else:
                listed[entry] = self._files_of(entry)
            files += listed[entry]
        matched = {glob.group for glob, found in listed.items() if found and glob.group}
        for glob, found in listed.items():
            if not found and glob.group not in matched:
                raise _no_match(glob.pattern)
        return files

    def _pinned(self, file: File) -> File:
        """A file of the Hub takes the run's commit with it, also to other processes."""
        storage = file.storage
        if not is_hub(file) or file.pin or (storage.cache_dir and not storage.revalidate):
            return file
        if (key := hub.split(file)[:2]) not in self._pins:
            self._pins[key] = Pin(self._call(hub.commit_of, file))
        pinned = File(file)
        pinned.pin = self._pins[key]
        return pinned

    def _files_of(self, entry: Glob) -> list[File]:
        pattern, storage, root, _ = entry
        if needs_listing(pattern):
            files = sorted(set(self._matching(pattern, storage)))
            for file in files:
                file.root = root
            return files
        in_bucket = not (is_local(pattern) or is_hub(pattern))
        if not (in_bucket and self._buckets.has(pattern, storage)) and (
            files := self._files_of(entry._replace(pattern=pattern + "/"))
        ):
            return files
        # One that is missing is the reader's to report or skip.
        return [self._pinned(File(pattern, storage, None if root == pattern else root))]

    def _matching(self, pattern: str, storage: Storage) -> list[File]:
        files: list[File] = []
        for name, inner in zips.splits(pattern):
            if not is_web(name) and has_wildcard(name):
                for archive in self._outside_zips(name, storage):
                    files += self._members(archive, inner) or ()
            elif (members := self._members(self._pinned(File(name, storage)), inner)) is not None:
                return files + members
        return files if is_web(pattern) else files + self._outside_zips(pattern, storage)

    def _members(self, archive: File, pattern: str) -> list[File] | None:
        """None if there is no such archive, though there may be a folder of its name."""
        try:
            if is_local(archive):
                directory = local_zips.directory_of(archive)
            else:
                directory = self._call(archives.directory_of, archive)
        except NotFound:
            if is_web(archive):
                raise
            return None
        if directory is None:
            return None
        files, location = [], str(archive)
        names = [pattern] if pattern in directory else _select(pattern, directory)
        for name, joined in zip(names, zips.joined(location, names), strict=True):
            file = File(joined, archive.storage)
            file.archive, file.member = location, directory[name]
            if archive.pin:
                file.pin = archive.pin
            files.append(file)
        return files

    def _outside_zips(self, pattern: str, storage: Storage) -> list[File]:
        if is_hub(pattern):
            return self._on_hub(checked_glob(pattern), storage)
        if not is_local(pattern):
            names = self._buckets.matching(checked_glob(pattern), storage)
        elif os.path.isfile(pattern):
            names = [pattern]
        else:
            try:
                names = folders.on_disk(checked_glob(pattern))
            except OSError as error:
                raise local.failure(error.filename or pattern, error) from None
        return [File(name, storage) for name in names]

    def _on_hub(self, pattern: str, storage: Storage) -> list[File]:
        path = hub.split(pattern).path
        repo, parts = pattern[: len(pattern) - len(path)], path.split("/")
        fixed = next((n for n, part in enumerate(parts) if has_wildcard(part)), len(parts) - 1)
        folder = repo + "/".join(parts[:fixed])
        is_deep = fixed < len(parts) - 1 or parts[-1] in ("", "**")
        if (key := (folder, is_deep)) not in self._trees:
            self._trees[key] = self._call(hub.files_in, File(folder, storage), is_deep)
        files, tree = [], self._trees[key]
        for name in [path] if path in tree else _select(path, tree):
            files.append(file := File(repo + name, storage))
            file.pin = tree[name]
        return files


def _select(pattern: str, names: dict[str, Any]) -> list[str]:
    return folders.select(checked_glob(pattern), names)


def _no_match(pattern: str) -> NoMatch:
    if shown(pattern).endswith("/"):
        return NoMatch(f"there is no data file in {shown(pattern)}, or no such folder")
    return NoMatch(f"no file matches {shown(pattern)}")
