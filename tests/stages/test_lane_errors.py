"""With `on_error`, a lane that fails loses only its own rest."""

import os
import random
import threading

import pytest

import asyncpipe as ap
from asyncpipe.core import faults
from tests.support import (
    assert_resumes_everywhere,
    notes,
    plain,
    rechunked,
    run_with_states,
    until_error,
)


class Broken(Exception):
    pass


def items_of(job):
    number, _, count, _ = job
    return [100 * number + i for i in range(count)]


def generated(job):
    yield from items_of(job)
    if job[3]:
        raise Broken(job[0])


async def streamed(job):
    for item in generated(job):
        yield item


def lane_of(job):
    """A job is a number, a kind of lane, how many elements that gives, and if it then fails."""
    number, kind, count, fails = job

    def item(index):
        if index == count:
            raise Broken(number)
        return 100 * number + index

    if kind == "pipeline":
        return ap.range(count + fails).map(item)
    if kind == "list":
        return item(count) if fails else items_of(job)
    return generated(job) if kind == "generator" else streamed(job)


async def awaited_lane_of(job):
    return lane_of(job)


def drawn(seed, count, kinds=("list", "generator", "async", "pipeline"), failing=0.3):
    rng, jobs = random.Random(seed), []
    for number in range(count):
        kind, fails = rng.choice(kinds), rng.random() < failing
        jobs.append((number, kind, 0 if fails and kind == "list" else rng.randint(0, 4), fails))
    return jobs


STAGES = {
    "flat_map": lambda p, fn, **options: p.flat_map(fn, **options),
    "interleave": lambda p, fn, **options: p.interleave(fn, 3, 2, **options),
}
each_stage = pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)


@each_stage
@pytest.mark.parametrize("seed", range(6))
def test_a_lane_that_fails_is_one_that_ends_there(stage, seed):
    jobs = drawn(seed, 14) if seed % 2 else drawn(seed, 14, ["generator", "list"])
    fn = [lane_of, awaited_lane_of, lambda job: awaited_lane_of(job)][seed % 3]
    source, seen = rechunked(ap.from_iterable(jobs), seed), []
    expected = list(stage(source, items_of))
    with stage(source, fn, on_error=lambda *both: seen.append(both)).iterate() as run:
        assert list(run) == expected
    failed = [job for job in jobs if job[3]]
    assert sorted((error.args[0], job) for error, job in seen) == [(j[0], j) for j in failed]
    assert sum(each.skipped for each in run.stats().stages) == len(failed)
    skipping = stage(source, fn, on_error="skip")
    assert assert_resumes_everywhere(lambda: skipping, every=5) == expected
    mixed = assert_resumes_everywhere(lambda: skipping.map(abs).shuffle(6, seed=0), every=5)
    assert sorted(mixed) == sorted(expected)


@each_stage
def test_among_many_short_lanes(stage):
    source = ap.from_iterable(drawn(0, 400, ["list"], failing=0.02))
    pipe = stage(source, lane_of, on_error=lambda error, job: None).shuffle(40, seed=0)
    expected = stage(source, items_of).shuffle(40, seed=0).iterate(epoch=3)
    assert assert_resumes_everywhere(lambda: pipe, every=300) == list(expected)


def test_unordered_lanes():
    jobs = drawn(1, 20)
    pipe = ap.from_iterable(jobs).interleave(lane_of, 3, ordered=False, on_error="skip")
    expected = [item for job in jobs for item in items_of(job)]
    items, states = run_with_states(pipe)
    for cut in range(0, len(states), 6):
        assert sorted(items[:cut] + list(pipe.iterate(state=states[cut]))) == expected


@each_stage
@pytest.mark.parametrize("second", [{1: 3, 2: 1}, {1: 1}, {}, {1: 1, 2: 3, 0: 3}])
def test_a_replay_in_which_other_lanes_fail_is_refused(stage, second):
    failing = {1: 1, 2: 3}

    def lane(number):
        return generated((number, "", failing.get(number, 4), number in failing))

    pipe = stage(ap.range(12), lane, on_error="skip").shuffle(30, seed=0)
    with pipe.iterate() as run:
        next(run)
    failing = second
    with pytest.raises(ap.StateError, match="other elements"):
        list(pipe.iterate(state=run.state_dict()))


@each_stage
def test_a_lane_that_cannot_be_resumed_is_not_skipped(stage):
    counts = [4]
    pipe = stage(ap.range(1), lambda _: iter(range(counts[0])), on_error="skip")
    _, states = run_with_states(pipe)
    counts[0] = 1
    with pytest.raises(ap.StateError, match="fewer"):
        list(pipe.iterate(state=states[3]))


@each_stage
def test_a_mistake_in_the_program_is_not_skipped(stage):
    with pytest.raises(ap.ArgumentError, match="at least 1"):
        list(stage(ap.range(3), lambda _: ap.range(2).batch(0), on_error="skip"))
    with pytest.raises(ap.ArgumentError, match="'skip'"):
        stage(ap.range(3), range, on_error="ignore")
    with pytest.raises(ap.ArgumentError, match="skips errors"):
        list(stage(ap.range(3), range, on_error="skip").shard(2, 0))


@each_stage
def test_a_handler_that_raises_ends_the_run_at_that_lane(stage):
    def fussy(error, job):
        if job[0] == 4:
            raise error

    jobs = ap.from_iterable([(n, "generator", 1, n in (1, 4)) for n in range(9)])
    items, error = until_error(stage(jobs, lane_of, on_error=fussy), Broken)
    assert items == [0, 100, 200, 300, 400]
    assert "element 4" in notes(error)


@each_stage
def test_a_lane_that_nobody_reaches_is_not_reported(stage):
    jobs = ap.from_iterable([(n, "pipeline", 2, n > 3) for n in range(9)])
    assert len(list(stage(jobs, lane_of, on_error=pytest.fail).take(2))) == 2


@each_stage
def test_skipping_gives_up_only_after_failures_in_a_row(stage, monkeypatch):
    monkeypatch.setattr(faults, "MOST_SKIPS_IN_A_ROW", 5)
    jobs = ap.range(30).map(lambda n: (n, "generator", 0, True))
    _, error = until_error(stage(jobs, lane_of, on_error="skip"), Broken)
    assert "gave up" in notes(error)
    for kind in "generator", "list":
        jobs = ap.range(30).map(lambda n, kind=kind: (n, kind, 0, n % 3 > 0))
        assert list(stage(jobs, lane_of, on_error="skip")) == []


@each_stage
def test_damaged_and_missing_files(stage, tmp_path):
    paths = [tmp_path / f"{n}.jsonl" for n in range(40)]
    for n, path in enumerate(paths):
        path.write_text(f"{n}\n" + ("{\n0\n" if n == 20 else f"{n}\n"))
    paths[5].unlink()
    pipe = stage(ap.from_iterable(list(map(str, paths))), ap.read_jsonl, on_error="skip")
    expected = sorted([n for n in range(40) if n not in (5, 20)] * 2 + [20])
    assert sorted(assert_resumes_everywhere(lambda: pipe.shuffle(9, seed=0), every=25)) == expected
    cached = pipe.cache(tmp_path / "cache")
    assert sorted(cached) == expected
    paths[5].write_text("5\n")
    assert sorted(cached) == sorted([*expected, 5])


def lane_or_death(job):
    return os._exit(1) if job == "die" else lane_of(job)


@pytest.mark.slow
def test_lanes_in_processes():
    jobs, seen = drawn(2, 8), []

    def pipe(jobs, fn=lane_or_death, on_error="skip"):
        return ap.from_iterable(jobs).interleave(fn, 2, executor="process", on_error=on_error)

    here = ap.from_iterable(jobs).interleave(lane_of, 2, on_error="skip").shuffle(4, seed=0)
    there = pipe(jobs).shuffle(4, seed=0)
    (items, states), (remote_items, remote_states) = map(run_with_states, (here, there))
    assert remote_items == items
    assert [state["position"] for state in remote_states] == [state["position"] for state in states]
    assert_resumes_everywhere(lambda: there, every=7)
    survivors = pipe(["die", (1, "list", 2, False)], on_error=lambda *both: seen.append(both))
    assert plain(list(survivors)) == [100, 101]
    assert [(type(error), job) for error, job in seen] == [(ap.WorkerError, "die")]
    lock = threading.Lock()
    with pytest.raises(ap.WorkerError, match="the function cannot be sent"):
        list(pipe(jobs, lambda job: [lock.locked()]))
