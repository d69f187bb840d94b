"""A memory map reaches a worker as a map of the same file."""

import mmap
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import asyncpipe as ap
from asyncpipe.calls.processes import mapped_files
from asyncpipe.calls.processes.maps import mmap_under
from asyncpipe.calls.processes.pickling import Untransferable, dumps, loads

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
TABLE = np.arange(64 * 4096, dtype="i4").reshape(64, 4096)
VIEWS = {
    "whole": lambda x: x,
    "row": lambda x: x[3, :5],
    "reversed": lambda x: x[::-2, 100:7:-3].T,
    "stripped": lambda x: np.asarray(x)[5:],
    "retyped": lambda x: x[9].view("u1"),
    "windows": lambda x: sliding_window_view(x[2], 3),
    "buffer": lambda x: np.frombuffer(memoryview(x[7]), "i4"),
}


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "table.npy", TABLE)
    return tmp_path / "table.npy"


def on_worker(fn, elements=(0,), executor="process"):
    return list(ap.from_iterable(list(elements)).map(fn, executor=executor, concurrency=1))


def replace(path):
    np.save(path.with_name("new.npy"), -TABLE)
    os.replace(path.with_name("new.npy"), path)


@pytest.mark.parametrize("has_proc", [True, False])
@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("name", VIEWS)
def test_every_view_is_sent_as_its_place_in_the_file(path, monkeypatch, name, mode, has_proc):
    if not has_proc:
        monkeypatch.setattr(mapped_files, "_MAPS", str(path.with_name("absent")))
    view = VIEWS[name](np.load(path, mmap_mode=mode))
    data = dumps(view)
    arrived = loads(data)
    assert (type(arrived), arrived.shape) == (type(view), view.shape)
    np.testing.assert_array_equal(arrived, view)
    if has_proc or name != "buffer":
        assert len(data) < 2000
        assert (arrived.strides, arrived.flags.writeable) == (view.strides, view.flags.writeable)
        np.load(path, mmap_mode="r+")[:] += 1
        np.testing.assert_array_equal(arrived, view)


def test_writes_arrive_from_functions_elements_and_results(path):
    table = np.memmap(path, "i4", "r+", offset=128 + 4 * 4096 * 5, shape=(8, 4096))

    def fill(row):
        row[0] = table[7, 1] = -1
        row.flush()
        return np.asarray(row), (row.mode, row.offset, str(row.filename), type(row[1:]))

    for row, facts in on_worker(fill, table[:3]):
        assert facts == ("r+", table.offset, str(path), np.memmap)
        row[2] = -2
    expected = TABLE.copy()
    expected[5:8, 0], expected[12, 1], expected[5:8, 2] = -1, -1, -2
    np.testing.assert_array_equal(np.load(path), expected)


def test_large_results_share_one_map_and_small_ones_hold_none(path):
    results = on_worker(lambda n: np.load(path, mmap_mode="r")[:n], [1, 60, 61])
    small, large, other = map(mmap_under, results)
    assert small is None and large is other is not None
    np.testing.assert_array_equal(results[2], TABLE[:61])


@linux
def test_a_copy_on_write_map_keeps_its_edits_and_spares_its_file(path):
    table = np.load(path, mmap_mode="c")
    assert table.sum() and len(dumps(table)) < 2000
    table[5, 5] = -5

    def edit(row):
        row[0] = -1
        return int(table[5, 5]), int(row[5])

    assert on_worker(edit, table[[5]]) + on_worker(edit, [table[5], table[9]]) == [
        (-5, -5),
        (-5, -5),
        (-5, TABLE[9, 5]),
    ]
    np.testing.assert_array_equal(np.load(path), TABLE)


@linux
@pytest.mark.parametrize("change", [os.unlink, replace, lambda path: path.rename(f"{path}2")])
def test_the_map_is_followed_and_not_its_name(path, change):
    table = np.load(path, mmap_mode="r+")
    dumps(table)
    change(path)

    def negate(row):
        row[1] *= -1
        table[9, 0] = -9
        return row

    [row] = on_worker(negate, [table[2]])
    row[2] = 0
    assert (table[2, 1], table[2, 2], table[9, 0]) == (-TABLE[2, 1], 0, -9)


def test_a_file_replaced_on_the_way_is_never_read(path):
    table = np.load(path, mmap_mode="r")
    data = dumps(table)
    replace(path)
    with pytest.raises(Untransferable, match=r"table\.npy: it has been replaced"):
        loads(data)


def test_a_result_in_a_file_that_the_worker_has_deleted():
    def scratch(n):
        with tempfile.TemporaryFile() as file:
            result = np.memmap(file, "u1", "w+", shape=100_000)
        result[:] = n
        return result

    assert [int(result.sum()) for result in on_worker(scratch, [1, 2])] == [100_000, 200_000]


@linux
def test_a_plain_mmap(path):
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 16, offset=mmap.PAGESIZE) as memory:
        memory.seek(3)
        assert on_worker(lambda _: memory.write(b"abc")) == [3]
        assert memory[3:6] == b"abc"
    with mmap.mmap(-1, 16) as nameless, pytest.raises(ap.WorkerError, match="has no file"):
        on_worker(lambda _: nameless[0])


@linux
def test_a_tensor_that_the_function_holds(path):
    torch = pytest.importorskip("torch")
    rows, other = torch.from_numpy(np.load(path, mmap_mode="r+"))[60:, ::2], torch.ones(9)
    assert on_worker(lambda n: int(rows[n].fill_(-1).sum() + other.sum()), [3]) == [9 - 2048]
    assert np.load(path)[63, :2].tolist() == [-1, TABLE[63, 1]]


def move_to_another_machine():
    import asyncpipe.calls.foreign

    mapped_files.this_machine = asyncpipe.calls.foreign.this_machine = lambda: "elsewhere"


def test_a_worker_on_another_machine(path):
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, move_to_another_machine) as far:
        shared = np.load(path, mmap_mode="r")
        assert on_worker(lambda _: mmap_under(shared) is not None, executor=far) == [True]
        [result] = on_worker(lambda _: shared, executor=far)
        assert mmap_under(result) is None
        table = np.load(path, mmap_mode="r+")
        assert on_worker(lambda row: int(row[1] + table[1, 0]), table[:2], far) == [4097, 8193]
        with pytest.raises(ValueError, match="read-only") as caught:
            on_worker(lambda _: table.fill(0), executor=far)
        assert "could not map the file" in "".join(caught.value.__notes__)


def test_writes_to_a_masked_array_reach_its_file(tmp_path):
    table = np.memmap(tmp_path / "table", np.int64, "w+", shape=4)
    masked = np.ma.MaskedArray(table, [False, False, False, True], fill_value=-1)

    def write(index):
        masked[index] = index + 1
        return masked.filled()[3]

    assert list(ap.range(3).map(write, executor="process")) == [-1, -1, -1]
    assert table.tolist() == [1, 2, 3, 0]
