"""What a message costs on its way from a queue through async functions, with none taken ahead."""

import asyncio
from collections import deque

import numpy as np

import asyncpipe as ap
from benchmarks.harness import ASYNC_FOR, Row
from benchmarks.targets import of_limit, of_ours, times_best

THREE_STAGES = "asyncpipe, three stages"


class FilledQueue(asyncio.Queue):
    """Putting n messages one by one would take a good part of the time that is measured."""

    def __init__(self, n):
        super().__init__()
        self._queue = deque(range(n))


async def increment(x):
    return x + 1


async def unchanged(x):
    return x


row = Row(
    "queue",
    "from_queue(q).map(an async function that does not suspend)",
    size=300_000,
    expected=lambda n: np.arange(n) + 1,
    targets=[times_best(0.2), of_ours(THREE_STAGES, 0.5), of_limit()],
)


class UntilEmpty:
    """A pass that `stop()` ends, as a consumer's would. `take(n)` would be one more stage."""

    def __init__(self, n, functions):
        self._n, self._functions = n, functions

    def __aiter__(self):
        pipe = ap.from_queue(queue := FilledQueue(self._n))
        for fn in self._functions:
            pipe = pipe.map(fn)
        run, loop = pipe.iterate(), asyncio.get_running_loop()

        def stop_if_empty():
            if queue.empty():
                run.stop()
            else:
                loop.call_later(0.001, stop_if_empty)

        stop_if_empty()
        return run


@row.add("ours", ASYNC_FOR)
def one_stage(n):
    return UntilEmpty(n, [increment])


@row.aside(THREE_STAGES)
def three_stages(n):
    return UntilEmpty(n, [increment, unchanged, unchanged])


async def messages(n):
    queue = FilledQueue(n)
    for _ in range(n):
        yield await queue.get()


@row.peer("streamable", needs="streamable")
def with_streamable(n):
    from streamable import stream

    return lambda: stream(messages(n)).map(increment)


@row.limit("a plain loop")
def plain_loop(n):
    async def one_pass():
        queue = FilledQueue(n)
        for _ in range(n):
            yield await increment(await queue.get())

    return one_pass
