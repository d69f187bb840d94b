"""One budget in bytes over all the read-ahead buffers of a run."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from asyncpipe.core import machine
from asyncpipe.core.meter import Meter

_SMALL = 32
_SCALARS = frozenset({int, float, bool, type(None)})
_TEXT, _RECORDS = (bytes, str, bytearray), (dict, tuple)
_SAMPLES = 3
_FIELDS = 64
_DEPTH = 5


def default_limit() -> int:
    """An eighth of the memory, since a machine often runs several ranks, and at most 2 GiB."""
    return min(machine.memory() // 8, 2 << 30)


def weigh_all(items: Sequence[Any], depth: int = _DEPTH) -> int:
    """About how many bytes the items hold, judged from a few that are spread among them."""
    count, samples = len(items), _SAMPLES if depth == _DEPTH else 2
    sample = items if count <= samples else items[count - 1 :: -(count // samples + 1)]
    return count and _total(sample, depth) * count // len(sample)


def weigh(value: Any, depth: int = _DEPTH) -> int:
    return _total((value,), depth)


def _total(values: Iterable[Any], depth: int) -> int:
    total = 0
    for value in values:
        total += _SMALL
        if type(value) in _SCALARS or not depth:
            continue
        try:
            if isinstance(value, _TEXT):
                total += len(value)
            elif isinstance(value, list):
                total += weigh_all(value, depth - 1)
            elif isinstance(value, _RECORDS):
                # A copy, since another thread may be editing the dict.
                fields = list(islice(value.values() if isinstance(value, dict) else value, _FIELDS))
                total += _total(fields, depth - 1) * len(value) // (len(fields) or 1)
            else:
                total += _weigh_object(value, depth)
        except Exception:  # Not every object can tell: a sparse tensor's nbytes raises.
            continue
    return total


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
