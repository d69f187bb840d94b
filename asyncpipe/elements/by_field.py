"""`collate={"boxes": list}`: the user's collates for some fields, and ours for the others."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from asyncpipe.core import checks
from asyncpipe.core.blocks import Path
from asyncpipe.core.tree import branches
from asyncpipe.elements.collating import Allocate, combine, stack_leaves
from asyncpipe.elements.mirrors import check_mirrors
from asyncpipe.elements.padding import Padding


class CollateByField:
    """`functions` mirrors the element. A field for which it has none is stacked, or padded."""

    def __init__(self, functions: Any, padding: Padding | None) -> None:
        self._functions, self._padding = functions, padding
        self.chosen = dict(_by_path(functions, ()))

    def __call__(self, allocate: Allocate, items: list[Any]) -> Any:
        check_mirrors("collate", self._functions, items[0])
        if self._padding is not None:
            return self._padding(allocate, items, self.chosen)
        return combine(items, partial(stack_leaves, allocate), (), self.chosen)


def _by_path(functions: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if not callable(functions) and (parts := branches(functions)) is not None:
        for key, part in parts.items():
            yield from _by_path(part, (*path, key))
    elif functions is not None:
        yield path, checks.function("collate" + "".join(f"[{key!r}]" for key in path), functions)
