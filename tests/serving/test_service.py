import asyncio
import gc
import threading

import numpy as np
import pytest

import asyncpipe as ap
from tests.support import until


def outcomes(service, inputs, **options):
    return asyncio.gather(*(service(x, **options) for x in inputs), return_exceptions=True)


class Model:
    """Doubles a batch. It rejects negative inputs, and can be held mid-call."""

    def __init__(self):
        self.batches = []
        self.go = asyncio.Event()
        self.go.set()

    async def __call__(self, batch):
        self.batches.append(batch.tolist())
        await self.go.wait()
        if (batch < 0).any():
            raise ValueError(f"negative in {batch}")
        return batch * 2

    def service(self, size=4, **options):
        return (
            ap.requests().batch(size).prefetch(device="auto").map(self).unbatch().serve(**options)
        )


async def test_each_caller_gets_their_own_result():
    counter = iter(range(100))
    async with (
        ap.requests().batch(8).map(lambda b: [next(counter) for _ in b]).unbatch().serve() as s
    ):
        assert await outcomes(s, [7] * 20) == list(range(20))


async def test_a_lone_request_waits_for_nothing_and_batches_fill_while_the_model_is_busy():
    model = Model()
    async with model.service() as service:
        model.go.clear()
        calls = [asyncio.create_task(service(0))]
        await until(lambda: model.batches)
        for x in range(1, 11):
            calls.append(asyncio.create_task(service(x)))
            await asyncio.sleep(0.002)
        await until(lambda: service.stats().queue_depth >= 1)
        model.go.set()
        assert await asyncio.gather(*calls) == list(range(0, 22, 2))
        assert model.batches == [[0], [1, 2, 3, 4], [5, 6, 7, 8], [9, 10]]
        stats = service.stats()
    assert (stats.served, stats.pending, stats.batch_sizes) == (11, 0, {1: 1, 2: 1, 4: 2})
    assert 0 < stats.latency["p50"] <= stats.latency["p99"]
    assert stats.as_dict()["pipeline"]["stages"][0]["name"] == "requests"


async def test_one_bad_input_fails_alone():
    async with Model().service() as service:
        results = await outcomes(service, [1, -1, 2, "text", 3, -2])
    assert results[::2] == [2, 4, 6]
    assert (str(results[1]), str(results[5])) == ("negative in [-1]", "negative in [-2]")
    assert isinstance(results[3], AttributeError)


@pytest.mark.parametrize("model", [lambda b: b[1:], lambda b: 7, lambda b: [*b, 0]])
async def test_a_model_that_miscounts_fails_every_request_clearly(model):
    async with ap.requests().batch(3).map(model).unbatch().serve() as service:
        assert {type(error) for error in await outcomes(service, range(5))} == {ap.ElementError}


async def test_filter_and_error_callbacks():
    def handler(error, element):
        raise KeyError(element)

    pipe = ap.requests().filter(lambda x: x != 1).map(lambda x: 6 // x, on_error=handler)
    async with pipe.map(lambda x: next(iter([x] * (x > 2)))).serve() as service:
        results = await outcomes(service, range(4))
    assert [type(result) for result in results] == [KeyError, ap.Dropped, int, ap.PipelineError]
    assert "filter" in str(results[1])


async def test_when_the_stages_crash_every_request_still_resolves():
    def leave(x):
        raise SystemExit

    async with ap.requests().map(leave).serve() as service:
        errors = await outcomes(service, range(3))
        assert {type(error.__cause__) for error in errors} == {SystemExit}
        with pytest.raises(ap.PipelineError, match="not running"):
            await service(1)


@pytest.mark.parametrize(
    "batched",
    [
        lambda p: p.padded_batch(4),
        lambda p: p.padded_batch(4, timeout=0.01),
        lambda p: p.bucket_by_length(len, [3, 6], [4, 3, 2]),
        lambda p: p.batch_by_cost(len, 12),
    ],
)
async def test_every_kind_of_batch(batched):
    sizes = []
    pipe = batched(ap.requests()).map(lambda b: sizes.append(len(b)) or b.sum(1)).unbatch()
    async with pipe.serve() as service:
        inputs = [[n] * (n % 8 + 1) for n in range(60)]
        *results, bad = await outcomes(service, [*inputs, 5j])
    assert results == list(map(sum, inputs))
    assert isinstance(bad, Exception)
    assert max(sizes) > 1


async def test_a_request_over_the_budget_fails_alone():
    async with ap.requests().batch_by_cost(len, 3).map(lambda b: b.sum(1)).unbatch().serve() as s:
        first, over, last = await outcomes(s, [[1], [1] * 4, [2, 3]])
    assert (first, type(over), last) == (1, ap.ElementError, 5)


async def test_work_of_callers_who_left_never_reaches_the_model():
    model = Model()
    async with model.service() as service:
        model.go.clear()
        first = asyncio.create_task(service(0))
        await until(lambda: model.batches)
        calls = [
            asyncio.create_task(service(x, timeout=0.05 if x == 2 else None)) for x in range(1, 8)
        ]
        with pytest.raises(TimeoutError, match=r"0\.05"):
            await calls[1]
        calls[5].cancel()
        model.go.set()
        assert await asyncio.gather(first, *calls[2:5], calls[0], calls[6]) == [0, 6, 8, 10, 2, 14]
        assert (service.stats().timed_out, service.stats().cancelled) == (1, 1)
    assert sorted(x for batch in model.batches for x in batch) == [0, 1, 3, 4, 5, 7]


async def test_finished_requests_do_not_wait_behind_a_slow_one():
    release = threading.Event()
    pipe = ap.requests().map(lambda x: x or release.wait(), concurrency=2).batch(4).unbatch()
    async with pipe.serve() as service:
        slow = asyncio.create_task(service(0))
        assert await outcomes(service, range(1, 300)) == list(range(1, 300))
        release.set()
        assert await slow


async def test_overload_is_immediate_and_shutdown_drains():
    model = Model()
    model.go.clear()
    async with model.service(max_pending=5) as service:
        calls = outcomes(service, range(5))
        await until(lambda: model.batches)
        with pytest.raises(ap.Overloaded):
            await service(9)
        asyncio.get_running_loop().call_later(0.02, model.go.set)
    assert await calls == [0, 2, 4, 6, 8]
    assert len(asyncio.all_tasks()) == 1
    with pytest.raises(ap.PipelineError, match="async with"):
        await service(1)
    async with service:
        assert await service(4) == 8


async def test_a_cancelled_shutdown_fails_what_is_left():
    model = Model()
    model.go.clear()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.1), model.service() as service:
            calls = outcomes(service, range(3))
            await asyncio.sleep(0)
    assert {type(error) for error in await calls} == {ap.PipelineError}


async def test_under_overload_requests_that_can_still_make_it_go_first():
    model = Model()
    async with model.service(size=1) as service:
        model.go.clear()
        old = outcomes(service, range(100), timeout=3)
        await asyncio.sleep(1.6)
        new = asyncio.create_task(service(1000, timeout=30))
        await asyncio.sleep(0.01)
        model.go.set()
        await asyncio.gather(old, new)
    assert model.batches.index([1000]) < 90


async def test_a_stuck_model_and_impatient_callers_need_no_more_memory():
    model = Model()
    model.go.clear()
    async with model.service(max_pending=50) as service:
        for _ in range(100):
            await outcomes(service, [np.ones(3)] * 50, timeout=0.001)
        gc.collect()
        assert sum(type(each).__name__ == "Request" for each in gc.get_objects()) < 400


@pytest.mark.parametrize(
    "build",
    [
        lambda p: p.shuffle(3),
        lambda p: p.batch(2).flat_map(list).flat_map(list).unbatch(),
        lambda p: p.batch(2).batch(2).flat_map(list).unbatch().unbatch(),
        lambda p: p.take(3),
        lambda p: p.cache(),
        lambda p: p.batch(2),
        lambda p: p.unbatch(),
        lambda p: p.batch(2, drop_remainder=True).unbatch(),
        lambda p: ap.zip(p, p),
        lambda p: ap.range(3),
    ],
)
def test_what_cannot_keep_requests_apart_is_refused(build):
    with pytest.raises(ap.ArgumentError):
        build(ap.requests()).serve()


def test_requests_cannot_be_iterated():
    with pytest.raises(ap.ArgumentError, match="serve"):
        list(ap.requests())
