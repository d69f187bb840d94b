"""Short lanes and short rounds are taken many at a time, which changes only the speed."""

import random

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.lanes import pool
from asyncpipe.lanes.short import Timetable
from tests.models import interleaved
from tests.support import run_with_states, seeds


def assert_resumes(pipe, items, states, rng):
    for cut in rng.sample(range(len(states)), min(3, len(states))):
        assert run_with_states(pipe, state=states[cut]) == (items[cut:], states[cut:])


@pytest.mark.parametrize("seed", seeds(12, 40))
def test_merged_lanes_have_the_order_and_states_of_single_ones(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    cycle, block = rng.choice([1, 2, 3, 8]), rng.choice([1, 1, 2, 5])
    sizes = rng.choices(
        [0, 1, 2, 3, 5, 10, 140], [20, 20, 20, 20, 10, 10, 1], k=rng.randint(40, 99)
    )
    lists = [[f"{lane} {n}" for n in range(size)] for lane, size in enumerate(sizes)]
    lanes = lists.copy()
    for number, lines in enumerate(lists):
        if seed % 2 and rng.random() < 0.98:
            (path := tmp_path / f"{number}.txt").write_text("".join(f"{x}\n" for x in lines))
            lanes[number] = ap.read_lines(path)
        elif rng.random() < 0.1:
            lanes[number] = rng.choice([tuple, tuple, ap.from_iterable])(lines)
    pipe = ap.range(len(lanes)).interleave(lanes.__getitem__, cycle, block)
    if seed % 4 > 1:
        pipe = pipe.window(1).unbatch()  # These replay, so the states have a history.
    merges, merge = [], Timetable.merge
    monkeypatch.setattr(Timetable, "merge", lambda *args: merges.append(1) or merge(*args))
    monkeypatch.setattr(pool, "_FEW", 1)
    monkeypatch.setattr(pool, "_SLOW_DISK_SECONDS", 60)  # A busy machine looks like a slow disk.
    monkeypatch.setattr("asyncpipe.lanes.short._SECONDS_IN_ONE_GO", 60)
    items, states = run_with_states(pipe, epoch=0)
    assert merges
    assert items == interleaved(lists, cycle, block)
    assert_resumes(pipe, items, states, rng)
    monkeypatch.setattr(pool, "_FEW", 10**6)
    assert run_with_states(pipe, epoch=0) == (items, states)


def test_unordered_short_lanes_give_each_element_once_across_a_resume():
    pipe = ap.range(300).interleave(lambda n: [n] * (n % 4), 3, 2, ordered=False)
    items, states = run_with_states(pipe)
    for cut in 1, 200, 333:
        rest = list(pipe.iterate(state=states[cut]))
        assert sorted(items[:cut] + rest) == [n for n in range(300) for _ in range(n % 4)]


@pytest.mark.parametrize("seed", range(24))
def test_rounds_taken_together_have_the_order_and_states_of_single_ones(seed, monkeypatch):
    rng = random.Random(seed)
    count = rng.choice([2, 3, 11])
    source = rng.choice(
        [ap.range(count), ap.from_iterable([*range(count)]), ap.from_arrays(np.arange(count))]
    )
    source = rng.choice([source, source.shuffle(seed=1), source.shuffle(seed=1).shard(2, 1)])
    pipe = rng.choice([source.repeat(40), source.repeat().take(99), source.repeat(5).repeat(4)])
    pipe = rng.choice([pipe, pipe.shuffle(7, seed=0), pipe.batch(4)])
    items, states = run_with_states(pipe, epoch=2)
    assert_resumes(pipe, items, states, rng)
    monkeypatch.setattr("asyncpipe.stages.repeat._SHORT", 0)
    assert run_with_states(pipe, epoch=2) == (items, states)
