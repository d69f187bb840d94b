"""One budget in bytes over all the read-ahead buffers of a run."""

import functools
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from types import MemberDescriptorType
from typing import Any

import numpy as np

from asyncpipe.core import machine
from asyncpipe.core.blocks import Block, Columnar
from asyncpipe.core.meter import Meter

_SMALL = 32
_SCALARS = frozenset({int, float, bool, type(None)})
_TEXT, _RECORDS = (bytes, str, bytearray), (dict, tuple)
_SAMPLES = 3
_FIELDS = 64
_DEPTH = 5
_COLLECTIONS = (deque, set, frozenset)
_MOST_VIEWS = 16  # A base with more holders than this is a table or a batch.
_LARGEST_BORROWED = 64 << 20
_MOST_FIELDS = 4096  # In one weighing, since records may refer to each other.

# The tensors with which each storage was first met; empty once others have shared it.
_first_viewers: "weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]]" = (
    weakref.WeakKeyDictionary()
)


class _Views(list[tuple[Any, float]]):
    """Those met in one weighing, each with the number of values that it was sampled for."""

    fields_seen = 0


def default_limit() -> int:
    """An eighth of the memory, since a machine often runs several ranks, and at most 2 GiB."""
    return min(machine.memory() // 8, 2 << 30)


def weigh_all(items: Block, depth: int = _DEPTH) -> int:
    """About how many bytes the items hold, judged from a few that are spread among them."""
    if isinstance(items, Columnar):
        return items.nbytes + _SMALL
    views = _Views()
    total = _sampled(items, depth, views, 1)
    return total + _kept_alive(views) if views else total


def weigh(value: Any, depth: int = _DEPTH) -> int:
    views = _Views()
    total = _total((value,), depth, views, 1)
    return total + _kept_alive(views) if views else total


def _sampled(items: Sequence[Any], depth: int, views: _Views, scale: float) -> int:
    count, samples = len(items), _SAMPLES if depth == _DEPTH else 2
    if count <= samples:
        return _total(items, depth, views, scale)
    sample = items[count - 1 :: -(count // samples + 1)]
    return _total(sample, depth, views, scale * count / len(sample)) * count // len(sample)


def _total(values: Iterable[Any], depth: int, views: _Views, scale: float) -> int:
    total = 0
    for value in values:
        total += _SMALL
        kind = type(value)
        if kind in _SCALARS or not depth:
            continue
        try:
            if kind is np.ndarray:
                total += value.nbytes
                if value.base is not None and _may_hold_more(value):
                    views.append((value, scale))
                if value.dtype.hasobject and (few := list(value.flat[:2])):
                    share = value.size / len(few)
                    total += int(_total(few, depth - 1, views, scale * share) * share)
            elif isinstance(value, _TEXT):
                total += len(value)
            elif isinstance(value, list):
                total += _sampled(value, depth - 1, views, scale)
            elif isinstance(value, _RECORDS):
                # A copy, since another thread may be editing the dict.
                fields = list(islice(value.values() if isinstance(value, dict) else value, _FIELDS))
                views.fields_seen += len(fields)
                below = depth - 1 if views.fields_seen < _MOST_FIELDS else 0
                total += _total(fields, below, views, scale) * len(value) // (len(fields) or 1)
            else:
                total += _weigh_object(value, depth, views, scale)
        except Exception:  # Not every object can tell: a sparse tensor's nbytes raises.
            continue
    return total


def _weigh_object(value: Any, depth: int, views: _Views, scale: float) -> int:
    kind: Any = type(value)
    # Asked of the class, so that no __getattr__ of the user's runs.
    if hasattr(kind, "nbytes") and isinstance(size := getattr(value, "nbytes", None), int):
        if hasattr(kind, "untyped_storage"):
            if _storage_bytes(value) > size:
                views.append((value, scale))
        elif isinstance(value, np.ndarray) and value.base is not None:
            views.append((value, scale))
        return size
    if hasattr(kind, "getbands"):  # A Pillow image.
        return int(4 * value.width * value.height)
    if hasattr(kind, "memory_usage") and hasattr(kind, "size"):  # A data frame.
        return int(8 * value.size)
    if hasattr(kind, "getbuffer"):
        return int(value.__sizeof__())
    if hasattr(kind, "__dataclass_fields__"):
        fields = tuple(getattr(value, f, None) for f in kind.__dataclass_fields__)
        return _total((fields,), depth, views, scale)
    if isinstance(value, _COLLECTIONS):
        few = list(islice(value, _SAMPLES))
        share = len(value) / (len(few) or 1)
        return int(_total(few, depth - 1, views, scale * share) * share)
    attributes = [vars(value)] if kind.__dictoffset__ and kind is not type else []
    for slot in _slots(kind) if hasattr(kind, "__slots__") else ():
        try:
            attributes.append(slot.__get__(value))
        except AttributeError:  # It has not been set.
            continue
    return _total(attributes, depth - 1, views, scale)


@functools.lru_cache(256)
def _slots(kind: type) -> list[MemberDescriptorType]:
    members = (m for base in kind.__mro__ if "__slots__" in vars(base) for m in vars(base).values())
    return [member for member in members if type(member) is MemberDescriptorType][:_FIELDS]


def _holders(view: Any) -> int:
    """How many references there are to the view's base."""
    return sys.getrefcount(view.base) - 1


def _may_hold_more(view: Any) -> bool:
    """A quick test that spares rows of batches, and reshaped arrays, a closer look."""
    if _holders(view) > _MOST_VIEWS:
        return False
    base = view.base
    return type(base) is not np.ndarray or base.base is not None or base.nbytes > view.nbytes


def _storage_bytes(tensor: Any) -> int:
    try:
        return int(tensor.untyped_storage().nbytes()) if tensor.is_cpu else 0
    except RuntimeError:  # It has no storage.
        return 0


def _kept_alive(views: _Views) -> int:
    """The bytes, beyond their own, that would be freed if these views were dropped.

    So a crop is charged its whole image, but a row is not charged a table that lives anyway.
    """
    by_base: dict[int, dict[int, tuple[Any, float]]] = {}
    for view, scale in views:
        key = id(view.base if isinstance(view, np.ndarray) else view.untyped_storage())
        by_base.setdefault(key, {})[id(view)] = view, scale
    total = 0.0
    for group in by_base.values():
        members, scales = zip(*group.values(), strict=True)
        if isinstance(members[0], np.ndarray):
            size, scale = _base_bytes(members[0], len(members)), max(scales)
        else:  # Several tensors may be the rows of one batch, which must count only once.
            size, scale = _unshared_bytes(members), scales[0] if len(members) == 1 else 1
        total += size and max(0, size - sum(member.nbytes for member in members)) * scale
    return int(total)


def _base_bytes(view: Any, holders: int) -> int:
    """The size of the memory under an array, or 0 if anything but `holders` views holds it."""
    while _holders(view) == holders:
        base = view.base
        if isinstance(base, np.ndarray) and base.base is not None:
            view, holders = base, 1
        elif isinstance(base, np.ndarray | bytes):
            return len(base) if isinstance(base, bytes) else base.nbytes
        else:  # The pages of a memory map, for one, are the system's to drop.
            return _unshared_bytes([base]) if hasattr(type(base), "untyped_storage") else 0
    return 0


def _unshared_bytes(tensors: Sequence[Any]) -> int:
    """The size of the tensors' storage, or 0 if other tensors have been seen to share it.

    PyTorch has no public count of a storage's users, so a table is charged once, to its first row.
    """
    storage = tensors[0].untyped_storage()
    first = _first_viewers.setdefault(storage, list(map(weakref.ref, tensors)))
    if not set(map(id, tensors)) <= {id(viewer()) for viewer in first}:
        first.clear()
    # from_numpy() makes a new storage each time, also of a table that lives anyway.
    if not first or (not storage.resizable() and storage.nbytes() > _LARGEST_BORROWED):
        return 0
    return int(storage.nbytes())


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0


class Hold:
    """One buffer's share of the budget.

    A buffer that is empty may always take one element, whatever `room` says. That lets an
    oversized element pass, and means that no buffer ever waits for another.
    """

    __slots__ = ("_budget", "_meter", "size")

    def __init__(self, budget: Budget, meter: Meter) -> None:
        self._budget = budget
        self._meter = meter
        self.size = 0

    @property
    def room(self) -> int:
        """Bytes that may be added. No buffer gets over half, so that none starves the rest."""
        budget = self._budget
        return min(budget.limit - budget.used, budget.limit // 2 - self.size)

    def set(self, size: int) -> None:
        change = size - self.size
        self.size = size
        self._budget.used += change
        self._meter.buffered += change
