"""Bringing an index up to date: finding the files that it lacks, and scanning those."""

import sys
from collections.abc import Callable
from time import monotonic

from asyncpipe.core.context import Context
from asyncpipe.core.locations import identity, is_local
from asyncpipe.core.scope import Scope
from asyncpipe.core.threads import off_loop
from asyncpipe.core.workers import for_each
from asyncpipe.index.layout import Layout
from asyncpipe.index.store import Layouts, Store
from asyncpipe.sources.files import UNREAD, file_versions
from asyncpipe.sources.records import FileNode
from asyncpipe.storage.config import File
from asyncpipe.storage.reply import Unproven

# With more remote files, asking for each one's version would hold up the start for minutes. A
# change is then noticed when the file is read.
_MOST_CHECKED = 4096
_SCANS_AT_ONCE = 8
_STALE = "stale"  # The version of a file that has changed, and is yet to be scanned again.
_SAVING_SHARE = 0.1  # Of the time, at most.


class Indexing:
    """The index of one reader. `settings` tells it from the others that may share its store."""

    def __init__(
        self, store: Store, settings: str, read: Callable[[File], FileNode], scanned: Layouts
    ) -> None:
        self._store, self._settings, self._read = store, settings, read
        self._scanned = scanned  # By this reader, in any run.

    def _key(self, file: File) -> str:
        return self._settings + identity(file)

    async def layouts(self, context: Context, files: list[File]) -> list[Layout]:
        store = self._store
        await off_loop(store.refuse_to_overwrite, files)
        keys = await off_loop(lambda: list(map(self._key, files)))
        known, remote = await store.load(), await store.load_remote(context)
        versions = await self._versions(context, files, bool(known or remote or self._scanned))
        found = await off_loop(_current, keys, versions, [remote or {}, known], self._scanned)
        if len(found) < len(set(keys)):
            async with store.locked(context):
                if (latest := await store.load()) != known:  # Another process has been at work.
                    known, versions = latest, await self._versions(context, files, True)
                    found = await off_loop(_current, keys, versions, [known], {}) | found
                missing = {k: f for k, f in zip(keys, files, strict=True) if k not in found}
                await self._scan(context, missing, known)
                found |= {key: self._scanned[key] for key in missing}
        lasting = {key: layout for key, layout in found.items() if layout.version != UNREAD}
        if remote is not None and not lasting.items() <= remote.items():
            await store.publish(remote | lasting)
        return [found[key] for key in keys]

    async def _versions(
        self, context: Context, files: list[File], are_of_use: bool
    ) -> list[str | None]:
        """None for a file whose entry is to be trusted for now."""
        if not are_of_use:
            return [UNREAD] * len(files)
        if len(files) > _MOST_CHECKED and not all(map(is_local, files)):
            return [None] * len(files)
        return list(await file_versions(context, files))

    async def forget(self, context: Context, file: File) -> None:
        """The file was found to have changed, so the next run scans it."""
        self._scanned.pop(self._key(file), None)
        async with self._store.locked(context):
            stale = {self._key(file): Layout(_STALE, b"")}
            await self._store.save(await self._store.load() | stale)

    async def _scan(self, context: Context, missing: dict[str, File], known: Layouts) -> None:
        """Saves as it goes, so that little is lost to a kill."""
        from tqdm.auto import tqdm  # Late, to keep `import asyncpipe` quick.

        context, save_at = context.replace(lanes=_SCANS_AT_ONCE * context.lanes), 0.0

        async def scan(key: str) -> None:
            nonlocal save_at
            layout = self._scanned[key] = await self._layout(context, missing[key])
            if layout.version != UNREAD:
                known[key] = layout
            bar.update()
            if (began := monotonic()) > save_at:
                save_at = float("inf")
                await self._store.save(known)
                save_at = began + (monotonic() - began) / _SAVING_SHARE

        pause = 0.1 if sys.stderr and sys.stderr.isatty() else 10  # A log needs few lines.
        with tqdm(
            desc="indexing", total=len(missing), unit="file", delay=1, mininterval=pause
        ) as bar:
            try:
                await for_each(missing, scan, _SCANS_AT_ONCE)
            except Exception:
                await self._store.save(known)  # One bad file should not cost the others' scans.
                raise
        if missing:
            await self._store.save(known)

    async def _layout(self, context: Context, file: File) -> Layout:
        node, scope = self._read(file), Scope()
        try:
            layout = await node.blocks(context.replace(scope=scope)).layout()
            return layout._replace(version=str(layout.version))  # Not a subclass, to be stored.
        except FileNotFoundError as error:
            # Any other failure may not befall every rank, and they must agree on the positions.
            await node.skip(context, 0, error, "offset 0")
            return Layout(UNREAD, b"")
        finally:
            await scope.close()


def _current(
    keys: list[str], versions: list[str | None], stored: list[Layouts], scanned: Layouts
) -> Layouts:
    """A file that could change unseen is scanned once by each reader, whatever is stored."""
    found = {}
    for key, version in zip(keys, versions, strict=True):
        for layouts in [scanned] if isinstance(version, Unproven) else [*stored, scanned]:
            if (layout := layouts.get(key)) and version in (None, layout.version):
                found[key] = layout
    return {key: layout for key, layout in found.items() if layout.version != _STALE}
