"""Windows of records or tensors, which a batch stacks as it does windows of numbers."""

from __future__ import annotations

from typing import Any

from asyncpipe.core.tree import branches
from asyncpipe.elements.libraries import own_stack


class WindowList(list[Any]):
    """A list that `window` made. Any other list of records, such as a chat, stays a list."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return WindowList(part) if type(index) is slice else part


def as_window(elements: list[Any]) -> list[Any]:
    """Lists of numbers, arrays or text need no mark."""
    first = elements[0]
    if type(first) in (int, float, str, bytes):
        return elements
    is_plain = branches(first) is None and own_stack(type(first)) is None
    return elements if is_plain else WindowList(elements)
