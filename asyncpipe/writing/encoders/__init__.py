"""Rows to bytes, with one `Encoder` for each format. Its module is imported when it is needed."""

import importlib

from asyncpipe.core import checks
from asyncpipe.writing.encoders.base import Encoder
from asyncpipe.writing.encoders.compression import SUFFIXES

# Each format's class, and the compressions that it takes. The first is its default.
_FORMATS: dict[str, tuple[str, tuple[str | None, ...]]] = {
    "jsonl": ("JsonLines", (None, *SUFFIXES)),
    "parquet": ("Parquet", ("snappy", "zstd", "gzip", "lz4", "brotli", "none")),
    "webdataset": ("WebDataset", (None, *SUFFIXES)),
    "tfrecord": ("TFRecord", (None, *SUFFIXES)),
    "arrays": ("Arrays", (None, "zip")),
}


def checked_compression(format: str, compression: str | None) -> str | None:
    allowed = _FORMATS[checks.choice("format", format, *_FORMATS)][1]
    if compression is None:
        return allowed[0]
    return checks.choice(f"compression for {format}", compression, *allowed)


def load(format: str) -> type[Encoder]:
    module = importlib.import_module(f"{__name__}.{format}")
    encoder: type[Encoder] = getattr(module, _FORMATS[format][0])
    return encoder
