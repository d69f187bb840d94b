"""Local files are read on the decoder's thread, and their rows are made late."""

import datetime
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncpipe as ap
from tests.storage.server import Server

ROWS = 6000
MEMORY = 1 << 20  # So little that most of a file is still unread after the first row.


def save_arrow(table, path, rows=500):
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table, rows)


def save_parquet(table, path):
    pq.write_table(table, path, row_group_size=500, compression=None, use_dictionary=False)


def save_npy(table, path):
    with open(path, "wb") as file:
        np.save(file, table["x"].combine_chunks().flatten().to_numpy().reshape(len(table), -1))


def filled(value):
    values = pa.array(np.full(512 * ROWS, value, np.float64))
    return pa.table({"x": pa.FixedSizeListArray.from_arrays(values, 512)})


def cut_short(save, path):
    os.truncate(path, 100)


def edit(save, path):
    save(filled(2), path)
    os.utime(path, ns=(1, 1))


def replace(save, path):
    edit(save, path.with_name("other"))
    path.with_name("other").replace(path)


def remove(save, path):
    path.unlink()


@pytest.mark.parametrize("change", [cut_short, edit, replace, remove])
@pytest.mark.parametrize(
    ("read", "save"),
    [(ap.read_arrays, save_npy), (ap.read_arrow, save_arrow), (ap.read_parquet, save_parquet)],
)
def test_a_file_that_changes_meanwhile_raises(tmp_path, read, save, change):
    save(filled(1), path := tmp_path / "data")
    with read(path).batch(100).iterate(memory_limit=MEMORY) as run:
        batches = [next(run)]
        change(save, path)
        with pytest.raises(ap.StorageError):
            batches.extend(run)
    assert all((np.asarray(b["x"] if isinstance(b, dict) else b) == 1).all() for b in batches)


@pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="every read goes through the loop")
@pytest.mark.parametrize("cached", [0, 3, 1000])
def test_rows_that_are_kept_stay_right_wherever_the_cache_ends(tmp_path, monkeypatch, cached):
    array = np.arange(ROWS * 256).reshape(ROWS, -1)
    np.save(tmp_path / "a.npy", array)
    calls, preadv = [], os.preadv

    def partly_cached(descriptor, buffers, offset, flags):
        calls.append(offset)
        if len(calls) > cached:
            raise BlockingIOError
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", partly_cached)
    run = ap.read_arrays(tmp_path / "a.npy").iterate(memory_limit=MEMORY)
    kept = [row for number, row in enumerate(run) if number % 1500 == 0]
    assert np.array_equal(kept, array[::1500]) and all(row.flags.writeable for row in kept)
    assert 0 < len(calls) <= cached + 1


def test_large_batches_read_the_same_from_a_disk_and_a_server(tmp_path):
    table = pa.table({"n": np.arange(900_000), "m": np.arange(900_000) / 2})
    save_arrow(table, path := tmp_path / "a.arrow", rows=400_000)
    with Server() as server:
        for name in path, server.put("/a.arrow", path.read_bytes()):
            [batch] = ap.read_arrow(name).batch(len(table))
            assert pa.table(batch) == table


def varied(first, gaps):
    numbers = range(first, first + 40)
    return pa.table(
        {
            "n": [None if gaps and n % 3 else n for n in numbers],
            "text": [f"row {n}" for n in numbers],
            "coded": pa.array([f"kind {n % 3 + first}" for n in numbers]).dictionary_encode(),
            "words": [["a"] * (n % 3) for n in numbers],
            "point": [{"x": n, "name": None if n % 2 else "even"} for n in numbers],
            "day": [datetime.date(2020, 1, 1) + datetime.timedelta(n) for n in numbers],
        }
    )


@pytest.mark.parametrize("gaps", [False, True])
def test_rows_that_wait_in_lanes_are_the_files_rows(tmp_path, gaps):
    tables = [varied(0, False), varied(100, gaps), varied(200, False)]
    files = [tmp_path / f"{number}.arrow" for number in range(3)]
    for table, path in zip(tables, files, strict=True):
        save_arrow(table, path, rows=7)
    rows = [table.to_pylist() for table in tables]
    assert list(ap.read_arrow(files)) == [row for each in rows for row in each]
    woven = ap.list_files(files).interleave(ap.read_arrow, cycle_length=3)
    assert list(woven.map(dict)) == [row for turn in zip(*rows, strict=True) for row in turn]
