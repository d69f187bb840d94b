"""A list that is in another order on resuming is noticed, and one that was only edited is not."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.plan import landmarks


@dataclass
class Sample:
    path: str
    label: int


ELEMENTS = {
    "names": lambda i: f"/data/{i}.jpg",
    "names in folders": lambda i: f"/data/{i}/image.jpg",
    "paths": lambda i: Path(f"{i}.jpg"),
    "urls": lambda i: f"https://host/get?id={i}",
    "texts": lambda i: f"is it {i}? yes/no",
    "bytes": lambda i: bytes(1000) + str(i).encode(),
    "floats": lambda i: i / 7,
    "pairs": lambda i: (np.full((40, 40), i), i % 2),
    "dicts": lambda i: {"split": "train", "tokens": [1, i]},
    "objects": lambda i: Sample(f"{i}.jpg", i % 2),
}


def state_after_three(pipe):
    with pipe.iterate(epoch=0) as run:
        for _ in range(3):
            next(run)
        return json.loads(json.dumps(run.state_dict()))


def shuffled(items):
    return random.Random(0).sample(items, len(items))


@pytest.mark.parametrize("make", ELEMENTS.values(), ids=ELEMENTS)
def test_another_order_is_refused(make):
    state = state_after_three(ap.from_iterable([make(i) for i in range(100)]))
    again = [make(i) for i in range(100)]
    assert len(list(ap.from_iterable(again).iterate(state=state))) == 97
    with pytest.raises(ap.StateError, match="another order"):
        ap.from_iterable(shuffled(again)).iterate(state=state)


@pytest.mark.parametrize(
    "build",
    [
        lambda items: ap.from_iterable(tuple(items)).shuffle(seed=0).map(abs).batch(4),
        lambda items: ap.from_iterable(np.array(items)).shuffle(10, seed=0),
        lambda items: ap.from_arrays({"x": np.zeros(len(items)), "y": np.array(items)}).batch(2),
        lambda items: ap.zip(ap.from_iterable(sorted(items)), ap.from_iterable(items)),
        lambda items: ap.from_iterable(items).prefetch(executor="process"),
    ],
)
def test_in_any_pipeline(build):
    items = list(range(100))
    with pytest.raises(ap.StateError, match="another order"):
        build(shuffled(items)).iterate(state=state_after_three(build(items)))


def test_another_random_split_is_refused():
    one, other = (random.Random(seed).sample(range(1000), 800) for seed in (1, 2))
    with pytest.raises(ap.StateError, match="another order"):
        ap.from_iterable(other).iterate(state=state_after_three(ap.from_iterable(one)))


def test_on_another_number_of_ranks():
    items = list(range(100))
    states = [state_after_three(ap.from_iterable(items).shard(2, rank)) for rank in range(2)]
    with pytest.raises(ap.StateError, match="another order"):
        ap.from_iterable(shuffled(items)).shard(3, 0).iterate(state=states)


def test_files_that_were_copied_elsewhere_resume_only_in_the_same_order():
    first, second = ([f"/job{job}/{i}.jpg" for i in range(100)] for job in (1, 2))
    state = state_after_three(ap.from_iterable(first))
    assert list(ap.from_iterable(second).iterate(state=state)) == second[3:]
    with pytest.raises(ap.StateError, match="another order"):
        ap.from_iterable(shuffled(second)).iterate(state=state)


@pytest.mark.parametrize("length", [100, landmarks._MOST_SEARCHED + 1])
def test_an_edit_in_place_is_no_other_order(length):
    items = list(range(length))
    state = state_after_three(ap.from_iterable(items))
    items[0] = -1
    with ap.from_iterable(items).iterate(state=state) as run:
        assert next(run) == 3
    items.reverse()
    with pytest.raises(ap.StateError, match="another order"):
        ap.from_iterable(items).iterate(state=state)


def test_rows_that_a_function_has_edited_resume_from_fresh_ones():
    def lower(row):
        row["text"] = row["text"].lower()
        return row["text"]

    def fresh():
        return ap.from_iterable([{"text": f"Row {i}"} for i in range(50)]).map(lower)

    used = fresh()
    texts = list(used)
    assert list(fresh().iterate(state=state_after_three(used))) == texts[3:]


def test_the_order_does_not_matter_before_a_pass_has_begun():
    items = list(range(100))
    with ap.from_iterable(items).iterate() as run:
        state = run.state_dict()
    assert list(ap.from_iterable(items[::-1]).iterate(state=state)) == items[::-1]


@pytest.mark.slow
def test_nor_to_a_loader_between_epochs():
    pytest.importorskip("torch")
    from asyncpipe.torch import Loader

    items = list(range(100))
    loader, resumed = Loader(ap.from_iterable(items)), Loader(ap.from_iterable(items[::-1]))
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(1)
    assert list(resumed) == items[::-1]
