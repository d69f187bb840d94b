"""Each worker makes its own function, once."""

import asyncio
import os
import sqlite3
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import asyncpipe as ap
from tests.support import notes, until, wait_until


def test_each_thread_makes_one_function_and_alone_calls_it():
    made, together = [], threading.Barrier(3, timeout=20)

    def make(index):
        made.append(index)
        database = sqlite3.connect(":memory:")  # It raises on any other thread.
        together.wait()
        return lambda x: database.execute("select ? * 2", (x,)).fetchone()[0]

    pipe = ap.from_iterable(range(200)).prefetch(200)
    pipe = pipe.map(ap.per_worker(make), executor="thread", concurrency=3)
    assert list(pipe.repeat(2)) == list(range(0, 400, 2)) * 2
    assert sorted(made) == [0, 1, 2]


@pytest.mark.parametrize("executor", [None, "thread", "process", "loop"])
def test_it_stands_for_the_function_of_every_stage(executor):
    options = {"executor": executor, "concurrency": 1}
    pipe = (
        ap.from_iterable(lambda: ({"x": x} for x in range(6)))
        .map(
            ap.per_worker(lambda i: lambda xs: [x + i + 1 for x in xs]),
            input_col="x",
            batch_size=4,
            **options,
        )
        .filter(ap.per_worker(lambda i: lambda x: x % 2), input_col="x", retries=1, **options)
        .random_map(
            ap.per_worker(lambda i: lambda row, rng: (row["x"], rng.random())),
            seed=1,
            rate=1e6,
            **options,
        )
    )
    plain = ap.from_iterable([1, 3, 5]).random_map(lambda x, rng: (x, rng.random()), seed=1)
    assert list(pipe) == list(plain)


def meeting(folder, count):
    """Each worker's first call waits for the others, so that all are used."""

    def make(index):
        (folder / f"made-{index}-{os.getpid()}").touch(exist_ok=False)

        def call(x):
            while x and len(list(folder.glob("made-*"))) < count:
                threading.Event().wait(0.005)
            return index, os.getpid()

        return call

    return ap.per_worker(make)


def test_processes_are_numbered_and_keep_their_function_for_the_next_pass(tmp_path):
    pipe = ap.range(1, 40).map(meeting(tmp_path, 2), executor="process", concurrency=2)
    workers = {*pipe, *pipe}
    made = sorted(tuple(map(int, path.name.split("-")[1:])) for path in tmp_path.iterdir())
    assert [index for index, _ in made] == [0, 1]
    assert workers <= set(made)


def test_the_workers_of_a_prefetch_have_different_indices():
    pipe = ap.range(8).map(ap.per_worker(lambda index: lambda x: index)).batch(2, collate=list)
    assert list(pipe.prefetch(executor="process", concurrency=2)) == [[0, 0], [1, 1]] * 2


@pytest.mark.parametrize("options", [{}, {"retries": 3}, {"timeout": 20}, {"executor": "process"}])
@pytest.mark.parametrize("make", [lambda index: 1 / 0, lambda index: None])
def test_an_error_in_make_is_never_skipped(make, options):
    run = ap.range(5).map(ap.per_worker(make), on_error="skip", concurrency=1, **options).iterate()
    with pytest.raises((ZeroDivisionError, ap.ArgumentTypeError)) as caught:
        next(run)
    assert "make(0)" in notes(caught.value)
    assert run.stats().stages[-1].retries == 0


@pytest.mark.parametrize("options", [{}, {"timeout": 20}])
@pytest.mark.parametrize("make_is_async", [False, True])
async def test_each_concurrent_call_of_an_async_function_has_its_own(make_is_async, options):
    made, in_use = [], set()

    def make(index):
        made.append(index)

        async def call(x):
            assert index not in in_use
            in_use.add(index)
            await until(lambda: len(made) == 3)
            await asyncio.sleep(0.001)
            in_use.remove(index)
            return x

        return call

    async def make_later(index):
        return make(index)

    fn = ap.per_worker(make_later if make_is_async else make)
    assert await ap.range(30).map(fn, concurrency=3, **options).collect() == list(range(30))
    assert sorted(made) == [0, 1, 2]


def test_a_thread_that_replaces_a_late_one_takes_its_index():
    made, released = [], threading.Event()

    def make(index):
        made.append(index)
        return lambda x: released.wait(20) if x == 1 else x

    pipe = ap.range(3).map(ap.per_worker(make), timeout=0.2, on_error=lambda *_: None)
    assert (list(pipe), made) == ([0, 2], [0, 0])
    released.set()


def test_the_functions_are_let_go_when_the_run_ends():
    made = weakref.WeakSet()

    def make(index):
        made.add(fn := partial(abs))
        return fn

    with ap.range(9).map(ap.per_worker(make), concurrency=2).iterate() as run:
        assert list(run) == list(range(9))
        wait_until(lambda: not made)


async def test_a_service_loads_all_replicas_at_its_start_and_uses_them():
    made, together = [], threading.Barrier(2, timeout=20)

    def load(index):
        made.append(index)

        def model(batch):
            together.wait()
            return [index] * len(batch)

        return model

    model = ap.per_worker(load)
    async with ap.requests().batch(1).map(model, concurrency=2).unbatch().serve() as service:
        await until(lambda: len(made) == 2)
        assert sorted(await asyncio.gather(service(1), service(2))) == sorted(made) == [0, 1]


def test_what_cannot_work_is_refused():
    fn = ap.per_worker(lambda index: abs)
    with pytest.raises(ap.ArgumentTypeError, match="index"):
        ap.per_worker(lambda: abs)
    with ThreadPoolExecutor() as pool, pytest.raises(ap.ArgumentError, match="initializer"):
        ap.range(3).map(fn, executor=pool)
    for pipe in ap.range(3).flat_map(fn), ap.range(3).map(partial(fn), on_error="skip"):
        with pytest.raises(ap.ArgumentError, match="whole function"):
            list(pipe)
