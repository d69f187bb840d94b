"""`many`, `priority`, and callers that block."""

import asyncio
import contextvars
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import asyncpipe as ap
from tests.serving.test_service import Model, outcomes
from tests.support import notes, until, wait_until


async def test_many_gives_results_in_order_and_counts_as_one_request():
    async with Model().service() as service:
        first, second = await asyncio.gather(service.many(range(9)), service.many(iter([7, 1])))
        assert (first, second, await service.many([])) == (list(range(0, 18, 2)), [14, 2], [])
        stats = service.stats()
    assert (stats.served, stats.pending, stats.batch_sizes) == (3, 0, {3: 1, 4: 2})


async def test_many_is_admitted_whole_or_not_at_all():
    model = Model()
    model.go.clear()
    async with model.service(max_pending=5) as service:
        first = asyncio.create_task(service.many([1, 2, 3]))
        await until(lambda: model.batches)
        with pytest.raises(ap.Overloaded, match="3 requests are pending"):
            await service.many([4, 5, 6])
        with pytest.raises(ap.Overloaded, match="never"):
            await service.many(itertools.count())
        assert service.stats().pending == 3
        model.go.set()
        assert await first == [2, 4, 6]
    assert model.batches == [[1, 2, 3]]


async def test_many_raises_for_its_first_bad_input_and_others_are_served():
    async with Model().service() as service:
        error, other = await asyncio.gather(
            service.many([1, -2, -3]), service(4), return_exceptions=True
        )
        assert (str(error), other, service.stats().pending) == ("negative in [-2]", 8, 0)
        assert "for input 1" in notes(error)
        for one in "text", {"a": 1}, 5:
            with pytest.raises(ap.ArgumentTypeError, match="list of inputs"):
                await service.many(one)


async def test_the_work_of_many_is_dropped_at_its_timeout():
    model = Model()
    model.go.clear()
    async with model.service() as service:
        with pytest.raises(TimeoutError):
            await service.many(range(40), timeout=0.05)
        model.go.set()
        assert await service(50) == 100
        assert service.stats().timed_out == 1
    assert len(model.batches) <= 2


def same(x):
    return x


def prepare(x):
    time.sleep(0.001)  # How many quicker calls a map has in hand would depend on the machine.
    return np.atleast_1d(x)


SHAPES = {
    "batch": lambda p, model: p.batch(4).map(model).unbatch(),
    "map, batch": lambda p, model: p.map(same).batch(4).map(model).unbatch(),
    "key": lambda p, model: p.batch(4, key=lambda x: x % 3).map(model).unbatch(),
    "rare keys": lambda p, model: p.batch(4, key=same).map(model).unbatch(),
    "cost": lambda p, model: p.batch_by_cost(lambda x: 1, 4).map(model).unbatch(),
    "map": lambda p, model: p.map(lambda x: model(np.array([x]))),
    "map, map": lambda p, model: p.map(prepare, executor="loop").map(model),
}


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_higher_priority_overtakes(shape):
    model = Model()
    model.go.clear()
    async with SHAPES[shape](ap.requests(), model).serve() as service:
        calls = [outcomes(service, range(200))]
        await until(lambda: model.batches)
        calls += [service(1000, priority=1), service(2000, priority=2.5), service(999, priority=-1)]
        results = asyncio.gather(*calls)
        await asyncio.sleep(0.1)
        model.go.set()
        await results
    order = [x for batch in model.batches for x in batch]
    assert max(order.index(2000), order.index(1000)) < 40
    assert order.index(999) > 60


@pytest.mark.parametrize("shape", SHAPES)
async def test_nobody_starves(shape):
    async def insist(x):
        while not low.done():
            await service(x, priority=9)

    async with SHAPES[shape](ap.requests(), Model()).serve() as service:
        low = asyncio.get_running_loop().create_future()
        urgent = asyncio.gather(*(insist(3 * n) for n in range(60)))
        await until(lambda: service.stats().served)
        before = service.stats().served
        await asyncio.gather(service(1), service(2, priority=-5))
        assert service.stats().served - before < 1500
        low.set_result(None)
        await urgent


@pytest.mark.parametrize("priority", ["high", None, float("nan")])
async def test_a_priority_is_a_number(priority):
    async with Model().service() as service:
        with pytest.raises(ap.PipelineError, match="priority must be a number"):
            await service(1, priority=priority)


def test_threads_call_a_service_that_with_has_started():
    name = contextvars.ContextVar("name")

    def caller(x):
        name.set(x)
        return service.call(x, timeout=60, priority=x % 2)

    pipe = ap.requests().map(lambda x: 60 // x + name.get()).batch(8).map(np.negative).unbatch()
    service = pipe.serve()
    for _ in range(2):
        assert not service.running
        with service, ThreadPoolExecutor(8) as pool:
            assert service.running
            assert list(pool.map(caller, range(1, 40))) == [-(60 // x + x) for x in range(1, 40)]
            with pytest.raises(ZeroDivisionError):
                caller(0)
            with pytest.raises(ap.PipelineError, match="running already"), service:
                pass
        with pytest.raises(ap.PipelineError, match="not running"):
            service.call(1)
    assert "asyncpipe-service" not in [thread.name for thread in threading.enumerate()]


def test_leaving_with_answers_what_was_accepted():
    release = threading.Event()
    service = ap.requests().map(lambda x: release.wait()).serve()
    with ThreadPoolExecutor(2) as pool:
        with service:
            with pytest.raises(TimeoutError):
                service.call(0, timeout=0.01)
            accepted = pool.submit(service.call, 1)
            wait_until(lambda: service.stats().pending)
            pool.submit(lambda: (wait_until(lambda: not service.running), release.set()))
        assert accepted.result() is True


def test_with_carries_torch_modes():
    torch = pytest.importorskip("torch")
    with torch.no_grad(), ap.requests().map(lambda _: torch.is_grad_enabled()).serve() as service:
        assert service.call(0) is False


async def test_a_thread_calls_a_service_of_the_servers_loop_but_that_loop_may_not():
    async with Model().service() as service:
        assert await asyncio.to_thread(service.call, 2) == 4
        with pytest.raises(ap.PipelineError, match="await service"):
            service.call(2)


def test_another_event_loop_library_is_told_that_asyncio_is_needed():
    with pytest.raises(ap.PipelineError, match="needs asyncio"):
        Model().service().__aenter__().send(None)


async def test_buffer_size_keeps_priorities_when_a_quick_function_turns_slow():
    model = Model()
    async with ap.requests().map(lambda x: model(np.array([x])), buffer_size=8).serve() as service:
        await service(0, priority=1)
        for _ in range(5):
            await outcomes(service, range(200))
        model.batches.clear()
        model.go.clear()
        waiting = outcomes(service, range(200))
        await until(lambda: model.batches)
        urgent = asyncio.ensure_future(service(1000, priority=1))
        await until(lambda: service.stats().pending == 201)
        model.go.set()
        await asyncio.gather(waiting, urgent)
    assert model.batches.index([1000]) <= 16
