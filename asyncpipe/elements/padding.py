"""The collate that pads arrays of different lengths."""

import copyreg
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.core import blocks, checks
from asyncpipe.core.blocks import Block, Path, Stacking
from asyncpipe.core.tree import branches, leaves, rebuild
from asyncpipe.elements import libraries
from asyncpipe.elements.collating import (
    Allocate,
    Chosen,
    as_arrays,
    combine,
    common_dtype,
    mismatch,
    some_of,
    stack_leaves,
)
from asyncpipe.elements.mirrors import check_mirrors, part_at

_EMPTY_LIST = (0,)  # Its shape says nothing of the axes that it would have had.


class Padding(NamedTuple):
    """`shapes`, `value`, `multiple_of` and `axis` are one for all leaves, or mirror the element."""

    shapes: Any = None
    value: Any = 0
    side: str = "right"
    lengths: bool = False
    multiple_of: Any = None
    axis: Any = 0  # The one that `lengths` counts, and that a single size or multiple is for.

    @classmethod
    def checked(
        cls, shapes: Any, value: Any, side: str, lengths: bool, multiple_of: Any, axis: Any
    ) -> "Padding":
        for size in _sizes_in(shapes):
            checks.integer("each size in shapes (None pads to the longest)", size, -1)
        for size in _sizes_in(multiple_of):
            checks.integer("multiple_of", size)
        for _, each in leaves(axis):
            checks.integer("axis", each, None)
        checks.choice("side", side, "right", "left")
        return cls(shapes, value, side, checks.flag("lengths", lengths), multiple_of, axis)

    @property
    def is_default(self) -> bool:
        return repr(self) == repr(Padding())  # Not ==, since a value may be an array.

    @property
    def common_multiple(self) -> int:
        """No length is rounded up further than to a multiple of this."""
        return math.lcm(*_sizes_in(self.multiple_of))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A disk cache is known by this, so the last options count only if they were given."""
        fields = self[:4] if self[4:] == (None, 0) else self[:]
        return copyreg.__newobj__, (Padding, *fields), None, None, None  # type: ignore[attr-defined]

    def __call__(self, allocate: Allocate, items: Block, chosen: Chosen | None = None) -> Any:
        if self.shapes is not None or type(self.value) is not int or self[4:] != (None, 0):
            first = blocks.rows(items[:1])[0]
            check_mirrors("shapes", self.shapes, first, shape=True)
            check_mirrors("multiple_of", self.multiple_of, first, shape=True)
            check_mirrors("pad_value", self.value, first)
            check_mirrors("axis", self.axis, first)
        lengths: dict[Path, Any] = dict.fromkeys(chosen or ())
        pad = partial(self._pad, allocate, lengths)

        def of_rows(rows: list[Any], path: Path) -> Any:
            return combine(rows, pad, path, chosen)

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
        value = part_at(self.value, path, 0)
        if isinstance(value, str | bytes) and kinds == {list} and all(map(_holds_text, items)):
            words = [np.array(item, object) for item in items]
            return self._pad(np.empty, lengths, words, {np.ndarray}, path).tolist()
        like, given = None, items  # `like` is set if the batch is to be another library's.
        if kinds != {list} and all(map(libraries.converts, kinds - {list})):
            like = _typical(items, path)
            given = [item if type(item) is list else libraries.to_numpy(item) for item in items]
        arrays = as_arrays(given, path)
        if arrays is None or not any(array.ndim for array in arrays):
            return stack_leaves(allocate, items, kinds, path)
        dtype = _dtype(arrays, given, value, path)
        out = allocate((len(arrays), *self._shape(arrays, path)), dtype)
        if not fill(out, value):
            raise mismatch(path, f"pad_value={value!r} cannot be stored as {dtype}")
        self._copy(arrays, out)
        if self.lengths:
            axis = self._axis(out.ndim - 1, path) if out.ndim > 2 or out.size else 0
            sizes = [0 if array.shape == _EMPTY_LIST else array.shape[axis] for array in arrays]
            lengths[path] = np.array(sizes, np.int64)
        return out if like is None else libraries.from_numpy(out, like)

    def _copy(self, arrays: list[Any], out: Any) -> None:
        if out.ndim == 2:
            counts = np.fromiter(map(len, arrays), np.int64, len(arrays))
            columns = np.arange(out.shape[1])[:: 1 if self.side == "right" else -1]
            joined = np.concatenate(arrays, dtype=out.dtype, casting="unsafe")
            out[columns < counts[:, None]] = joined
            return
        for row, array in zip(out, arrays, strict=True):
            if array.size:
                sizes = zip(array.shape, row.shape, strict=True)
                spans = [(0, n) if self.side == "right" else (full - n, full) for n, full in sizes]
                row[tuple(slice(*span) for span in spans)] = array

    def _shape(self, arrays: list[Any], path: Path) -> list[int]:
        fixed = part_at(self.shapes, path, None, shape=True)
        multiples = part_at(self.multiple_of, path, None, shape=True)
        shapes = {array.shape for array in arrays} - {_EMPTY_LIST}
        if not shapes:
            shapes = {(0,) * self._fewest_axes(fixed, multiples, path)}
        if len(set(map(len, shapes))) > 1 or () in shapes:
            raise mismatch(path, f"the shapes {some_of(shapes)} have different numbers of axes")
        longest = [max(sizes) for sizes in zip(*shapes, strict=True)]
        if fixed is None and multiples is None:
            return longest
        fixed = self._for_each_axis("shapes", fixed, longest, path)
        multiples = self._for_each_axis("multiple_of", multiples, longest, path)
        shape = [
            round_up(have, multiple or 1) if want in (None, -1) else want
            for have, want, multiple in zip(longest, fixed, multiples, strict=True)
        ]
        if any(have > room for have, room in zip(longest, shape, strict=True)):
            problem = f"the shape {tuple(longest)} does not fit in {tuple(fixed)}"
            raise mismatch(path, f"{problem}. Truncate it in a map")
        return shape

    def _fewest_axes(self, fixed: Any, multiples: Any, path: Path) -> int:
        """For a batch of nothing but empty lists, whose axes only the options can tell."""
        for option in fixed, multiples:
            if isinstance(option, Sequence):
                return len(option)
        axis: int = part_at(self.axis, path, 0)
        return axis + 1 if axis >= 0 else -axis

    def _for_each_axis(self, name: str, option: Any, shape: list[int], path: Path) -> Sequence[Any]:
        if not isinstance(option, Sequence):
            axis = None if option is None else self._axis(len(shape), path)
            return [option if each == axis else None for each in range(len(shape))]
        if len(option) != len(shape):
            problem = f"the shape {tuple(shape)} does not fit {name}={tuple(option)}"
            raise mismatch(path, f"{problem}, which needs one entry for each axis")
        return option

    def _axis(self, axes: int, path: Path) -> int:
        axis: int = part_at(self.axis, path, 0)
        if not -axes <= axis < axes:
            advice = "Give the axis by key, as in axis={'audio': 1}"
            raise mismatch(path, f"an array of {axes} axes has no axis={axis}. {advice}")
        return axis % axes


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def fill(out: Any, value: Any) -> bool:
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


def _sizes_in(option: Any) -> list[Any]:
    shapes = [shape if isinstance(shape, list) else [shape] for _, shape in leaves(option)]
    return [size for shape in shapes for size in shape if size is not None]


def _holds_text(values: list[Any]) -> bool:
    return all(isinstance(value, str | bytes) for value in values)


def _typical(items: list[Any], path: Path) -> Any:
    """One of another library's arrays, like which the batch is to be. An empty list fits any."""
    filled = [item for item in items if (item if type(item) is list else 0 not in item.shape)]
    typed = filled or [item for item in items if type(item) is not list][:1]
    kinds = set(map(type, typed))
    if list in kinds or len(set(map(libraries.own_stack, kinds))) > 1:
        listed = some_of({kind.__name__ for kind in map(type, items)})
        raise mismatch(path, f"there are {listed} values. Map them to one kind first")
    # NumPy's common type holds every value, but it might be narrowed again on the way back.
    dtypes = {str(item.dtype) for item in typed}
    if len(dtypes) > 1 and not all(map(libraries.keeps_any_dtype, typed)):
        raise mismatch(path, f"the types {some_of(dtypes)} differ. Map them to one kind first")
    return typed[0]


def _dtype(arrays: list[Any], items: list[Any], value: Any, path: Path) -> Any:
    padding = np.asarray(value).dtype
    if not any(array.size for array in arrays):  # An empty list has no type of its own.
        arrays = [item for item in items if isinstance(item, np.ndarray)]
        if not arrays:
            return padding
    dtype = common_dtype(arrays, path)
    is_text = isinstance(value, str | bytes) and dtype.kind == padding.kind
    return np.result_type(dtype, padding) if is_text else dtype


def _lengths_like(batch: Any, lengths: dict[Path, Any], path: Path) -> Any:
    parts = branches(batch)
    if parts is None or path in lengths:
        return lengths.get(path)
    found = {key: _lengths_like(part, lengths, (*path, key)) for key, part in parts.items()}
    if isinstance(batch, dict):
        return {key: value for key, value in found.items() if value is not None}
    return rebuild(batch, found.values())
