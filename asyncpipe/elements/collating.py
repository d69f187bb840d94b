"""Elements into one batch. No value is ever changed to make it fit."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.arrays import from_numbers, stack_arrays
from asyncpipe.core.blocks import Block, Path, Stacking
from asyncpipe.core.errors import ElementError
from asyncpipe.core.tree import WindowList, branches, rebuild
from asyncpipe.elements.libraries import own_stack
from asyncpipe.elements.windows import as_window

Allocate = Callable[..., Any]
Leaf = Callable[[list[Any], set[type], Path], Any]  # Given a column, its types, and where it is.
Chosen = Mapping[Path, Callable[[list[Any]], Any]]  # The user's collates for parts of an element.

_PYTHON_DTYPES = {int: np.int64, float: np.float64, bool: np.bool_, complex: np.complex128}
_PYTHON_NUMBERS = frozenset(_PYTHON_DTYPES)
_PLAIN_LEAVES = _PYTHON_NUMBERS | {str, bytes, list, np.ndarray}
_NUMBERS = (int, float, complex, np.number, np.bool_, np.datetime64, np.void)
_FEW = 64
_EXACT_IN_FLOAT = 1 << 53


def mismatch(path: Path, problem: str) -> ElementError:
    where = "".join(f"[{key!r}]" for key in path)
    return ElementError(f"cannot batch {f'element{where}' if path else 'the elements'}: {problem}")


def combine(items: list[Any], leaf: Leaf, path: Path, chosen: Chosen | None = None) -> Any:
    """Follow the first element's structure, and give each column of leaves to `leaf`."""
    if chosen and path in chosen:
        return chosen[path](items)
    kinds, first = set(map(type, items)), items[0]
    if kinds == {WindowList} and all(items):
        return combine([_by_field(window, path) for window in items], leaf, path, chosen)
    parts = None if type(first) in _PLAIN_LEAVES else branches(first)
    if parts is None:
        return leaf(items, kinds, path)
    pairs = zip(parts, _columns(items, kinds, parts, path), strict=True)
    return rebuild(first, [combine(column, leaf, (*path, key), chosen) for key, column in pairs])


def _by_field(window: list[Any], path: Path) -> Any:
    """A window of records as a record of windows, and a window of tensors as a tensor."""
    kinds, parts = set(map(type, window)), branches(window[0])
    if parts is None:
        return stack_leaves(np.empty, list(window), kinds, path)
    return rebuild(window[0], map(as_window, _columns(window, kinds, parts, path)))


def _columns(items: list[Any], kinds: set[type], parts: Mapping[Any, Any], path: Path) -> Any:
    """A list for each of `parts`, which are the fields of the first item."""
    first = items[0]
    columns: Any = None
    if len(kinds) == 1 and isinstance(first, dict | tuple) and len(set(map(len, items))) == 1:
        if isinstance(first, tuple):
            columns = map(list, zip(*items, strict=True))
        elif type(first) is dict:
            try:
                columns = [[item[key] for item in items] for key in first]
            except KeyError:
                columns = None
    if columns is None:
        others = [branches(item) for item in items]
        for item, other in zip(items, others, strict=True):
            if other is None or set(other) != set(parts):
                has = f"is a {type(item).__name__}" if other is None else f"has {list(other)}"
                raise mismatch(path, f"one has the fields {list(parts)} and another {has}")
        columns = [[other[key] for other in others if other] for key in parts]
    return columns


def collate(allocate: Allocate, items: Block) -> Any:
    """The default collate. `allocate` makes large arrays, as `np.empty` does."""
    if type(items) is list:
        return _of_rows(allocate, items, ())
    return blocks.stack(items, Stacking(allocate, partial(_of_rows, allocate)))


def _of_rows(allocate: Allocate, items: list[Any], path: Path) -> Any:
    if type(items[0]) in _PYTHON_DTYPES:
        return stack_leaves(allocate, items, set(map(type, items)), path)
    return combine(items, partial(stack_leaves, allocate), path)


def collate_in_place(allocate: Allocate, items: list[Any]) -> Any:
    """For elements that nobody else has: arrays that already lie side by side are not copied."""

    def stack(arrays: list[Any], kinds: set[type], path: Path) -> Any:
        found = _side_by_side(arrays) if kinds == {np.ndarray} else None
        return stack_leaves(allocate, arrays, kinds, path) if found is None else found

    return combine(items, stack, ())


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


def stack_leaves(allocate: Allocate, items: list[Any], kinds: set[type], path: Path) -> Any:
    if kinds <= _PYTHON_NUMBERS:
        return _from_numbers(items, kinds, path)
    if len(kinds) == 1 and (kind := type(items[0])) is not np.ndarray:
        if kind is str or kind is bytes:
            return items
        if issubclass(kind, np.number | np.bool_):
            return np.array(items)
        if (stack := own_stack(kind)) is not None:
            return stack(_alike(items, path))
        if kind is list and len(set(map(len, items))) == 1:
            flat = list(chain.from_iterable(items))
            if (inner := set(map(type, flat))) <= _PYTHON_NUMBERS:
                return _from_numbers(flat, inner, path).reshape(len(items), len(items[0]))
    arrays = items if kinds == {np.ndarray} else as_arrays(items, path)
    if arrays is None:
        return items if len(kinds) == 1 else _of_several_kinds(items, kinds, path)
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise mismatch(
            path, f"the shapes {some_of(shapes)} differ. Use padded_batch, or collate=list"
        )
    return stack_arrays(allocate, arrays, common_dtype(arrays, path))


def _of_several_kinds(items: list[Any], kinds: set[type], path: Path) -> Any:
    """Whether a None comes first or last must not decide between a list and an error."""
    stack, *others = set(map(own_stack, kinds))
    if others or any(branches(item) is not None for item in items):
        raise _mixed(path, *sorted(kinds, key=str))
    return items if stack is None else stack(_alike(items, path))


def _mixed(path: Path, *kinds: type) -> ElementError:
    both = " and ".join(kind.__name__ for kind in kinds)
    return mismatch(path, f"there are both {both} values. Map them to one kind first")


def _alike(items: list[Any], path: Path) -> list[Any]:
    if len(forms := {(item.shape, item.dtype) for item in items}) > 1:
        listed = some_of({f"{tuple(shape)} of {dtype}" for shape, dtype in forms})
        raise mismatch(
            path, f"the shapes or types {listed} differ. Use padded_batch, or collate=list"
        )
    return items


def some_of(values: set[Any]) -> str:
    return ", ".join(map(str, sorted(values)[:4])) + (", ..." if len(values) > 4 else "")


def _from_numbers(values: list[Any], kinds: set[type], path: Path) -> Any:
    if len(kinds) == 1:
        kind = type(values[0])
        is_many = len(values) > _FEW and kind is not complex
        if is_many and (numbers := from_numbers(values, kind)) is not None:
            return numbers
    else:
        kind = next((kind for kind in (complex, float, int) if kind in kinds), float)
    try:
        array: Any = np.fromiter(values, _PYTHON_DTYPES[kind], len(values))
    except OverflowError:
        if kind is int and min(values) >= 0 and max(values) < 1 << 64:
            return np.array(values, np.uint64)
        raise mismatch(path, "an integer does not fit in 64 bits. Use collate=list") from None
    if kind is not int and int in kinds:
        for value, stored in zip(values, array.tolist(), strict=True):
            if type(value) is int and value != stored:
                raise mismatch(path, f"the integer {value} would change among floats")
    return array


def as_arrays(items: list[Any], path: Path) -> list[Any] | None:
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
            raise mismatch(path, "a masked array would lose its mask. Map it to x.filled(...)")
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
        stacked = stack_leaves(np.empty, value, kinds, path)
    except ElementError as error:
        problem = "the parts of one list make no array. Use a tuple for fields, or collate=list"
        raise mismatch(path, problem) from error
    return _as_array(stacked, path) if isinstance(stacked, np.ndarray) else None


def common_dtype(arrays: list[Any], path: Path) -> Any:
    # An empty list has no type of its own.
    dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    if len(dtypes) == 1:
        return dtypes.pop()
    kinds = {dtype.kind for dtype in dtypes}
    if len(kinds) > 1 and not kinds <= set("biufc"):
        raise mismatch(path, f"the types {some_of(set(map(str, dtypes)))} differ")
    common = np.result_type(*dtypes)
    for array in arrays if common.kind in "fc" else ():
        wide = array.dtype.kind in "iu" and array.size
        if wide and max(int(array.max()), -int(array.min())) > _EXACT_IN_FLOAT:
            raise mismatch(path, f"its {array.dtype} values would change as {common}")
    return common
