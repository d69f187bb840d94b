"""Hashes of the values that decide a job's output."""

import os
import threading
from contextlib import suppress
from typing import Any

import google_crc32c
import msgspec
import numpy as np

from asyncpipe.cache.fingerprint import Scheme, fingerprint
from asyncpipe.core.locations import identity

SAMPLES = 32
_HASHED_AT_ONCE = 64
_BYTES_AT_ONCE = 256 << 10
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


class _JobScheme(Scheme):
    counts_files = False  # A log that a function appends to differs by the next run.
    counts_libraries = False  # An upgrade does not make another job of one that has been done.

    def parts_of_array(self, array: Any) -> list[Any] | None:
        """A memory map is only sampled, since it may be larger than all that the job reads."""
        parts = [str(array.dtype), array.shape]
        if (mapped := map_behind(array)) is None or array.size <= SAMPLES:
            return [*parts, _checksum(array)]
        parts.append(_checksum(array.flat[:: array.size // SAMPLES]))
        with suppress(OSError, TypeError):  # The file has gone, or never had a name.
            parts.append(os.stat(mapped.filename).st_mtime_ns)
        return parts


class _StrictScheme(_JobScheme):
    def meet_opaque(self, value: Any) -> None:
        if isinstance(value, _LOCKS):
            raise TypeError(
                "what holds a lock is a client or a counter, and differs in each process"
            )


def _checksum(array: Any) -> int:
    """Many times quicker than the hash of a fingerprint. Slices keep the copies small."""
    array, total = np.atleast_1d(array), 0
    step = max(1, _BYTES_AT_ONCE * len(array) // max(1, array.nbytes))
    for start in range(0, len(array), step):
        total = google_crc32c.extend(total, array[start : start + step].tobytes())
    return total


def map_behind(array: Any) -> Any:
    """The `np.memmap` that this is a view of, if any."""
    while isinstance(base := array.base, np.ndarray):
        array = base
    return array if isinstance(array, np.memmap) and array.base is not None else None


def hash_of(value: Any, *, strict: bool = False) -> str:
    """If `strict`, it raises at what cannot be looked into. Otherwise that counts by its type."""
    if type(value) in (list, tuple):
        return _hash_of_many(value, strict)
    if isinstance(value, str):
        return identity(value)  # A URL stays the same when it is signed anew.
    return _fingerprint(value, strict)


def _fingerprint(value: Any, strict: bool) -> str:
    return fingerprint(value, keyed=not strict, scheme=_StrictScheme() if strict else _JobScheme())


def _hash_of_many(elements: Any, strict: bool) -> str:
    if elements and isinstance(elements[0], str):
        elements = [identity(e) if isinstance(e, str) and "://" in e else e for e in elements]
    encode, total = msgspec.msgpack.Encoder(order="deterministic").encode, 0
    for start in range(0, len(elements), _HASHED_AT_ONCE):
        some, encoded = elements[start : start + _HASHED_AT_ONCE], None
        # Plain data, many times quicker than by a fingerprint. A short list may hold callable
        # dataclasses, whose code this would miss.
        if len(elements) > _HASHED_AT_ONCE:
            with suppress(TypeError, ValueError, OverflowError, RecursionError):
                encoded = encode(some)
        if encoded is None:
            encoded = _fingerprint(some, strict).encode()
        total = google_crc32c.extend(total, encoded)
    return str(total)
