"""`interleave(executor="process")` against the same lanes in this process."""

import json
import os
import random
import signal
import threading
import time

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.core.errors import WorkerError
from tests.processes.conftest import eventually, first_time, has_ended
from tests.processes.test_transfer import NotRebuilt, until_error


def remote(source, fn, cycle_length=2):
    return source.interleave(fn, cycle_length, executor="process")


def random_lane(i):
    numbers = range(100 * i, 100 * i + random.Random(i).randrange(25))

    async def later():
        for number in numbers:
            yield number

    return [
        lambda: list(numbers),
        lambda: (number for number in numbers),
        later,
        lambda: ap.from_iterable(numbers).shuffle(5, seed=3).filter(lambda x: x % 3),
        lambda: ap.from_iterable(numbers).random_map(lambda x, rng: x + rng.random(), seed=1),
    ][i % 5]()


@pytest.mark.parametrize("seed", range(3))
def test_order_and_states_are_as_without_processes(seed):
    rng = random.Random(seed)
    shape = rng.randint(1, 3), rng.randint(1, 3)
    source = ap.range(10).shuffle(seed=seed)
    here, there = (source.interleave(random_lane, *shape, executor=e) for e in (None, "process"))
    with here.iterate(epoch=1) as run:
        start = run.state_dict()
        expected = [(element, run.state_dict()) for element in run]
    with there.iterate(state=start) as run:
        assert [(element, run.state_dict()) for element in run] == expected
    for cut in rng.sample(range(len(expected)), 3):
        state = json.loads(json.dumps(expected[cut][1]))
        assert list(there.iterate(state=state)) == [element for element, _ in expected[cut + 1 :]]


def test_files_are_read_and_parsed_in_the_workers(tmp_path):
    for number in range(3):
        rows = (json.dumps({"n": 5000 * number + row}) for row in range(5000))
        (tmp_path / f"{number}.jsonl").write_text("\n".join(rows))
    files = ap.list_files(f"{tmp_path}/*.jsonl")
    got = list(remote(files, lambda f: ap.read_jsonl(f).map(lambda row: (row, os.getpid()))))
    assert [row for row, _ in got] == list(files.interleave(ap.read_jsonl, 2))
    assert os.getpid() not in {pid for _, pid in got}


async def test_an_async_function_and_large_arrays():
    async def lane(i):
        return ap.range(40).map(lambda j: np.full(50_000, 40 * i + j))

    arrays = await remote(ap.range(2), lane, 1).collect()
    assert [set(array) for array in arrays] == [{i} for i in range(80)]


def test_an_error_follows_the_elements_before_it():
    def lane(i):
        return ap.range(5).map(lambda j: 12 // (3 - j))

    received, error = until_error(remote(ap.range(1), lane), ZeroDivisionError)
    assert received == [4, 6, 12]
    assert "at element 3" in error.__notes__[0]
    assert "lane of element 0" in error.__notes__[1]


@pytest.mark.parametrize("make", [threading.Lock, NotRebuilt])
def test_an_element_that_cannot_cross_follows_those_before_it(make):
    pipe = remote(ap.range(1), lambda _: [*range(30), make(), 31])
    received, error = until_error(pipe, WorkerError)
    assert received == list(range(30))
    assert "cannot be sent" in str(error)


def test_a_lane_goes_on_after_its_worker_is_killed(tmp_path):
    def lane(i):
        for j in range(20_000):
            if j == 15_000 and first_time(tmp_path / str(i)):
                os.kill(os.getpid(), signal.SIGKILL)
            yield i, j

    assert list(remote(ap.range(2), lane)) == [(i, j) for j in range(20_000) for i in range(2)]


def test_a_lane_that_kills_every_worker_is_named():
    with pytest.raises(WorkerError, match=r"lane of 'bad' killed its worker \(exit code 5\)"):
        list(remote(ap.from_iterable(["bad"]), lambda _: os._exit(5)))


def test_skips_and_retries_are_counted_here(tmp_path):
    def flaky(x):
        if x == 7 or (x == 3 and first_time(tmp_path / "failed")):
            raise OSError
        return x

    def lane(_):
        return ap.range(10).map(flaky, retries=1, on_error=lambda *_: None)

    with remote(ap.range(1), lane).iterate() as run:
        assert len(list(run)) == 9
        (stage,) = (stage for stage in run.stats().stages if stage.name == "map(flaky)")
    assert (stage.elements, stage.skipped, stage.retries) == (9, 1, 2)


def test_a_disk_cache_notices_a_file_that_a_lane_read(tmp_path):
    path = tmp_path / "rows.txt"
    pipe = remote(ap.range(1), lambda _: ap.read_lines(str(path))).cache(tmp_path / "cache")
    for text in ("old", "newer"):
        path.write_text(text)
        assert list(pipe) == [text]


def counting(marker):
    def lane(_):
        count = 0
        try:
            while True:
                count += 1
                yield count - 1
        finally:
            marker.with_suffix(".new").write_text(str(count))
            marker.with_suffix(".new").rename(marker)

    return lane


def test_a_lane_waits_for_its_consumer_and_stop_delivers_all_that_it_read(tmp_path):
    with remote(ap.range(1), counting(tmp_path / "made")).iterate() as run:
        received = [next(run)]
        time.sleep(0.5)
        run.stop()
        received += run
    assert received == list(range(int((tmp_path / "made").read_text())))
    assert len(received) < 300_000


def test_closing_closes_the_lanes_generator(tmp_path, monkeypatch):
    monkeypatch.setattr("asyncpipe.calls.processes.pool.CALL_GRACE_SECONDS", 30)
    for _ in remote(ap.range(1), counting(tmp_path / "made")):
        break
    eventually((tmp_path / "made").exists)


def test_closing_ends_a_worker_whose_lane_is_stuck():
    def lane(_):
        yield os.getpid()
        time.sleep(0.3)
        sum(range(10**13))

    with remote(ap.range(1), lane).iterate() as run:
        pid = next(run)
        time.sleep(0.6)
    eventually(lambda: has_ended(pid))


@pytest.mark.parametrize("broken_at_first", [True, False])
def test_a_cache_notices_that_a_lane_skipped_other_errors(broken_at_first):
    def make(broken):
        def lane(_):
            return ap.range(9).map(lambda x: x // (x != 1 or not broken), on_error="skip")

        return ap.range(1).interleave(lane, executor="process").cache()

    with make(broken_at_first).iterate() as run:
        [next(run) for _ in range(4)]
        state = run.state_dict()
    with pytest.raises(ap.StateError, match="other elements"):
        list(make(not broken_at_first).iterate(state=state))
