"""Callers who each await one reply at a time from a model that takes 1 ms for a batch of up to 32.

The model sleeps, as a thread does that waits for a GPU. In step, the callers start together and
ask again at once. Staggered, they start over 4 ms and let up to three turns of the loop pass
before each request, so they do not arrive in ready-made batches. The limit is the model alone,
called in a loop with full batches, or for one caller with batches of one. A pass includes starting
and stopping the service.
"""

import asyncio
import time
from functools import partial

import numpy as np

import asyncpipe as ap
from benchmarks import measure
from benchmarks.harness import Row
from benchmarks.targets import of_limit, over_limit, times_best

BATCH = 32
_START_SECONDS = 0.004


def model(inputs):
    time.sleep(0.001)
    return np.asarray(inputs) * 2


async def call_all(service, n, callers, staggered):
    rest, replies = iter(range(n)), [None] * n
    turns = np.random.default_rng(0).integers(0, 4 if staggered else 1, n).tolist()

    async def caller(number):
        if staggered:
            await asyncio.sleep(_START_SECONDS * number / callers)
        for request in rest:
            for _ in range(turns[request]):
                await asyncio.sleep(0)
            replies[request] = await service(request)

    await asyncio.gather(*map(caller, range(callers)))
    return replies


def serve_row(name, about, callers, *, staggered=False, **options):
    row = Row(name, about, expected=lambda n: np.arange(n) * 2, **options)
    call = partial(call_all, callers=callers, staggered=staggered)

    @row.add("ours", "asyncpipe")
    def service(n):
        pipe = ap.requests().batch(BATCH).map(model).unbatch()

        async def one_pass():
            async with pipe.serve() as service:
                replies = await call(service, n)
            yield replies

        return one_pass

    @row.peer("batched", needs="batched", share=1 / 2 if callers > 1 else 1 / 5)
    def batched_usual(n, **options):
        from batched import aio

        service = aio.dynamically(lambda x: model(x).tolist(), batch_size=BATCH, **options)

        async def one_pass():
            yield await call(service, n)

        return one_pass

    tuned = partial(batched_usual, timeout_ms=0)
    row.peer("batched, timeout_ms=0", needs="batched", share=1 / 2)(tuned)

    @row.limit("the model alone", share=1 / 2)
    def model_alone(n):
        size = min(callers, BATCH)
        return partial(map, model, np.arange(n).reshape(-1, size))

    return row


_LOADED = {"size": 16_384, "step": BATCH, "targets": [of_limit(0.98), times_best()]}
in_step = serve_row("serve-step", "64 callers in step", 64, **_LOADED)
staggered = serve_row("serve-staggered", "64 staggered callers", 64, staggered=True, **_LOADED)
lone = serve_row(
    "serve-one", "one caller", 1, size=300, measure=measure.latency, targets=[over_limit(0.25)]
)
