"""What the user's code runs inside, on any thread: the consumer's PyTorch modes and stream."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from asyncpipe.core.context import Context
from asyncpipe.core.modes import DEFAULT_MODES, Modes
from asyncpipe.core.scope import stepping

Around = Callable[[], AbstractContextManager[Any]]


def around_calls(context: Context, device: Any = None) -> Around:
    """`device` is where the elements are that the code receives."""
    modes = context.shared.modes
    on_device: Around = nullcontext if device is None else context.shared.devices[device].current
    return on_device if modes is None else _InModes(modes, on_device, carries=False)


def carrying(around: Around) -> Around:
    """For one iterator or coroutine, which keeps any mode that it sets from step to step."""
    if isinstance(around, _InModes) and not around.carries:
        return _InModes(around.modes, around.inner, carries=True)
    return around


class _InModes:
    def __init__(self, modes: Modes, inner: Around, *, carries: bool) -> None:
        self.modes, self.inner, self.carries = modes, inner, carries

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self.modes.entered(), self.inner():
            try:
                yield
            finally:
                if self.carries:
                    self.modes = Modes.current() or DEFAULT_MODES


def awaited_inside(around: Around, awaitable: Awaitable[Any]) -> Awaitable[Any]:
    own = carrying(around)

    def run(resume: Callable[[Any], Any], value: Any) -> Any:
        with own():
            return resume(value)

    return awaitable if around is nullcontext else stepping(run, awaitable)
