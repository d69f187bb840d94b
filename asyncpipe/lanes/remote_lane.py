"""A lane of `interleave(executor="process")`."""

import inspect
import reprlib
from collections.abc import Callable
from contextlib import aclosing, closing
from functools import partial
from typing import Any

from asyncpipe.calls.processes.shipment import Shipper
from asyncpipe.core import threads
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.traits import Needs
from asyncpipe.lanes.opening import open_lane
from asyncpipe.lanes.remote import MOST_ELEMENTS, Link, Work
from asyncpipe.lanes.remote_worker import Shipped
from asyncpipe.tuning.controller import Tuning

_MOST_MEMORY = 32 << 20
_MESSAGE_BYTES = 4 << 20


class _Shipping:
    """One for all lanes, so that the function is pickled once."""

    fn: Any = None
    shipper: Shipper
    shipped: Shipped


class RemoteLane:
    """The lane of `fn(element)`. It has a worker to itself while it is open."""

    def __init__(self, fn: Callable[[Any], Any], element: Any, owner: Tuning) -> None:
        self._fn, self._element, self._owner = fn, element, owner

    async def run(self, context: Context, state: State) -> Stream:
        context.meter.placement = "process"
        shipping = context.learned(_Shipping)
        if shipping.fn is None:
            shipping.shipper = Shipper(self._owner)
        if shipping.fn is not self._fn:
            shipping.fn, shipping.shipped = self._fn, Shipped(partial(_open, self._fn))
        memory = min(context.shared.budget.limit // 8 + 1, _MOST_MEMORY)
        name = f"the lane of {reprlib.repr(self._element)}"
        work = Work(name, shipping.shipper, shipping.shipped, memory, _MESSAGE_BYTES, self._element)
        with closing(Link(context, work, state, MOST_ELEMENTS)) as link:
            while await link.wait():
                yield link.take(link.ready())


async def _open(fn: Callable[[Any], Any], context: Context, state: State, element: Any) -> Stream:
    """In the worker."""
    modes = context.shared.modes
    result = await threads.off_loop(partial(modes.call, fn) if modes else fn, element)
    if inspect.iscoroutine(result):
        result = await result
    async with aclosing(open_lane(context, result, state, Needs())) as lane:
        async for chunk in lane:
            yield chunk
            del chunk
