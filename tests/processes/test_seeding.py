"""`map(seed=)`: functions that draw from global generators repeat."""

import random

import numpy as np
import pytest

import asyncpipe as ap
from tests.support import through_json

OF_THE_MODULE = np.random.default_rng()


def transform():
    class Transform:
        def __init__(self):
            self.parts = [np.random.default_rng(), np.random.default_rng(), random.Random()]
            self.legacy = np.random.RandomState()

        def __call__(self, x):
            own = [part.random() for part in self.parts]
            return [random.random(), np.random.normal(), self.legacy.normal(), *own]

    return Transform()


def seeded(fn=None, seed=0, concurrency=1, source=None, **options):
    source = source or ap.range(12)
    return source.map(
        fn or transform(), executor="process", seed=seed, concurrency=concurrency, **options
    )


def test_it_repeats_at_any_concurrency_and_after_a_resume():
    with seeded().iterate(epoch=2) as run:
        first = [next(run) for _ in range(5)]
        state, rest = through_json(run.state_dict()), list(run)
    assert np.unique(first + rest).size == 12 * 6
    assert list(seeded(concurrency=2).iterate(epoch=2)) == first + rest
    assert list(seeded(concurrency=2, retries=1).iterate(state=state)) == rest
    assert sorted(seeded(concurrency=2, ordered=False).iterate(epoch=2)) == sorted(first + rest)


def test_it_differs_by_seed_epoch_round_and_rank():
    pipe = seeded()
    ranks = [seeded(source=ap.range(24).shard(2, rank)).iterate(epoch=0) for rank in (0, 1)]
    passes = [list(each) for each in (pipe, pipe, seeded(seed=1), *ranks)]
    assert np.unique(passes).size == 5 * 12 * 6
    assert np.unique(list(seeded().repeat(2))).size == 2 * 12 * 6


def from_the_module(x):
    return OF_THE_MODULE.random()


@pytest.mark.parametrize("fn", [from_the_module, ap.per_worker(lambda index: transform())])
def test_generators_that_the_worker_makes_are_seeded_too(fn):
    assert list(seeded(fn)) == list(seeded(fn, concurrency=2))


@pytest.mark.slow
def test_libraries_that_the_function_imports_are_seeded_in_its_first_call(run_script):
    pytest.importorskip("torch")
    pytest.importorskip("cv2")
    script = """
        def draw(x):
            import cv2, torch
            return torch.rand(1).item(), cv2.randu(np.zeros(2), 0, 1)[0].item()

        print(list(ap.range(4).map(draw, executor="process", concurrency=%d, seed=3)))
    """
    output = run_script(script % 1)
    assert np.unique(eval(output)).size == 8
    assert run_script(script % 2) == output


def test_a_checkpoint_names_the_seed_only_if_there_is_one():
    assert ap.range(3).map(abs, seed=None).iterate().state_dict()["stages"][-1] == "map()"
    with pytest.raises(ap.StateError, match="seed=0"):
        seeded(seed=1).iterate(state=seeded().iterate().state_dict())


def test_it_is_refused_where_calls_share_the_generators():
    for executor in None, "thread", "loop":
        with pytest.raises(ap.ArgumentError, match="random_map"):
            ap.range(3).map(abs, executor=executor, seed=0)
    with pytest.raises(ap.ArgumentError, match="batch_size"):
        seeded(batch_size=4)
    with pytest.raises(ap.ArgumentTypeError, match="option of map"):
        ap.range(3).filter(abs, executor="process", seed=0)
