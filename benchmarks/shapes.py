"""Inputs that nothing was tuned for: very many small files, and services of odd shapes."""

import asyncio
import contextlib
import time
from functools import partial, reduce
from pathlib import Path

import numpy as np

import asyncpipe as ap
from benchmarks import corpus, measure
from benchmarks.harness import Row
from benchmarks.rows.serve import call_all
from benchmarks.targets import of_limit


def small_files(n):
    folder = corpus.ROOT / "small-files"
    paths = [f"{folder}/{index // 1000:03}/{index:06}.txt" for index in range(n)]
    if not Path(paths[-1]).exists():
        for index, path in enumerate(map(Path, paths)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{index}\n")
    return paths


def read_each(paths):
    for path in paths:
        with open(path, "rb") as file:
            yield file.read()


def files_row(name, size, read):
    row = Row(name, "tiny local files", size, np.arange, lambda x: [int(x)], targets=[of_limit()])
    row.ours(lambda n: read(small_files(n)))
    row.limit("a blocking loop")(lambda n: partial(read_each, small_files(n)))
    return row


fetched = files_row("files-fetch", 100_000, lambda paths: ap.list_files(paths).fetch())
lines = files_row("files-lines", 20_000, ap.read_lines)


def service_row(name, about, size, stages, alone):
    """64 callers, beside the same work with no service around it."""
    row = Row(name, about, size, expected=np.arange, targets=[of_limit()])

    @row.add("ours", "asyncpipe")
    def served(n):
        async def one_pass():
            async with stages(ap.requests()).serve() as service:
                replies = await call_all(service, n, 64, staggered=False)
            yield replies

        return one_pass

    @row.limit("the handler does it itself")
    def direct(n):
        async def one_pass():
            yield await call_all(alone, n, 64, staggered=False)

        return one_pass

    return row


def payload_row(name, nbytes, size):
    def load(x):
        return np.full(nbytes // 8, x)

    def stages(requests):
        return requests.map(load).batch(32).map(lambda batch: batch.max(axis=1)).unbatch()

    def alone(x):
        return asyncio.to_thread(lambda: load(x).max())

    return service_row(f"serve-{name}", f"{name} a request", size, stages, alone)


async def uneven(x):
    return await asyncio.sleep(0.1 if x % 100 == 0 else 0.002, x)


small, large = payload_row("4KB", 4 << 10, 10_000), payload_row("4MB", 4 << 20, 640)
deep = service_row(
    "serve-30-stages",
    "30 trivial maps",
    5000,
    lambda requests: reduce(lambda pipe, _: pipe.map(abs), range(30), requests),
    lambda x: asyncio.to_thread(reduce, lambda value, _: abs(value), range(30), x),
)
slow = service_row(
    "serve-uneven", "one request in 100 is 50 times slower", 10_000,
    lambda requests: requests.map(uneven, concurrency=64).batch(32).unbatch(), uneven,
)  # fmt: skip


def goodput(row, contender, n, repeat):
    """Results a second, over 3 s, when requests arrive on a clock and each has a deadline."""
    load, deadline = contender.build(n)
    size, model_seconds, seconds = 8, 0.01, 3 * n / row.size

    async def request(service, x, results):
        with contextlib.suppress(ap.Overloaded, TimeoutError):
            if await service(x, timeout=deadline) != x:
                raise measure.WrongOutput(f"request {x} got another's result")
            results.append(time.perf_counter())

    async def offer():
        pipe = ap.requests().batch(size).map(lambda x: time.sleep(model_seconds) or x).unbatch()
        results, sent, began = [], 0, time.perf_counter()
        async with pipe.serve() as service, asyncio.TaskGroup() as callers:
            while (elapsed := time.perf_counter() - began) < 1 + seconds:
                while sent < elapsed * load * size / model_seconds:
                    callers.create_task(request(service, sent, results))
                    sent += 1
                await asyncio.sleep(0.001)
        return sum(1 < at - began <= 1 + seconds for at in results) / seconds

    return {"items/s": [asyncio.run(offer()) for _ in range(repeat)]}


overload = Row(
    "serve-overload", "twice what the model can do", 32, measure=goodput, targets=[of_limit(0.9)]
)
overload.add("ours", "no deadline")(lambda n: (2, None))
overload.add("ours", "deadlines of 200 ms")(lambda n: (2, 0.2))
overload.limit("just at its capacity")(lambda n: (1, None))
