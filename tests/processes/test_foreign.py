import contextvars
import multiprocessing
import os
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest

import asyncpipe as ap
from tests.processes.test_workers import Model

SPAWN = multiprocessing.get_context("spawn")


class Inline(Executor):
    def submit(self, fn, /, *args, **kwargs):
        future = Future()
        future.set_result(fn(*args, **kwargs))
        return future


def test_a_thread_pool_sees_the_callers_variables_and_stays_open():
    variable = contextvars.ContextVar("variable")
    variable.set("mine")

    def look(x):
        return x, variable.get(), threading.current_thread().name.split("_")[0]

    with ThreadPoolExecutor(3, "theirs") as pool:
        got = list(ap.range(500).map(look, executor=pool))
        assert got == [(x, "mine", "theirs") for x in range(500)]
        assert pool.submit(abs, -1).result() == 1


def test_an_executor_in_this_process_needs_nothing_to_pickle():
    locks = [threading.Lock() for _ in range(50)]
    pipe = ap.from_iterable(locks).map(lambda lock: locks and lock, executor=Inline())
    assert list(pipe) == locks


def test_a_large_function_is_loaded_once_for_each_worker(tmp_path):
    model = Model(tmp_path / "loads")
    model.weights = os.urandom(1 << 20)
    with ProcessPoolExecutor(1, SPAWN) as pool:
        calls = [n for _, n in ap.range(300).map(model, executor=pool, concurrency=3)]
    assert sorted(calls) == list(range(1, 301))
    assert model.log.read_text() == "loaded\n"


def test_a_broken_or_closed_executor_is_never_skipped():
    with ProcessPoolExecutor(1, SPAWN) as pool, pytest.raises(BrokenProcessPool):
        list(ap.range(5).map(os._exit, executor=pool, on_error="skip"))
    with ThreadPoolExecutor(1) as pool:
        pass
    with pytest.raises(RuntimeError, match="shutdown"):
        list(ap.range(5).map(abs, executor=pool, on_error="skip"))


def test_closing_withdraws_what_has_not_begun():
    release, called = threading.Event(), []

    def call(x):
        called.append(x)
        return x and release.wait(60)

    with ThreadPoolExecutor(1) as pool:
        with ap.range(100).map(call, executor=pool, concurrency=8, ordered=False).iterate() as run:
            first = threading.Timer(0.2, run.close)
            first.start()
            list(run)
            first.join()
        release.set()
    assert len(called) <= 2
