"""`on_error` for the outputs of a stream.

A request that fails has nothing but its error to give. A stream can go on without one output.
"""

import inspect
from collections.abc import Awaitable
from typing import Any

from asyncpipe.core.faults import OnError, logger

_NOTE = "asyncpipe: on_error has left this output out of its stream"
_ALWAYS_LOGGED = 10


def was_skipped(error: BaseException) -> bool:
    return _NOTE in getattr(error, "__notes__", ())


class Skipping:
    """Stands for a stage's `on_error`, and marks the errors that this has let pass."""

    def __init__(self, on_error: OnError, stage: str) -> None:
        self._on_error, self._stage, self._count = on_error, stage, 0

    def __call__(self, error: Exception, element: Any) -> Awaitable[None] | None:
        if not callable(self._on_error):
            self._count += 1
            if self._count <= _ALWAYS_LOGGED or self._count.bit_count() == 1:
                logger.warning(
                    "%s skipped an error (%d so far): %r", self._stage, self._count, error
                )
        elif inspect.isawaitable(handled := self._on_error(error, element)):
            return _mark_after(handled, error)
        error.add_note(_NOTE)
        return None


async def _mark_after(handled: Awaitable[Any], error: Exception) -> None:
    await handled
    error.add_note(_NOTE)
