"""Columns give the very values, types, order, errors and states that rows give."""

import datetime
import decimal
import itertools
import random
from collections import namedtuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncpipe as ap
from asyncpipe.elements import columnar, fields
from asyncpipe.plan.planner import plan
from tests.formats.support import example_of, tfrecord_of
from tests.support import rechunked, seeds, through_json

Pair = namedtuple("Pair", "x y")


def plan_for_rows(node, needs, **options):
    """No stage is given columns."""
    return plan(node, needs._replace(columns=False, lazy=False), **options)


def exactly(value):
    """Equal only for values of the same types, and for arrays that the user may write to."""
    if isinstance(value, np.ndarray):
        assert value.flags.writeable
        return type(value), value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, dict):
        return type(value), [(key, exactly(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(exactly, value))
    return type(value), repr(value)


def lists(rng, most):
    return [rng.randrange(100) for _ in range(rng.randint(0, most))]


DAY = datetime.datetime(2020, 1, 1)
ARROW = [
    *[(kind, lambda rng: rng.randrange(100)) for kind in ("int8", "uint32", "int64", "uint64")] * 3,
    *[(kind, lambda rng: rng.choice([rng.random(), np.nan])) for kind in ("float", "double")] * 4,
    ("uint64", lambda rng: 2**63 + 5 if rng.random() < 0.02 else 1),
    ("bool", lambda rng: rng.random() < 0.5),
    ("string", lambda rng: "é" * rng.randrange(3)),
    ("binary", lambda rng: rng.randbytes(2)),
    ("int32", lambda rng: None if rng.random() < 0.01 else 2**30),
    ("string", lambda rng: rng.choice([None, "a"])),
    ("timestamp[ms]", lambda rng: rng.choice([None, DAY, DAY.replace(microsecond=5000)])),
    ("date32", lambda rng: DAY.date()),
    (pa.timestamp("us", "UTC"), lambda rng: DAY),
    (pa.decimal128(5, 2), lambda rng: decimal.Decimal("1.25")),
    (pa.dictionary(pa.int32(), pa.string()), lambda rng: rng.choice("ab")),
    (pa.list_(pa.int16()), lambda rng: lists(rng, 4)),
    (pa.list_(pa.int16()), lambda rng: [] if rng.random() < 0.9 else [1]),
    (pa.list_(pa.float32()), lambda rng: [rng.random(), 1.0]),
    (pa.list_(pa.float32(), 2), lambda rng: [rng.random(), 1.0]),
    (pa.list_(pa.list_(pa.int8(), 2), 1), lambda rng: [[rng.randrange(9), 1]]),
    (pa.list_(pa.string()), lambda rng: ["a"] * rng.randrange(3)),
    (pa.struct({"a": pa.int8(), "b": pa.string()}), lambda rng: {"a": rng.randrange(9), "b": ""}),
]


def parquet(rng, folder):
    """Later files may have other types, or another order of columns."""
    kinds = {f"c{place}": rng.choice(ARROW) for place in range(rng.randint(1, 12))}
    paths, rows = [folder / f"{number}.parquet" for number in range(rng.randint(1, 3))], []
    for path in paths:
        count = rng.randint(1, 150)
        columns = {
            name: pa.array([draw(rng) for _ in range(count)], kind)
            for name, (kind, draw) in kinds.items()
        }
        pq.write_table(pa.table(columns), path, row_group_size=rng.choice([7, 60]))
        rows += pq.read_table(path).to_pylist()
        if rng.random() < 0.2:
            kinds["c0"] = rng.choice(ARROW[:20])
        if rng.random() < 0.1:
            kinds = dict(reversed(kinds.items()))
    assert exactly(list(ap.read_parquet(paths))) == exactly(rows)
    if rng.random() < 0.3:
        return ap.list_files(paths).interleave(ap.read_parquet, 2, rng.randint(1, 3))
    return ap.read_parquet(paths)


def arrays(rng, folder):
    count = rng.randint(1, 200)
    numbers = np.arange(count * 6).reshape(count, 3, 2)
    leaves = [
        numbers[:, 0, 0].astype(kind) for kind in ("i1", "f4", ">i4", "?", "M8[D]", "U3", object)
    ]
    leaves += [numbers, numbers.astype("f2")[:, :, 0], np.zeros(count, "i2,f4"), numbers[:, :0]]
    np.save(folder / "x.npy", numbers)
    leaves.append(np.load(folder / "x.npy", mmap_mode="r"))
    a, b, c = rng.choices(leaves, k=3)
    return ap.from_arrays(rng.choice([a, a, (a, b), {"a": a, "b": Pair(b, c), "c": {}}]))


def examples(rng, folder):
    def record():
        stored = {
            "n": (int, [rng.randrange(9)]),
            "v": (float, [rng.random(), 1.0]),
            "t": (int, lists(rng, 3)),
            "s": (bytes, [b"x"]),
        }
        return example_of(stored | ({"w": (float, [0.5])} if rng.random() < 0.9 else {}))

    (folder / "x").write_bytes(tfrecord_of([record() for _ in range(rng.choice([5, 150]))]))
    features = {
        "n": rng.choice([int, np.int16]),
        "v": ap.Feature(np.float32, (2,)),
        "t": ap.Feature(np.int32, (None,)),
        "s": str,
        "w": ap.Feature(float, default=1.0),
    }
    chosen = rng.sample(sorted(features), rng.randint(1, 5))
    return ap.read_tfrecord(folder / "x", features={name: features[name] for name in chosen})


def table(rng, folder):
    lines = [
        f"{n},{n / 2},{n},{n},{n if n != 90 else ''},x{n}" for n in range(rng.choice([5, 150]))
    ]
    (folder / "x.csv").write_text("\n".join(["a,b,c,d,e,f", *lines]))
    return ap.read_csv(folder / "x.csv", types={"b": float, **dict.fromkeys("acde", int)})


def moved(rng, pipe, other):
    """One more stage that only moves elements."""
    size = rng.choice([1, 3, 20, 130, 10**9])
    return rng.choice(
        [
            *[lambda: pipe.shuffle(size, seed=1)] * 4,
            lambda: pipe.shard(3, 1, remainder=rng.choice(["keep", "drop", "pad"])),
            lambda: pipe.take(170),
            lambda: pipe.repeat(2),
            lambda: pipe.enumerate(rng.choice([0, 2**63 - 40])),
            lambda: pipe.prefetch(),
            lambda: pipe.cache(),
            lambda: pipe.window(3, rng.randint(1, 4), 2, drop_remainder=rng.random() < 0.8),
            lambda: ap.zip(pipe, other),
            lambda: ap.concatenate(other.skip(2), pipe),
            lambda: ap.mix([pipe, other], [3, 1], seed=2, stop="all"),
            lambda: ap.range(2).flat_map(lambda _: other),
            lambda: rechunked(pipe, size),
        ]
    )()


def build(seed, source):
    rng = random.Random(seed)
    pipe = source
    for _ in range(rng.randint(0, 4)):
        pipe = moved(rng, pipe, source)
    size = rng.choice([1, 4, 50])
    endings = [
        pipe,
        pipe.batch(size),
        pipe.batch(size),
        pipe.padded_batch(size, pad_value=rng.choice([0, 1]), lengths=True),
        pipe.batch(size).unbatch().shuffle(9, seed=0),
    ]
    return rng.choice(endings)


def trace(pipe, **options):
    """Each output with the position after it, and then the error, if any; and the states."""
    events, states = [], []
    with pipe.iterate(**options) as run:
        try:
            for item in itertools.islice(run, 300):
                states.append(through_json(run.state_dict()))
                events.append((exactly(item), states[-1]["position"]))
        except ap.ElementError as error:
            events.append(str(error))
    return events, states


@pytest.mark.parametrize("seed", seeds(80, 240))
def test_columns_equal_rows(seed, tmp_path, monkeypatch):
    rng = random.Random(f"data {seed}")
    make = [parquet, arrays, parquet, arrays, examples, table, lambda *_: ap.range(99)][seed % 7]
    source = make(rng, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("asyncpipe.plan.planner.plan", plan_for_rows)
        expected, states = trace(build(seed, source), epoch=1)
    assert trace(build(seed, source), epoch=1)[0] == expected
    if len(expected) > 1:
        cut = rng.randrange(len(expected) - 1)
        rest, _ = trace(build(seed, source), state=states[cut])
        assert rest[: len(expected) - cut - 1] == expected[cut + 1 :]


@pytest.mark.parametrize("kind", ["parquet", "arrays", "examples", "csv"])
def test_stages_that_only_move_elements_make_no_rows(kind, tmp_path, monkeypatch):
    numbers, path = np.arange(900), tmp_path / "x"
    if kind == "parquet":
        pq.write_table(pa.table({"x": numbers}), path, row_group_size=200)
        source = ap.read_parquet(path)
    elif kind == "examples":
        path.write_bytes(tfrecord_of([example_of({"x": (int, [x])}) for x in range(900)]))
        source = ap.read_tfrecord(path, features={"x": int})
    elif kind == "csv":
        path.write_text("\n".join(["x", *map(str, numbers)]))
        source = ap.read_csv(path, types={"x": int})
    else:
        source = ap.from_arrays({"x": numbers})
    lanes = ap.from_iterable([source] * 3).interleave(lambda lane: lane, 2, 3).cache()
    pipe = ap.mix([lanes, ap.concatenate(source.shuffle(50, seed=0), source).repeat(2)], seed=0)
    pipe = pipe.prefetch().enumerate().shard(7, 2, remainder="pad").take(400).batch(8)
    for block in fields.Fields, columnar.Values, columnar.Slices:
        monkeypatch.delattr(block, "rows")
    assert [batch["x"].shape for _, batch in pipe.iterate(epoch=0)] == [(8,)] * 50


def test_editing_a_batch_changes_no_later_one(tmp_path):
    pq.write_table(pa.table(dict.fromkeys("abc", np.arange(9))), tmp_path / "x")
    pipe = ap.read_parquet(tmp_path / "x").cache().repeat(3).batch(9)
    for batch in pipe:
        assert batch["a"].tolist() == list(range(9))
        assert batch["a"].base is None  # Or keeping one column would keep them all.
        batch["a"] += 1
