"""`on_error` for lanes: one that fails ends there, and the others go on."""

from collections.abc import Awaitable, Callable
from functools import partial
from types import CoroutineType
from typing import Any

from asyncpipe.calls.job import is_fatal
from asyncpipe.core import faults
from asyncpipe.core.chunk import After, State
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError, MissingExtra, StateError
from asyncpipe.core.faults import OnError
from asyncpipe.elements.batched import Miscounted
from asyncpipe.elements.reuse import NoResult

# These tell of the program or of a resume, and skipping them would lose lanes that are sound.
_NOT_THE_LANES = (ArgumentError, Miscounted, MissingExtra, StateError)


class Failed(NoResult):
    """Stands for the lane of an element for which the function raised."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def or_failed(fn: Callable[[Any], Any], *, is_async: bool) -> Callable[[Any], Any]:
    """So that a call that fails is a lane that fails, with the same order on every executor."""
    return partial(_awaited_call if is_async else _call, fn)


def _call(fn: Callable[[Any], Any], element: Any) -> Any:
    try:
        lane = fn(element)
    except Exception as error:
        return Failed(error)
    return _awaited_call(_itself, lane) if type(lane) is CoroutineType else lane


async def _awaited_call(fn: Callable[[Any], Awaitable[Any]], element: Any) -> Any:
    try:
        return await fn(element)
    except Exception as error:
        return Failed(error)


def _itself(value: Any) -> Any:
    return value


class LaneFaults:
    """Reports the failures of one stage's lanes, each at its place in the output."""

    def __init__(self, context: Context, on_error: OnError) -> None:
        self._context, self._on_error = context, on_error
        # Not the meter's count, which each call of the function resets, long before its lane fails.
        self.in_a_row = 0

    def may_skip(self, error: BaseException) -> bool:
        is_exempt = isinstance(error, _NOT_THE_LANES) or is_fatal(error)
        return self._on_error != "raise" and isinstance(error, Exception) and not is_exempt

    async def report(self, error: BaseException, element: Any, where: str) -> None:
        """Returns if the stage should go on without the rest of the lane."""
        self._context.meter.failures_in_a_row = self.in_a_row
        self.in_a_row += 1
        await faults.report(self._context, self._on_error, error, element, where)


def failed_at(position: int, after: After) -> After:
    """The last state of a lane that failed. Even a mere count goes into the history this way.

    Otherwise, two lanes that fail earlier and later in a replay could make up for each other.
    """
    return partial(_failed_at, position, after)


def _failed_at(position: int, after: After, index: int) -> State:
    return [position, after(index) or 0]
