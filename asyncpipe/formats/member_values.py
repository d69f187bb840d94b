"""The values of WebDataset members, by the last part of their suffix. None runs any code."""

import functools
import io
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from asyncpipe.formats.base import Fault, Records, sift
from asyncpipe.formats.json_values import loads

_NPY_1 = b"\x93NUMPY\x01\x00"


def decoded(samples: list[dict[str, Any]], ends: list[int]) -> Iterator[Records | Fault]:
    """Decodes, in place, samples that all have the same fields."""
    faults: dict[int, Fault] = {}
    for field in list(samples[0]):
        kind = field.rpartition(".")[2]
        if (decode := _DECODERS.get(kind)) is None:
            continue
        for index, sample in enumerate(samples):
            try:
                sample[field] = decode(sample[field])
            except ValueError as error:
                cause = (
                    f"the member {field!r} of {sample['__key__']!r} cannot be decoded as {kind} "
                    f"({error}). With decode=False it stays bytes"
                )
                faults.setdefault(index, Fault(cause, ends[index], record=sample))
    if faults:
        yield from sift([faults.get(index, sample) for index, sample in enumerate(samples)], ends)
    else:
        yield Records(samples, ends[: len(samples)])


def _text(content: bytes) -> str:
    return content.decode().removeprefix("\ufeff")


def _array(content: bytes) -> Any:
    try:
        if not content.startswith(_NPY_1):
            return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
        start = len(_NPY_1) + 2 + int.from_bytes(content[8:10], "little")
        shape, is_fortran, dtype = _array_header(content[len(_NPY_1) : start])
        if dtype.hasobject:
            raise ValueError("it holds pickled objects, which are never loaded")
        if min(shape, default=0) < 0:
            raise ValueError("its shape is damaged")
        values = np.frombuffer(content, dtype, math.prod(shape), start).copy()
        return values.reshape(shape, order="F" if is_fortran else "C")
    except Exception as error:  # A damaged header gives errors of many types.
        raise ValueError(str(error)) from None


@functools.lru_cache(1024)
def _array_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Kept, since NumPy takes far longer over a header than over a small array."""
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "cls": int,
    "txt": _text,
    "json": loads,
    "npy": _array,
}
