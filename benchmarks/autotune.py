"""AUTOTUNE beside a grid of fixed concurrencies.

Each contender is a fresh pipeline with nothing learned. Its rate is counted from 2 s to 4 s after
its start, or for the shifting workload after its shift, by when AUTOTUNE should have arrived.
"""

import asyncio
import hashlib
import time
from functools import partial

import asyncpipe as ap
from benchmarks import measure
from benchmarks.harness import Row
from benchmarks.targets import of_limit

SETTLE, WATCH, SHIFT = 2.0, 2.0, 1.5
BLOCK = bytes(2 << 20)


def latency_bound():
    capacity = asyncio.Semaphore(200)  # Of the server that this stands for.

    async def call(x):
        async with capacity:
            return await asyncio.sleep(0.03, x)

    return call


def cpu_bound(x):
    hashlib.sha256(BLOCK).digest()  # Releases the GIL.
    return x


def gil_bound(x):
    return x + 0 * sum(i * i for i in range(5000))


def mixed(x):
    time.sleep(0.01)
    return cpu_bound(x)


def shifting():
    shifts_at = time.perf_counter() + SHIFT
    return lambda x: (
        cpu_bound(x) if time.perf_counter() < shifts_at else time.sleep(0.04) or mixed(x)
    )


def settled_rate(skip, row, contender, n, repeat):
    async def watch():
        opens = time.perf_counter() + (skip + SETTLE) * n / row.size
        marks = []
        async with contender.build(n).iterate() as run:
            async for position, x in run:
                if position != x:
                    raise measure.WrongOutput(f"element {x} came at position {position}")
                if (now := time.perf_counter()) > opens + len(marks) * WATCH * n / row.size:
                    marks.append((position, now))
                if len(marks) == 2:
                    break
        return (marks[1][0] - marks[0][0]) / (marks[1][1] - marks[0][1])

    rates = []
    for _ in range(repeat):
        measure.take_turn()
        rates.append(asyncio.run(watch()))
    return {"items/s": rates}


def grid(name, make, settings, skip=0.0, **options):
    def build(concurrency, n):
        return ap.range(10**9).map(make(), concurrency=concurrency, **options).enumerate()

    probe = partial(settled_rate, skip)
    row = Row(f"tune-{name}", f"{name} work", size=32, targets=[of_limit(0.9)], measure=probe)
    row.add("ours", "AUTOTUNE")(partial(build, ap.AUTOTUNE))
    for concurrency in settings:
        row.limit(f"concurrency={concurrency}")(partial(build, concurrency))
    return row


latency = grid("latency-bound", latency_bound, [64, 128, 256, 512])
cpu = grid("CPU-bound", lambda: cpu_bound, [1, 2, 4, 8], executor="thread")
gil = grid("GIL-bound", lambda: gil_bound, [1, 2, 4], executor="thread")
both = grid("mixed", lambda: mixed, [4, 8, 16, 32, 64], executor="thread")
shift = grid("shifting", shifting, [16, 64, 128, 256], skip=SHIFT, executor="thread")
