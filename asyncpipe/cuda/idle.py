"""Keeps what is slow to make, such as pinned buffers and decoders, from one pass to the next."""

import atexit
import os
import threading
from collections.abc import Hashable
from time import monotonic
from typing import Any, NamedTuple

IDLE_SECONDS = 60.0  # As long as worker processes stay.


class _Entry(NamedTuple):
    key: Hashable
    resource: Any
    deadline: float
    close_at_exit: bool


class _Store:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._entries: list[_Entry] = []  # The oldest first.
        self._is_watched = False

    def take(self, key: Hashable) -> Any:
        """The resource most recently kept under `key`, now the caller's alone, or None."""
        with self._changed:
            for index in reversed(range(len(self._entries))):
                if self._entries[index].key == key:
                    return self._entries.pop(index).resource
        return None

    def keep(self, key: Hashable, resource: Any, *, close_at_exit: bool = False) -> None:
        """Unless it is taken within `IDLE_SECONDS`, its `close` is called on another thread."""
        with self._changed:
            self._entries.append(_Entry(key, resource, monotonic() + IDLE_SECONDS, close_at_exit))
            if not self._is_watched:
                # Not one of the library's threads, for which the interpreter's exit would wait.
                threading.Thread(target=self._watch, name="asyncpipe-idle", daemon=True).start()
                self._is_watched = True

    def release(self) -> None:
        """Close everything now."""
        with self._changed:
            entries, self._entries = self._entries, []
            self._changed.notify()
        for entry in entries:
            entry.resource.close()

    def at_exit(self) -> None:
        """Memory is left to the system, since a thread still freeing it could outlive CUDA."""
        with self._changed:
            entries, self._entries = self._entries, []
        _abandoned.extend(entries)
        for entry in entries:
            if entry.close_at_exit:
                entry.resource.close()

    def _watch(self) -> None:
        while (resource := self._next_expired()) is not None:
            resource.close()
            del resource

    def _next_expired(self) -> Any:
        with self._changed:
            while self._entries:
                if (left := self._entries[0].deadline - monotonic()) <= 0:
                    return self._entries.pop(0).resource
                self._changed.wait(left)
            self._is_watched = False
        return None

    def forget(self) -> None:
        """A forked child may not call CUDA, even to free something."""
        _abandoned.extend(self._entries)
        _Store.__init__(self)


_abandoned: list[_Entry] = []
_store = _Store()
take, keep, release = _store.take, _store.keep, _store.release
atexit.register(_store.at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_store.forget)
