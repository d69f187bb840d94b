"""Rows that become columns on their way to a batch, or in a cache, come out as they went in."""

import asyncio
import json
import random
import threading

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.core.ahead import ahead_on_thread
from tests.stages.test_columns import exactly

VALUES = [
    lambda rng: rng.randrange(100),
    lambda rng: rng.random(),
    lambda rng: rng.choice([1, 1.0, 2.5]),
    lambda rng: rng.choice([True, False]),
    lambda rng: 2**63 if rng.random() < 0.005 else 1,
    lambda rng: True if rng.random() < 0.005 else 1,
    lambda rng: None if rng.random() < 0.005 else 0.5,
    lambda rng: "é\n" * rng.randrange(3),
    lambda rng: [rng.randrange(9), 1],
]


def random_rows(rng):
    draws = {f"k{place}": rng.choice(VALUES) for place in range(rng.randint(1, 5))}
    rows = [{key: draw(rng) for key, draw in draws.items()} for _ in range(rng.randint(1, 900))]
    for row in rng.sample(rows, rng.choice([0, 0, 1])):
        change = rng.choice(["reorder", "lose", "gain"])
        value = row.pop("k0") if change != "gain" else 0
        row.update({"k0" if change == "reorder" else "extra": value} if change != "lose" else {})
    return rows


def outcome(pipe):
    batches = []
    try:
        batches.extend(map(exactly, pipe.iterate(epoch=0)))
    except ap.ElementError as error:
        batches.append(str(error))
    return batches


@pytest.mark.parametrize("seed", range(40))
def test_jsonl_and_a_cache_give_the_batches_of_their_rows(seed, tmp_path):
    rows = random_rows(random.Random(seed))
    (path := tmp_path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))

    def batches(pipe):
        return outcome(pipe.shuffle(50, seed=0).batch(32))

    expected, cached = batches(ap.from_iterable(rows)), ap.from_iterable(rows).cache()
    assert batches(ap.read_jsonl(path)) == batches(ap.read_jsonl(path, index=True)) == expected
    assert exactly(list(cached)) == exactly(list(cached)) == exactly(rows)
    assert batches(cached) == expected


def test_rows_of_a_structured_array_stack():
    table = np.array([(1, 2.5), (3, 4.5)], "i2,f4")
    assert exactly(next(iter(ap.from_iterable(list(table)).batch(2)))) == exactly(table)


async def test_an_iterator_on_a_thread_stays_within_its_depth_and_ends_when_left():
    made, ended = [], threading.Event()

    def numbers():
        try:
            for number in range(100):
                made.append(number)
                yield number
        finally:
            ended.set()

    ahead = ahead_on_thread(numbers(), 3)
    assert [await anext(ahead), await anext(ahead)] == [0, 1]
    await ahead.aclose()
    del ahead
    assert await asyncio.to_thread(ended.wait, 30)
    assert len(made) <= 5


async def test_an_async_iterator_is_read_ahead_only_for_a_later_buffer():
    async def messages(taken):
        for number in range(1000):
            taken.append(number)
            yield number

    async with ap.from_iterable(messages(taken := [])).map(abs).iterate() as run:
        assert [await anext(run), await anext(run)] == taken == [0, 1]
    async with ap.from_iterable(messages(taken := [])).prefetch(8).iterate() as run:
        given = [await anext(run)]
        run.stop()
        given += [number async for number in run]
    assert given == taken
