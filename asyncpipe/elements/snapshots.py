"""The parts of a value that its maker can still change, and copies of them."""

import copy
import sys
from array import array
from collections import deque
from collections.abc import Iterator
from io import BytesIO, StringIO
from itertools import islice
from typing import Any

import numpy as np

Copies = dict[int, Any]  # By the id of the original.

SCALARS = (int, float, str, bytes)  # The commonest results, which need no closer look.
IMMUTABLE = frozenset({int, float, bool, complex, str, bytes, type(None), range, frozenset})
_CONTAINERS = (dict, list, deque)
_FLAT = (bytearray, array, set)
_STREAMS = (BytesIO, StringIO)
_DEEPEST = 5
_MOST_CHILDREN = 256
_FEW = 16
_NUMBERS = (int, float)
_MOST_PARTS = 2048


def is_tensor(value: Any) -> bool:
    """A plain one. One in a graph is left alone, since a copy would not collect its gradient."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not getattr(torch, "Tensor", None):
        return False
    is_odd = value.requires_grad or value.is_meta or value.is_quantized or value.is_nested
    return value.layout is torch.strided and not is_odd


def is_array(value: Any) -> bool:
    return type(value) in (np.ndarray, np.void, bytearray, memoryview) or is_tensor(value)


def is_view(value: Any) -> bool:
    if is_tensor(value):
        return bool(value.untyped_storage().nbytes() > value.nbytes)
    return type(value) is np.ndarray and value.base is not None


def is_xml(value: Any) -> bool:
    return hasattr(type(value), "makeelement") and hasattr(type(value), "clear")


def _is_image(value: Any) -> bool:
    """A Pillow image that is in memory. One that was opened is read only when it is used."""
    return hasattr(type(value), "getbands") and type(value).__name__ == "Image"


def is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def can_copy(value: Any) -> bool:
    """Whether it is plain data. Any other object may stand for a connection or a message."""
    is_plain = type(value) in (*_FLAT, *_STREAMS) or isinstance(value, _CONTAINERS)
    return is_plain or is_array(value) or is_xml(value) or _is_image(value)


def is_fixed(value: Any) -> bool:
    if type(value) in IMMUTABLE or isinstance(value, type):
        return True
    if isinstance(value, np.ndarray | np.generic):  # Writes to a map are meant to reach its file.
        while type(value) in (np.ndarray, np.void):
            value = value.base
        return isinstance(value, bytes | np.generic | np.memmap)
    return not (isinstance(value, tuple) or is_array(value)) and _is_hashed_by_value(value)


def _is_hashed_by_value(value: Any) -> bool:
    """Such an object, a path for one, changes at most its caches."""
    try:
        return type(value).__hash__ is not None and hash(value) != object.__hash__(value)
    except TypeError:
        return False


def fields_of(value: Any) -> dict[str, Any]:
    """The attributes of an object, in a dict or in slots."""
    try:
        state = object.__getstate__(value)
    except TypeError:
        return {}
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return {**(attributes or {}), **(slots or {})}


def _children(value: Any) -> dict[Any, Any]:
    """By key, index or name. Of an object that is no dataclass, only its own arrays."""
    if isinstance(value, dict):
        return dict(islice(dict.items(value), _MOST_CHILDREN))
    if isinstance(value, (list, deque, tuple)):
        first = list(islice(value, _MOST_CHILDREN))
        if len(first) > _FEW and all(type(each) in _NUMBERS for each in first[:: len(first) // 4]):
            return {}  # Tokens or the like, which take too long to look through.
        return dict(enumerate(first))
    # The memory of another library's array may still be waiting for a device to fill it.
    if can_copy(value) or hasattr(type(value), "__del__") or hasattr(type(value), "__dlpack__"):
        return {}
    fields = fields_of(value)
    if is_dataclass(value):
        return fields
    return {
        name: part for name, part in fields.items() if type(part) is np.ndarray or is_tensor(part)
    }


def parts_of(value: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    """The value and what is in it, outermost first, each once, and only so many."""
    seen: set[int] = set()
    level = [value]
    for _ in range(depth + 1):
        parts = {id(part): part for part in level if type(part) not in IMMUTABLE}
        level = []
        for key, part in parts.items():
            if key not in seen and len(seen) < _MOST_PARTS:
                seen.add(key)
                yield part
                level += _children(part).values()


def size_of(value: Any) -> int:
    """About what a snapshot costs, as bytes to copy. A container's entries are slow."""
    size = 0
    for part in parts_of(value):
        if isinstance(part, (*_CONTAINERS, tuple, set)):
            size += 4096 * (len(part) + 8)
        elif is_array(part):
            size += len(part) if type(part) is bytearray else part.nbytes
    return size


def owner_of(value: Any) -> int:
    """The same number for all views of one array."""
    while isinstance(value, np.ndarray | np.void) and value.base is not None:
        value = value.base
    if isinstance(value, memoryview):
        value = value.obj
    return int(value.untyped_storage().data_ptr()) if is_tensor(value) else id(value)


def address_of(value: Any) -> int:
    """The same number for one object, and for arrays that begin at the same place."""
    if is_array(value):
        return int(value.data_ptr() if is_tensor(value) else np.asarray(value).ctypes.data)
    return id(value)


def _other_references(box: list[Any], index: int) -> int:
    return sys.getrefcount(box[index]) - _OWN_REFERENCES


_OWN_REFERENCES = 0
_OWN_REFERENCES = _other_references([object()], 0)


def is_borrowed(box: list[Any], index: int = 0, known: int = 0) -> bool:
    """Whether anyone can reach its memory but through `box` and `known` other references."""
    if _other_references(box, index) > known or is_tensor(box[index]):  # A tensor does not tell.
        return True
    if isinstance(box[index], np.ndarray | np.void) and box[index].base is not None:
        base = [box[index].base]
        return not isinstance(base[0], np.ndarray) or is_borrowed(base, known=1)
    return isinstance(box[index], memoryview)


def borrowed_parts(box: list[Any], known: int = 0, depth: int = _DEEPEST) -> list[Any]:
    """The parts of what is in `box` that someone else can still change."""
    found = []
    for index in range(len(box)):
        if type(box[index]) in IMMUTABLE or is_fixed(box[index]):
            continue
        is_shared = is_borrowed(box, index, known)
        if is_shared and not isinstance(box[index], tuple):
            found.append(box[index])
            if can_copy(box[index]):  # Its copy has all that is in it.
                continue
        if depth:  # Whoever has a container has its parts too.
            children = list(_children(box[index]).values())
            below = min(depth, 2) if is_shared else depth
            found += borrowed_parts(children, -1 if is_shared else 1, below - 1)
    return found


def snapshot(value: Any, copies: Copies, depth: int = _DEEPEST) -> Any:
    """A copy of all the plain data in a value. Other objects in it stay as they are."""
    if type(value) in IMMUTABLE or id(value) in copies:
        return copies.get(id(value), value)
    if not depth or is_fixed(value):
        return value
    if isinstance(value, tuple):
        return _tuple_like(value, [snapshot(part, copies, depth - 1) for part in value])
    if not can_copy(value):
        return value
    twin = copies[id(value)] = _shallow_copy(value)
    if isinstance(twin, _CONTAINERS):
        parts = twin.values() if isinstance(twin, dict) else twin
        if not IMMUTABLE.issuperset(map(type, parts)):
            for key, part in list(twin.items() if isinstance(twin, dict) else enumerate(twin)):
                twin[key] = snapshot(part, copies, depth - 1)
    return twin


def _shallow_copy(value: Any) -> Any:
    if is_tensor(value):
        return value.clone()
    if type(value) is memoryview:
        return np.array(value).data
    if is_xml(value):
        return copy.deepcopy(value)
    return value.copy() if _is_image(value) or type(value) is np.void else copy.copy(value)


def _tuple_like(template: tuple[Any, ...], parts: list[Any]) -> Any:
    kind: Any = type(template)
    if all(new is old for new, old in zip(parts, template, strict=True)):
        return template
    return kind._make(parts) if hasattr(kind, "_make") else kind(parts)


def with_copies(value: Any, copies: Copies) -> Any:
    """The value, of the same type, with each part that has a copy replaced by that."""
    return _replaced(value, copies.copy(), _DEEPEST) if copies else value


def _replaced(value: Any, done: Copies, depth: int) -> Any:
    if id(value) in done or not depth or type(value) in IMMUTABLE:
        return done.get(id(value), value)
    done[id(value)] = value  # Parts may refer to each other.
    done[id(value)] = _rebuilt(value, done, depth)
    return done[id(value)]


def _rebuilt(value: Any, done: Copies, depth: int) -> Any:
    children = _children(value)
    parts = {key: _replaced(part, done, depth - 1) for key, part in children.items()}
    changed = {key: part for key, part in parts.items() if part is not children[key]}
    if not changed:
        return value
    if isinstance(value, tuple):
        return _tuple_like(value, [changed.get(index, part) for index, part in enumerate(value)])
    twin = copy.copy(value)
    for key, part in changed.items():
        if isinstance(twin, _CONTAINERS):
            twin[key] = part
        else:
            object.__setattr__(twin, key, part)
    return twin


def is_unchanged(
    value: Any, twin: Any, depth: int = _DEEPEST, seen: set[int] | None = None
) -> bool:
    """Whether a value still equals the `snapshot` that was taken of it."""
    seen = set() if seen is None else seen
    if value is twin or not depth or id(twin) in seen:
        return True
    if type(value) is not type(twin):
        return False
    if isinstance(value, _CONTAINERS):
        seen.add(id(twin))
    if isinstance(value, dict):
        if list(value) != list(twin):
            return False
        value, twin = list(value.values()), list(twin.values())
    if isinstance(value, (list, deque, tuple)):
        pairs = zip(list(value), twin, strict=False)
        return len(value) == len(twin) and all(
            a is b or is_unchanged(a, b, depth - 1, seen) for a, b in pairs
        )
    if is_tensor(value):
        exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
        return bool(value.shape == twin.shape and value.allclose(twin, **exactly))
    if is_xml(value):
        return bool((value.text, len(value), value.items()) == (twin.text, len(twin), twin.items()))
    if type(value) in _STREAMS:
        return bool(value.getvalue() == twin.getvalue())
    if type(value) in (np.ndarray, np.void, memoryview) or _is_image(value):
        return bool(value.tobytes() == twin.tobytes())
    return (type(value) in _FLAT or type(value) in IMMUTABLE) and bool(value == twin)
