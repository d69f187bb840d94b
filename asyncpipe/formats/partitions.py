"""The columns that Hive, Spark and pandas keep in the names of folders, such as `year=2024`."""

import datetime
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from urllib.parse import unquote

from asyncpipe.core.errors import FormatError
from asyncpipe.core.locations import scheme, shown

NULL = "__HIVE_DEFAULT_PARTITION__"

# As `str` writes one, so that `007` stays text.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_ESCAPED_SCHEMES = ("http", "https", "file")


class Partition(NamedTuple):
    key: str
    text: str
    kind: Callable[[str], Any]
    is_stated: bool  # The user gave its type, which is otherwise judged from the folders' names.

    def value(self, noted_by_pandas: dict[str, Any]) -> Any:
        if self.text == NULL:
            return None
        kind = self.kind if self.is_stated else _type_in_pandas(noted_by_pandas) or self.kind
        try:
            return kind(self.text)
        except ValueError:
            raise FormatError(
                f"the value in the folder name {self.key}={self.text} is not of its column's "
                f"type. To read it as text, pass partition_types={{{self.key!r}: str}}"
            ) from None


def _type_in_pandas(noted: dict[str, Any]) -> Callable[[str], Any] | None:
    kind = str(noted.get("pandas_type"))
    if kind == "unicode" or noted.get("numpy_type") in ("str", "string"):
        return str
    if kind.startswith(("int", "uint", "float")):
        return float if kind.startswith("float") else int
    if kind == "bool":
        return lambda text: text.lower() == "true"
    return datetime.date.fromisoformat if kind == "date" else None


def is_integer(text: str) -> bool:
    return text == NULL or _INTEGER.fullmatch(text) is not None


def segments(location: str) -> list[str]:
    """The names between the slashes."""
    path = shown(location).replace(os.sep, "/")
    return (unquote(path) if scheme(location) in _ESCAPED_SCHEMES else path).split("/")


def in_path(file: str, above: Iterable[str] = ()) -> dict[str, str]:
    """The keys and values, outermost first.

    Folders in `above` count only if no ordinary folder lies between them and the file.
    """
    folders = segments(file)[:-1] if "=" in file or "%" in file else []
    ordinary = max((n for n, folder in enumerate(folders) if "=" not in folder), default=-1)
    counted = (f for n, f in enumerate(folders) if n > ordinary or f not in above)
    pairs = (folder.partition("=") for folder in counted)
    return {unquote(key): unquote(text) for key, equals, text in pairs if key and equals}
