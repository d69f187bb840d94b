"""What it costs to await a function for each element. Neither peer has anything else to tune."""

import asyncio

import numpy as np

import asyncpipe as ap
from benchmarks.harness import Row
from benchmarks.targets import of_limit, times_best

AT_ONCE = 64


async def increment(x):
    await asyncio.sleep(0)
    return x + 1


row = Row(
    "tasks",
    "an ordered async map that suspends once, 64 at a time",
    size=150_000,
    expected=lambda n: np.arange(n) + 1,
    targets=[times_best(2), of_limit()],
)


@row.ours
def pipeline(n):
    return ap.range(n).map(increment, concurrency=AT_ONCE)


@row.peer("streamable", needs="streamable", share=1 / 3)
def with_streamable(n):
    from streamable import stream

    return stream(range(n)).map(increment, concurrency=AT_ONCE)


@row.peer("aiostream", needs="aiostream", share=1 / 40)
def with_aiostream(n):
    from aiostream import stream

    async def one_pass():
        mapped = stream.map(stream.iterate(range(n)), increment, task_limit=AT_ONCE)
        async with mapped.stream() as results:
            async for result in results:
                yield result

    return one_pass


@row.limit("bare worker tasks")
def bare_workers(n):
    async def one_pass():
        rest, results = iter(range(n)), [None] * n

        async def work():
            for index in rest:
                results[index] = await increment(index)

        await asyncio.gather(*(work() for _ in range(AT_ONCE)))
        yield results

    return one_pass
