"""What the user's code runs inside, on any thread: the consumer's PyTorch modes and stream."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from asyncpipe.core.context import Context
from asyncpipe.core.scope import stepping

Around = Callable[[], AbstractContextManager[Any]]


def around_calls(context: Context, device: Any = None) -> Around:
    """`device` is where the elements are that the code receives."""
    modes = context.shared.modes
    on_device: Around = nullcontext if device is None else context.shared.devices[device].current
    return on_device if modes is None else partial(_both, modes.entered, on_device)


@contextmanager
def _both(outer: Around, inner: Around) -> Iterator[None]:
    with outer(), inner():
        yield


def awaited_inside(around: Around, awaitable: Awaitable[Any]) -> Awaitable[Any]:
    def run(resume: Callable[[Any], Any], value: Any) -> Any:
        with around():
            return resume(value)

    return awaitable if around is nullcontext else stepping(run, awaitable)
