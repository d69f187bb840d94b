"""One budget in bytes over all the read-ahead buffers of a run."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from asyncpipe.core import machine
from asyncpipe.core.meter import Meter

_SMALL = 32
_SCALARS = frozenset({int, float, bool, type(None)})
_SAMPLES = 4
_FIELDS = 64
_DEPTH = 5


def default_limit() -> int:
    """An eighth of the memory, since a machine often runs several ranks, and at most 2 GiB."""
    return min(machine.memory() // 8, 2 << 30)


def weigh_all(items: Sequence[Any], depth: int = _DEPTH) -> int:
    """About how many bytes the items hold, judged from a few that are spread among them."""
    count = len(items)
    sample = items if count <= _SAMPLES else items[count - 1 :: -(count // _SAMPLES + 1)]
    total = 0
    for item in sample:
        total += _SMALL if type(item) in _SCALARS else weigh(item, depth)
    return count and total * count // len(sample)


def weigh(value: Any, depth: int = _DEPTH) -> int:
    if type(value) in _SCALARS or not depth:
        return _SMALL
    if isinstance(value, bytes | str | bytearray):
        return _SMALL + len(value)
    if isinstance(value, list):
        return _SMALL + weigh_all(value, depth - 1)
    if isinstance(value, dict):
        fields = list(islice(value.values(), _FIELDS))
    elif isinstance(value, tuple):
        fields = list(value[:_FIELDS])
    else:
        return _SMALL + _weigh_object(value, depth)
    total = 0
    for field in fields:
        total += weigh(field, depth - 1)
    return _SMALL + (total and total * len(value) // len(fields))


def _weigh_object(value: Any, depth: int) -> int:
    kind = type(value)
    # Asked of the class, so that no __getattr__ of the user's runs.
    if hasattr(kind, "nbytes") and isinstance(size := getattr(value, "nbytes", None), int):
        return size
    if hasattr(kind, "getbands"):  # A Pillow image.
        return int(4 * value.width * value.height)
    if hasattr(kind, "memory_usage") and hasattr(kind, "size"):  # A data frame.
        return int(8 * value.size)
    if hasattr(kind, "getbuffer"):
        return int(value.__sizeof__())
    if hasattr(kind, "__dataclass_fields__"):
        return weigh(tuple(getattr(value, f, None) for f in kind.__dataclass_fields__), depth)
    return weigh(vars(value), depth - 1) if kind.__dictoffset__ and kind is not type else 0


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
