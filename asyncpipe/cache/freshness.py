"""Whether a disk cache still holds what its input would give."""

from functools import partial
from typing import Any

from asyncpipe.cache import version_1
from asyncpipe.cache.fingerprint import fingerprint
from asyncpipe.cache.stores import Stored
from asyncpipe.core.context import Context
from asyncpipe.core.history import FileLog
from asyncpipe.core.locations import identity, shown
from asyncpipe.core.node import Node
from asyncpipe.core.threads import off_loop
from asyncpipe.sources.files import file_versions, tag_of
from asyncpipe.storage.config import DEFAULT, File
from asyncpipe.storage.listing import Glob, resolve


class Freshness:
    """The stages are judged by a fingerprint, and what their lanes and calls read by a log."""

    def __init__(self, context: Context, source: Node, key: Any) -> None:
        self._context, self._source, self._key = context, source, key
        self._named: dict[Node, list[File]] = {}  # The files that the stages themselves name.
        self._versions: dict[Node, list[str]] = {}
        self._before = ""

    async def look(self, *, is_first: bool) -> None:
        """Before the pass. The first raises if something in the stages cannot be fingerprinted.

        What cannot be seen later was opened by the functions themselves, such as a connection.
        """
        context = self._context.replace(files_read=None)
        for node in self._source.walk():
            if files := await node.files(context):
                self._named[node], self._versions[node] = files, await file_versions(context, files)
        self._before = await self._fingerprint(strict=is_first and self._key is None)

    async def _fingerprint(self, *, strict: bool = False) -> str:
        hash_of = partial(fingerprint, keyed=not strict)
        return await off_loop(hash_of, self._source, self._key, list(self._versions.values()))

    async def facts(self, log: FileLog) -> dict[str, Any]:
        """What to store with a complete pass."""
        listings = [(key, tag) for key, tag in log.copy().items() if isinstance(key, tuple)]
        return {
            # A function that counts its calls, or remembers things, has changed by now.
            "sources": [self._before, await self._fingerprint()],
            "files": [[key, name, version] for key, (name, version) in log.by_identity().items()],
            "listings": [[list(map(_stored_entry, entries)), tag] for entries, tag in listings],
        }

    async def holds_for(self, stored: Stored, log: FileLog) -> bool:
        """If it does, what it was made from is entered in `log`."""
        facts, sources = stored.facts, self._before
        if stored.version == 1:
            sources = await off_loop(version_1.hash_of, self._source, self._key, self._versions)
        if sources not in facts["sources"]:
            return False
        known = {identity(file): file for files in self._named.values() for file in files}
        storages = [node.storage for node in self._source.walk()]
        storages += [files[0].storage for files in self._named.values()]
        storage = next(filter(None, storages), DEFAULT)
        files = [known.get(key) or File(name, storage) for key, name, _ in facts["files"]]
        keys, versions = ([entry[at] for entry in facts["files"]] for at in (0, 2))
        if list(map(identity, files)) != keys:  # A URL whose query was not stored.
            return False
        found: dict[Any, str] = dict(zip(files, versions, strict=True))
        for stored_entries, tag in facts.get("listings", ()):
            entries = [
                (Glob if is_glob else File)(name, storage) for is_glob, name in stored_entries
            ]
            if await off_loop(_tag_now, entries) != tag:
                return False
            found[tuple(entries)] = tag
        if files and await file_versions(self._context, files) != versions:
            return False
        for key, version in found.items():
            log[key] = version
        return True


def _stored_entry(entry: File | Glob) -> tuple[bool, str]:
    return (True, shown(entry.pattern)) if isinstance(entry, Glob) else (False, shown(entry))


def _tag_now(entries: list[File | Glob]) -> str | None:
    try:
        return tag_of(resolve(entries))
    except OSError:
        return None
