"""Windows of records or tensors, which a batch stacks as it does windows of numbers."""

from typing import Any

from asyncpipe.core.tree import WindowList, branches
from asyncpipe.elements.libraries import own_stack


def as_window(elements: list[Any]) -> list[Any]:
    """Lists of numbers, arrays or text need no mark."""
    first = elements[0]
    if type(first) in (int, float, str, bytes):
        return elements
    is_plain = branches(first) is None and own_stack(type(first)) is None
    return elements if is_plain else WindowList(elements)
