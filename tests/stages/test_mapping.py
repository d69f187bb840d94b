import asyncio
import collections
import contextvars
import gc
import itertools
import logging
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import asyncpipe as ap
from tests.support import notes, until, until_error, wait_until

POOL = ThreadPoolExecutor(3)
EXECUTORS = [None, "loop", "thread", "process", POOL, "async"]


def mapped(pipe, fn, executor, **options):
    async def awaited(x):
        await asyncio.sleep(0)
        return fn(x)

    if executor == "async":
        return pipe.map(awaited, concurrency=4, **options)
    return pipe.map(fn, executor=executor, **options)


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("executor", EXECUTORS)
def test_an_error_comes_after_the_elements_before_it(executor, ordered):
    def explode(x):
        return {}[x] if x == 700 else x

    pipe = mapped(ap.range(2000), explode, executor, name="lookup", ordered=ordered).prefetch()
    items, error = until_error(pipe, KeyError)
    assert items == list(range(700)) if ordered else set(items) >= set(range(700))
    assert "stage lookup, at element 700" in notes(error)
    assert "explode" in "".join(traceback.format_exception(error))
    if ordered:
        assert list(pipe.take(700)) == items


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("kind", [StopIteration, StopAsyncIteration, asyncio.CancelledError])
def test_an_exception_that_means_the_end_is_still_an_error(executor, kind):
    def stop(x):
        if x == 3:
            raise kind
        return x

    items, error = until_error(
        mapped(ap.range(9), stop, executor), (ap.PipelineError, RuntimeError)
    )
    assert items == [0, 1, 2]
    assert kind.__name__ in str(error)


def test_system_exit_reaches_the_consumer_and_spares_the_loop():
    async def leave(x):
        raise SystemExit(3)

    with pytest.raises(SystemExit):
        list(ap.range(3).map(leave, on_error="skip"))
    assert list(ap.range(2).map(abs)) == [0, 1]


def test_the_default_is_one_thread_in_order_with_the_callers_variables():
    variable, calls = contextvars.ContextVar("variable"), []
    variable.set("caller's")

    def record(x):
        calls.append((x, threading.get_ident(), variable.get()))
        if x % 5000 == 4999:
            time.sleep(0.03)  # Makes the scheduler cut a job short.

    list(ap.range(20000).map(record).repeat(2))
    assert [x for x, _, _ in calls] == [*range(20000)] * 2
    assert {call[1:] for call in calls} == {(calls[0][1], "caller's")}
    assert calls[0][1] != threading.get_ident()


async def test_loop_means_the_callers_thread():
    pipe = ap.range(3).map(lambda _: threading.get_ident(), executor="loop")
    assert set(await pipe.collect()) == {threading.get_ident()}


@pytest.mark.parametrize("executor", [None, "thread", POOL])
def test_concurrency_is_reached_and_never_passed(executor):
    barrier, running, most = threading.Barrier(3), set(), [0]

    def meet(x):
        running.add(x)
        most[0] = max(most[0], len(running))
        if x < 3:
            barrier.wait(20)
        time.sleep(0.001)
        running.remove(x)

    list(ap.range(60).map(meet, executor=executor, concurrency=3))
    assert most == [3]


async def test_a_lambda_that_returns_a_coroutine_is_async():
    barrier, calls = asyncio.Barrier(8), []

    async def meet(x):
        await barrier.wait()
        return x

    pipe = ap.range(64).map(lambda x: calls.append(x) or meet(x), concurrency=8)
    assert await pipe.collect() == sorted(calls) == list(range(64))


async def test_a_function_may_give_a_coroutine_only_now_and_then():
    pipe = ap.range(9000).map(lambda x: x if x % 4001 < 4000 else asyncio.sleep(0, x))
    assert await pipe.collect() == list(range(9000))


async def test_buffer_size_bounds_what_is_started_and_lets_others_pass_a_slow_one():
    started, release = [], asyncio.Event()

    async def work(x):
        started.append(x)
        if x == 0:
            await release.wait()

    async with ap.range(1000).map(work, concurrency=2, buffer_size=10).iterate() as run:
        first = asyncio.create_task(anext(run))
        await until(lambda: len(started) == 10)
        release.set()
        await first
        await asyncio.sleep(0.05)
        assert len(started) <= 11


async def test_unordered_results_overtake():
    release = asyncio.Event()

    async def work(x):
        return await release.wait() and x if x == 0 else x

    async with ap.range(500).map(work, concurrency=2, ordered=False).iterate() as run:
        assert sorted([await anext(run) for _ in range(499)]) == list(range(1, 500))
        release.set()
        assert [x async for x in run] == [0]


Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(
    ("element", "options", "expected"),
    [
        ((1, 2), {"unpack": True}, 3),
        ((1, 2, 4), {"input_col": 1}, (1, 2, 4)),
        ((1, 2, 4), {"input_col": [2, 0]}, (2, 5)),
        ([1, 2, 4], {"input_col": [0, -1]}, [5, 2]),
        ((1, 2, 4), {"input_col": [0, 1], "output_col": 2}, (1, 2, 3)),
        ((1, 2), {"input_col": [0, 1], "output_col": -1}, (1, 2, 3)),
        (Point(1, 2), {"input_col": [0, 1], "output_col": 0}, Point(3, 2)),
        ({"a": 1, "b": 2, "c": 0}, {"input_col": ["b", "a"]}, {"b": 3, "c": 0}),
        ({"a": 1}, {"input_col": "a", "output_col": "z"}, {"a": 1, "z": 1}),
    ],
)
def test_columns(element, options, expected):
    async def add_later(*values):
        return sum(values)

    before = repr(element)
    for add in (lambda *values: sum(values), add_later, lambda *values: add_later(*values)):
        [result] = ap.from_iterable([element]).map(add, **options)
        assert (result, type(result), repr(element)) == (expected, type(expected), before)


def test_a_missing_column_lists_the_keys():
    _, error = until_error(ap.from_iterable([{"a": 1}]).map(abs, input_col="b"), KeyError)
    assert "['a']" in notes(error)


def test_filter_by_column_and_an_ambiguous_predicate():
    assert list(ap.from_iterable([(0, "a"), (1, "b")]).filter(bool, input_col=0)) == [(1, "b")]
    items, error = until_error(ap.range(1, 4).filter(np.ones), ValueError)
    assert items == [1]
    assert "at element 1" in notes(error)


@pytest.mark.parametrize("executor", [None, "thread", POOL, "async"])
def test_retries(executor):
    attempts = collections.Counter()

    def flaky(x):
        attempts[x] += 1
        if x == 4:
            raise ValueError
        if attempts[x] <= x % 3:
            raise ConnectionError
        return x

    pipe = mapped(ap.range(5), flaky, executor, retries=2, retry_on=ConnectionError)
    assert until_error(pipe, ValueError)[0] == [0, 1, 2, 3]
    assert attempts == {0: 1, 1: 2, 2: 3, 3: 1, 4: 1}
    attempts.clear()
    items, error = until_error(mapped(ap.range(4), flaky, executor, retries=1), ConnectionError)
    assert items == [0, 1]
    assert "2 attempts" in notes(error)


async def test_a_lambda_that_returns_a_coroutine_is_retried():
    failed = set()

    async def flaky(x):
        if x not in failed:
            failed.add(x)
            raise ConnectionError
        return x

    assert await ap.range(4).map(lambda x: flaky(x), retries=1).collect() == [0, 1, 2, 3]


@pytest.mark.parametrize("is_async", [False, True])
def test_timeout_is_for_each_attempt(is_async):
    release, attempts = threading.Event(), collections.Counter()

    def hangs(x):
        attempts[x] += 1
        return x == 3 or (x == 1 and attempts[x] == 1)

    async def on_loop(x):
        return await asyncio.sleep(1000 * hangs(x), x)

    def on_thread(x):
        return release.wait() if hangs(x) else x

    pipe = ap.range(5).map(on_loop if is_async else on_thread, timeout=0.3, retries=1)
    items, error = until_error(pipe, TimeoutError)
    release.set()
    assert (items, attempts[1], attempts[3]) == ([0, 1, 2], 2, 2)
    assert "timeout=0.3" in str(error)


async def test_a_rate_limit_is_shared_and_counts_each_attempt():
    limit, times, failed = ap.RateLimit(200), [], set()

    async def call(x):
        times.append(time.monotonic())
        if x % 2 and x not in failed:
            failed.add(x)
            raise OSError

    options = {"rate": limit, "retries": 1, "concurrency": 20}
    await ap.zip(ap.range(20).map(call, **options), ap.range(20, 40).map(call, **options)).collect()
    assert len(times) == 60
    assert all(later - earlier > 9 / 200 for earlier, later in zip(times, times[12:], strict=False))


def test_skipped_errors_are_counted_and_logged(caplog):
    with caplog.at_level(logging.WARNING, "asyncpipe"):
        run = ap.range(6).map(lambda x: 6 // (x % 3), on_error="skip").iterate()
        assert list(run) == [6, 3, 6, 3]
    assert run.stats().stages[-1].skipped == 2
    assert "element 3" in caplog.text


def test_an_unbroken_run_of_failures_still_raises():
    pipe = ap.from_iterable(itertools.count).map(lambda x: 1 // (x < 2), on_error="skip")
    items, error = until_error(pipe, ZeroDivisionError)
    assert items == [1, 1]
    assert "in a row" in notes(error)


def test_an_error_handler_skips_or_raises():
    handled = []

    async def handler(error, element):
        if element == "stop":
            raise error
        handled.append(element)

    pipe = ap.from_iterable(["1", "x", "2", "stop", "3"])
    for stage in (
        pipe.map(int, on_error=handler),
        pipe.random_map(lambda x, _: int(x), on_error=handler),
    ):
        assert until_error(stage, ValueError)[0] == [1, 2]
    assert handled == ["x", "x"]


def test_no_call_is_made_past_an_error():
    calls = []
    until_error(ap.range(10**5).map(lambda x: calls.append(x) or 1 / (x - 5000)), ZeroDivisionError)
    wait_until(lambda: calls[-1] == 5000)
    assert calls == list(range(5001))


def test_the_users_executor_stays_open():
    assert list(ap.range(3).map(abs, executor=POOL)) == [0, 1, 2]
    assert POOL.submit(abs, -1).result() == 1


async def test_results_that_cannot_tell_their_size_pass():
    class Sparse:
        @property
        def nbytes(self):
            raise RuntimeError("not defined")

    async with asyncio.timeout(20):
        assert len(await ap.range(3).map(lambda _: Sparse()).prefetch().collect()) == 3


@pytest.mark.parametrize("gap", [2000, 9000])
async def test_an_unordered_failure_behind_a_sudden_slow_element_is_raised(gap):
    def fn(x):
        if x == 200_000:
            time.sleep(0.2)
        if x == 200_000 + gap:
            raise KeyError(x)
        return x

    seen = set()
    with pytest.raises(KeyError):
        async with asyncio.timeout(20):
            async for x in ap.range(10**6).map(fn, concurrency=4, ordered=False):
                seen.add(x)
    assert seen >= set(range(200_000 + gap))


def test_elements_that_timed_out_are_let_go():
    class Element:
        pass

    alive, release = weakref.WeakSet(), threading.Event()

    def source():
        for _ in range(20):
            alive.add(element := Element())
            yield element
        yield from itertools.count(1)

    def fn(x):
        return release.wait(20) if isinstance(x, Element) else x

    pipe = ap.from_iterable(source, read_ahead=False)
    pipe = pipe.map(fn, timeout=0.02, on_error=lambda *_: None)
    with pipe.iterate() as run:
        next(run)
        release.set()
        wait_until(lambda: next(run) and gc.collect() >= 0 and len(alive) < 10)


async def test_interleave_opens_few_large_lists_ahead():
    made = []

    def lane(x):
        made.append(x)
        return [np.empty(1 << 20, np.uint8)] * 20

    async with ap.range(1000).interleave(lane, 2).iterate(memory_limit=64 << 20) as run:
        await anext(run)
        await asyncio.sleep(0.3)
    assert len(made) < 20


@pytest.mark.parametrize("place", ["map", "source"])
async def test_async_code_that_suddenly_blocks_still_shares_the_loop(place):
    slow = []

    async def fn(x):
        if x >= 100_000:
            slow.append(x)
            time.sleep(0.001)
        return x

    async def source():
        for x in itertools.count():
            yield await fn(x)

    pipe = ap.range(10**6).map(fn) if place == "map" else ap.from_iterable(source)
    consumer = asyncio.create_task(pipe.collect())
    while not slow:
        await asyncio.sleep(0)
    assert len(slow) < 200
    consumer.cancel()
    await asyncio.wait([consumer])


def test_retry_on_may_be_a_function():
    attempts = []

    def call(status):
        attempts.append(status)
        raise OSError(status, "refused")

    pipe = ap.from_iterable([404, 429])
    assert not list(pipe.map(call, retries=1, retry_on=lambda e: e.errno == 429, on_error="skip"))
    assert attempts == [404, 429, 429]


async def test_a_client_of_another_loop_is_pointed_to_async_for():
    reply = asyncio.get_running_loop().create_future()

    async def ask(_):
        return await reply

    assert "async for" in notes(until_error(ap.range(1).map(ask), RuntimeError)[1])
