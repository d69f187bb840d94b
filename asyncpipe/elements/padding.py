"""The collate that pads arrays of different lengths."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.core import blocks, checks
from asyncpipe.core.blocks import Block, Path, Stacking
from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.tree import branches, leaves, rebuild
from asyncpipe.elements.collating import (
    Allocate,
    as_arrays,
    combine,
    common_dtype,
    mismatch,
    own_stack,
    some_of,
    stack_leaves,
)


class Padding(NamedTuple):
    """`shapes` and `value` are one for all leaves, or mirror the element's structure."""

    shapes: Any = None
    value: Any = 0
    side: str = "right"
    lengths: bool = False

    @classmethod
    def checked(cls, shapes: Any, value: Any, side: str, lengths: bool) -> "Padding":
        for _, shape in leaves(shapes):
            for size in shape if isinstance(shape, list) else [shape]:
                if size is not None:
                    checks.integer("each size in shapes (None pads to the longest)", size, -1)
        checks.choice("side", side, "right", "left")
        return cls(shapes, value, side, checks.flag("lengths", lengths))

    def unless(self, collate: Callable[..., Any] | None) -> Any:
        if collate is not None and repr(self) != repr(Padding()):
            raise ArgumentError("collate replaces the padding, so give one or the other")
        return self if collate is None else collate

    def __call__(self, allocate: Allocate, items: Block) -> Any:
        if self.shapes is not None or type(self.value) is not int:
            first = blocks.rows(items[:1])[0]
            _check_mirrors("shapes", self.shapes, first, ())
            _check_mirrors("pad_value", self.value, first, ())
        lengths: dict[Path, Any] = {}
        pad = partial(self._pad, allocate, lengths)

        def of_rows(rows: list[Any], path: Path) -> Any:
            return combine(rows, pad, path)

        def finish(stacked: Any, path: Path) -> Any:
            return stacked if stacked.ndim == 1 else of_rows(list(stacked), path)

        batch = blocks.stack(items, Stacking(allocate, of_rows, finish))
        return (batch, _lengths_like(batch, lengths, ())) if self.lengths else batch

    def _pad(
        self,
        allocate: Allocate,
        lengths: dict[Path, Any],
        items: list[Any],
        kinds: set[type],
        path: Path,
    ) -> Any:
        value = _option(self.value, path, 0, shape=False)
        is_text = isinstance(value, str | bytes)
        if is_text and kinds == {list} and all(map(_holds_text, items)):
            words = [np.array(item, object) for item in items]
            return self._pad(np.empty, lengths, words, {np.ndarray}, path).tolist()
        tensors = all(own_stack(kind) and hasattr(kind, "numpy") for kind in kinds)
        if tensors and all(item.dtype is sys.modules["torch"].bfloat16 for item in items):
            wide = [item.float() for item in items]  # NumPy has no such type.
            return self._pad(allocate, lengths, wide, kinds, path).bfloat16()
        arrays = as_arrays([item.numpy() for item in items] if tensors else items, path)
        if arrays is None or not any(array.ndim for array in arrays):
            return stack_leaves(allocate, items, kinds, path)
        dtype = common_dtype(arrays, path)
        if not any(array.size for array in arrays) and kinds == {list}:
            dtype = np.asarray(value).dtype
        elif is_text and dtype.kind == np.asarray(value).dtype.kind:
            dtype = np.result_type(dtype, np.asarray(value).dtype)
        out = allocate((len(arrays), *self._shape(arrays, path)), dtype)
        if not _fill(out, value):
            raise mismatch(path, f"pad_value={value!r} cannot be stored as {dtype}")
        lengths[path] = counts = np.fromiter(map(len, arrays), np.int64, len(arrays))
        if out.ndim == 2:
            columns = np.arange(out.shape[1])[:: 1 if self.side == "right" else -1]
            out[columns < counts[:, None]] = np.concatenate(arrays, dtype=dtype, casting="unsafe")
        for row, array in zip(out, arrays, strict=True) if out.ndim > 2 else ():
            if array.size:
                sizes = zip(array.shape, row.shape, strict=True)
                spans = [(0, n) if self.side == "right" else (full - n, full) for n, full in sizes]
                row[tuple(slice(*span) for span in spans)] = array
        return sys.modules["torch"].from_numpy(out) if tensors else out

    def _shape(self, arrays: list[Any], path: Path) -> list[int]:
        shapes = {array.shape for array in arrays} - {(0,)} or {(0,)}
        if len(set(map(len, shapes))) > 1 or () in shapes:
            raise mismatch(path, f"the shapes {some_of(shapes)} have different numbers of axes")
        longest = [max(sizes) for sizes in zip(*shapes, strict=True)]
        fixed = _option(self.shapes, path, None, shape=True)
        if fixed is None:
            return longest
        if not isinstance(fixed, Sequence):
            fixed = [fixed, *[None] * (len(longest) - 1)]
        if len(fixed) == len(longest):
            shape = [have if want in (None, -1) else want for have, want in zip(longest, fixed)]  # noqa: B905
            if all(have <= room for have, room in zip(longest, shape, strict=True)):
                return shape
        raise mismatch(
            path, f"the shape {tuple(longest)} does not fit in {tuple(fixed)}. Truncate it in a map"
        )


def _holds_text(values: list[Any]) -> bool:
    return all(isinstance(value, str | bytes) for value in values)


def _fill(out: Any, value: Any) -> bool:
    """Whether the value fits. A float may be rounded, but not to infinity."""
    try:
        if out.dtype.kind not in "fc":
            out.fill(value)
            return not out.size or bool(out.flat[0] == value)
        if value != 0 and float(np.finfo(out.dtype).max) < abs(value) < np.inf:
            return False
        out.fill(value)
    except (OverflowError, TypeError, ValueError):
        return False
    return True


def _check_mirrors(name: str, option: Any, element: Any, path: Path) -> None:
    """A part that matches no field would leave the field that it was meant for at the default."""
    fields = branches(element) or {}
    for key, part in (branches(option) or {}).items():
        if key in fields:
            _check_mirrors(name, part, fields[key], (*path, key))
        elif name != "shapes" or type(option) is not tuple:  # That may be a shape itself.
            raise mismatch(path, f"{name} has the field {key!r}, and they have {list(fields)}")


def _option(option: Any, path: Path, default: Any, *, shape: bool) -> Any:
    """The part of a mirrored option that belongs to the leaf at `path`."""
    for key in path:
        parts = branches(option)
        if parts is None or (shape and isinstance(option, tuple) and key not in parts):
            break
        option = parts.get(key, default)
    return option


def _lengths_like(batch: Any, lengths: dict[Path, Any], path: Path) -> Any:
    parts = branches(batch)
    if parts is None:
        return lengths.get(path)
    found = {key: _lengths_like(part, lengths, (*path, key)) for key, part in parts.items()}
    if isinstance(batch, dict):
        return {key: value for key, value in found.items() if value is not None}
    return rebuild(batch, found.values())
