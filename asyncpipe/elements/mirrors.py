"""Options that mirror an element, such as `pad_value={"labels": -100}`."""

from typing import Any

from asyncpipe.core.blocks import Path
from asyncpipe.core.tree import WindowList, branches
from asyncpipe.elements.collating import mismatch


def check_mirrors(
    name: str, option: Any, element: Any, path: Path = (), *, shape: bool = False
) -> None:
    """A part that matches no field would leave the field that it was meant for at the default.

    With `shape`, a tuple may also be one value, with an entry for each axis.
    """
    while type(element) is WindowList and element:
        element = element[0]
    fields = branches(element) or {}
    for key, part in (branches(option) or {}).items():
        if key in fields:
            check_mirrors(name, part, fields[key], (*path, key), shape=shape)
        elif not (shape and type(option) is tuple):
            raise mismatch(path, f"{name} has the field {key!r}, and they have {list(fields)}")


def part_at(option: Any, path: Path, default: Any, *, shape: bool = False) -> Any:
    """The part of an option that belongs to the leaf at `path`."""
    for key in path:
        parts = branches(option)
        if parts is None or (shape and isinstance(option, tuple) and key not in parts):
            break
        option = parts.get(key, default)
    return option
