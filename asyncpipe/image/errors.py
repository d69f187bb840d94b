"""What is wrong with an image, and which image it is."""

from typing import Any

from asyncpipe.core import tree
from asyncpipe.core.errors import FormatError
from asyncpipe.core.locations import shown
from asyncpipe.core.origins import origin_of
from asyncpipe.storage.config import File

# Of the formats that Pillow reads and that image data sets come in.
SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".gif", ".bmp", ".dib", ".tif",
    ".tiff", ".avif", ".jp2", ".j2k", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".pcx", ".qoi",
    ".ico", ".mpo",
)  # fmt: skip


class ImageError(FormatError):
    """An image is empty, truncated, damaged, too large, or in no format that Pillow reads."""


def named(error: ImageError, name: str) -> ImageError:
    """The same error, with any name in front of its message."""
    if name:
        error.args = (f"{name}: {error}",)
    return error


def name_in(row: Any) -> str:
    """The key or file that an element gives for its image, or "" if it has none."""
    parts = tree.branches(row) or {}
    if isinstance(key := parts.get("__key__"), str):
        shard = parts.get("__url__")
        return f"{shard}, sample {key!r}" if isinstance(shard, str) else f"sample {key!r}"
    texts = [leaf for _, leaf in tree.leaves(row) if isinstance(leaf, str)]
    files: list[str] = [text for text in texts if isinstance(text, File)]
    names = files or [text for text in texts if shown(text).lower().endswith(SUFFIXES)]
    return shown(names[0]) if names else origin_of(row)
