"""The parts of a value that its maker can still change, and copies of them."""

import copy
import gc
import itertools
import sys
from array import array
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from io import BytesIO
from typing import Any

import numpy as np

from asyncpipe.core import tree
from asyncpipe.core.memory import weigh

Copies = dict[int, Any]  # By the id of the original.

_IMMUTABLE = frozenset({int, float, bool, complex, str, bytes, type(None), range})
_DICTS = (dict, OrderedDict, defaultdict)
_FLAT = (bytearray, array, set)
_GROUP = type(next(itertools.groupby([0]))[1])
_DEEPEST = 5
_MOST_CHILDREN = 64


def _is_tensor(value: Any) -> bool:
    """One in a graph is left alone, since a copy would not collect its gradient."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not getattr(torch, "Tensor", None):
        return False
    return bool(value.layout is torch.strided and not (value.requires_grad or value.is_meta))


def _is_xml(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "makeelement") and hasattr(kind, "clear")


def _is_image(value: Any) -> bool:
    """A Pillow image that is in memory. One that was opened is read only when it is used."""
    return hasattr(type(value), "getbands") and type(value).__name__ == "Image"


def can_copy(value: Any) -> bool:
    """Whether it is plain data. Any other object may stand for a connection or a message."""
    is_known = type(value) in (list, deque, np.ndarray, memoryview, BytesIO, *_DICTS, *_FLAT)
    return is_known or _is_tensor(value) or _is_xml(value) or _is_image(value)


def _children(value: Any) -> list[Any] | None:
    """Of a long container, only the first few."""
    if type(value) in _DICTS:
        return list(itertools.islice(value.values(), _MOST_CHILDREN))
    if type(value) in (list, deque) or isinstance(value, tuple):
        return list(itertools.islice(value, _MOST_CHILDREN))
    if hasattr(type(value), "__dataclass_fields__") and not isinstance(value, type):
        return list(fields_of(value).values())
    return None


def parts_of(value: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    if type(value) not in _IMMUTABLE:
        yield value
        for child in (depth and _children(value)) or ():
            yield from parts_of(child, depth - 1)


def memory_of(value: Any) -> int:
    """The same number for two values exactly when they are one object, or views of one."""
    if _is_tensor(value):
        return int(value.untyped_storage().data_ptr())
    while isinstance(value, np.ndarray) and value.base is not None:
        value = value.base
    if isinstance(value, memoryview):
        value = value.obj
    return memory_of(value) if _is_tensor(value) else id(value)


def other_references(box: list[Any], index: int = 0) -> int:
    """How many references there are to `box[index]`, besides that one."""
    return sys.getrefcount(box[index]) - _OWN_REFERENCES


_OWN_REFERENCES = 0
_OWN_REFERENCES = other_references([object()])


def is_borrowed(box: list[Any], index: int = 0, known: int = 0) -> bool:
    """Whether anyone can reach its memory but through `box` and `known` other references."""
    if other_references(box, index) > known or _is_tensor(box[index]):  # A tensor does not tell.
        return True
    if isinstance(box[index], np.ndarray) and box[index].base is not None:
        base = [box[index].base]
        return not isinstance(base[0], np.ndarray) or is_borrowed(base, known=1)
    return isinstance(box[index], memoryview)


def _is_read_only(value: Any) -> bool:
    while isinstance(value, np.ndarray) and not isinstance(value, np.memmap):
        value = value.base
    return isinstance(value, bytes | np.generic | np.memmap | frozenset)


def borrowed_parts(box: list[Any], known: int = 0, depth: int = _DEEPEST) -> list[Any]:
    """The outermost parts of what is in `box` that someone else can still change."""
    found = []
    for index in range(len(box)):
        if type(box[index]) in _IMMUTABLE or _is_read_only(box[index]):
            continue
        is_shared = is_borrowed(box, index, known)
        if is_shared and not isinstance(box[index], tuple):
            found.append(box[index])
        elif depth and (children := _children(box[index])):
            # Whoever has a tuple has its parts too.
            found += borrowed_parts(children, -1 if is_shared else 1, depth - 1)
    return found


def snapshot(value: Any, copies: Copies, depth: int = _DEEPEST) -> Any:
    """A copy of all the plain data in a value. Other objects in it stay as they are."""
    kind = type(value)
    if kind in _IMMUTABLE or not depth or _is_read_only(value):
        return value
    if kind in _DICTS:
        twin = value.copy()
        if not _IMMUTABLE.issuperset(map(type, twin.values())):
            twin.update([(key, snapshot(part, copies, depth - 1)) for key, part in twin.items()])
    elif kind in (list, deque):
        twin = value.copy()
        if not _IMMUTABLE.issuperset(map(type, twin)):
            for index, part in enumerate(list(twin)):
                twin[index] = snapshot(part, copies, depth - 1)
    elif kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
        twin = tree.rebuild(value, [snapshot(part, copies, depth - 1) for part in value])
    elif kind is memoryview:
        twin = np.array(value).data
    elif _is_tensor(value):
        twin = value.clone()
    elif _is_xml(value):
        twin = copy.deepcopy(value)
    elif kind is BytesIO and value.closed:
        return value
    elif can_copy(value):
        twin = value.copy() if _is_image(value) else copy.copy(value)
    else:
        return value
    copies[id(value)] = twin
    return twin


def with_copies(value: Any, copies: Copies, depth: int = _DEEPEST) -> Any:
    """The value with each part that has a copy replaced by that."""
    if id(value) in copies:
        return copies[id(value)]
    if not depth or not any(id(part) in copies for part in parts_of(value, depth)):
        return value
    fields = tree.branches(value)
    children = value if fields is None else fields.values()
    parts = [with_copies(child, copies, depth - 1) for child in children]
    return type(value)(parts) if fields is None else tree.rebuild(value, parts)


def fields_of(value: Any) -> dict[str, Any]:
    """The attributes of an object, in a dict or in slots."""
    state = object.__getstate__(value)
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return {**(attributes or {}), **(slots or {})}


def is_unchanged(value: Any, twin: Any) -> bool:
    """Whether a value still equals the `snapshot` that was taken of it."""
    kind = type(value)
    if value is twin:
        return True
    if kind is not type(twin):
        return False
    if kind in _DICTS:
        return list(value) == list(twin) and is_unchanged(list(value.values()), list(twin.values()))
    if kind in (list, deque) or isinstance(value, tuple):
        return len(value) == len(twin) and all(map(is_unchanged, list(value), twin))
    if _is_tensor(value):
        exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
        return bool(value.shape == twin.shape and value.allclose(twin, **exactly))
    if _is_xml(value):
        return all(map(is_unchanged, _xml_content(value), _xml_content(twin)))
    if kind is BytesIO:
        return not value.closed and bool(value.getvalue() == twin.getvalue())
    if kind in (np.ndarray, memoryview) or _is_image(value):
        return bool(value.tobytes() == twin.tobytes())
    return (kind in _FLAT or kind in _IMMUTABLE) and bool(value == twin)


def _xml_content(element: Any) -> list[Any]:
    return [element.text, len(element), dict(element.attrib)]


def lasts_one_step(value: Any) -> bool:
    """Whether it leans on the iterator that gave it, as a group or a node of a document does."""
    return any(isinstance(part, Iterator) or _is_xml(part) for part in parts_of(value, 2))


def read_groups(value: Any) -> Copies:
    """The groups of `itertools.groupby` in a value, each read to its end before it is lost."""
    lazy = [part for part in parts_of(value, 2) if isinstance(part, Iterator)]
    return {id(part): iter(list(part)) for part in lazy if _reads_a_group(part)}


def _reads_a_group(iterator: Any, depth: int = 3) -> bool:
    if type(iterator) is _GROUP:
        return True
    inner = [each for each in gc.get_referents(iterator) if isinstance(each, Iterator | tuple)]
    return depth > 0 and any(_reads_a_group(each, depth - 1) for each in inner[:_MOST_CHILDREN])


def size_of(value: Any) -> int:
    """About how many bytes a snapshot takes."""
    return int(value.nbytes) if isinstance(value, np.ndarray) or _is_tensor(value) else weigh(value)


def is_opaque(value: Any) -> bool:
    """Whether it can change, and is no plain data."""
    return not (type(value) in _IMMUTABLE or isinstance(value, tuple) or can_copy(value))
