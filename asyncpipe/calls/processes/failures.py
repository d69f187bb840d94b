"""An exception's way home from another process. Its type, message and traceback always arrive."""

import contextlib
import reprlib
import traceback
from collections.abc import Callable
from typing import Any

from asyncpipe.calls.processes.maps import explain_refused_write
from asyncpipe.calls.processes.pickling import Untransferable, dumps, loads
from asyncpipe.core.errors import WorkerError


class WorkerTraceback(Exception):
    """The `__cause__` of an exception from a worker: its traceback there, as text."""


class RemoteError:
    """Pickles whatever the exception holds, and is unpickled as that exception."""

    def __init__(self, error: BaseException) -> None:
        kind = type(error)
        explain_refused_write(error)
        self._parts = (
            f"{kind.__module__}.{kind.__qualname__}",
            _message(error),
            "".join(traceback.format_exception(error)).rstrip(),
            _attempt(dumps, error, reply=True, share_maps=False),
            _attempt(dumps, kind, reply=True),
            [_field(value) for value in error.args],
            {name: _field(value) for name, value in vars(error).items()},
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _attempt(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with contextlib.suppress(Exception):
        return fn(*args, **kwargs)


def _message(error: BaseException) -> str | None:
    message: str | None = _attempt(str, error)
    return message


def _field(value: Any) -> tuple[bytes | None, str]:
    return _attempt(dumps, [value], reply=True, share_maps=False), reprlib.repr(value)


def _unfield(field: tuple[bytes | None, str]) -> Any:
    return (_attempt(loads, field[0]) or [field[1]])[0]


def _assemble(kind: bytes, args: list[Any], attributes: dict[str, Any]) -> Any:
    """Without calling `__init__`, whose arguments are often not the ones that it passes on."""
    cls = loads(kind)
    error = cls.__new__(cls, *args)
    error.args = args
    vars(error).update({name: _unfield(field) for name, field in attributes.items()})
    return error


def _rebuild(
    name: str,
    message: str | None,
    trace: str,
    whole: bytes | None,
    kind: bytes | None,
    args: list[Any],
    attributes: dict[str, Any],
) -> BaseException:
    attempts = (
        _attempt(loads, whole),
        _attempt(_assemble, kind, [_unfield(field) for field in args], attributes),
        _attempt(_assemble, kind, [message], attributes),
    )
    built = [error for error in attempts if isinstance(error, BaseException)]
    faithful = [error for error in built if _message(error) == message]
    error = (faithful or built or [WorkerError(f"{name}: {message}")])[0]
    error.__cause__ = WorkerTraceback(f"in the worker process:\n{trace}")
    return error


def explain(fault: Untransferable, what: str, advice: str = "") -> WorkerError:
    """The error to show for `what`, which could not cross."""
    error = WorkerError(
        f"{what} cannot be sent between processes ({fault}). "
        f"{advice or 'Use values that pickle'}, or run the stage on threads"
    )
    error.__cause__ = fault.__cause__
    return error
