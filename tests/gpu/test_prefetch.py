import asyncio
import dataclasses
import functools
import gc
import sys
import threading
import time
from collections import namedtuple
from contextlib import nullcontext

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.core.errors import ArgumentError, DeviceError, MissingExtra
from asyncpipe.cuda import idle
from tests.gpu import simulated

WIDTH = 1 << 15  # Two rows of it are large enough to be pinned.
Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Sample:
    values: np.ndarray
    name: str


def on_a_loop(test):
    """For an async test, since these run without pytest-asyncio too."""
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def numbered(count, **options):
    """Batch i has the value i all over, at the top and in a nested leaf."""

    def row(index):
        values = np.full(WIDTH, index // 2, np.int32)
        return {"top": values, "nested": (Pair(values, "text"),)}

    return ap.range(2 * count).map(row).batch(2).prefetch(2, **{"device": "cuda"} | options)


def corrupted(gpu, batches, copy=lambda array: array.copy(), get=lambda array: array.get()):
    """Read each batch behind a long kernel, drop it at once, and compare only at the end."""
    copies = []
    for batch in batches:
        gpu.keep_busy()
        copies.append((copy(batch["top"]), copy(batch["nested"][0].left)))
        del batch
    assert len(copies) == 40
    return [i for i, pair in enumerate(copies) if not all((get(a) == i).all() for a in pair)]


@pytest.mark.parametrize("side_stream", [False, True])
def test_no_batch_is_overwritten_under_a_queued_kernel(gpu, side_stream):
    with gpu.cupy.cuda.Stream(non_blocking=True) if side_stream else nullcontext():
        assert corrupted(gpu, numbered(40)) == []


def test_without_the_wait_for_the_consumer_batches_are_overwritten(gpu, monkeypatch):
    monkeypatch.setattr(gpu.cupy.cuda.Stream, "wait_event", lambda stream, event: None)
    assert corrupted(gpu, numbered(40))


def test_without_the_wait_for_the_copy_host_buffers_are_reused_too_soon(gpu, monkeypatch):
    cuda = gpu.cupy.cuda
    monkeypatch.setattr(cuda.Event, "synchronize", lambda event: None)
    batches = [(gpu.keep_busy(), batch)[1] for batch in numbered(200)]
    cuda.runtime.deviceSynchronize()
    assert any((batch["top"].get() != i).any() for i, batch in enumerate(batches))


@pytest.mark.gpu
@pytest.mark.parametrize("side_stream", [False, True])
def test_no_tensor_is_overwritten_under_a_queued_kernel(hardware, side_stream):
    torch = hardware.with_torch()
    hardware.keep_busy = lambda: torch.cuda._sleep(20_000_000)
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        batches = numbered(40, framework="torch")
        assert corrupted(hardware, batches, torch.clone, torch.Tensor.cpu) == []


@on_a_loop
async def test_the_same_holds_under_async_for(gpu):
    copies = []
    with gpu.cupy.cuda.Stream(non_blocking=True):
        async for batch in numbered(20):
            gpu.keep_busy()
            copies.append(batch["top"].copy())
        assert [set(copy.get().flat) for copy in copies] == [{i} for i in range(20)]


@pytest.mark.parametrize("executor", [None, "thread", "loop", "async"])
def test_a_later_map_works_on_the_consumers_stream(gpu, executor):
    cuda = gpu.cupy.cuda

    def read(batch):
        gpu.keep_busy()
        return cuda.get_current_stream().ptr, batch["top"].copy()

    async def read_later(batch):
        await asyncio.sleep(0)
        return read(batch)

    pipe = numbered(20)
    pipe = pipe.map(read_later) if executor == "async" else pipe.map(read, executor=executor)
    with cuda.Stream(non_blocking=True) as stream:
        seen = [(ptr, set(copy.get().flat)) for ptr, copy in list(pipe)]
    assert seen == [(stream.ptr, {i}) for i in range(20)]


@on_a_loop
async def test_a_stream_chosen_with_use_survives_a_map_on_the_loop(gpu):
    cuda = gpu.cupy.cuda
    stream = cuda.Stream().use()
    try:
        await numbered(3).map(len, executor="loop").collect()
        assert cuda.get_current_stream() is stream
    finally:
        cuda.Stream.null.use()


@pytest.mark.parametrize("named", [False, True])
def test_the_consumers_device_or_the_named_one_is_used(gpu, named):
    cuda = gpu.cupy.cuda
    if cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    pipe = numbered(4, device="cuda:1" if named else "cuda")
    pipe = pipe.map(lambda batch: (batch["top"].device.id, cuda.runtime.getDevice()))
    with cuda.Device(0 if named else 1):
        assert list(pipe) == [(1, 1)] * 4
        assert cuda.runtime.getDevice() == (0 if named else 1)


def test_no_worker_touches_another_ranks_device(simulation):
    simulation.cupy.cuda.runtime.setDevice(1)
    assert len(list(numbered(4).map(len))) == 4
    assert simulation.cupy.record.devices_used == {1}


def test_arrays_move_wherever_they_are_nested_and_the_rest_passes(gpu):
    values = np.arange(6.0).reshape(2, 3)
    others = [np.array(["a"]), np.array([None]), np.ma.array([1], mask=[1]), b"x", 3, None, ["a"]]
    arrays = [values.T, values.astype(">i2"), values > 2, np.array(5), values[:0], values * 1j]
    element = {"ragged": arrays, "pair": Pair(Sample(values, "n"), [{"a": values}]), "rest": others}
    (moved,) = ap.from_iterable([element]).prefetch(device="cuda")
    for ours, theirs in zip(moved["ragged"], arrays, strict=True):
        assert ours.dtype == theirs.dtype.newbyteorder("=") and np.array_equal(ours.get(), theirs)
    assert (
        np.array_equal(moved["pair"].left.values.get(), values) and moved["pair"].left.name == "n"
    )
    assert np.array_equal(moved["pair"].right[0]["a"].get(), values)
    assert all(ours is theirs for ours, theirs in zip(moved["rest"], others, strict=True))
    assert element["pair"].left.values is values


def test_shapes_may_change_from_batch_to_batch(gpu):
    lengths = np.random.default_rng(0).integers(1, 60_000, 60).tolist()
    pipe = ap.from_iterable(lengths).map(np.arange).padded_batch(3)
    moved = list(pipe.prefetch(device="cuda"))
    assert all(np.array_equal(a.get(), b) for a, b in zip(moved, pipe, strict=True))


def test_a_batch_is_stacked_straight_into_a_few_pinned_buffers(simulation, monkeypatch):
    staged, record = [], simulation.cupy.record
    monkeypatch.setattr(np, "array_split", lambda *args: staged.append(args))
    rows = np.zeros((400, 32 * WIDTH), np.int32)
    for pipe in ap.from_arrays(rows).shuffle(seed=0), ap.from_iterable(list(rows)):
        record.copies.clear(), record.pinned_ever.clear()
        assert sum(1 for _ in pipe.batch(4).prefetch(2, device="cuda")) == 100
        assert record.copies == [(rows[:4].nbytes, True)] * 100 and not staged
        assert len(record.pinned_ever) < 50


def test_other_large_arrays_are_staged_and_a_small_memory_limit_only_unpins(simulation):
    pipe = ap.range(5).map(lambda i: np.full(1 << 18, i)).prefetch(device="cuda")
    for limit, pinned in (None, True), (1 << 20, False):
        simulation.cupy.record.copies.clear()
        assert [set(a.get()) for a in pipe.iterate(memory_limit=limit)] == [{i} for i in range(5)]
        assert simulation.cupy.record.copies == [(1 << 21, pinned)] * 5


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.01)
    return condition()


@pytest.mark.parametrize("ending", ["end", "break", "error"])
def test_no_buffer_outlives_the_run_for_long(simulation, monkeypatch, ending):
    monkeypatch.setattr(idle, "IDLE_SECONDS", 0.05)
    record = simulation.cupy.record
    pipe = numbered(20).enumerate().map(lambda pair: 1 / (ending != "error" or pair[0] < 5))
    with pytest.raises(ZeroDivisionError) if ending == "error" else nullcontext():
        for _ in pipe:
            if ending == "break":
                break
    assert record.pinned_ever and eventually(lambda: not record.pinned and not record.blocks)


def test_later_passes_use_the_pinned_buffers_of_the_first(simulation):
    record = simulation.cupy.record
    for _ in range(10):
        assert len(list(numbered(1))) == 1
    assert len(record.pinned_ever) <= 4 and len(record.pinned) == len(record.pinned_ever)
    list(numbered(1).iterate(memory_limit=1 << 10))
    assert eventually(lambda: not record.pinned)


def test_two_runs_at_once_do_not_share_buffers(gpu):
    list(numbered(8))
    for i, batches in enumerate(zip(numbered(30), numbered(30), strict=True)):
        assert all((batch["top"].get() == i).all() for batch in batches)


def test_large_batches_are_stacked_in_parts_to_the_same_values(gpu):
    rows = [np.arange(i, i + 300_000, dtype=np.int32 if i % 5 else np.int64) for i in range(23)]
    pipe = ap.from_iterable(rows).batch(13)
    for ours, theirs in zip(pipe.prefetch(device="cuda"), pipe, strict=True):
        assert ours.dtype == theirs.dtype and np.array_equal(ours.get(), theirs)


def test_a_stalled_consumer_bounds_the_batches_on_the_device(simulation):
    with numbered(200).iterate() as run:
        next(run)
        threading.Event().wait(0.2)
        assert len(simulation.cupy.record.copies) <= 2 * 10


def test_a_checkpoint_moves_between_devices(gpu):
    def pipe(**options):
        return ap.range(40).shuffle(8, seed=1).batch(4).prefetch(**options)

    with pipe(device="cuda").iterate() as on_gpu, pipe().iterate() as on_cpu:
        for _ in range(3):
            next(on_gpu), next(on_cpu)
        state = on_gpu.state_dict()
        assert state == on_cpu.state_dict()
        rest = [batch.tolist() for batch in on_cpu]
    assert [batch.get().tolist() for batch in pipe(device="auto").iterate(state=state)] == rest
    assert len(pipe(device="cuda")) == 10


@on_a_loop
async def test_a_service_runs_its_model_on_the_device(gpu):
    pipe = ap.requests().batch(4).prefetch(device="cuda").map(lambda x: x.copy().get() * 2)
    async with pipe.unbatch().serve() as service:
        assert await asyncio.gather(*map(service, range(20))) == list(range(0, 40, 2))


def test_tensors_arrive_on_the_stream_that_torch_has(gpu):
    torch = gpu.with_torch()
    halves = torch.arange(4, dtype=torch.bfloat16)
    element = np.arange(3), torch.eye(2, requires_grad=True), halves

    def streams(moved):
        return (
            moved,
            torch.cuda.current_stream().cuda_stream,
            gpu.cupy.cuda.get_current_stream().ptr,
        )

    pipe = ap.from_iterable([element]).prefetch(device="cuda", framework="torch").map(streams)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        ((moved, in_torch, in_cupy),) = pipe
    assert in_torch == in_cupy == stream.cuda_stream
    assert [tensor.tolist() for tensor in moved] == [part.tolist() for part in element]
    assert moved[2].dtype == torch.bfloat16 and moved[0].is_cuda == gpu.real


def test_torch_follows_cupys_stream_in_a_later_map(gpu):
    torch = gpu.with_torch()
    with gpu.cupy.cuda.Stream() as stream:
        assert list(numbered(1).map(lambda _: torch.cuda.current_stream().cuda_stream)) == [
            stream.ptr
        ]


def test_arrays_on_the_device_are_not_copied_again(simulation):
    simulation.with_torch()
    (batch,) = numbered(1).prefetch(device="cuda", framework="torch")
    assert batch["top"].sum() == 0 and len(simulation.cupy.record.copies) == 2
    with pytest.raises(DeviceError, match="on cuda:0 already"):
        list(numbered(1).prefetch(device="cuda:1"))


def test_what_cannot_work_is_refused(simulation):
    with pytest.raises(ArgumentError, match="another process"):
        numbered(1).map(len, executor="process")
    with pytest.raises(DeviceError, match="no cuda:2 among 2"):
        list(numbered(1, device="cuda:2"))
    with pytest.raises(ArgumentError, match="lane"):
        list(ap.range(2).interleave(lambda _: numbered(1)))
    with simulation.cupy.cuda.Stream(ptr=2), pytest.raises(DeviceError, match="per-thread"):
        list(numbered(1))
    for options in {"device": "gpu"}, {"device": 0}, {"device": "cuda:x"}, {"framework": "jax"}:
        with pytest.raises(ArgumentError, match="must be"):
            ap.range(1).prefetch(**options)


@pytest.mark.parametrize(
    ("cupy", "error", "message"),
    [
        (None, MissingExtra, r'pip install ".\[cuda12\]"'),
        (simulated.make_cupy(None, devices=0), DeviceError, "finds no GPU"),
    ],
)
def test_without_a_gpu_cuda_is_an_error_and_auto_is_the_cpu(monkeypatch, cupy, error, message):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    read = []
    with pytest.raises(error, match=message):
        list(ap.range(4).map(read.append).prefetch(device="cuda"))
    assert not read
    (batch,) = ap.range(4).batch(4).prefetch(device="auto")
    assert type(batch) is np.ndarray


@pytest.mark.parametrize("device", [None, "cpu", "auto"])
def test_on_the_cpu_torch_gets_tensors_over_the_same_memory(monkeypatch, device):
    torch = pytest.importorskip("torch")
    monkeypatch.setitem(sys.modules, "cupy", None)
    values = np.arange(4)
    odd = [values[::-1], np.frombuffer(b"ab", np.uint8), values.astype(">i4")]
    ((same, copied, text),) = ap.from_iterable([(values, odd, np.array(["a"]))]).prefetch(
        device=device, framework="torch"
    )
    assert isinstance(same, torch.Tensor) and same.data_ptr() == values.ctypes.data
    assert [tensor.tolist() for tensor in copied] == [array.tolist() for array in odd]
    assert type(text) is np.ndarray
