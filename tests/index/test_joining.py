"""`concatenate`, `zip`, `enumerate` and `repeat` stay indexed, and `sample` draws by index."""

import random
from itertools import islice

import numpy as np
import pytest

import asyncpipe as ap
from tests.index.corpus import numbers, write


class Counting:
    def __init__(self, size, fails_at=None):
        self.size, self.fails_at, self.asked = size, fails_at, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index == self.fails_at:
            raise KeyError(index)
        self.asked.append(index)
        return index


def random_pipeline(rng, depth):
    """A pipeline, and the list that it stands for."""
    if not depth:
        size = rng.choice([0, 1, 7, 30])
        make = rng.choice(
            [
                ap.range,
                lambda n: ap.from_iterable(Counting(n)),
                lambda n: ap.from_iterable([*range(n)]),
            ]
        )
        return make(size), list(range(size))
    (pipe, items), (other, others) = (
        random_pipeline(rng, depth - 1),
        random_pipeline(rng, rng.randrange(depth)),
    )
    n = rng.randrange(4)
    return rng.choice([
        (ap.concatenate(pipe, other), items + others),
        (ap.zip(pipe, other), list(zip(items, others, strict=False))),
        (pipe.enumerate(n), list(enumerate(items, n))),
        (pipe.repeat(n), items * n),
        (pipe.repeat().take(9 * n), (items * 9 * n)[: 9 * n]),
        (pipe.skip(n), items[n:]),
    ])  # fmt: skip


@pytest.mark.parametrize("seed", range(80))
def test_any_join_of_indexed_sources_shuffles_shards_and_resumes(seed):
    rng = random.Random(seed)
    pipe, items = random_pipeline(rng, rng.randint(1, 4))
    assert len(pipe) == len(items)
    assert list(pipe) == items
    assert list(pipe.shard(3, 1)) == items[1::3]
    shuffled = pipe.enumerate().shuffle(seed=seed)
    with shuffled.iterate() as run:
        head = list(islice(run, rng.randint(0, len(items))))
    whole = head + list(shuffled.iterate(state=run.state_dict()))
    assert sorted(whole, key=lambda pair: pair[0]) == list(enumerate(items))


def test_only_the_elements_that_are_given_are_looked_up():
    first, second = Counting(500), Counting(500)
    both = ap.concatenate(ap.from_iterable(first), ap.from_iterable(second))
    given = list(both.repeat(2).shuffle(seed=0).shard(10, 3).iterate(epoch=0))
    assert sorted(first.asked + second.asked) == sorted(given) and len(given) == 200
    assert list(ap.range(10**12).repeat().enumerate().skip(3 * 10**12).take(1)) == [(3 * 10**12, 0)]


def test_an_error_in_one_input_comes_in_its_place():
    sound = ap.concatenate(ap.range(50, 100), ap.from_iterable(Counting(50))).shuffle(seed=0)
    faulty = ap.concatenate(ap.range(50, 100), ap.from_iterable(Counting(50, 7))).shuffle(seed=0)
    order, given = list(sound), []
    with pytest.raises(KeyError):
        given.extend(x for x in faulty)
    assert given == order[: order.index(7)]


def test_rounds_are_shuffled_as_they_are_without_a_stage_after_them():
    rounds = ap.range(20).shuffle(seed=0).repeat(3)
    assert list(rounds.skip(0).iterate(epoch=2)) == list(rounds.iterate(epoch=2))
    with pytest.raises(ap.ArgumentError, match="before repeat"):
        ap.range(3).repeat().shuffle()


@pytest.mark.parametrize("from_files", [False, True])
def test_sample_draws_by_weight(tmp_path, from_files):
    source = ap.from_arrays({"n": np.arange(100)})
    if from_files:
        source = ap.read_jsonl(write(tmp_path, "jsonl", [50, 50]), index=True)
    weights = np.tile([0, 1, 3, 0], 25)
    drawn = source.sample(weights, 4000, seed=0)
    first = numbers(drawn.iterate(epoch=0))
    assert len(drawn) == len(first) == 4000
    assert np.bincount(np.array(first) % 4, minlength=4) / 4000 == pytest.approx(
        [0, 0.25, 0.75, 0], abs=0.03
    )
    assert abs(np.mean(first[:500]) - 50) < 5
    assert first != numbers(drawn.iterate(epoch=1))
    shares = [n for rank in range(3) for n in numbers(drawn.shard(3, rank).iterate(epoch=0))]
    assert sorted(shares) == sorted(first)
    with drawn.iterate(epoch=0) as run:
        next(run)
    assert numbers(drawn.iterate(state=run.state_dict())) == first[1:]
    with pytest.raises(ap.StateError, match="another pipeline"):
        source.sample(weights[::-1], 4000, seed=0).iterate(state=run.state_dict())


@pytest.mark.parametrize(
    "weights", [[1, 1], [0, 0, 0], [1, -1, 1], [1, np.nan, 1], "abc", [[1, 1, 1]]]
)
def test_sample_refuses_unfit_weights(weights):
    with pytest.raises(ap.ArgumentError, match="weight"):
        ap.range(3).sample(weights, 5)
