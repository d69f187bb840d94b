"""What crosses between processes: values, arrays and exceptions."""

import asyncio
import dataclasses
import functools
import multiprocessing
import os
import random
import sys
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.core.errors import WorkerError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["process", "ProcessPoolExecutor"])
def executor(request):
    if request.param == "process":
        yield "process"
    else:
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            yield pool


def until_error(pipe, kind):
    received = []
    with pytest.raises(kind) as caught:
        for element in pipe:
            received.append(element)
    return received, caught.value


def test_lambdas_and_closures_keep_the_order(executor):
    offset = 7
    pipe = ap.range(20_000).map(lambda x: x + offset, executor=executor, concurrency=2)
    assert list(pipe) == asyncio.run(pipe.collect()) == list(range(7, 20_007))


def test_random_numbers_are_as_on_threads_in_every_round_and_epoch(executor):
    def epochs(executor):
        noisy = ap.range(40).random_map(lambda x, rng: x + rng.random(), seed=0, executor=executor)
        return [list(noisy.repeat(3)) for _ in range(2)]

    assert epochs(executor) == epochs("thread")


def sample(seed):
    rng = np.random.default_rng(seed)
    side = rng.choice([0, 3, 100, 300])
    array = (rng.random((side, side + 1)) * 100).astype(rng.choice(["u1", "f4", ">i8", "c16"]))
    frozen = array.copy()
    frozen.flags.writeable = False
    layouts = [array, array.T, array[::-1, ::2], frozen, np.broadcast_to(array, (2, *array.shape))]
    layouts += [
        array.real.astype("i8").view("M8[s]"),
        array.astype(object),
        array.real.astype("U5"),
    ]
    layouts += [np.ones(side * 50, [("a", "i2"), ("b", "f8")]), np.array(seed)]
    return {
        "array": layouts[seed % len(layouts)],
        "bytes": rng.bytes(side * side * 2),
        "seed": seed,
    }


def test_arrays_and_bytes_of_any_layout_cross_both_ways(executor):
    def echo(element):
        assert element["array"].flags.writeable
        return element

    pipe = ap.range(60).map(sample).map(echo, executor=executor, concurrency=2)
    for got, expected in zip(list(pipe), map(sample, range(60)), strict=True):
        assert got["array"].flags.writeable
        assert got["array"].dtype.newbyteorder("=") == expected["array"].dtype.newbyteorder("=")
        np.testing.assert_array_equal(got["array"], expected["array"])
        assert type(got["bytes"]) is bytes
        assert got["bytes"] == expected["bytes"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")
def test_slots_are_reused_but_never_under_a_view():
    pipe = ap.range(2000).map(
        lambda i: (np.full(20_000, i), i), executor="process", concurrency=2, buffer_size=8
    )
    rng, kept, addresses = random.Random(0), {}, set()
    with pipe.iterate(memory_limit=4 << 20) as run:
        for array, i in run:
            assert not array.base.flags.owndata
            addresses.add(array.ctypes.data)
            if rng.random() < 0.05:
                kept[i] = memoryview(array[5:].reshape(-1, 5).T)
    assert all((np.asarray(view) == i).all() for i, view in kept.items())
    assert len(addresses) < 600


def test_a_worker_may_keep_its_inputs():
    def remember(array, seen=[]):  # noqa: B006
        seen.append(array)
        return all(kept[0] == kept[-1] == i for i, kept in enumerate(seen))

    arrays = ap.range(100).map(lambda i: np.full(10_000, i))
    assert all(arrays.map(remember, executor="process", concurrency=1))


@pytest.mark.parametrize(
    "setup",
    [
        "arena.capacity = lambda: 1 << 20",
        "arena._libc().memfd_create = lambda *_: -1",
    ],
    ids=["small arena", "no arena"],
)
def test_results_beyond_the_shared_memory_still_arrive(run_script, setup):
    output = run_script(f"""
        from asyncpipe.calls.processes import arena
        {setup}
        sizes = [5_000, 20_000, 500_000] * 30
        pipe = ap.from_iterable([np.full(n, i) for i, n in enumerate(sizes)])
        kept = list(pipe.map(lambda a: (a + 1, a.tobytes()), executor="process", concurrency=1))
        print(all(
            a.flags.writeable and (a == i + 1).all() and b == (a - 1).tobytes()
            for i, (a, b) in enumerate(kept)
        ), len(kept))
    """)
    assert output == "True 90"


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_ten_thousand_kept_results_need_no_descriptors_and_no_dev_shm(run_script):
    output = run_script("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        pipe = ap.range(10_000).map(lambda i: np.full(4200, i), executor="process", concurrency=2)
        kept = list(pipe)
        with open("/proc/self/maps") as maps:
            print(all(a[0] == a[-1] == i for i, a in enumerate(kept)), "/dev/shm" in maps.read())
    """)
    assert output == "True False"


def test_tensors_cross_through_shared_memory():
    torch = pytest.importorskip("torch")

    def make(i):
        dtype = [torch.float32, torch.bfloat16, torch.bool, torch.int64][i % 4]
        big = torch.arange(i, i + 90_000).reshape(300, 300).to(dtype)
        return big.T, big[0, 0], torch.ones(2, requires_grad=True)

    for i, got in enumerate(ap.range(8).map(make, executor="process", concurrency=1)):
        for tensor, expected in zip(got, make(i), strict=True):
            assert (tensor.dtype, tensor.requires_grad) == (expected.dtype, expected.requires_grad)
            assert torch.equal(tensor, expected)
        if sys.platform == "linux":
            with open("/proc/self/maps") as maps:
                spans = [line.split()[0].split("-") for line in maps if "memfd:asyncpipe" in line]
            assert any(int(a, 16) <= got[0].data_ptr() < int(b, 16) for a, b in spans)


def test_a_local_class_comes_back_as_itself_and_unchanged(executor):
    calls = []

    @dataclasses.dataclass
    class Point:
        x: int

        def note(self):
            calls.append(self.x)

    points = ap.from_iterable([Point(1), Point(2)])
    moved = list(points.map(lambda p: type(p)(p.x + 1), executor=executor, concurrency=1))
    assert moved == [Point(2), Point(3)]
    moved[0].note()
    assert calls == [2]


class TwoArguments(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class Decorated(Exception):
    def __init__(self, name):
        super().__init__(f"bad {name}")


class HoldsALock(Exception):
    def __init__(self):
        super().__init__("locked")
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(KeyError, "missing"),
        functools.partial(FileNotFoundError, 2, "No such file", "a.txt"),
        functools.partial(TwoArguments, 404, "gone"),
        functools.partial(Decorated, "input"),
        HoldsALock,
    ],
)
def test_an_exception_keeps_its_type_message_and_traceback(executor, make):
    def stumble(x):
        if x == 500:
            raise make()
        return x

    pipe = ap.range(1000).map(stumble, executor=executor, concurrency=2)
    received, error = until_error(pipe, Exception)
    assert received == list(range(500))
    assert (type(error), str(error)) == (type(make()), str(make()))
    assert vars(error).keys() >= vars(make()).keys()
    assert "in stumble" in "".join(traceback.format_exception(error))
    assert "500" in error.__notes__[-1]


def test_an_exception_of_a_class_that_only_the_worker_has(executor):
    def stumble(x):
        raise type("Stranger", (Exception,), {"lock": threading.Lock()})("who am I")

    _, error = until_error(ap.range(1).map(stumble, executor=executor), WorkerError)
    assert "Stranger: who am I" in str(error)


def test_stop_iteration_is_an_error(executor):
    pipe = ap.range(9).map(lambda x: x if x < 4 else next(iter(())), executor=executor)
    received, error = until_error(pipe, ap.PipelineError)
    assert received == [0, 1, 2, 3]
    assert "StopIteration" in str(error)


class NotRebuilt:
    def __reduce__(self):
        return int, ("cannot rebuild",)


@pytest.mark.parametrize("side", ["input", "result"])
@pytest.mark.parametrize(
    ("make", "reason"), [(threading.Lock, "cannot pickle"), (NotRebuilt, "cannot rebuild")]
)
def test_a_value_that_cannot_cross_fails_alone(executor, side, make, reason):
    def spoil(x):
        return make() if x == 300 else x

    source, fn = (ap.range(600).map(spoil), abs) if side == "input" else (ap.range(600), spoil)
    received, error = until_error(source.map(fn, executor=executor, concurrency=2), WorkerError)
    assert received == list(range(300))
    assert reason in str(error)
    skipping = source.map(fn, executor=executor, concurrency=2, on_error="skip")
    assert list(skipping) == [x for x in range(600) if x != 300]


@pytest.mark.parametrize("make", [threading.Lock, NotRebuilt])
def test_a_function_that_cannot_cross_is_never_skipped(executor, make):
    held = make()
    pipe = ap.range(5).map(lambda x: held and x, executor=executor, on_error="skip")
    with pytest.raises(WorkerError, match="the function cannot be sent"):
        list(pipe)


def test_captured_generators_do_not_repeat_between_workers_or_epochs(executor):
    modern, legacy, plain = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)

    def draw(_):
        return modern.random(), legacy.rand(), plain.random()

    passes = [ap.range(200).map(draw, executor=executor, concurrency=2) for _ in range(2)]
    draws = [number for pipe in passes for row in pipe for number in row]
    assert len(set(draws)) == len(draws)
