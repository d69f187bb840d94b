"""One number for each row of a batch, which depends on all its values and on where they stand.

Loaders differ in ways that do not matter, so marks ignore these: the order of a dict's keys, the
width of a number type, digits after the second decimal, text as `str` or bytes, and empty text
as "" or None.
"""

from collections.abc import Mapping
from zlib import crc32

import numpy as np

from benchmarks.measure import WrongOutput

_SCATTER = 0x9E3779B97F4A7C15  # Odd, so multiplying by it loses no bits.


def row_marks(batch):
    """`batch` is an array, a list of text, or a dict or tuple of these."""
    if isinstance(batch, tuple):
        batch = dict(enumerate(batch))
    if isinstance(batch, Mapping):
        return sum(row_marks(column) * _weight(key) for key, column in batch.items())
    if isinstance(batch, list) or batch.dtype.kind in "OSU":
        return np.array([_text_mark(text) for text in batch], np.uint64)
    hundredths = np.rint(batch.astype(np.float64) * 100).astype(np.int64).reshape(len(batch), -1)
    places = np.arange(1, hundredths.shape[1] + 1, dtype=np.uint64)
    return hundredths.view(np.uint64) @ (places * np.uint64(_SCATTER) >> np.uint64(7))


def in_batches_of(size):
    """Like `row_marks`, but it refuses a batch of any other size."""

    def marks(batch):
        found = row_marks(batch)
        if len(found) != size:
            raise WrongOutput(f"a batch of {len(found)} rows, where {size} is right")
        return found

    return marks


def _weight(key):
    return np.uint64(crc32(str(key).encode()) * _SCATTER % 2**64 | 1)


def _text_mark(text):
    return crc32(text.encode() if isinstance(text, str) else text or b"")
