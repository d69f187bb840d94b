"""Which file some bytes were fetched from, so that an error about them can name it.

Bytes cannot carry a name, and a subclass of them would cost a copy of every file. So they are
known by their address, and by their size and last bytes in case that address has been reused.
"""

from typing import Any

from asyncpipe.core.locations import shown

_GENERATION = 1 << 17  # At least so many of the latest files are remembered.
_TAIL = 24

_Known = dict[int, tuple[str, int, bytes]]
_open: list["Origins"] = []


class Origins:
    """What one run has fetched, until it is closed. Any thread may add to it."""

    def __init__(self) -> None:
        self._newer: _Known = {}
        self._older: _Known = {}
        _open.append(self)

    def note(self, content: bytes, location: str) -> None:
        if len(self._newer) >= _GENERATION:
            self._older, self._newer = self._newer, {}
        self._newer[id(content)] = location, len(content), content[-_TAIL:]

    def find(self, content: bytes) -> str:
        known = self._newer.get(id(content)) or self._older.get(id(content))
        if known is None or known[1:] != (len(content), content[-_TAIL:]):
            return ""
        # Python has only one object for each value of so few bytes.
        return shown(known[0]) + " (or a file just like it)" * (len(content) < 2)

    def close(self) -> None:
        _open.remove(self)


def origin_of(element: Any) -> str:
    """The file of the only fetched bytes in an element, or "" if there is not exactly one."""
    if not _open:
        return ""
    if isinstance(element, dict):
        element = tuple(element.values())
    parts = element if isinstance(element, tuple) else (element,)
    contents = [part for part in parts if type(part) is bytes]
    names = {origins.find(content) for origins in _open.copy() for content in contents} - {""}
    return names.pop() if len(names) == 1 else ""
