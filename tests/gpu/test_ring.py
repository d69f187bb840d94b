import threading
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest

from asyncpipe.calls.parallel import ParallelLoop
from asyncpipe.cuda.pinned import Ring

MB = 1 << 20


class Pins(list):
    """Ordinary memory, with a record of each block."""

    def __call__(self, size):
        self.append(size)
        return np.empty(size, np.uint8)


def test_a_buffer_returns_only_when_its_last_view_has_died():
    ring = Ring(pins := Pins(), 8 * MB)
    first = ring.empty((MB,), np.uint8)
    first[:] = 1
    view, address = first[5:9], first.ctypes.data
    del first
    second = ring.empty((MB,), np.uint8)
    second[:] = 2
    assert view.tolist() == [1] * 4 and ring.holds(view)
    del view
    assert ring.empty((512, 512), np.float32).ctypes.data == address
    assert pins == [MB, MB]


def test_past_the_limit_arrays_are_ordinary_and_pinning_resumes_later():
    ring = Ring(pins := Pins(), 3 * MB)
    held = [ring.empty((MB,), np.uint8) for _ in range(6)]
    assert [ring.holds(array) for array in held] == [True] * 3 + [False] * 3
    assert not ring.holds(ring.empty((4 * MB,), np.uint8))
    del held
    assert ring.holds(ring.empty((MB,), np.uint8)) and len(pins) == 3


def test_small_and_text_arrays_are_not_pinned():
    ring = Ring(pins := Pins(), 8 * MB)
    for shape, dtype in [((100,), np.int64), ((0, 5), np.int8), ((MB,), "U1"), ((MB,), object)]:
        assert ring.empty(shape, dtype).shape == shape
    assert not pins


def test_new_shapes_push_out_the_blocks_of_old_ones():
    ring = Ring(Pins(), 4 * MB)
    [ring.empty((MB,), np.uint8) for _ in range(4)]
    assert ring.holds(ring.empty((3 * MB,), np.uint8))


def test_slowly_growing_shapes_share_blocks():
    ring = Ring(pins := Pins(), 64 * MB)
    for rows in range(1000, 2000):
        assert ring.holds(ring.empty((rows, 256), np.float32))
    assert len(pins) <= 5


def test_threads_with_random_shapes_stay_apart_and_within_the_limit():
    ring = Ring(Pins(), 6 * MB)

    def work(seed):
        rng, held = np.random.default_rng(seed), []
        for _ in range(200):
            held.append(ring.empty((rng.integers(1, MB),), np.uint8))
            held[-1][:] = seed
            assert ring.size <= 6 * MB
            if len(held) > 2:
                assert (held.pop(rng.integers(3)) == seed).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    ring.close()
    assert ring.size == 0


@pytest.mark.parametrize("limit", [0, 64 * MB])
def test_staging_gives_the_same_values_contiguous_and_native(limit):
    ring, base = Ring(Pins(), limit), np.arange(3 * MB, dtype=np.int32).reshape(1, 3072, 1024)
    arrays = [base, base.T, base[:, ::-2], base.astype(">i4"), base[0, :3, :3].astype(">f4")]
    for array in [*arrays, np.array(7), np.broadcast_to(np.int8(3), (MB,))]:
        staged = ring.stage(array)
        assert staged.flags.c_contiguous and staged.dtype.isnative
        assert np.array_equal(staged, array)
        assert ring.holds(staged) == (limit > 0 and array.nbytes >= MB)


def test_an_array_from_the_ring_is_not_copied_again():
    ring = Ring(Pins(), 8 * MB)
    array = ring.empty((MB,), np.uint8)
    assert ring.stage(array) is array


def test_memory_is_freed_after_its_last_use_and_on_another_thread():
    freed, where = threading.Event(), []

    def pin(size):
        memory = np.empty(size, np.uint8)
        weakref.finalize(memory, lambda: (where.append(threading.current_thread()), freed.set()))
        return memory

    ring = Ring(pin, 8 * MB)
    array = ring.empty((MB,), np.uint8)
    ring.close()
    assert ring.size == MB and not freed.is_set()
    del array
    assert freed.wait(30) and where != [threading.current_thread()]


def test_a_crew_runs_as_many_parts_at_once_as_its_size_and_no_more():
    parallel, running, counts, together = ParallelLoop(3), [], [], threading.Barrier(3, timeout=30)
    assert sorted(parallel.map(lambda _: together.wait(), 3)) == [0, 1, 2]

    def part(index):
        running.append(index)
        counts.append(len(running))
        threading.Event().wait(0.001)
        running.pop()
        return index

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda count: parallel.map(part, count), [0, 1, 20, 30]))
    assert results == [list(range(count)) for count in [0, 1, 20, 30]] and max(counts) <= 3


def test_a_crew_raises_errors_and_stops_when_closed():
    parallel, begun = ParallelLoop(1), []
    with pytest.raises(ZeroDivisionError):
        parallel.map(lambda index: 1 / index, 5)
    with pytest.raises(CancelledError):
        parallel.map(lambda index: (begun.append(index), parallel.close()), 5)
    assert begun == [0]
