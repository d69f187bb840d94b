import asyncio
import collections
import dataclasses
import types

import numpy as np
import pytest

import asyncpipe as ap
from tests.support import assert_resumes_everywhere, notes, plain, until_error

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Sample:
    image: object
    name: object


def collated(*elements):
    [batch] = ap.from_iterable(elements).batch(len(elements))
    return batch


def padded(elements, **options):
    [batch] = ap.from_iterable(elements).padded_batch(len(elements), **options)
    return batch


def test_collate_follows_structure():
    def element(i):
        return {
            "p": Pair(i, [i, 0.5]),
            "s": Sample(np.full(2, i, np.uint8), f"n{i}"),
            "t": (b"x", None),
        }

    batch = collated(element(1), dict(reversed(element(2).items())))
    assert plain(batch["p"]) == ([1, 2], [[1, 0.5], [2, 0.5]])
    assert type(batch["p"]) is Pair
    assert batch["s"].image.dtype == np.uint8
    assert (batch["s"].image.tolist(), batch["s"].name) == ([[1, 1], [2, 2]], ["n1", "n2"])
    assert batch["t"] == ([b"x", b"x"], [None, None])


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ((1, 2), "int64"),
        ((True, False), "bool"),
        ((1, 2.5), "float64"),
        ((1, 2**64 - 1), "uint64"),
        ((np.float32(1), np.float32(2)), "float32"),
        ((np.int8(1), 300), "int64"),
        ((np.ones(2, np.uint8), np.full(2, 0.5, np.float32)), "float32"),
        (([[1, 2], [3, 4]], [[5, 6], [7, 8]]), "int64"),
        ((np.array(1), np.array(2)), "int64"),
        ((np.ones((0, 2)), np.ones((0, 2))), "float64"),
    ],
)
def test_numbers_become_arrays_unchanged(values, dtype):
    batch = collated(*values)
    assert (batch.dtype, batch.tolist()) == (dtype, plain(list(values)))
    assert batch.flags.writeable


@pytest.mark.parametrize("values", [("a", "b\0"), (["a"], ["b", "c"]), ([], ["a"]), ("a", None)])
def test_other_things_stay_in_lists(values):
    assert collated(*values) == list(values)


def test_masks_are_kept():
    assert collated(np.ma.array([1, 2], mask=[0, 1]), np.ma.array([3, 4])).tolist() == [
        [1, None],
        [3, 4],
    ]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (np.ones(2), np.ones(3), r"\(2,\), \(3,\)"),
        ([1], [1, 2], "padded_batch"),
        (2**53 + 1, 0.5, "would change"),
        (np.array([2**53 + 1]), np.array([0.5]), "would change"),
        (-1, 2**63, "64 bits"),
        (1, None, "NoneType"),
        (1, np.array([2]), r"\(\), \(1,\)"),
        (1, np.ma.array(5, mask=True), "mask"),
        ("1", 1, "str"),
        (None, {"a": 1}, "NoneType and dict"),
        (1.0, np.ma.masked, "mask"),
        (np.ones(2), np.ma.array([1, 2], mask=[0, 1]), "mask"),
        ([np.ones(2), 1], [np.ones(2), 1], "tuple"),
        ({"a": 1}, {"b": 1}, "fields"),
        ({"a": 1}, {"a": 1, "b": 1}, "fields"),
        ((1, 2), (1, 2, 3), "fields"),
    ],
)
def test_a_mismatch_names_the_key(first, second, message):
    with pytest.raises(ap.ElementError, match=rf"\['key'\].*{message}"):
        collated({"key": first}, {"key": second})


def test_large_batches_are_never_overwritten():
    pipe = ap.range(64).map(lambda i: np.full(50_000, i, np.float32)).batch(4)
    kept = [batch[1, ::1000] for index, batch in enumerate(pipe) if index % 2]
    assert [set(view.tolist()) for view in kept] == [{i} for i in range(5, 64, 8)]


def test_an_error_upstream_comes_after_the_partial_batch():
    pipe = ap.range(9).map(lambda x: x + 0 // (x - 5))
    assert until_error(pipe.batch(3), ZeroDivisionError)[0] == [[0, 1, 2], [3, 4]]
    assert until_error(pipe.batch(3, drop_remainder=True), ZeroDivisionError)[0] == [[0, 1, 2]]


def test_collate_may_be_the_users():
    async def joined(items):
        return "".join(items)

    assert list(ap.from_iterable("abc").batch(2, collate=joined)) == ["ab", "c"]
    assert list(ap.range(3).batch(2, collate=list)) == [[0, 1], [2]]


def test_padding_options():
    rows = [
        {"x": [1, 2], "y": np.array([5], np.int16), "n": 0},
        {"x": [3], "y": np.array([], np.int16), "n": 1},
    ]
    batch, lengths = padded(rows, shapes={"x": 3}, pad_value={"y": -100}, side="left", lengths=True)
    assert plain(batch) == {"x": [[0, 1, 2], [0, 0, 3]], "y": [[5], [-100]], "n": [0, 1]}
    assert (batch["y"].dtype, plain(lengths)) == (np.int16, {"x": [2, 1], "y": [1, 0]})
    assert padded([np.ones((1, 2)), np.ones((2, 1))], shapes=(3, None)).sum(0).tolist() == [
        [2, 1],
        [1, 0],
        [0, 0],
    ]
    assert plain(padded([([1], 7), ([], 8)], shapes=((2,), None))) == ([[1, 0], [0, 0]], [7, 8])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": 1}, "does not fit"),
        ({"pad_value": -1}, "cannot be stored"),
        ({"pad_value": 0.5}, "cannot be stored"),
        ({"pad_value": {"typo": 1}}, "typo"),
    ],
)
def test_padding_never_changes_a_value(options, message):
    with pytest.raises(ap.ElementError, match=message):
        padded([{"x": np.ones(2, np.uint8)}, {"x": np.ones(1, np.uint8)}], **options)


@pytest.mark.parametrize(
    ("element", "pad_value", "message"),
    [
        (Pair([1], [2]), (-1, -100), r"they have \['x', 'y'\]"),
        ({"x": [1]}, (-1,), r"they have \['x'\]"),
        ({"a": {"labels": [1]}}, {"a": {"label": -100}}, "'label'"),
        (np.ones(1, np.float16), -1e9, "cannot be stored"),
        (np.ones(1), None, "cannot be stored"),
        (np.ma.array([1, 2], mask=[0, 1]), 0, "mask"),
    ],
)
def test_a_pad_value_is_never_dropped_or_changed(element, pad_value, message):
    with pytest.raises(ap.ElementError, match=message):
        padded([element], pad_value=pad_value)


def test_floats_can_be_padded_with_infinity():
    halves = [np.ones(1, np.float16), np.ones(2, np.float16)]
    assert padded(halves, pad_value=-np.inf).tolist() == [[1, -np.inf], [1, 1]]


def test_words_are_padded_with_a_word():
    words, expected = [["a", "b"], ["c"], []], [["a", "b"], ["c", "<pad>"], ["<pad>", "<pad>"]]
    batch, lengths = padded(words, pad_value="<pad>", lengths=True)
    assert (batch, lengths.tolist()) == (expected, [2, 1, 0])
    assert padded([np.array(row, str) for row in words], pad_value="<pad>").tolist() == expected
    assert padded(words) == words


def test_batch_by_cost():
    rows = ap.from_iterable([[1, 1], [2], [3, 3, 3], [4], [5] * 5])
    items, _ = until_error(rows.batch_by_cost(len, 4, collate=list), ap.ElementError)
    assert items == [[[1, 1], [2]], [[3, 3, 3], [4]]]
    items, error = until_error(rows.batch_by_cost(len, 4), ap.ElementError)
    assert items == [[[1, 1], [2, 0]], [[3, 3, 3]], [[4]]]
    assert "costs 5" in str(error)
    assert "at element 4" in notes(error)


def test_pack():
    def make():
        return ap.from_iterable([[1, 2], [], np.array([3, 4, 5, 6], np.uint16)]).pack(5, eos=9)

    assert assert_resumes_everywhere(make) == [
        {"tokens": [1, 2, 9, 9, 3], "segment_ids": [1, 1, 1, 2, 3], "positions": [0, 1, 2, 0, 0]},
        {"tokens": [4, 5, 6, 9, 0], "segment_ids": [1, 1, 1, 1, 0], "positions": [0, 1, 2, 3, 0]},
    ]
    items, _ = until_error(ap.from_iterable([[1, 2], "text"]).pack(2), ap.ElementError)
    assert len(items) == 1


def test_unbatch_inverts_any_batch():
    batch = types.MappingProxyType({"a": np.arange(2), "b": Pair([[1], [2, 3]], ["x", "y"])})
    assert plain(list(ap.from_iterable([batch]).unbatch())) == [
        {"a": 0, "b": ([1], "x")},
        {"a": 1, "b": ([2, 3], "y")},
    ]
    samples = [Sample(1, "a"), Sample(2, "b"), Sample(3, "c")]
    assert list(ap.from_iterable(samples).batch(2).unbatch()) == samples
    for bad, message in [({"a": [1], "b": [1, 2]}, r"\['b'\] has 2"), ("text", "one str")]:
        with pytest.raises(ap.ElementError, match=message):
            list(ap.from_iterable([bad]).unbatch())


@pytest.mark.parametrize("timeout", [0, 0.05])
@pytest.mark.parametrize(
    "batched",
    [
        lambda p, t: p.batch(4, timeout=t, collate=list),
        lambda p, t: p.batch_by_cost(lambda _: 1, 4, timeout=t, collate=list),
        lambda p, t: p.bucket_by_length(lambda _: 1, [5], [4, 4], timeout=t, collate=list),
    ],
)
async def test_a_timeout_sends_what_has_come(batched, timeout):
    queue = asyncio.Queue()
    async with batched(ap.from_queue(queue), timeout).iterate() as run:
        for start in (0, 6):
            for value in range(start, start + 6):
                queue.put_nowait(value)
            received = []
            while len(received) < 6:
                batch = await anext(run)
                assert 1 <= len(batch) <= 4
                received += batch
            assert received == list(range(start, start + 6))


async def test_a_zero_timeout_takes_all_that_is_ready():
    queue = asyncio.Queue()
    for value in range(10):
        queue.put_nowait(value)
    batches = await ap.from_queue(queue).batch(4, timeout=0).take(3).collect()
    assert plain(batches) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


@pytest.mark.parametrize("library", ["pandas", "pyarrow"])
@pytest.mark.parametrize(
    "use",
    [
        ap.from_iterable,
        lambda table: ap.from_iterable(lambda: table),
        lambda table: ap.from_iterable([table]).unbatch(),
        lambda table: ap.range(1).flat_map(lambda _: table),
        lambda table: ap.range(1).interleave(lambda _: table),
    ],
)
def test_the_columns_of_a_table_never_pass_for_its_rows(library, use):
    module = pytest.importorskip(library)
    table = (module.table if library == "pyarrow" else module.DataFrame)({"a": [1, 2], "b": [3, 4]})
    with pytest.raises(ap.PipelineError, match="gives its columns"):
        list(use(table))
