import collections
import io
import threading

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.core.randomness import Permutation
from tests.support import assert_resumes_everywhere, notes, plain, until_error


class Dataset:
    """Map-style, as in PyTorch."""

    def __init__(self, length):
        self.length, self.asked, self.threads = length, [], set()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.asked.append(index)
        self.threads.add(threading.current_thread().name)
        return 1 // (index - 13) * 0 + index


@pytest.mark.parametrize("length", [0, 1, 2, 4096, 4097, 70001])
def test_a_permutation_has_every_index_once(length):
    assert sorted(Permutation(length, 5)(np.arange(length)).tolist()) == list(range(length))


def test_a_long_permutation_looks_random():
    order = Permutation(250_000, 1)(np.arange(250_000))
    for x, y in [(np.arange(250_000), order), (order[:-1], order[1:]), (order[:-500], order[500:])]:
        counts = np.histogram2d(x, y, 20)[0]
        assert (
            (counts - counts.mean()) ** 2 / counts.mean()
        ).sum() < 480  # 361 degrees of freedom.


def test_orders_stay_as_checkpoints_know_them():
    assert list(ap.range(8).shuffle(seed=0)) == [5, 6, 0, 2, 1, 4, 3, 7]
    assert list(ap.range(10**9).shuffle(seed=0).take(3)) == [57951282, 372955816, 816838544]
    assert list(ap.range(8).shuffle(3, seed=0)) == [0, 2, 3, 1, 4, 7, 5, 6]


def test_a_trillion_indices_are_arithmetic():
    def make():
        pipe = ap.range(10**12).shuffle(seed=1, reshuffle=False).shard(4, 1)
        return pipe.skip(10**12 // 4 - 5)

    assert len(set(assert_resumes_everywhere(make))) == len(make()) == 5


def test_what_is_passed_over_is_never_read():
    dataset = Dataset(1000)
    pipe = ap.from_iterable(dataset).skip(900).shard(10, 3)
    with pipe.iterate() as run:
        assert [next(run), next(run)] == [903, 913]
    assert set(dataset.asked) <= set(range(903, 1000, 10))
    again = Dataset(1000)
    rest = list(ap.from_iterable(again).skip(900).shard(10, 3).iterate(state=run.state_dict()))
    assert rest == again.asked == list(range(923, 1000, 10))
    assert again.threads == {"asyncpipe-worker"}


def test_an_error_in_a_sequence_names_the_element():
    items, error = until_error(ap.from_iterable(Dataset(20)), ZeroDivisionError)
    assert items == list(range(13))
    assert "element 13" in notes(error)


@pytest.mark.parametrize("bounds", [(5,), (9, 2, -3), (3, 3), (10**30, 10**30 + 3)])
def test_range(bounds):
    assert list(ap.range(*bounds)) == list(range(*bounds))


@pytest.mark.parametrize("width", [2, 50_000])
def test_from_arrays_gathers_what_collate_would_make(width, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(11 * width, dtype=np.float32).reshape(11, width))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for x in (mapped, np.array(mapped), np.asfortranarray(mapped)):
        pipe = ap.from_arrays({"x": x, "y": (list(range(11)),)}).shuffle(seed=0, reshuffle=False)
        for gathered, collated in zip(pipe.batch(4), pipe.map(dict).batch(4), strict=True):
            assert np.array_equal(gathered["x"], collated["x"])
            assert np.array_equal(gathered["x"][:, 0], gathered["y"][0] * width)
            assert type(gathered["x"]) is np.ndarray
            assert gathered["x"].flags.writeable


def test_from_arrays_keeps_text_and_ragged_lists():
    pipe = ap.from_arrays((["a", "bb\0"], [[1], [2, 3]]))
    assert list(pipe) == [("a", [1]), ("bb\0", [2, 3])]
    assert plain(list(pipe.padded_batch(2))) == [(["a", "bb\0"], [[1, 0], [2, 3]])]


def test_editing_in_place_leaves_the_source_alone():
    data = np.zeros((6, 2))
    for pipe in (ap.from_arrays(data), ap.from_arrays(data).batch(3)):
        for element in pipe:
            element += 1
    assert not data.any()


def test_the_classic_shapes():
    x, y = np.arange(40.0).reshape(20, 2), np.arange(20)
    augmented = ap.from_arrays((x, y)).random_map(
        lambda x, rng: x + rng.random(), input_col=0, seed=0
    )
    pipe = augmented.cache().shuffle(8, seed=0).batch(6).prefetch()
    epochs = [
        [pair for xs, ys in pipe for pair in zip(ys, xs[:, 0], strict=True)] for _ in range(3)
    ]
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(epochs[2])
    assert [label for label, _ in sorted(epochs[0])] == list(range(20))

    numbered = (
        ap.range(50)
        .enumerate()
        .map(lambda i, x: (i, -x), unpack=True, concurrency=4, ordered=False)
    )
    assert sorted(numbered) == [(i, -i) for i in range(50)]

    sliding = (
        ap.range(5)
        .window(3, 1, drop_remainder=True)
        .flat_map(lambda w: ap.from_iterable(w).batch(3))
    )
    assert plain(list(sliding)) == [[0, 1, 2], [1, 2, 3], [2, 3, 4]]


def test_mix_follows_its_weights():
    pipes = [ap.from_iterable(letter).repeat() for letter in "abc"]
    counts = collections.Counter(ap.mix(pipes, [3, 1, 0], seed=0).take(4000))
    assert 2850 < counts["a"] < 3150
    assert counts["a"] + counts["b"] == 4000
    mixed = list(ap.mix([ap.range(5), ap.range(100, 200)], stop="all", seed=0))
    assert sorted(mixed, key=lambda x: x >= 100) == [*range(5), *range(100, 200)]
    assert len(list(ap.mix([ap.range(5), ap.range(100, 200)], seed=0))) < 40


def test_an_iterable_whose_len_raises():
    class Unsized:
        def __iter__(self):
            return iter("ab")

        def __len__(self):
            raise TypeError("no length")

    assert list(ap.from_iterable(Unsized())) == ["a", "b"]


def test_a_progress_bar_learns_the_length_of_indexed_files(tmp_path):
    (path := tmp_path / "lines").write_text("a\n" * 10)
    run = ap.read_lines(path, index=True).batch(4).progress(file=(shown := io.StringIO())).iterate()
    assert len(list(run)) == 3 and "3/3" in shown.getvalue()
