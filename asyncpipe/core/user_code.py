"""Tells the user's own code from that of libraries, and looks into its functions."""

import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def is_installed(path: str) -> bool:
    return path.startswith((*_LIBRARIES, "<frozen")) or f"-packages{os.sep}" in path


def is_users(module: str) -> bool:
    package = module.partition(".")[0]
    for name in (module, package):
        if path := getattr(sys.modules.get(name), "__file__", None):
            return package == "__main__" or not (package == "asyncpipe" or is_installed(path))
    return package not in sys.stdlib_module_names


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """With that of the functions and comprehensions inside it."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from nested_code(inner)


def content_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None
