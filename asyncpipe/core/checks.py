"""Argument checks, made when a pipeline is built. Each message says what would be right."""

import enum
import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any, Final, TypeVar

from asyncpipe.core.errors import ArgumentError, ArgumentTypeError

T = TypeVar("T")


class Autotune(enum.Enum):
    """The type of `AUTOTUNE`."""

    AUTOTUNE = "AUTOTUNE"

    def __repr__(self) -> str:
        return "AUTOTUNE"


AUTOTUNE: Final = Autotune.AUTOTUNE
"""As a concurrency or a buffer size, it lets the run find a good one. The output stays the same.

    urls.map(download, concurrency=ap.AUTOTUNE)
"""


def integer(name: str, value: Any, minimum: int | None = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, not {number}")
    return number


def integers(name: str, values: Any) -> list[int]:
    if not isinstance(values, Iterable):
        raise ArgumentTypeError(f"{name} must be a list of integers, not {values!r}")
    return [integer(f"each of {name}", value) for value in values]


def ascending(name: str, values: Any) -> list[float]:
    """Increasing numbers above zero. Integers stay so, since a checkpoint names them."""
    if not isinstance(values, Iterable):
        raise ArgumentTypeError(f"{name} must be a list of numbers, not {values!r}")
    amounts = [number(f"each of {name}", value) for value in values]
    if amounts != sorted(set(amounts)):
        raise ArgumentError(f"{name} must increase, not {values!r}")
    return [int(amount) if amount.is_integer() else amount for amount in amounts]


def tunable(name: str, value: Any) -> int | None:
    """A positive integer, or None for AUTOTUNE."""
    if value is AUTOTUNE:
        return None
    if not hasattr(value, "__index__") or value < 1:
        kind = ArgumentError if hasattr(value, "__index__") else ArgumentTypeError
        raise kind(f"{name} must be a positive integer or asyncpipe.AUTOTUNE, not {value!r}")
    return integer(name, value)


def number(name: str, value: Any, *, zero: bool = False) -> float:
    """A finite number above zero, or from zero up."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name} must be a number, not {value!r}")
    amount = float(value)
    if not math.isfinite(amount) or amount < 0 or (amount == 0 and not zero):
        raise ArgumentError(f"{name} must be {'0 or more' if zero else 'above 0'}, not {value!r}")
    return amount


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}")
    return value


def choice(name: str, value: T, *allowed: Any) -> T:
    if value not in allowed:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return value


def function(name: str, value: T) -> T:
    if not callable(value):
        raise ArgumentTypeError(
            f"{name} must be a function, not {type(value).__name__}: pass f itself, not f(...)"
        )
    return value


def seed(value: Any) -> int | None:
    return None if value is None else integer("seed", value, None)


def on_error(value: T) -> T:
    if value not in ("raise", "skip") and not callable(value):
        raise ArgumentError(
            f"on_error must be 'raise', 'skip' or a function (error, element), not {value!r}"
        )
    return value
