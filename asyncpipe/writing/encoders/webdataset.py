"""WebDataset: each sample as neighbouring members of a tar archive, named `<key>.<field>`."""

import functools
import io
import numbers
import re
import tarfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from asyncpipe.core.blocks import Block
from asyncpipe.core.errors import ElementError
from asyncpipe.formats.tar import BLOCK
from asyncpipe.writing.encoders.base import Piece, StreamEncoder, not_a_dict, unmasked
from asyncpipe.writing.encoders.jsonl import to_json

# What leads out of the folder on some system, or names no file in it.
_LEAVES_FOLDER = re.compile(r"^/|^[A-Za-z]:|(^|/)\.\.(/|$)|[\\\0]|/$|^$")
_FIELD = re.compile(r"[^/\\\0]+")
_LONGEST_NAME, _LARGEST_SIZE = 100, 8**11 - 1  # Beyond these a member needs an extended header.
_PADDING = [bytes(-size % BLOCK) for size in range(BLOCK)]


def _header_by_tarfile(name: str, size: int) -> bytes:
    member = tarfile.TarInfo(name)  # With no owner and no time, so the bytes are always the same.
    member.size = size
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


_BLANK = _header_by_tarfile("", 0)
_OWNER, _TIME, _REST = _BLANK[100:124], _BLANK[135:148], _BLANK[154:]
_BLANK_SUM = int(_BLANK[148:154], 8) - sum(_BLANK[124:135])


def _header(name: str, size: int) -> bytes:
    """The usual header is a blank one filled in, which is many times quicker than tarfile."""
    if len(name) > _LONGEST_NAME or size > _LARGEST_SIZE or not name.isascii():
        return _header_by_tarfile(name, size)
    raw, digits = name.encode(), b"%011o" % size
    checksum = _BLANK_SUM + sum(raw) + sum(digits)
    return b"%b%b%b%b%06o%b" % (raw.ljust(100, b"\0"), _OWNER, digits, _TIME, checksum, _REST)


@functools.lru_cache(1024)
def _extension(field: Any) -> str | None:
    """What a field's name ends in; None for `__url__` and its likes, which are no members."""
    if not isinstance(field, str) or not _FIELD.fullmatch(field) or field != field.lower():
        raise ElementError(
            f"the field {field!r} cannot be a file's suffix: use lower-case text without a slash"
        )
    return None if field.startswith("__") and field.endswith("__") else field.rpartition(".")[2]


def _content(field: str, extension: str, value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if extension == "json":
        return to_json(value)
    if isinstance(value, str) and extension != "npy":
        return value.encode()
    if extension == "npy":
        np.save(file := io.BytesIO(), unmasked(value), allow_pickle=False)
        return file.getvalue()
    if extension == "cls" and hasattr(value, "__index__"):
        return b"%d" % value.__index__()
    raise ElementError(
        f"the field {field!r} holds {type(value).__name__}, not bytes or text. Encode it, or end "
        "its name in json for a value, npy for an array, or cls for an integer"
    )


def _checked_key(key: Any) -> str:
    if not isinstance(key, str | numbers.Integral):
        raise ElementError(f"its __key__ must be text or an integer, not {type(key).__name__}")
    text = str(key)
    if text.isalnum():
        return text
    if _LEAVES_FOLDER.search(text):
        raise ElementError(
            f"its __key__ {text!r} must be a file's name or a path within the folder"
        )
    if "." in text.rpartition("/")[2]:
        raise ElementError(f"its __key__ {text!r} has a dot, where readers take the key to end")
    return text


class WebDataset(StreamEncoder):
    format, suffix = "webdataset", ".tar"
    trailer = bytes(2 * BLOCK)
    _last_key: str | None = None

    @property
    def layout(self) -> Any:
        return self._last_key

    def restore(self, layout: Any) -> None:
        self._last_key = layout

    def encode(self, block: Block, first: int) -> Piece:
        parts: list[bytes] = []
        keys, ends, end, last = [], [], 0, self._last_key
        prefix = "" if self.rank is None else f"{self.rank:05}-"
        for number, sample in enumerate(block, first):
            if type(sample) is not dict and not isinstance(sample, Mapping):
                raise not_a_dict(sample, "{'jpg': data, 'cls': 3}")
            key = _checked_key(sample["__key__"]) if "__key__" in sample else f"{prefix}{number:09}"
            if key == last:
                raise ElementError(
                    f"its __key__ {key!r} is that of the row before, so readers would join the two"
                )
            start, last = end, key
            for field, value in sample.items():
                if (extension := _extension(field)) is not None:
                    content = value if type(value) is bytes else _content(field, extension, value)
                    header = _header(f"{key}.{field}", size := len(content))
                    parts += header, content, _PADDING[size % BLOCK]
                    end += len(header) + size + -size % BLOCK
            if end == start:
                raise ElementError("it has no fields, so nothing of it would be in the archive")
            keys.append(key)
            ends.append(end)
        return Piece((b"".join(parts), keys), np.array(ends))

    def write(self, piece: Piece, count: int) -> None:
        data, keys = piece.data
        super().write(piece._replace(data=data), count)
        self._last_key = keys[count - 1]
