import asyncio
import random

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.elements import grouping
from tests.support import assert_resumes_everywhere, notes, plain, rechunked, until_error


def in_plain_python(values, size, key, drop):
    waiting, batches = {}, []
    for value in values:
        waiting.setdefault(key(value), []).append(value)
        if len(waiting[key(value)]) == size:
            batches.append(waiting.pop(key(value)))
    return batches + ([] if drop else list(waiting.values()))


@pytest.mark.parametrize("seed", range(8))
def test_only_equal_keys_share_a_batch(seed):
    rng = random.Random(seed)
    values = [int(rng.expovariate(0.03)) for _ in range(40)]
    size, drop = rng.randint(1, 5), seed % 4 == 3

    def key(value):
        return ("tens", value // 10)

    def make():
        return rechunked(ap.from_iterable(values), seed).batch(size, key=key, drop_remainder=drop)

    assert assert_resumes_everywhere(make) == in_plain_python(values, size, key, drop)


def test_a_checkpoint_needs_the_same_size_and_a_key():
    with ap.range(9).batch(2, key=lambda x: x % 2).iterate() as run:
        next(run)
    for other in ap.range(9).batch(3, key=lambda x: x % 2), ap.range(9).batch(2):
        with pytest.raises(ap.StateError):
            list(other.iterate(state=run.state_dict()))


def test_the_number_of_batches_is_unknown():
    with pytest.raises(TypeError, match="only running"):
        len(ap.range(9).batch(2, key=bool))


@pytest.mark.parametrize("key", [[1], np.ones(2), float("nan"), ("a", float("nan"))])
def test_a_key_that_would_never_match_is_refused(key):
    pipe = ap.range(4).batch(2, key=lambda x: key if x == 2 else 0)
    items, error = until_error(pipe, ap.ElementError)
    assert items == [[0, 1]]
    assert "cannot be the key" in str(error)
    assert "at element 2" in notes(error)


def test_keys_that_never_repeat_do_not_fill_the_memory(monkeypatch):
    monkeypatch.setattr(grouping, "MOST_KEYS", 50)
    with pytest.raises(ap.ElementError, match="50 different keys"):
        list(ap.range(10**9).batch(2, key=str))


async def test_a_timeout_sends_a_rare_key():
    queue = asyncio.Queue()
    for value in (0, 1, 2):
        queue.put_nowait(value)
    pipe = ap.from_queue(queue).batch(2, key=lambda x: x % 2, timeout=0.01).take(2)
    assert plain(await pipe.collect()) == [[0, 2], [1]]


async def test_a_service_batches_by_key():
    shapes = []

    def model(batch):
        shapes.append(batch.shape)
        return batch.sum(1)

    pipe = ap.requests().batch(4, key=len).map(model).unbatch()
    async with pipe.serve() as service:
        results = await asyncio.gather(*[service([i] * (1 + i % 3)) for i in range(30)])
    assert results == [i * (1 + i % 3) for i in range(30)]
    assert max(rows for rows, _ in shapes) > 1
