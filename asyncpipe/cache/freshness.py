"""Whether a disk cache still holds what its input would give."""

import logging
from functools import partial
from typing import Any

from asyncpipe.cache import version_1
from asyncpipe.cache.fingerprint import fingerprint
from asyncpipe.cache.stores import Stored
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.history import FileLog
from asyncpipe.core.locations import digest, identity, is_local, is_web, shown
from asyncpipe.core.node import Node
from asyncpipe.core.threads import off_loop
from asyncpipe.sources.files import MISSING, UNREAD, Skipped, file_versions
from asyncpipe.sources.waiting import unless_stopped
from asyncpipe.storage.config import DEFAULT, File, Storage
from asyncpipe.storage.listing import list_entries
from asyncpipe.storage.names import Glob
from asyncpipe.storage.reply import Stamp, Unproven

_NO_SIZE = Stamp("", "", None).version

logger = logging.getLogger("asyncpipe")


class Freshness:
    """The stages are judged by a fingerprint, and what their lanes and calls read by a log."""

    def __init__(self, context: Context, source: Node, key: Any) -> None:
        self._context, self._source, self._key = context, source, key
        self._named: dict[Node, list[File]] = {}  # The files that the stages themselves name.
        self._versions: dict[Node, list[str]] = {}
        self._unproven: File | None = None  # One of them that could change unseen, without a key.
        self._urls: list[str] = []  # Those in the stages' data and functions.
        self._storages: list[Storage] = []  # The default, and then those of the stages.
        self._before = ""

    async def look(self, *, is_first: bool) -> None:
        """Before the pass. The first raises if something in the stages cannot be fingerprinted.

        What cannot be seen later was opened by the functions themselves, such as a connection.
        """
        context = self._context.replace(files_read=None)
        for node in self._source.walk():
            if files := await node.files(context):
                versions = await file_versions(context, files)
                self._named[node], self._versions[node] = files, list(map(str, versions))
                if self._key is None and Unproven in (kinds := list(map(type, versions))):
                    self._unproven = files[kinds.index(Unproven)]
        if is_first and self._unproven is not None:
            raise ArgumentError(_has_no_version(self._unproven))
        self._storages = [DEFAULT, *(node.storage or DEFAULT for node in self._source.walk())]
        self._storages += [files[0].storage for files in self._named.values()]
        self._before = await self._fingerprint(self._urls, strict=is_first and self._key is None)

    async def _fingerprint(self, urls: list[str] | None = None, *, strict: bool = False) -> str:
        hash_of = partial(fingerprint, keyed=not strict, urls=urls)
        return await off_loop(hash_of, self._source, self._key, list(self._versions.values()))

    async def facts(self, log: FileLog) -> dict[str, Any]:
        """What to store with a complete pass."""
        noted = log.copy()
        listings = [(key, tag) for key, tag in noted.items() if isinstance(key, tuple)]
        skipped = {identity(k.file): why for k, why in noted.items() if isinstance(k, Skipped)}
        files = log.by_identity().items()
        reached = [key for key in noted if isinstance(key, File)]
        reached += [entry for entries, _ in listings for entry in entries]
        return {
            "storages": {
                identity(_name_of(each)): self._number_of(each.storage) for each in reached
            },
            # A function that counts its calls, or remembers things, has changed by now.
            "sources": [self._before, await self._fingerprint()],
            "files": [[key, name, UNREAD if key in skipped else now] for key, (name, now) in files],
            "missing": [key for key, why in skipped.items() if why == MISSING],
            "withheld": [identity(k) for k in noted if isinstance(k, str) and _has_secret(k)],
            "listings": [[list(map(_stored_entry, entries)), tag] for entries, tag in listings],
        }

    def _number_of(self, storage: Storage) -> int:
        """By its settings, since one that comes from a worker process is a copy."""
        same = (n for n, each in enumerate(self._storages) if vars(each) == vars(storage))
        return next(same, 0)

    def _storage_of(self, key: str, facts: dict[str, Any]) -> Storage:
        """The one that reached the file. Another might send its headers to the wrong server."""
        if "storages" in facts:
            number: int = facts["storages"].get(key, 0)
            return self._storages[number] if number < len(self._storages) else DEFAULT
        # Version 1 does not say.
        fetching = {node.storage or DEFAULT for node in self._source.walk() if node.kind == "fetch"}
        return fetching.pop() if len(fetching) == 1 else DEFAULT

    async def holds_for(self, stored: Stored, log: FileLog) -> bool:
        """If it does, what it was made from is entered in `log`."""
        facts, sources, stop = stored.facts, self._before, self._context.stop
        if stored.version == 1:
            sources = await off_loop(version_1.hash_of, self._source, self._key, self._versions)
        if sources not in facts["sources"]:
            return False
        if self._unproven is not None:
            return _in_doubt(_has_no_version(self._unproven))
        known = await off_loop(self._known_files, facts)
        found: dict[Any, str] = {}
        withheld, missing = set(facts.get("withheld", ())), set(facts.get("missing", ()))
        for key, name, version in facts["files"]:
            file = known.get(key) or File(name, self._storage_of(key, facts))
            if key in known or (key not in withheld and identity(file) == key):
                found[file] = version
            elif self._key is None:
                return _in_doubt(_unknown_change(name, "its query or password is never stored"))
            elif version == UNREAD and key not in missing:
                return _in_doubt(f"{name} could not be read last time, and may be readable now")
        if found and not await self._are_current(found):
            return False
        for stored_entries, tag in facts.get("listings", ()):
            entries, keys = self._entries(stored_entries, known, facts)
            if await unless_stopped(stop, _tag_now, self._context, entries, keys) != tag:
                return False
            found[tuple(entries)] = tag
        for key, version in found.items():
            log[key] = version
        return True

    async def _are_current(self, files: dict[File, str]) -> bool:
        versions = await file_versions(self._context, list(files))
        for (file, then), now in zip(files.items(), versions, strict=True):
            is_unproven = isinstance(now, Unproven)
            if is_unproven and self._key is None:
                return _in_doubt(_has_no_version(file))
            # A server may tell the size with a range, but not with the whole.
            if now != then and not (is_unproven and then == _NO_SIZE):
                return False
        return True

    def _known_files(self, facts: dict[str, Any]) -> dict[str, File]:
        """By identity, the files whose whole names the stages hold, secrets included."""
        known = {}
        if facts.get("withheld", True):
            urls = {identity(url): url for url in self._urls if _has_secret(url)}
            known = {key: File(url, self._storage_of(key, facts)) for key, url in urls.items()}
        return known | {identity(file): file for files in self._named.values() for file in files}

    def _entries(
        self, stored: list[Any], known: dict[str, File], facts: dict[str, Any]
    ) -> tuple[list[File | Glob], list[str]]:
        """What a listing was asked for, and the identity of each."""
        entries: list[File | Glob] = []
        keys = [more[0] if more else identity(name) for _, name, *more in stored]
        for (is_glob, name, *_), key in zip(stored, keys, strict=True):
            storage = self._storage_of(key, facts)
            # One group for all, since the tag will show if a glob has lost its files.
            entries.append(
                Glob(name, storage, group="all") if is_glob else known.get(key, File(name, storage))
            )
        return entries, keys


def _has_secret(file: str) -> bool:
    """Whether the name that is stored lacks something that a request needs."""
    return is_web(file) and shown(file) != file.partition("#")[0]


def _unknown_change(file: str, reason: str) -> str:
    return (
        f"cache() cannot tell when {shown(file)} changes, since {reason}. Say what it holds, as in "
        'cache(folder, key="train-v1"), and change the key when the data does; or cache in memory '
        "with cache()"
    )


def _has_no_version(file: File) -> str:
    if is_local(file):
        return _unknown_change(file, "it is not a regular file")
    return _unknown_change(file, "its server sends no ETag or Last-Modified")


def _in_doubt(reason: str) -> bool:
    logger.warning("building a disk cache again: %s", reason)
    return False


def _name_of(entry: File | Glob) -> str:
    return entry.pattern if isinstance(entry, Glob) else entry


def _stored_entry(entry: File | Glob) -> tuple[bool, str, str]:
    name = _name_of(entry)
    return isinstance(entry, Glob), shown(name), identity(name)


async def _tag_now(context: Context, entries: list[File | Glob], keys: list[str]) -> str | None:
    """What `tag_of` would give, though a file's name may have lost its query."""
    try:
        files = await list_entries(context, entries)
    except OSError:
        return None
    return await off_loop(_tag, entries, keys, files)


def _tag(entries: list[File | Glob], keys: list[str], files: list[File]) -> str:
    # Entries are told from the matches of a glob by being the very same objects.
    given = {id(entry): key for entry, key in zip(entries, keys, strict=True)}
    return digest(*(given.get(id(file)) or identity(file) for file in files))
