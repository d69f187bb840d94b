"""Batches for fine-tuning, speech and detection."""

import itertools
import pickle
import random

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.elements.padding import Padding
from tests.support import assert_resumes_everywhere, plain, rechunked


def padded(elements, **options):
    [batch] = ap.from_iterable(elements).padded_batch(len(elements), **options)
    return batch


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"multiple_of": 8}, (8, 9)),
        ({"multiple_of": 3}, (3, 9)),
        ({"multiple_of": 8, "axis": 1}, (3, 16)),
        ({"multiple_of": 8, "axis": -1}, (3, 16)),
        ({"multiple_of": (2, 4)}, (4, 12)),
        ({"multiple_of": [None, 4]}, (3, 12)),
        ({"multiple_of": (2, 4), "shapes": (5, None)}, (5, 12)),
        ({"shapes": 10, "axis": 1}, (3, 10)),
    ],
)
@pytest.mark.parametrize("side", ["right", "left"])
def test_padded_sizes(options, shape, side):
    batch = padded([np.ones((3, 2)), np.ones((1, 9))], side=side, **options)
    assert (batch.shape, batch.sum((1, 2)).tolist()) == ((2, *shape), [6, 9])
    assert batch[:, 0, 0].all() if side == "right" else batch[:, -1, -1].all()


def test_multiples_and_axes_by_key():
    rows = [{"mel": np.ones((4, n)), "ids": [1] * (5 - n), "tags": [0, 1]} for n in (2, 3)]
    options = {"multiple_of": {"mel": 8, "ids": 2}, "axis": {"mel": 1}, "lengths": True}
    batch, lengths = padded(rows, **options)
    assert [each.shape for each in batch.values()] == [(2, 4, 8), (2, 4), (2, 2)]
    assert plain(lengths) == {"mel": [2, 3], "ids": [3, 2], "tags": [2, 2]}
    assert plain(padded(rows, axis=-1, lengths=True)[1]) == plain(lengths)


def test_columns_are_rounded_up_too():
    [batch] = ap.from_arrays({"x": np.ones((2, 3)), "y": np.ones(2)}).padded_batch(2, multiple_of=4)
    assert plain(batch) == {"x": [[1, 1, 1, 0]] * 2, "y": [1, 1]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": 1, "lengths": True}, r"\['x'\].*no axis=1"),
        ({"axis": {"typo": 1}}, "typo"),
        ({"multiple_of": {"typo": 8}}, "typo"),
        ({"multiple_of": {"x": [8, 8]}}, "each axis"),
        ({"collate": {"typo": list}}, "typo"),
    ],
)
def test_an_option_that_does_not_fit_the_element(options, message):
    with pytest.raises(ap.ElementError, match=message):
        padded([{"x": [1]}], **options)


async def later(values):
    return values


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: p.padded_batch(2, multiple_of=0), "at least 1"),
        (lambda p: p.padded_batch(2, axis=0.5), "integer"),
        (lambda p: p.padded_batch(2, collate=list), r"batch\(collate=\)"),
        (lambda p: p.batch(2, collate={"x": "list"}), r"collate\['x'\] must be a function"),
        (lambda p: p.batch(2, collate={"x": later}), "async"),
        (lambda p: p.batch_by_cost(len, 9, collate=list, multiple_of=8), "one or the other"),
        (lambda p: p.bucket_by_length(len, [2.5, 1.5], [1, 1, 1]), "increase"),
        (lambda p: p.bucket_by_length(len, [float("nan")], [1, 1]), "above 0"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ap.PipelineError, match=message):
        build(ap.range(3))


def test_empty_lists_of_boxes():
    box = [[1.0, 2.0, 3.0, 4.0]]
    assert padded([[], box]).tolist() == [[[0] * 4], box]
    assert padded([[], []], shapes=[5, 4]).shape == (2, 5, 4)
    batch, lengths = padded([[], []], shapes=[None, 4], pad_value=0.0, lengths=True)
    assert (batch.shape, batch.dtype, lengths.tolist()) == ((2, 0, 4), np.float64, [0, 0])
    batch = padded([[], np.zeros((0, 4), np.float32)])
    assert (batch.shape, batch.dtype) == ((2, 0, 4), np.float32)
    assert padded([[], np.ones((2, 3))], axis=1, lengths=True)[1].tolist() == [0, 3]
    assert padded([[], []], axis=1, lengths=True)[1].tolist() == [0, 0]


@pytest.mark.parametrize("last", [list, lambda values: list(values)])
def test_a_collate_for_each_key(last):
    rows = [{"x": [n] * n, "target": {"boxes": [[n] * 4] * n, "id": n}} for n in (1, 2)]
    boxes = [row["target"]["boxes"] for row in rows]
    collate = {"target": {"boxes": last}}
    pipe = ap.from_iterable(rows)
    for batched in (
        pipe.padded_batch(2, collate=collate, pad_value=-1),
        pipe.bucket_by_length(len, [9], [2, 2], collate=collate, pad_value=-1),
        pipe.batch_by_cost(len, 4, collate=collate, pad_value=-1),
    ):
        [batch] = batched
        assert batch["target"]["boxes"] == boxes
        assert (batch["x"].tolist(), batch["target"]["id"].tolist()) == ([[1, -1], [2, 2]], [1, 2])
    _, lengths = padded(rows, collate={"target": lambda each: each[0]}, lengths=True)
    assert plain(lengths) == {"x": [1, 2]}


def test_a_collate_for_one_column():
    [(x, y)] = ap.from_arrays((np.arange(3), np.arange(3))).batch(3, collate=(None, sum))
    assert (x.tolist(), y) == ([0, 1, 2], 3)
    [batch] = ap.from_arrays({"x": np.arange(2)}).padded_batch(2, collate={"x": list})
    assert type(batch["x"]) is list


def test_fractional_boundaries():
    seconds = ap.from_iterable([0.4, 2.5, 1.0, 2.4, 0.2, 7.0])
    pipe = seconds.bucket_by_length(float, np.array([0.5, 2.5]), [2, 2, 2])
    assert assert_resumes_everywhere(lambda: pipe) == [[1.0, 2.4], [0.4, 0.2], [2.5, 7.0]]


@pytest.mark.parametrize("seed", range(6))
def test_the_budget_bounds_the_padded_batch(seed):
    rng = random.Random(seed)
    multiple = rng.choice([None, 8])
    rows = [[1] * min(64, 1 + int(rng.expovariate(0.08))) for _ in range(40)]

    def make():
        return rechunked(ap.from_iterable(rows), seed).batch_by_cost(len, 64, multiple_of=multiple)

    batches = assert_resumes_everywhere(make, every=5)
    assert [sum(row) for batch in batches for row in batch] == list(map(len, rows))
    assert max(np.size(batch) for batch in batches) <= 64
    for batch, following in itertools.pairwise(batches):
        longest = max(len(batch[0]), sum(following[0]))
        assert (len(batch) + 1) * (longest + -longest % (multiple or 1)) > 64


def test_small_numpy_costs_do_not_overflow():
    assert [len(batch) for batch in ap.range(6).batch_by_cost(lambda _: np.uint8(200), 600)] == [
        3,
        3,
    ]


def test_padding_survives_a_pickle():
    for padding in Padding(3, -1), Padding(multiple_of=8), Padding(axis=1):
        assert pickle.loads(pickle.dumps(padding)) == padding


class Exported:
    """An array of a library that knows nothing but DLPack."""

    def __init__(self, array):
        self._array, self.dtype = array, array.dtype

    @property
    def shape(self):
        return self._array.shape

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


def test_any_array_with_dlpack():
    assert padded([Exported(np.ones(n)) for n in (1, 2)]).tolist() == [[1, 0], [1, 1]]
    [batch] = ap.from_iterable([Exported(np.ones(1))] * 2).batch(2)
    assert batch.tolist() == [[1], [1]]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
@pytest.mark.parametrize("library", ["jax.numpy", "torch"])
def test_a_batch_is_of_its_elements_library(library, dtype):
    xp = pytest.importorskip(library)
    one, two = (xp.ones(n, dtype=getattr(xp, dtype)) for n in (1, 2))
    batch, lengths = padded([one, [], two], pad_value=-1, lengths=True)
    assert (type(batch), batch.dtype) == (type(one), one.dtype)
    assert (batch.tolist(), lengths.tolist()) == ([[1, -1], [-1, -1], [1, 1]], [1, 0, 2])
    rows = ap.from_iterable([{"x": two, "y": one[0]}] * 4)
    for pipe, shape in (rows, (4,)), (rows.window(2), (2, 2)):
        for [batch] in pipe.batch(4), pipe.padded_batch(4):
            assert [(type(x), x.dtype) for x in batch.values()] == [(type(one), one.dtype)] * 2
            assert [tuple(x.shape) for x in batch.values()] == [(*shape, 2), shape]
    with pytest.raises(ap.ElementError, match="padded_batch"):
        list(ap.from_iterable([one, two]).batch(2))
    with pytest.raises(ap.ElementError, match="one kind"):
        padded([one, np.ones(2)])
    mixed = [one, xp.ones(2, dtype=xp.uint8)]
    if library == "torch" and dtype != "bfloat16":
        assert padded(mixed).tolist() == [[1, 0], [1, 1]]
    else:
        with pytest.raises(ap.ElementError, match="uint8 differ"):
            padded(mixed)
