"""Noticing that the members of one WebDataset sample lie apart in their archive.

Such a key comes again with none of the fields that it had before. A key that comes again with
some of them is just a second sample.
"""

from collections.abc import Iterable

_PAGE = 1 << 15  # Keys. Those of the first page are remembered, and those of the latest two.

_Fields = frozenset[str]


class _Page:
    def __init__(self) -> None:
        self.size = 0
        self.unhashed: list[tuple[list[str], _Fields]] = []
        self._fields: dict[str, _Fields] = {}

    def fields_of(self, key: str) -> _Fields | None:
        for keys, fields in self.unhashed:
            self._fields.update(dict.fromkeys(keys, fields))
        self.unhashed.clear()
        return self._fields.get(key)


class SplitFinder:
    def __init__(self) -> None:
        self._pages = [_Page()]
        self._shared: _Fields | None = None  # The fields that every sample has had.
        self._fields: _Fields = frozenset()

    def find(self, keys: list[str], fields: Iterable[str]) -> int | None:
        """Notes samples that all have these fields, and tells which is the rest of an earlier."""
        if (names := frozenset(fields) - {"__key__", "__url__"}) != self._fields:
            self._fields = names  # Otherwise the old set serves, to save memory.
        self._shared = names if self._shared is None else self._shared & names
        if self._shared:  # As is usual. Then nothing is split, and no key needs to be looked up.
            self._note(keys)
            return None
        for index, key in enumerate(keys):
            earlier = next(filter(None, (page.fields_of(key) for page in self._pages[::-1])), None)
            if earlier and earlier.isdisjoint(names):
                return index
            self._note([key])
        return None

    def _note(self, keys: list[str]) -> None:
        while keys:
            page = self._pages[-1]
            fitting, keys = keys[: _PAGE - page.size], keys[_PAGE - page.size :]
            page.unhashed.append((fitting, self._fields))
            page.size += len(fitting)
            if page.size == _PAGE:
                self._pages = [self._pages[0], *self._pages[1:][-1:], _Page()]
