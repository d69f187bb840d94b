"""SIGTERM and Ctrl-C, put off until the writers have committed what they have."""

import asyncio
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

_stops: list[Callable[[], None]] = []  # One for each writer on the main thread.
_handlers: dict[int, Any] = {}  # The program's own.
_received: list[int] = []
_is_within_writer = ContextVar("is_within_writer", default=False)

_POLL_SECONDS = 0.01


@contextmanager
def deferring_signals(stop: Callable[[], None]) -> Iterator[None]:
    """The first signal calls `stop`, and takes its usual course when the last writer leaves.

    A second one does so at once. Python allows all this only on the main thread.
    """
    # A write within another's function is a call in progress, which may finish.
    if threading.current_thread() is not threading.main_thread() or _is_within_writer.get():
        yield
        return
    if not _stops:
        for number in signal.SIGINT, signal.SIGTERM:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                _handlers[number] = signal.signal(number, _on_signal)
    _stops.append(stop)
    if _received:
        stop()
    token = _is_within_writer.set(True)
    try:
        yield
    finally:
        _is_within_writer.reset(token)
        _stops.remove(stop)
        if not _stops:
            _pass_on()


async def until_passed_on() -> None:
    """For a writer that has stopped. If it raised now, the others might be cancelled half way."""
    while _received:
        await asyncio.sleep(_POLL_SECONDS)
    await asyncio.sleep(0)  # asyncio.run answers Ctrl-C with a cancel, which arrives here.


def _on_signal(number: int, frame: FrameType | None) -> None:
    _received.append(number)
    if len(_received) > 1:
        _pass_on()
    for stop in _stops:
        stop()


def _pass_on() -> None:
    handlers, received = _handlers.copy(), _received[-1:]
    _handlers.clear()
    _received.clear()
    for number, handler in handlers.items():
        if signal.getsignal(number) is _on_signal:  # The program may have set another since.
            signal.signal(number, handler)
    for number in received:
        if callable(handlers[number]):  # Called directly, or an event loop would hear of it twice.
            handlers[number](number, None)
        else:
            signal.raise_signal(number)
