"""`prefetch(executor="process")` against the same pipeline in this process."""

import asyncio
import gc
import itertools
import json
import logging
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import asyncpipe as ap
from asyncpipe.calls.processes import arena, pool
from asyncpipe.core.errors import WorkerError
from tests.processes.conftest import eventually, first_time, has_ended
from tests.processes.test_transfer import NotRebuilt, until_error
from tests.support import seeds

MOST = 60  # Outputs that are compared, of a pipeline that may be endless.


def moved(pipe, workers=1, *size):
    return pipe.prefetch(*size, executor="process", concurrency=workers)


def plain(value):
    if isinstance(value, np.ndarray):
        return value.tolist()
    return [plain(part) for part in value] if isinstance(value, list | tuple) else value


def trace(pipe, **start):
    """Each output with the state after it, and then the error, if any."""
    steps = []
    with pipe.iterate(**start) as run:
        try:
            for element in itertools.islice(run, MOST):
                try:
                    state = run.state_dict()
                except ap.StateError:
                    state = None
                steps.append((plain(element), state))
        except ZeroDivisionError as error:
            steps.append((error.__notes__, None))
    return steps


class Hazard:
    """A map that may raise at one element, and kills its worker once at each of some others."""

    def __init__(self, rng, folder):
        self.fails_at = rng.choice([None, None, rng.randrange(40)])
        self.kills_at, self.folder, self.parent = set(), folder, os.getpid()

    def __call__(self, x):
        is_due = x in self.kills_at and os.getpid() != self.parent
        if is_due and first_time(self.folder / str(x)):
            os.kill(os.getpid(), signal.SIGKILL)
        return int(x) // int(x != self.fails_at)


def splittable(rng, hazard):
    count = rng.choice([0, 2, 23, 40, 41, 64])
    pipe = rng.choice([ap.range(count), ap.from_iterable(list(range(count)))])
    pipe = rng.choice([pipe, ap.from_arrays(np.arange(count)), pipe.skip(3), pipe.take(30)])
    pipe = rng.choice([pipe, pipe.shuffle(), pipe.shuffle(seed=1).shard(2, 1, remainder="pad")])
    pipe = rng.choice([pipe, pipe, pipe.repeat(2), pipe.enumerate().map(lambda pair: pair[1])])
    pipe = pipe.map(hazard, **rng.choice([{}, {"executor": "thread", "concurrency": 2}]))
    stages = [
        lambda p: p.random_map(lambda x, rng: [plain(x), int(rng.integers(99))]),
        lambda p: p.map(plain),
        lambda p: p.enumerate(5),
        lambda p: p.repeat(rng.choice([2, 3, None])),
        lambda p: p.batch(rng.randint(1, 5), collate=list, drop_remainder=rng.random() < 0.3),
        lambda p: p.batch(rng.randint(2, 4), collate=list),
        lambda p: p.prefetch(2),
        lambda p: ap.concatenate(p, ap.range(3)),
    ]
    for stage in rng.choices(stages, k=rng.randint(1, 4)):
        pipe = stage(pipe)
    return pipe


def unsplittable(rng, hazard):
    pipe = ap.range(40).shuffle().map(hazard)
    stages = [
        lambda p: p.shuffle(7),
        lambda p: p.filter(lambda x: len(str(x)) % 3),
        lambda p: p.interleave(lambda x: ap.from_iterable([x, 1, 2]).shuffle(), 2),
        lambda p: p.window(3, 2),
        lambda p: ap.mix([p, ap.range(9)], stop="all"),
        lambda p: p.batch(3, collate=list),
    ]
    for stage in rng.choices(stages, k=rng.randint(1, 3)):
        pipe = stage(pipe)
    return pipe


@pytest.mark.parametrize("seed", seeds(8, 24))
def test_outputs_errors_and_states_are_the_plain_pipelines(seed, tmp_path):
    rng = random.Random(seed)
    hazard, splits = Hazard(rng, tmp_path), seed % 4 > 0
    before = (splittable if splits else unsplittable)(rng, hazard)
    after = rng.choice(
        [lambda p: p] * 3 + [lambda p: p.repeat(2), lambda p: p.shuffle(3, seed=0), moved]
    )
    here = before.prefetch() if after is moved else after(before.prefetch())
    expected = trace(here, epoch=2)
    if seed % 5 == 0:
        hazard.kills_at = {rng.randrange(40), rng.randrange(40)}

    def there():
        return after(moved(before, rng.randint(2, 3) if splits else 1, *rng.choice([(), (2,)])))

    with here.iterate(epoch=2) as unstarted:
        assert trace(there(), state=unstarted.state_dict()) == expected
    cuts = [cut for cut, (_, state) in enumerate(expected) if state]
    for cut in rng.sample(cuts, min(2, len(cuts))):
        state = json.loads(json.dumps(expected[cut][1]))
        assert trace(there(), state=state) == trace(here, state=state)


def test_each_worker_calls_only_for_its_own_batches(tmp_path):
    def note(x):
        assert first_time(tmp_path / str(x))
        return x, os.getpid()

    batches = list(moved(ap.range(50).map(note).batch(4), 3))
    assert np.concatenate([numbers for numbers, _ in batches]).tolist() == list(range(50))
    pids = [pid for _, own in batches for pid in set(own)]
    assert pids == [*pids[:3] * 4, pids[0]] and len({*pids, os.getpid()}) == 4


def test_turns_go_on_through_rounds_that_are_shorter_than_one():
    pipe = ap.from_arrays(np.arange(3)).shuffle(seed=0).repeat().enumerate().batch(8)
    assert trace(moved(pipe, 3), epoch=0) == trace(pipe, epoch=0)


def test_a_function_of_lists_gets_the_same_lists():
    pipe = ap.range(50).map(lambda xs: [sum(xs)] * len(xs), batch_size=3).batch(6)
    assert trace(moved(pipe, 2), epoch=0) == trace(pipe, epoch=0)


def test_a_checkpoint_moves_to_other_ranks_batch_sizes_and_workers():
    def job(ranks, rank, size):
        pipe = ap.range(100).shuffle(seed=0).shard(ranks, rank)
        return pipe.random_map(lambda x, rng: x + rng.random(), seed=0).batch(size)

    states = []
    for rank in range(2):
        with moved(job(2, rank, 4), 2).iterate(epoch=0) as run:
            assert len(list(itertools.islice(run, 3))) == 3
            states.append(run.state_dict())
    for pipe, state in (job(3, 1, 4), states), (job(2, 0, 5), states[0]):
        assert trace(moved(pipe, 3), state=state) == trace(pipe, state=state)
        assert len(moved(pipe, 3)) == len(pipe)


def test_epochs_count_when_only_a_lane_is_random():
    def make():
        return ap.range(2).flat_map(lambda _: ap.range(20).shuffle(seed=1))

    here, there = make(), moved(make())
    assert [list(there.map(int)) for _ in range(3)] == [list(here.map(int)) for _ in range(3)]


def test_a_warm_worker_keeps_the_pipeline_until_its_data_changes():
    class Counter:
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return x, self.calls

    data = [5, 5]
    pipe = moved(ap.from_iterable(data).shuffle().map(Counter()))
    assert [list(pipe), list(pipe)] == [[(5, 1), (5, 2)], [(5, 3), (5, 4)]]
    data[:] = 6, 6
    assert list(pipe) == [(6, 1), (6, 2)]


def test_a_worker_that_holds_much_data_is_not_lent_to_another_pipeline(monkeypatch):
    monkeypatch.setattr(pool, "_pool", fresh := pool._Pool())
    monkeypatch.setattr(pool, "_COSTLY_BYTES", 1 << 16)
    train = moved(ap.from_arrays(np.zeros((1, 1 << 14))).map(lambda _: os.getpid()))
    other = moved(ap.range(1).map(lambda _: os.getpid()))
    assert list(train) != list(other) and list(train) != list(other)
    assert len(fresh.children) == 2
    fresh.close()


def test_workers_that_find_different_files_raise(tmp_path):
    for number in range(4):
        (tmp_path / f"{number}.txt").touch()

    class AddsAFile:
        """In the second worker to load it, once the first has listed the files."""

        def __init__(self):
            self.folder = tmp_path

        def __setstate__(self, state):
            if not first_time(tmp_path / "loaded"):
                eventually((tmp_path / "listed").exists)
                (tmp_path / "00.txt").touch()

        def __call__(self, file):
            (tmp_path / "listed").touch()

    with pytest.raises(WorkerError, match="found different files"):
        list(moved(ap.list_files(f"{tmp_path}/*.txt").map(AddsAFile()), 2))


@pytest.mark.parametrize("workers", [1, 2])
def test_batches_are_made_in_shared_memory_and_never_overwritten(workers, tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", np.int32, (64, 9000))
    rows[:] = np.arange(64)[:, None]
    for source in ap.from_arrays(rows), ap.range(64).map(lambda i: np.full(9000, i, np.int32)):
        kept = list(itertools.islice(moved(source.batch(4).repeat(3), workers), 0, None, 3))
        direct = list(moved(source.batch(4), workers))
        assert np.array_equal(np.concatenate(direct), rows)
        assert [batch[0, -1] for batch in kept] == [12 * i % 64 for i in range(16)]
        assert all(arena.locate(batch) for batch in direct) or os.uname().sysname != "Linux"


def test_columns_cross_to_a_later_batch():
    pipe = ap.from_arrays({"x": np.arange(300), "y": np.ones((300, 2))}).shuffle(seed=0)
    for ours, theirs in zip(
        moved(pipe, 2).batch(32).iterate(epoch=0), pipe.batch(32).iterate(epoch=0), strict=True
    ):
        assert all(np.array_equal(ours[key], theirs[key]) for key in "xy")


async def test_files_are_fetched_by_several_workers(tmp_path):
    for number in range(9):
        (tmp_path / f"{number}.txt").write_text(str(number))
    pipe = ap.list_files(f"{tmp_path}/*.txt").fetch().map(int).batch(2)
    assert plain(await moved(pipe, 2).collect()) == plain(await pipe.collect())
    assert trace(moved(pipe, 2).unbatch()) == trace(pipe.unbatch())


def test_processes_inside_the_worker_and_the_worker_inside_a_lane():
    def lane(i):
        return moved(ap.range(4).shuffle().map(lambda x: x + 10 * i))

    inner = ap.range(2).interleave(lambda i: [i, i], executor="process", cycle_length=1)
    assert list(moved(inner.map(lambda x: -x, executor="process", concurrency=1))) == [0, 0, -1, -1]
    with ap.range(3).flat_map(lane).iterate() as run:
        first, state, rest = next(run), run.state_dict(), list(run)
    assert sorted([first, *rest]) == [10 * i + x for i in range(3) for x in range(4)]
    assert list(ap.range(3).flat_map(lane).iterate(state=state)) == rest


def test_disk_caches_on_either_side_serve_and_notice_a_changed_file(tmp_path):
    path, calls = tmp_path / "rows.txt", tmp_path / "calls"

    def note(line):
        with calls.open("a") as file:
            file.write("x")
        return line

    lines = ap.range(1).flat_map(lambda _: ap.read_lines(str(path))).map(note)
    for pipe in moved(lines.cache(tmp_path / "a", key=1)), moved(lines).cache(tmp_path, key=1):
        calls.write_text("")
        for text in ("old", "newer"):
            path.write_text(text)
            assert list(pipe) == list(pipe) == [text]
        assert calls.read_text() == "xx"


def test_skips_are_logged_and_counted_here(caplog):
    with moved(ap.range(5).map(lambda x: 1 // (x - 3), on_error="skip")).iterate() as run:
        assert len(list(run)) == 4
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and "skipped an error at element 3" in record.message
    assert [stage.skipped for stage in run.stats().stages] == [0, 1, 0]


@pytest.mark.parametrize("workers", [1, 2])
def test_the_report_shows_the_workers_stages(workers):
    def slow(x):
        time.sleep(0.01)
        return x

    pipe = moved(ap.range(40 * workers).map(slow, concurrency=1).batch(4), workers)
    list(pipe)  # So that the workers are warm.
    with pipe.iterate() as run:
        list(run)
    stats = run.stats()
    rows = [(s.name, s.elements // workers, s.buffered_bytes) for s in stats.stages]
    assert rows == [("range", 40, 0), ("map(slow)", 40, 0), ("batch", 10, 0), ("prefetch", 10, 0)]
    assert stats.bottleneck == "map(slow)" and "1 call(s) at a time" in stats.advice
    assert stats.stages[-1].concurrency == workers


def test_the_consumers_torch_modes_reach_the_worker():
    torch = pytest.importorskip("torch")
    pipe = moved(ap.range(1).map(lambda _: torch.is_grad_enabled()))
    with torch.no_grad():
        assert list(pipe) == [False]


@pytest.mark.parametrize("workers", [1, 3])
def test_stop_ends_at_an_exact_state(workers):
    pipe = ap.range(10**9).map(lambda x: time.sleep(0.001) or x).batch(7)
    with moved(pipe, workers).iterate() as run:
        batches = list(itertools.islice(run, 5))
        run.stop()
        numbers = np.concatenate([*batches, *run]).tolist()
    assert numbers == list(range(len(numbers)))
    assert next(pipe.iterate(state=run.state_dict()))[0] == len(numbers)


def test_stop_delivers_all_that_a_generator_gave(tmp_path):
    def numbers():
        for number in itertools.count():
            (tmp_path / "last").write_text(str(number))
            yield number

    with moved(ap.from_iterable(numbers)).batch(7).iterate() as run:
        batches = [next(run)]
        run.stop()
        batches += run
    last = int((tmp_path / "last").read_text())
    assert np.concatenate(batches).tolist() == list(range(last + 1))


def test_the_worker_waits_for_the_consumer(tmp_path):
    def note(x):
        (tmp_path / str(x)).touch()
        return x

    with moved(ap.range(10**6).map(note, buffer_size=1), 1, 4).iterate() as run:
        next(run)
        time.sleep(0.3)
        assert len(list(tmp_path.iterdir())) < 16


def test_a_generator_is_read_again_after_a_death_with_a_warning(tmp_path, caplog):
    def numbers():
        for number in range(3000):
            if number == 2500 and first_time(tmp_path / "killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            yield number

    assert list(moved(ap.from_iterable(numbers), 1, 64)) == list(range(3000))
    assert "reads an iterable again from its start" in caplog.text


def test_a_death_raises_where_no_state_is_exact():
    pipe = moved(ap.from_iterable(set(range(10**5))).map(lambda _: os.getpid()))
    with pipe.iterate() as run, pytest.raises(WorkerError, match="killed its worker") as caught:
        os.kill(next(run), signal.SIGKILL)
        list(run)
    assert "a set has another order" in caught.value.__notes__[0]


def test_a_pipeline_that_kills_every_worker_raises():
    with pytest.raises(WorkerError, match=r"up to map\(_exit\) killed its worker \(exit code 5"):
        list(moved(ap.range(5, 6).map(os._exit)))


@pytest.mark.parametrize("make", [threading.Lock, NotRebuilt])
def test_an_element_that_cannot_cross_follows_those_before_it(make):
    pipe = moved(ap.range(60).map(lambda x: make() if x == 41 else x), 2)
    received, error = until_error(pipe, WorkerError)
    assert received == list(range(41)) and "cannot be sent" in str(error)


def test_a_dropped_run_hands_its_workers_back_or_ends_them(monkeypatch):
    monkeypatch.setattr(pool, "_pool", fresh := pool._Pool())
    run = iter(moved(ap.range(10**9).map(lambda _: os.getpid()).batch(2), 2))
    pids = [int(next(run)[0]) for _ in range(2)]
    del run
    gc.collect()
    eventually(lambda: len(fresh.idle) == len(fresh.children))
    fresh.close()
    assert all(map(has_ended, pids))
    eventually(lambda: not any(map(psutil.pid_exists, pids)))  # A thread may be reaping one.


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: moved(ap.from_iterable(iter([1]))), "generator function without calling it"),
        (lambda: moved(ap.from_queue(asyncio.Queue())), "from_queue, a live source"),
        (lambda: moved(ap.requests()), "requests, a live source"),
        (lambda: moved(ap.range(3).map(str, executor=ThreadPoolExecutor())), "whose Executor"),
        (lambda: moved(ap.range(3).cache()), "Give it a folder"),
        (lambda: moved(ap.range(3).filter(bool).batch(2), 2), r"cannot split filter\(bool\)"),
        (lambda: moved(ap.range(3).map(str, on_error="skip"), 2), r"cannot split map\(str\)"),
        (lambda: moved(ap.range(3).map(str, rate=5), 2), r"cannot split map\(str\)"),
        (lambda: moved(ap.range(3).map(list, batch_size=2).batch(3), 2), "other lists"),
        (lambda: moved(ap.range(3).shuffle(2), 2), "cannot split shuffle"),
        (lambda: moved(ap.range(3).batch(2, timeout=1), 2), "cannot split batch"),
        (lambda: moved(ap.from_iterable(list), 2), "no indexed source"),
        (lambda: ap.range(3).prefetch(concurrency=2), "add executor='process'"),
        (lambda: ap.range(3).prefetch(executor="thread"), "executor must be"),
    ],
)
def test_refusals_come_when_the_pipeline_is_built(make, message):
    with pytest.raises(ValueError, match=message):
        make()
