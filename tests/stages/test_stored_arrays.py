"""`from_arrays` over HDF5 and Zarr."""

import asyncio
import io
import threading

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.sources import stored_arrays
from asyncpipe.sources.arrays import _InOrder
from tests.formats.support import comparable
from tests.support import assert_resumes_everywhere

X = np.arange(600, dtype=np.float32).reshape(100, 2, 3)


@pytest.fixture
def h5py():
    return pytest.importorskip("h5py")


@pytest.fixture(params=["contiguous", "chunked", "zarr"])
def stored(request, tmp_path, monkeypatch):
    """`X` in a file, treated as a large array is."""
    for name, size in {"_SMALL": 0, "_READ_BYTES": 500, "_LARGEST_GAP": 50}.items():
        monkeypatch.setattr(stored_arrays, name, size)
    if request.param == "zarr":
        zarr = pytest.importorskip("zarr")
        array = zarr.open(
            str(tmp_path / "x"), mode="w", shape=X.shape, chunks=(32, 2, 3), dtype="f4"
        )
        array[:] = X
        yield array
    else:
        with pytest.importorskip("h5py").File(tmp_path / "x.h5", "w") as file:
            options = {"chunks": (7, 1, 3), "compression": "gzip"} if "k" in request.param else {}
            yield file.create_dataset("x", data=X, **options)


CHAINS = [
    lambda pipe: pipe,
    lambda pipe: pipe.shuffle(seed=0).batch(16),
    lambda pipe: pipe.shuffle(seed=0, reshuffle=False).shard(7, 6, remainder="pad").repeat(2),
    lambda pipe: pipe.skip(5).shuffle(10, seed=0).batch(16),
]


def test_the_output_is_that_of_the_same_array_in_memory(stored):
    labels = [f"n{n}" for n in range(100)]
    for chain in CHAINS:
        got, expected = (list(chain(ap.from_arrays({"x": x, "y": labels}))) for x in (stored, X))
        assert comparable(got) == comparable(expected)
    assert_resumes_everywhere(lambda: ap.from_arrays(stored).shuffle(seed=0).take(4).map(np.sum))


def test_rows_are_read_when_wanted_and_off_the_loop(stored, monkeypatch):
    reads, read = [], type(stored).__getitem__

    def spy(array, part):
        reads.append((len(rows := read(array, part)), threading.current_thread().name))
        return rows

    monkeypatch.setattr(type(stored), "__getitem__", spy)
    pipe = ap.from_arrays(stored).skip(90)
    assert not any(count for count, _ in reads)
    reads.clear()
    assert len(list(pipe)) == sum(count for count, _ in reads) == 10
    assert {thread for _, thread in reads} == {"asyncpipe-worker"}


def test_a_disk_cache_sees_a_change(stored, tmp_path):
    def total():
        return sum(ap.from_arrays(stored).map(np.sum).cache(tmp_path / "cache"))

    assert total() == X.sum()
    stored[0] = X[0] + 1
    assert total() == X.sum() + 6


@pytest.mark.slow
def test_worker_processes_open_the_file_themselves(stored):
    def batches(x):
        return ap.from_arrays(x).shuffle(seed=0).batch(8)

    got = list(batches(stored).prefetch(executor="process", concurrency=2))
    assert comparable(got) == comparable(list(batches(X)))


def test_a_whole_file_that_has_been_closed(h5py, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["n"], file["text"] = [1, 2, 3], ["a", "bb", "c"]
        pipe = ap.from_arrays(file)
    rows = sorted((row["n"], row["text"]) for row in pipe.shuffle(seed=0))
    assert rows == [(1, b"a"), (2, b"bb"), (3, b"c")]
    with h5py.File(tmp_path / "a.h5", "w") as file:  # It fails if the run has left it open.
        file["n"], file["text"] = [1], ["a"]
    with pytest.raises(ap.StorageError, match="has changed its shape"):
        list(pipe)


def test_a_small_file_that_has_no_path(h5py):
    with h5py.File(io.BytesIO(), "w") as file:
        pipe = ap.from_arrays(file.create_dataset("n", data=[1, 2]))
    assert list(pipe) == [1, 2]


def test_a_zarr_group(tmp_path):
    zarr = pytest.importorskip("zarr")
    zarr.save_group(str(tmp_path / "g"), a=np.arange(2), b=np.ones(2))
    assert list(ap.from_arrays(zarr.open(str(tmp_path / "g")))) == [
        {"a": n, "b": 1} for n in (0, 1)
    ]


def test_reading_ahead_changes_no_row_and_reports_a_fault_only_where_it_is_reached():
    def read(indices):
        if 95 in indices:
            raise OSError("a bad chunk")
        return indices.tolist()

    async def main():
        in_order = _InOrder(read, 100)
        for rows in [0, 10], [10, 20], [20, 25], [25, 60], [3, 5], [70, 80], [80, 90], [90, 94]:
            got = []
            while len(got) < len(range(*rows)):
                got += await in_order.take(np.arange(*rows)[len(got) :])
            assert got == list(range(*rows))
        with pytest.raises(OSError, match="a bad chunk"):
            await in_order.take(np.arange(94, 98))
        await in_order.close()

    asyncio.run(main())
