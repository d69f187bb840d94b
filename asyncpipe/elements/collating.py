"""Elements into one batch and back. No value is ever changed to make it fit."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.core import checks
from asyncpipe.core.arrays import stack_arrays
from asyncpipe.core.errors import ArgumentError, ElementError
from asyncpipe.core.tree import branches, leaves, rebuild, table_problem

Allocate = Callable[..., Any]
Path = tuple[Any, ...]

_PYTHON_DTYPES = {int: np.int64, float: np.float64, bool: np.bool_, complex: np.complex128}
_PYTHON_NUMBERS = frozenset(_PYTHON_DTYPES)
_PLAIN_LEAVES = _PYTHON_NUMBERS | {str, bytes, list, np.ndarray}
_NUMBERS = (int, float, complex, np.number, np.bool_, np.datetime64)
_EXACT_IN_FLOAT = 1 << 53


def _mismatch(path: Path, problem: str) -> ElementError:
    where = "".join(f"[{key!r}]" for key in path)
    return ElementError(f"cannot batch {f'element{where}' if path else 'the elements'}: {problem}")


def _combine(
    items: list[Any], leaf: Callable[[list[Any], set[type], Path], Any], path: Path
) -> Any:
    """Follow the first element's structure, and give each column of leaves to `leaf`."""
    kinds, first = set(map(type, items)), items[0]
    parts = None if type(first) in _PLAIN_LEAVES else branches(first)
    if parts is None:
        return leaf(items, kinds, path)
    columns: Any = None
    if len(kinds) == 1 and isinstance(first, dict | tuple) and len(set(map(len, items))) == 1:
        if isinstance(first, tuple):
            columns = map(list, zip(*items, strict=True))
        elif type(first) is dict:
            try:
                rows = map(itemgetter(*first), items) if len(first) > 1 else None
                columns = rows and list(map(list, zip(*rows, strict=True)))
            except KeyError:
                columns = None
    if columns is None:
        others = [branches(item) for item in items]
        for item, other in zip(items, others, strict=True):
            if other is None or set(other) != set(parts):
                has = f"is a {type(item).__name__}" if other is None else f"has {list(other)}"
                raise _mismatch(path, f"one has the fields {list(parts)} and another {has}")
        columns = [[other[key] for other in others if other] for key in parts]
    pairs = zip(parts, columns, strict=True)
    return rebuild(first, [_combine(column, leaf, (*path, key)) for key, column in pairs])


def collate(allocate: Allocate, items: list[Any]) -> Any:
    """The default collate. `allocate` makes large arrays, as `np.empty` does."""
    if type(items[0]) in _PYTHON_DTYPES:
        return _stack(allocate, items, set(map(type, items)), ())
    return _combine(items, partial(_stack, allocate), ())


def collate_in_place(allocate: Allocate, items: list[Any]) -> Any:
    """For elements that nobody else has: arrays that already lie side by side are not copied."""

    def stack(arrays: list[Any], kinds: set[type], path: Path) -> Any:
        found = _side_by_side(arrays) if kinds == {np.ndarray} else None
        return _stack(allocate, arrays, kinds, path) if found is None else found

    return _combine(items, stack, ())


def _side_by_side(arrays: list[Any]) -> Any:
    first = arrays[0]
    base, form = first.base, (first.shape, first.strides, first.dtype)
    if not isinstance(base, np.ndarray) or base.dtype != np.uint8 or not first.flags.c_contiguous:
        return None
    start = first.ctypes.data
    for index, array in enumerate(arrays):
        alike = array.base is base and (array.shape, array.strides, array.dtype) == form
        if not alike or array.ctypes.data != start + index * first.nbytes:
            return None
    return np.ndarray((len(arrays), *first.shape), first.dtype, base, start - base.ctypes.data)


def _stack(allocate: Allocate, items: list[Any], kinds: set[type], path: Path) -> Any:
    if kinds <= _PYTHON_NUMBERS:
        return _from_numbers(items, kinds, path)
    if len(kinds) == 1 and (kind := type(items[0])) is not np.ndarray:
        if kind is str or kind is bytes:
            return items
        if issubclass(kind, np.number | np.bool_):
            return np.array(items)
        if (stack := _own_stack(kind)) is not None:
            return stack(_alike(items, path))
        if kind is list and len(set(map(len, items))) == 1:
            flat = list(chain.from_iterable(items))
            if (inner := set(map(type, flat))) <= _PYTHON_NUMBERS:
                return _from_numbers(flat, inner, path).reshape(len(items), len(items[0]))
    arrays = items if kinds == {np.ndarray} else _as_arrays(items, path)
    if arrays is None:
        return items if len(kinds) == 1 else _of_several_kinds(items, kinds, path)
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise _mismatch(
            path, f"the shapes {_listed(shapes)} differ. Use padded_batch, or collate=list"
        )
    return stack_arrays(allocate, arrays, _common_dtype(arrays, path))


def _of_several_kinds(items: list[Any], kinds: set[type], path: Path) -> Any:
    """Whether a None comes first or last must not decide between a list and an error."""
    stack, *others = set(map(_own_stack, kinds))
    if others or any(branches(item) is not None for item in items):
        raise _mixed(path, *sorted(kinds, key=str))
    return items if stack is None else stack(_alike(items, path))


def _mixed(path: Path, *kinds: type) -> ElementError:
    both = " and ".join(kind.__name__ for kind in kinds)
    return _mismatch(path, f"there are both {both} values. Map them to one kind first")


def _own_stack(kind: type) -> Callable[[list[Any]], Any] | None:
    """For arrays that NumPy would take off their device, or strip of their mask."""
    if kind.__name__ == "MaskedArray":
        return np.ma.stack
    for library, name in (("torch", "Tensor"), ("cupy", "ndarray")):
        if issubclass(kind, getattr(sys.modules.get(library), name, ())):
            return sys.modules[library].stack  # type: ignore[no-any-return]
    return None


def _alike(items: list[Any], path: Path) -> list[Any]:
    if len(forms := {(item.shape, item.dtype) for item in items}) > 1:
        listed = _listed({f"{tuple(shape)} of {dtype}" for shape, dtype in forms})
        raise _mismatch(
            path, f"the shapes or types {listed} differ. Use padded_batch, or collate=list"
        )
    return items


def _listed(values: set[Any]) -> str:
    return ", ".join(map(str, sorted(values)[:4])) + (", ..." if len(values) > 4 else "")


def _from_numbers(values: list[Any], kinds: set[type], path: Path) -> Any:
    if len(kinds) == 1:
        kind = type(values[0])
    else:
        kind = next((kind for kind in (complex, float, int) if kind in kinds), float)
    try:
        array: Any = np.fromiter(values, _PYTHON_DTYPES[kind], len(values))
    except OverflowError:
        if kind is int and min(values) >= 0 and max(values) < 1 << 64:
            return np.array(values, np.uint64)
        raise _mismatch(path, "an integer does not fit in 64 bits. Use collate=list") from None
    if kind is not int and int in kinds:
        for value, stored in zip(values, array.tolist(), strict=True):
            if type(value) is int and value != stored:
                raise _mismatch(path, f"the integer {value} would change among floats")
    return array


def _as_arrays(items: list[Any], path: Path) -> list[Any] | None:
    """Each item as an array, or None if they are not made of numbers."""
    if all(type(item) is list for item in items):
        flat = list(chain.from_iterable(items))
        if len(kinds := set(map(type, flat))) == 1 and kinds <= _PYTHON_NUMBERS:
            joined = _from_numbers(flat, kinds, path)
            return [joined[a:b] for a, b in pairwise(accumulate(map(len, items), initial=0))]
    arrays = [_as_array(item, path) for item in items]
    others = [item for item, array in zip(items, arrays, strict=True) if array is None]
    if not others:
        return arrays
    for item, array in zip(items, arrays, strict=True):
        if array is not None and (array.size or not isinstance(item, list)):
            raise _mixed(path, type(item), type(others[0]))
    return None


def _as_array(value: Any, path: Path) -> Any:
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and hasattr(value, "mask"):
            raise _mismatch(path, "a masked array would lose its mask. Map it to x.filled(...)")
        return value
    if type(value) in _PYTHON_DTYPES:
        return _from_numbers([value], {type(value)}, path).reshape(())
    if isinstance(value, _NUMBERS):
        return np.asarray(value)
    if not isinstance(value, list):
        return None
    if (kinds := set(map(type, value))) <= _PYTHON_NUMBERS:
        return _from_numbers(value, kinds, path)
    if not all(issubclass(kind, (*_NUMBERS, list, np.ndarray)) for kind in kinds):
        return None
    try:
        stacked = _stack(np.empty, value, kinds, path)
    except ElementError as error:
        problem = "the parts of one list make no array. Use a tuple for fields, or collate=list"
        raise _mismatch(path, problem) from error
    return _as_array(stacked, path) if isinstance(stacked, np.ndarray) else None


def _common_dtype(arrays: list[Any], path: Path) -> Any:
    # An empty list has no type of its own.
    dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    if len(dtypes) == 1:
        return dtypes.pop()
    kinds = {dtype.kind for dtype in dtypes}
    if len(kinds) > 1 and not kinds <= set("biufc"):
        raise _mismatch(path, f"the types {_listed(set(map(str, dtypes)))} differ")
    common = np.result_type(*dtypes)
    for array in arrays if common.kind in "fc" else ():
        wide = array.dtype.kind in "iu" and array.size
        if wide and max(int(array.max()), -int(array.min())) > _EXACT_IN_FLOAT:
            raise _mismatch(path, f"its {array.dtype} values would change as {common}")
    return common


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

    def __call__(self, allocate: Allocate, items: list[Any]) -> Any:
        if self.shapes is not None:
            _check_mirrors("shapes", self.shapes, items[0], ())
        if type(self.value) is not int:
            _check_mirrors("pad_value", self.value, items[0], ())
        lengths: dict[Path, Any] = {}
        batch = _combine(items, partial(self._pad, allocate, lengths), ())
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
        tensors = all(_own_stack(kind) and hasattr(kind, "numpy") for kind in kinds)
        if tensors and all(item.dtype is sys.modules["torch"].bfloat16 for item in items):
            wide = [item.float() for item in items]  # NumPy has no such type.
            return self._pad(allocate, lengths, wide, kinds, path).bfloat16()
        arrays = _as_arrays([item.numpy() for item in items] if tensors else items, path)
        if arrays is None or not any(array.ndim for array in arrays):
            return _stack(allocate, items, kinds, path)
        dtype = _common_dtype(arrays, path)
        if not any(array.size for array in arrays) and kinds == {list}:
            dtype = np.asarray(value).dtype
        elif is_text and dtype.kind == np.asarray(value).dtype.kind:
            dtype = np.result_type(dtype, np.asarray(value).dtype)
        out = allocate((len(arrays), *self._shape(arrays, path)), dtype)
        if not _fill(out, value):
            raise _mismatch(path, f"pad_value={value!r} cannot be stored as {dtype}")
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
        if len(set(map(len, shapes))) > 1:
            raise _mismatch(path, f"the shapes {_listed(shapes)} have different numbers of axes")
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
        raise _mismatch(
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
            raise _mismatch(path, f"{name} has the field {key!r}, and they have {list(fields)}")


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


def split(batch: Any) -> list[Any]:
    """The elements of a batch."""
    if type(batch) is list:
        return batch
    sizes = {path: _size(leaf, path) for path, leaf in leaves(batch) if leaf is not None}
    if len(set(sizes.values())) != 1:
        listed = ", ".join(f"{path} has {size}" for path, size in sizes.items())
        raise ElementError(
            f"cannot unbatch: the parts need one length, but {listed or 'none has any'}"
        )
    return _rows(batch, sizes.popitem()[1])


def _size(leaf: Any, path: str) -> int:
    if problem := table_problem(leaf):
        raise ElementError(f"cannot unbatch: {problem}")
    if (
        isinstance(leaf, str | bytes)
        or not hasattr(leaf, "__len__")
        or not getattr(leaf, "ndim", 1)
    ):
        what = f"batch{path}" if path else "this element"
        raise ElementError(
            f"cannot unbatch: {what} is one {type(leaf).__name__}, not a list or array"
        )
    return len(leaf)


def _rows(batch: Any, size: int) -> list[Any]:
    parts = branches(batch)
    if parts is None:
        return [None] * size if batch is None else list(batch)
    rows = (
        zip(*[_rows(part, size) for part in parts.values()], strict=True) if parts else [()] * size
    )
    if type(batch) is tuple:
        return list(rows)
    if isinstance(batch, Mapping):
        return list(map(dict, map(zip, repeat(tuple(parts)), rows)))
    return [rebuild(batch, row) for row in rows]
