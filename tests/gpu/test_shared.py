"""Arrays from worker processes go to the device from the shared memory in which they arrive."""

import ctypes
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.calls.processes import arena, pool
from asyncpipe.cuda import shared
from asyncpipe.cuda.consumer import Consumer, Target
from tests.gpu.test_prefetch import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")

WIDTH = 50_001  # Rows of it do not fill their pages, and so do not touch.


@pytest.fixture(autouse=True)
def workers_of_its_own(monkeypatch):
    """A worker's memory stays registered with the CuPy that first read it."""
    monkeypatch.setattr(pool, "_pool", fresh := pool._Pool())
    monkeypatch.setattr(shared, "WINDOW", 1 << 20)  # So that many rows lie across two.
    yield
    fresh.close()


def from_workers(count, make):
    return ap.range(count).map(make, executor="process", concurrency=2)


@pytest.mark.parametrize("width", [WIDTH, 1 << 16])
def test_rows_are_gathered_by_the_copy_and_never_overwritten_before_it(gpu, width):
    pipe = from_workers(203, lambda i: {"x": np.arange(i, i + width, dtype="i4"), "label": i})
    for _ in range(2):
        copies = []
        for batch in pipe.batch(8).prefetch(device="cuda"):
            gpu.keep_busy()
            copies.append((batch["x"].copy(), batch["label"]))
        rows, labels = (np.concatenate([a.get() for a in c]) for c in zip(*copies, strict=True))
        assert labels.tolist() == list(range(203))
        assert np.array_equal(rows, labels[:, None] + np.arange(width))
    if not gpu.real:
        assert gpu.cupy.record.gathered == 2 * rows.nbytes and not gpu.cupy.record.pinned_ever


def test_a_batch_that_a_worker_made_is_copied_from_where_it_lies(gpu):
    pipe = from_workers(9, lambda i: np.full((20, WIDTH), i, np.int16)).prefetch(device="cuda")
    assert [np.unique(batch.get()).tolist() for batch in pipe] == [[i] for i in range(9)]
    assert gpu.real or gpu.cupy.record.gathered == 9 * 20 * WIDTH * 2


@pytest.mark.parametrize("chained", [False, True])
def test_batches_from_a_process_prefetch_are_copied_from_where_they_were_made(gpu, chained):
    batches = ap.range(24).map(lambda i: np.full(WIDTH, i, np.int16)).batch(4)
    if chained:
        pipe = batches.prefetch(executor="process", concurrency=2).prefetch(device="cuda")
    else:
        pipe = batches.prefetch(executor="process", device="cuda")
    assert np.concatenate([batch.get()[:, -1] for batch in pipe]).tolist() == list(range(24))
    if not gpu.real:
        assert gpu.cupy.record.gathered == 24 * WIDTH * 2 and not gpu.cupy.record.pinned_ever


def test_a_device_stage_cannot_move_to_a_worker(gpu):
    with pytest.raises(ValueError, match="GPU arrays cannot cross"):
        ap.range(4).prefetch(device="cuda").prefetch(executor="process")


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[::-1],
        lambda x: x[3:],
        lambda x: x.view(">i4"),
        lambda x: x.view("f4") if x[0] % 3 else x,
        lambda x: x.copy() if x[0] % 7 == 3 else x,
    ],
    ids=["reversed", "sliced", "swapped", "mixed types", "partly copied"],
)
def test_rows_that_a_later_map_changed_come_out_as_on_the_cpu(gpu, change):
    pipe = from_workers(20, lambda i: np.arange(i, i + WIDTH, dtype="i4")).map(change).batch(4)
    for ours, theirs in zip(pipe.prefetch(device="cuda"), pipe, strict=True):
        assert np.array_equal(ours.get(), theirs)


def test_memory_that_cannot_be_registered_is_staged(simulation):
    def refuse(*_):
        raise RuntimeError("cudaErrorNotSupported")

    simulation.cupy.cuda.runtime.hostRegister = refuse
    pipe = from_workers(8, lambda i: np.full(WIDTH, i)).batch(4).prefetch(device="cuda")
    assert [batch.get()[:, -1].tolist() for batch in pipe] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert [pinned for _, pinned in simulation.cupy.record.copies] == [True, True]


def lent(size):
    descriptor, memory = arena.create()
    os.close(descriptor)
    return SimpleNamespace(array=arena.Inbox(memory, 1).keep(len(memory) // 2, size))


def test_a_tensor_in_shared_memory_is_found_there():
    torch = pytest.importorskip("torch")
    held = lent(1 << 20)
    memory, offset = arena.locate(torch.from_numpy(held.array)[8:].numpy())
    assert offset == len(memory) // 2 + 8
    assert arena.locate(torch.zeros(8).numpy()) is None


def test_windows_are_second_mappings_that_go_with_their_arena(simulation):
    held, registered = lent(3 << 19), simulation.cupy.record.registered
    (first, size), _ = shared.registered(Consumer(Target(0, "cupy")), [held.array])
    held.array[:] = 7
    assert first != held.array.ctypes.data and ctypes.string_at(first, size) == b"\7" * size
    assert len(registered) == 2
    del held
    assert eventually(lambda: not registered)


@pytest.mark.gpu
def test_the_driver_registers_a_window_and_takes_the_arrays_for_ordinary_memory(hardware, driver):
    held, runtime = lent(1 << 20), hardware.cupy.cuda.runtime
    ((address, _),) = shared.registered(Consumer(Target(0, "cupy")), [held.array])
    assert runtime.pointerGetAttributes(address).type == runtime.memoryTypeHost
    assert runtime.pointerGetAttributes(held.array.ctypes.data).type != runtime.memoryTypeHost
