"""No work goes on for a caller who has left, and a model is never entered too often."""

import asyncio
import threading

import pytest

import asyncpipe as ap
from tests.support import until


async def leave(*callers):
    for caller in callers:
        caller.cancel()
    await asyncio.wait(callers)


def calling(service, inputs):
    return [asyncio.ensure_future(service(x)) for x in inputs]


SHAPES = {
    "map": lambda p, fn: p.map(fn, on_error=lambda *_: pytest.fail("no error of the element's")),
    "found to be async": lambda p, fn: p.map(lambda x: fn(x)),
    "attempts": lambda p, fn: p.map(fn, retries=3, timeout=60, rate=1e6),
    "thread with attempts": lambda p, fn: p.map(lambda x: fn(x), retries=3, timeout=60),
    "lists": lambda p, fn: p.map(fn, batch_size=4),
    "batch": lambda p, fn: p.batch(4, collate=list).map(fn).unbatch(),
}


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_call_is_cancelled_and_its_worker_serves_the_next(shape):
    started, ended = [], []

    async def fn(x):
        if "hang" in x:
            started.append(x)
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.05)  # Its cleanup is not cancelled again.
                ended.append(x)
        return x

    async with SHAPES[shape](ap.requests(), fn).serve() as service:
        callers = calling(service, ["hang"])
        await until(lambda: started)
        await leave(*callers)
        assert await service("ok", timeout=20) == "ok"
    assert len(started) == len(ended) == 1


@pytest.mark.parametrize("shape", ["lists", "batch"])
async def test_a_batch_goes_on_while_one_of_its_callers_stays(shape):
    calls, released = [], asyncio.Event()

    async def model(batch):
        calls.append(list(batch))
        await released.wait()
        return batch

    async with SHAPES[shape](ap.requests(), model).serve() as service:
        callers = calling(service, range(8))
        await until(lambda: calls)
        if len(calls[0]) == 1:  # The first left alone, and the next gathered meanwhile.
            await leave(callers[0])
            await until(lambda: len(calls) > 1)
        batch = calls[-1]
        await leave(*(callers[x] for x in batch[1:]))
        await asyncio.sleep(0.06)
        released.set()
        assert await callers[batch[0]] == batch[0]
        await asyncio.wait(callers)
    assert len(batch) > 1
    assert sum(batch[0] in call for call in calls) == 1


@pytest.mark.parametrize("is_async", [False, True])
async def test_no_call_starts_after_a_wait_for_the_rate(is_async):
    calls, limit = [], ap.RateLimit(1000)

    async def later(x):
        calls.append(x)

    limit.pause(1000)
    pipe = ap.requests().map(later if is_async else calls.append, rate=limit, concurrency=4)
    async with pipe.serve() as service:
        await asyncio.gather(*(service(x, timeout=0.02) for x in range(9)), return_exceptions=True)
        limit._next = 0  # The pause is over, which only a call that begins to wait now can see.
        await service("stays", timeout=20)
    assert calls == ["stays"]


@pytest.mark.parametrize("is_async", [False, True])
async def test_no_retry_is_made_and_the_backoff_ends(is_async, monkeypatch):
    monkeypatch.setattr("asyncpipe.calls.attempts.backoff", lambda *_: 1000)
    calls = []

    def fn(x):
        calls.append(x)
        return 1 // x

    async def later(x):
        return fn(x)

    async with ap.requests().map(later if is_async else fn, retries=5).serve() as service:
        callers = calling(service, [0])
        await until(
            lambda: service.stats().pipeline.stages and service.stats().pipeline.stages[-1].retries
        )
        await leave(*callers)
        assert await service(1, timeout=20) == 1
    assert calls == [0, 1]


async def test_a_late_thread_keeps_its_place():
    calls, released = [], threading.Event()

    def model(x):
        calls.append(x)
        return released.wait(20)

    async with ap.requests().map(model, timeout=0.1).serve() as service:
        with pytest.raises(TimeoutError, match=r"timeout=0\.1"):
            await service("late")
        leaves, stays = calling(service, ["leaves", "stays"])
        await asyncio.sleep(0.15)
        await leave(leaves)
        assert calls == ["late"]
        released.set()
        assert await stays
    assert calls == ["late", "stays"]


async def test_a_miscounted_list_fails_only_its_own_callers():
    pipe = ap.requests().map(lambda xs: [x for x in xs if x], batch_size=1, concurrency=4)
    async with pipe.serve() as service:
        calls = (service(x, timeout=20) for x in [1, 0, 2, 0, 3])
        results = await asyncio.gather(*calls, return_exceptions=True)
    assert results[::2] == [1, 2, 3]
    assert all(isinstance(error, ap.ElementError) for error in results[1::2])
