"""`cache`: the first complete pass is kept, pickled, so that no later stage can change it.

A run that is resumed without the cache fills it from the start, and checks on the way that it gets
the elements that the saved run had.
"""

import logging
import os
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any

from asyncpipe.cache.frames import CacheState, Entry, Filling, read_frames
from asyncpipe.cache.freshness import Freshness
from asyncpipe.cache.stores import Stored, open_stored
from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentTypeError
from asyncpipe.core.history import NO_HISTORY, FileLog, without_note
from asyncpipe.core.locations import digest
from asyncpipe.core.node import Node
from asyncpipe.core.replay import went_another_way
from asyncpipe.core.threads import off_loop
from asyncpipe.core.traits import Needs

logger = logging.getLogger("asyncpipe")


class _Kept:
    """From pass to pass."""

    was_looked_at = False
    stored: Stored | None = None
    files: dict[Any, str] | None = None  # That it was made from.


class Cache(Node):
    kind = "cache"

    def __init__(self, source: Node, path: str | os.PathLike[str] | None, key: Any) -> None:
        is_folder = isinstance(path, str | os.PathLike) and path != "" and "://" not in str(path)
        if path is not None and not is_folder:
            raise ArgumentTypeError(f"cache takes a local folder, or None for memory, not {path!r}")
        super().__init__(source)
        self._path = None
        if path is not None:
            # Ranks and splits can share a folder, since their arguments or sources differ.
            origins = [node.origin() for node in source.walk() if not node.inputs]
            name = f"{digest(*source.signature(Needs()), origins)}.cache"
            self._path = Path(path).expanduser().absolute() / name
        else:
            self.immovable = (
                "cache(), whose memory would go with the worker. Give it a folder, as in "
                "cache('/tmp/cache'), or put it after the prefetch"
            )
        self._key, self._kept = key, _Kept()
        self._users_source = source  # The planner replaces `source`, by needs that may differ.
        self.length, self.content = source.length, (key,)
        self.declare_replay()
        self.declare(varies="", needs_epoch="", ignores_epoch="", reshuffled=False, live=False)

    def measure(self) -> float | None:
        return self.source.length

    async def run(self, context: Context, state: State) -> Stream:
        context = context.descend(epoch=0, numbered=True, path=(), rounds=0, replayed=True)
        log = context.files_read = FileLog(context.files_read)
        done = CacheState(*without_note(state)[0] or ()).given
        freshness = Freshness(context, self._users_source, self._key)
        if (stored := await self._find(context, freshness, log)) is None:
            position, stream = 0, self._fill(context, freshness, log)
        else:
            position = max(0, done - 1)
            stream = _serve(context, stored, position)
        async with aclosing(stream):
            async for chunk in stream:
                passed, position = done - position, position + len(chunk.items)
                if 0 < passed <= len(chunk.items):
                    _check_arrival(state, chunk.after(passed - 1), log)
                if passed < len(chunk.items):
                    yield chunk.cut(passed) if passed > 0 else chunk
                del chunk
        if position < done:
            raise went_another_way("cache", None, log)

    def needs_of_input(self, needs: Needs) -> Needs:
        return Needs(columns=True, unseen=needs.unseen) if self._path is None else Needs()

    async def _find(self, context: Context, freshness: Freshness, log: FileLog) -> Stored | None:
        if self._path is None:
            for file, version in (self._kept.files or {}).items():
                log[file] = version
            return self._kept.stored
        await freshness.look(is_first=not self._kept.was_looked_at)
        self._kept.was_looked_at = True
        if (stored := await off_loop(open_stored, self._path)) is not None:
            context.scope.defer(stored.close)
            if await freshness.holds_for(stored, log):
                return stored
            logger.info("building the cache %s again: what feeds it has changed", self._path)
        return None

    async def _fill(self, context: Context, freshness: Freshness, log: FileLog) -> Stream:
        as_columns = self._path is None and self.needs.unseen and not self.traits.may_be_live
        filling, position = Filling(context, self._path, as_columns=as_columns), 0
        async for chunk in context.open_ahead(self.source, None):
            entry = Entry.of(chunk, is_lossy=context.status.lossy, reads_files=bool(log))
            await filling.add(entry)
            yield Chunk(entry.items, partial(_filled, chunk.after, entry.chunk(position).after))
            position += len(entry.items)
            del chunk, entry
        if self._path is not None:
            await filling.commit(await freshness.facts(log))
        else:
            self._kept.stored, self._kept.files = await filling.commit({}), log.copy()


async def _serve(context: Context, stored: Stored, position: int) -> Stream:
    frames = Buffer(context, read_frames(context, stored, position))
    while (chunk := await frames.get(everything=False)) is not None:
        yield chunk
        del chunk


def _check_arrival(saved: State, found: State, log: FileLog) -> None:
    (then, before), (now, history) = without_note(saved), without_note(found)
    checks = {CacheState(*then).check, CacheState(*now).check}
    # There is no check, and may be no history, until a lane that may skip has opened.
    difference = None if history == NO_HISTORY else history.differs_by(before)
    if len(checks - {0}) > 1 or difference not in (None, NO_HISTORY):
        raise went_another_way("cache", difference, log)


def _filled(upstream: After, own: After, index: int) -> State:
    upstream(index)  # Raises if that position cannot be resumed.
    return own(index)
