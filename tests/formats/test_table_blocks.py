"""`index=` for Parquet, Arrow and arrays."""

import random
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncpipe as ap
from asyncpipe.core.errors import FormatError
from asyncpipe.index import layout
from tests.formats.support import comparable
from tests.formats.tables import arrow_of, check_resumes, npy_of, parquet_of
from tests.formats.test_parquet import MIXED
from tests.storage.server import Act, Server


def table_of(start, stop):
    numbers = range(start, stop)
    return pa.table(
        {
            "n": numbers,
            "text": [f"text {n}" * (n % 5) for n in numbers],
            "tokens": [[n] * (n % 3) for n in numbers],
            "kind": pa.array([f"k{n % 4}" for n in numbers]).dictionary_encode(),
        }
    )


def rows_of(start, stop, order="C"):
    return np.arange(start, stop)[:, None].repeat(8, 1).copy(order)


# For each: the reader, and the content of a file with rows from a to b in groups of some size.
FORMATS = {
    "parquet": (ap.read_parquet, lambda a, b, n: parquet_of(table_of(a, b), row_group_size=n)),
    "file": (ap.read_arrow, lambda a, b, n: arrow_of(table_of(a, b), "file", n, compression="lz4")),
    "stream": (ap.read_arrow, lambda a, b, n: arrow_of(table_of(a, b), "stream", n)),
    "npy": (ap.read_arrays, lambda a, b, n: npy_of(rows_of(a, b))),
    "fortran": (ap.read_arrays, lambda a, b, n: npy_of(rows_of(a, b, "F"))),
    "raw": (partial(ap.read_arrays, dtype="i8", length=8), lambda a, b, n: rows_of(a, b).tobytes()),
}


def number(row):
    return row["n"] if isinstance(row, dict) else int(row[0])


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(layout, "_SMALLEST_BLOCK", 600)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.slow), 1, 2])
def test_an_index_gives_the_same_rows_and_ranks_get_each_once(write, small_blocks, name, seed):
    (read, content), rng = FORMATS[name], random.Random(seed)
    edges = [0, *sorted(rng.choices(range(1, 120), k=3)), 120, 120]
    groups = [1, 7, 1000][seed]
    files = [write(content(*edges[i : i + 2], groups), str(i)) for i in range(5)]
    plain, indexed = comparable(list(read(files))), read(files, index=True)
    assert (len(indexed), comparable(list(indexed))) == (120, plain)
    assert comparable(list(indexed.skip(skip := rng.randrange(120)))) == plain[skip:]
    shuffled = indexed.shuffle(seed=seed, window_bytes=4000, reshuffle=False)
    rows = [row for rank in range(3) for row in shuffled.shard(3, rank)]
    assert comparable(sorted(rows, key=number)) == plain != comparable(rows)
    check_resumes(shuffled.shard(3, 1), every=13)


@pytest.mark.parametrize("name", ["parquet", "file", "stream"])
def test_batches_of_every_type_are_those_without_an_index(write, name):
    saved = parquet_of(MIXED) if name == "parquet" else arrow_of(MIXED, name)
    read, path = FORMATS[name][0], write(saved)
    assert list(read(path, index=True)) == MIXED.to_pylist()
    read = partial(read, path, columns=["n", "text", "flag", "pair", "point", "a.b", "day"])
    assert comparable(list(read(index=True).batch(4))) == comparable(list(read().batch(4)))


def test_column_batches_and_partitions(tmp_path, small_blocks):
    pq.write_to_dataset(table_of(0, 200), tmp_path, partition_cols=["kind"], row_group_size=23)
    plain = comparable(list(ap.read_parquet(tmp_path, batch_size=5)))
    indexed = ap.read_parquet(tmp_path, batch_size=5, index=True)
    assert (len(indexed), comparable(list(indexed))) == (len(plain), plain)
    assert comparable(list(indexed.skip(3))) == plain[3:]


def test_a_stream_whose_dictionaries_are_replaced(write, small_blocks):
    columns = [pa.array([f"{n}a", f"{n}b"] * 10).dictionary_encode() for n in range(12)]
    path = write(arrow_of([pa.record_batch({"c": column}) for column in columns], "stream"))
    pipe = ap.read_arrow(path, index=True).enumerate().shuffle(seed=0, window_bytes=4000)
    assert [row for _, row in sorted(pipe)] == list(ap.read_arrow(path))


def heavy(name, rows=1500):
    rng = np.random.default_rng(0)
    if name == "npy":
        return npy_of(rng.integers(1 << 62, size=(rows, 500)))
    table = {"n": range(rows), "blob": [rng.bytes(4000) for _ in range(rows)]}
    if name == "parquet":
        return parquet_of(table, row_group_size=50, write_statistics=False)
    return arrow_of(table, name, 50)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["parquet", "file", "stream", "npy"])
def test_what_crosses_the_network(name):
    with Server() as server:
        url = server.put(f"/{name}", data := heavy(name))
        pipe = FORMATS[name][0](url, index=True)
        assert len(pipe) == 1500
        assert name == "stream" or server.sent < 60_000
        server.requests.clear()
        shuffled = pipe.shuffle(seed=0, reshuffle=False, window_bytes=2 << 20)
        assert sum(1 for rank in range(2) for _ in shuffled.shard(2, rank)) == 1500
        assert server.sent < 1.08 * len(data)
        server.always = lambda asked: Act(status=403 if 2e6 < asked.start < 3e6 else None)
        with pytest.raises(ap.StorageError, match="403"):
            list(pipe)


def test_a_server_without_ranges():
    with Server() as server:
        server.always = Act(ranges=False)
        url = server.put("/a", parquet_of(table_of(0, 50), row_group_size=10))
        rows = ap.read_parquet(url, index=True).shuffle(seed=0)
        assert sorted(map(number, rows)) == list(range(50))


@pytest.mark.slow
def test_a_row_group_far_larger_than_the_window_is_read_once_and_never_held():
    rng = np.random.default_rng(0)
    table = {"n": range(8000), "blob": [rng.bytes(4000) for _ in range(8000)]}
    with Server() as server:
        url = server.put("/a", data := parquet_of(table, write_batch_size=32))
        pipe = ap.read_parquet(url, index=True).shuffle(seed=0, window_bytes=4 << 20)
        with pipe.iterate(memory_limit=8 << 20) as run:
            numbers = [next(run)["n"]]
            assert server.sent < 0.7 * len(data)
            numbers += map(number, run)
        assert server.sent < 1.05 * len(data)
    assert sorted(numbers) == list(range(8000)) != numbers


@pytest.mark.parametrize("name", ["parquet", "file", "stream"])
def test_damage_shifts_no_position(write, small_blocks, name):
    table = {"text": ["BAD" if n == 45 else "x" * 5000 if n == 70 else str(n) for n in range(99)]}
    if name == "parquet":
        data = parquet_of(table, row_group_size=20, compression="none")
    else:
        data = arrow_of(table, name, 20)
    read = partial(FORMATS[name][0], write(data.replace(b"BAD", b"\xff\xfe\xfd")), index=True)
    with pytest.raises(FormatError, match="UTF8"):
        list(read())
    pipe = read(on_error="skip", max_record_size=1000).enumerate().shuffle(seed=0)
    kept = [n for n in range(99) if not 40 <= n < 60 and n != 70]
    assert sorted(pipe) == [(n, {"text": str(n)}) for n in kept]


@pytest.mark.parametrize("name", ["parquet", "file", "stream", "npy"])
def test_a_cut_file(write, name):
    read, content = FORMATS[name]
    files = [write(content(0, 10, 5)[:-21], "cut"), write(content(10, 12, 5), "whole")]
    with pytest.raises(FormatError, match="cut short"):
        list(read(files, index=True))
    rows = list(map(number, read(files, index=True, on_error="skip")))
    assert rows == [*range(5 if name == "stream" else 0), 10, 11]


@pytest.mark.parametrize(
    "options", [{}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}]
)
def test_a_text_that_is_stored_once_is_held_once(write, options):
    path = write(parquet_of({"text": ["a" * 10_000] * 2000}, **options))
    rows = list(ap.read_parquet(path, index=True).shuffle(seed=0))
    assert len({id(row["text"]) for row in rows}) < 10


def test_editing_a_row_changes_no_later_one(write):
    for row in ap.read_arrays(write(npy_of(np.zeros((3, 2)))), index=True).sample([1, 1, 1], 50):
        assert not row.any()
        row += 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["parquet", "stream", "npy"])
def test_in_worker_processes(write, small_blocks, name):
    read, content = FORMATS[name]
    files = [write(content(0, 70, 20), "a"), write(content(70, 99, 20), "b")]
    pipe = read(files, index=True).shuffle(seed=0, reshuffle=False).map(number).batch(8)
    moved = pipe.prefetch(executor="process", concurrency=2)
    assert comparable(list(moved)) == comparable(list(pipe))
