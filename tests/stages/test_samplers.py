"""Other libraries' samplers and datasets as sources."""

import json
import random

import numpy as np
import pytest

import asyncpipe as ap


class Shuffled:
    """Gives the order of its epoch, as a DistributedSampler does."""

    def __init__(self, epoch=0):
        self.epoch = epoch

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(40), 40))


class Drifting:
    def __init__(self, make=int):
        self.make = make

    def __iter__(self):
        return map(self.make, random.sample(range(1000), 1000))


def order(epoch):
    return list(Shuffled(epoch))


def state_after(pipe, count, **start):
    with pipe.iterate(**start) as run:
        for _ in range(count):
            next(run)
        return json.loads(json.dumps(run.state_dict()))


def test_the_epoch_reaches_set_epoch():
    pipe = ap.from_iterable(Shuffled())
    assert [list(pipe.map(abs)) for _ in range(3)] == [order(0), order(1), order(2)]
    assert [list(pipe.iterate(epoch=n)) for n in (7, 0)] == [order(7), order(0)]
    assert list(pipe.repeat(2).iterate(epoch=1)) == order(2) + order(3)
    assert list(pipe.repeat().take(80).iterate(epoch=0)) == order(0) + order(1)
    assert list(pipe.shard(2, 1).iterate(epoch=4)) == order(4)[1::2]


def test_the_epoch_reaches_a_map_style_dataset():
    class Dataset:
        set_epoch = Shuffled.set_epoch

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.epoch

    assert list(ap.from_iterable(Dataset()).shuffle().iterate(epoch=5)) == [5, 5]


def test_a_program_that_sets_the_epoch_itself_is_left_alone():
    source = Shuffled()
    pipe = ap.from_iterable(source)
    for epoch in 5, 6, 7:
        source.set_epoch(epoch)
        assert list(pipe) == list(ap.from_iterable(source)) == order(epoch)


@pytest.mark.parametrize("cut", [0, 1, 16, 17, 40])
def test_a_later_epoch_resumes_in_a_new_source(cut):
    def shuffled():
        return ap.from_iterable(Shuffled()).map(abs).shuffle(5, seed=0)

    state = state_after(ap.from_iterable(Shuffled()), cut, epoch=3)
    assert list(ap.from_iterable(Shuffled()).iterate(state=state)) == order(3)[cut:]
    state = state_after(shuffled(), cut, epoch=3)
    assert list(shuffled().iterate(state=state)) == list(shuffled().iterate(epoch=3))[cut:]


@pytest.mark.parametrize(
    "make", [int, str, lambda n: {"x": np.full((3, 2), n), "y": object()}, lambda n: ([n], b"")]
)
@pytest.mark.parametrize("cut", [5, 100])
def test_a_resume_in_another_order_is_refused(make, cut):
    pipe = ap.from_iterable(Drifting(make))
    with pytest.raises(ap.StateError, match="Drifting begins with other elements"):
        next(pipe.iterate(state=state_after(pipe, cut)))


def test_a_checkpoint_of_version_1_resumes_in_the_order_that_it_had():
    state = state_after(ap.from_iterable(lambda: order(0)), 5, epoch=3)  # Only a count, as then.
    pipe = ap.from_iterable(Shuffled())
    assert list(pipe.iterate(state=state_after(pipe, 5, state=state))) == order(0)[10:]


def test_pytorchs_samplers():
    torch = pytest.importorskip("torch")
    data = torch.utils.data

    class Own(data.Sampler):
        __iter__, make = Drifting.__iter__, int

    seeded = data.RandomSampler(range(50), generator=torch.Generator().manual_seed(0))
    shuffling = data.DataLoader(range(50), 2, shuffle=True)
    weighted = data.WeightedRandomSampler([1.0] * 50, 50)
    for source in seeded, weighted, Own(), data.BatchSampler(seeded, 2, False), shuffling:
        pipe = ap.from_iterable(source)
        with pytest.raises(ap.ArgumentError, match=r"shuffle\(seed=0\)"):
            list(pipe.shard(2, 0))
        with pytest.raises(ap.StateError, match="other elements"):
            list(pipe.iterate(state=state_after(pipe, 10)))

    distributed = data.DistributedSampler(range(50), 2, 0)
    with pytest.raises(ap.ArgumentError, match="its own share already"):
        list(ap.from_iterable(distributed).shard(2, 0))
    assert list(ap.from_iterable(data.SequentialSampler(range(4))).shard(2, 1)) == [1, 3]
    list(ap.from_iterable(data.DataLoader(range(50), sampler=distributed)).iterate(epoch=4))
    assert distributed.epoch == 4


@pytest.mark.parametrize("is_async", [False, True])
def test_a_generator_function_that_gives_another_order_is_not_resumed(is_async):
    seeds = iter([0, 1, 0])

    def shuffled():
        yield from random.Random(next(seeds)).sample(range(100), 100)

    async def shuffled_async():
        for element in shuffled():
            yield element

    pipe = ap.from_iterable(shuffled_async if is_async else shuffled)
    with pipe.iterate() as run:
        seen = [next(run) for _ in range(50)]
    with pytest.raises(ap.StateError, match="begins with other elements"):
        next(pipe.iterate(state=run.state_dict()))
    assert sorted([*seen, *pipe.iterate(state=run.state_dict())]) == list(range(100))
