import random

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.stages import pack, pack_whole
from tests.support import (
    assert_resumes_everywhere,
    notes,
    plain,
    rechunked,
    run_with_states,
    until_error,
)


def segments(row, key="tokens"):
    """The examples in a row, after checking how they are numbered."""
    ids = row["segment_ids"]
    found = [[x for x, i in zip(row[key], ids, strict=True) if i == n + 1] for n in range(max(ids))]
    gap = [0] * (len(ids) - sum(map(len, found)))
    assert ids == [n + 1 for n, each in enumerate(found) for _ in each] + gap
    assert row["positions"] == [i for each in found for i in range(len(each))] + gap
    return found


def whole_in_plain_python(examples, length, lookahead):
    coming, waiting, rows, row = [x for x in examples if x], [], [], []
    while coming or waiting:
        while coming and len(waiting) < lookahead:
            waiting.append(coming.pop(0))
        room = length - sum(map(len, row))
        fitting = [x for x in waiting if len(x) <= room]
        if fitting:
            row.append(waiting[0] if len(waiting[0]) <= room else max(fitting, key=len))
            waiting.remove(row[-1])
        else:
            rows, row = [*rows, row], []
    return [sorted(each) for each in [*rows, row] if each]


def drawn(rng, count, longest):
    return [[number + 1] * rng.randint(0, longest) for number in range(count)]


@pytest.mark.parametrize("seed", range(12))
def test_whole_examples(seed, monkeypatch):
    monkeypatch.setattr(pack_whole, "VALUES_AT_ONCE", 30)
    rng = random.Random(seed)
    examples, lookahead = drawn(rng, 40, rng.choice([3, 9])), [1, 2, 7, 1000][seed % 4]
    eos = 99 if seed % 3 == 0 else None

    def make():
        source = rechunked(ap.from_iterable(examples), seed)
        return source.pack(10, split=False, lookahead=lookahead, eos=eos, pad_value=-1)

    rows = assert_resumes_everywhere(make, every=2)
    ended = [[*x, eos] if eos else x for x in examples]
    expected = whole_in_plain_python(ended, 10, lookahead)
    assert [sorted(segments(row)) for row in rows] == expected
    assert all(
        (np.array(r["tokens"]) == -1).tolist() == [not i for i in r["segment_ids"]] for r in rows
    )


@pytest.mark.parametrize("split", [True, False])
def test_an_input_that_ends_at_the_newest_mark_gives_all_that_was_held(split):
    examples = drawn(random.Random(0), 30, 9)
    options = {} if split else {"split": False, "lookahead": 5}
    source = []
    pipe = ap.from_iterable(lambda: iter(source)).pack(10, **options)
    source += examples
    rows, states = run_with_states(pipe)
    for cut, state in enumerate(states[1:], 1):
        source[:] = examples[: newest_in(state)]
        both = rows[:cut] + plain(list(pipe.iterate(state=state)))
        tokens = [token for row in both for token in row["tokens"] if token]
        assert sorted(tokens) == [token for example in source for token in example]


def newest_in(checkpoint):
    [[_, _, newest, _], _] = checkpoint["position"]
    return newest


@pytest.mark.parametrize(("median", "length"), [(300, 2048), (200, 512), (660, 2048), (45, 8192)])
def test_rows_are_98_percent_full(median, length):
    sizes = np.random.default_rng(0).lognormal(np.log(median), 0.7, 10_000).clip(1, length)
    ones = np.ones(length, np.int64)
    batches = ap.from_iterable([ones[: int(n)] for n in sizes]).pack(length, split=False).batch(64)
    counts = np.array([(batch["tokens"].sum(), batch["tokens"].size) for batch in batches]).sum(0)
    assert counts[0] == sizes.astype(int).sum()
    assert counts[0] / counts[1] >= 0.98


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("ends", [True, False])
def test_dicts_are_packed_as_their_sequences_are(split, ends, monkeypatch):
    monkeypatch.setattr(pack, "VALUES_AT_ONCE", 20)
    examples = [[], *drawn(random.Random(1), 20, 25 if split else 9)]
    dicts = [
        {
            "ids": x,
            "labels": np.negative(x).astype(np.int8),
            "weight": np.array(x, np.float32) / 2,
            "mask": [True] * len(x),
            "box": [[n, n] for n in x],
        }
        for x in examples
    ]
    eos = {"ids": 98, "labels": -98, "weight": 49, "mask": True, "box": 98} if ends else None
    pipe = ap.from_iterable(dicts).pack(10, split=split, eos=eos, pad_value={"labels": -100})
    flat = plain(list(ap.from_iterable(examples).pack(10, split=split, eos=98 if ends else None)))
    for row, alone in zip(assert_resumes_everywhere(lambda: pipe, every=3), flat, strict=True):
        ids = alone.pop("tokens")
        assert row == alone | {
            "ids": ids,
            "labels": [-n or -100 for n in ids],
            "weight": [n / 2 for n in ids],
            "mask": [n > 0 for n in ids],
            "box": [[n, n] for n in ids],
        }
    types = {tuple(str(x.dtype) for x in batch.values()) for batch in pipe.batch(2)}
    assert types == {("int64", "int64", "float32", "bool", "int64", "int32", "int32")}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"a": [1], "b": [1, 2]}, "equally long"),
        ({"a": [1]}, "keys"),
        ({"a": [1], "c": [1]}, "keys"),
        ([1], "keys"),
        ({"a": [1], "b": "x"}, "'b' is a str"),
        ({"a": [1], "b": 5}, "'b' is a int"),
        ({"a": [1], "b": [0.5]}, "one type for 'b'"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"split": False, "lookahead": 1}])
def test_an_unfit_example_is_named_after_the_rows_before_it(bad, message, options):
    pipe = ap.from_iterable([{"a": [1, 2], "b": [3, 4]}, bad]).pack(2, **options)
    rows, error = until_error(pipe, ap.ElementError)
    assert [row["b"] for row in rows] == [[3, 4]]
    assert message in str(error)
    assert "at element 1" in notes(error)


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        ([1, 2, 3], {"split": False}, "3 tokens does not fit"),
        ([1, 2], {"split": False, "eos": 0}, "with eos"),
        ([1], {"pad_value": 0.5}, "cannot be stored"),
        ({"a": [1], "b": [1]}, {"eos": 2}, "each of the keys"),
        ({"a": [1]}, {"pad_value": {"typo": 1}}, "typo"),
        ({"a": [True]}, {"pad_value": -100}, "cannot be stored"),
        ({"positions": [1]}, {}, "pack adds"),
        ([1], {"lookahead": 5}, "split=False"),
        ([1], {"split": False, "drop_remainder": True}, "drop_remainder"),
        ([1], {"pad_value": "<pad>"}, "a number"),
    ],
)
def test_options_that_cannot_work(example, options, message):
    with pytest.raises(ap.PipelineError, match=message):
        list(ap.from_iterable([example]).pack(2, **options))


def test_a_checkpoint_must_match_the_way_of_packing():
    examples = ap.from_iterable([[1], [2], [3]])
    _, states = run_with_states(examples.pack(2, split=False))
    for other in examples.pack(2), examples.pack(2, split=False, lookahead=2):
        with pytest.raises(ap.StateError):
            list(other.iterate(state=states[1]))
