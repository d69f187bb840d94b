"""The lives of worker processes."""

import os
import signal
import time
from pathlib import Path

import pytest

import asyncpipe as ap
from asyncpipe.calls.processes import pool
from asyncpipe.core.errors import WorkerError
from tests.processes.conftest import eventually, first_time, has_ended

pytestmark = pytest.mark.slow


def on_workers(source, fn, concurrency=1, **options):
    return source.map(fn, executor="process", concurrency=concurrency, **options)


def test_a_script_needs_no_main_guard(run_script):
    output = run_script("""
        import dataclasses
        print("started")
        SCALE = 3

        @dataclasses.dataclass
        class Scaled:
            value: int

        def scale(x):
            return Scaled(x * SCALE)

        pipe = ap.range(3).map(scale, executor="process")
        print(list(pipe) == [Scaled(0), Scaled(3), Scaled(6)])
        SCALE = 5
        print(list(pipe)[-1])
    """)
    assert output.split() == ["started", "True", "Scaled(value=10)"]


def test_a_function_without_a_source_file_as_in_a_notebook():
    cell = {"__name__": "__main__"}
    exec("import math\ndef root(x): return math.isqrt(x)", cell)
    assert list(on_workers(ap.from_iterable([4, 81]), cell["root"])) == [2, 9]


class Model:
    def __init__(self, log):
        self.log = log
        self.calls = 0

    def __setstate__(self, state):
        vars(self).update(state)
        with open(self.log, "a") as log:
            log.write("loaded\n")

    def __call__(self, _):
        self.calls += 1
        return os.getpid(), self.calls


def test_a_warm_worker_keeps_the_function_for_its_own_stage_only(tmp_path):
    log = tmp_path / "loads"
    pipe = on_workers(ap.range(100), Model(log))
    first, second = list(pipe), list(pipe)
    assert first + second == [(first[0][0], calls) for calls in range(1, 201)]
    assert log.read_text() == "loaded\n"
    assert [calls for _, calls in on_workers(ap.range(2), Model(log))] == [1, 2]


def test_warm_workers_follow_the_directory_environment_and_path(tmp_path, monkeypatch):
    list(on_workers(ap.range(1), abs))
    (tmp_path / "late_module.py").write_text("VALUE = 5")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ASYNCPIPE_TEST", "set")
    monkeypatch.syspath_prepend(tmp_path)

    def look(_):
        return os.getcwd(), os.environ["ASYNCPIPE_TEST"], __import__("late_module").VALUE

    pipe = on_workers(ap.range(1), look)
    assert list(pipe) == [(os.getcwd(), "set", 5)]
    (tmp_path / "late_module.py").write_text("VALUE = 600")
    assert list(pipe) == [(os.getcwd(), "set", 600)]


def test_idle_workers_end(monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.05)
    (pid,) = on_workers(ap.range(1), lambda _: os.getpid())
    eventually(lambda: not Path(f"/proc/{pid}").exists() and has_ended(pid))


def test_a_worker_killed_while_idle_is_replaced():
    pipe = on_workers(ap.range(1), lambda _: os.getpid())
    (pid,) = pipe
    os.kill(pid, signal.SIGKILL)
    assert list(pipe) != [pid]


def test_the_elements_of_a_killed_worker_are_run_again(tmp_path, caplog):
    def fragile(x):
        if x in (700, 2500) and first_time(tmp_path / str(x)):
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    assert list(on_workers(ap.range(3000), fragile, 2)) == list(range(3000))
    assert caplog.text.count("died (signal 9") == 2


def test_an_element_that_kills_workers_is_named_and_can_be_skipped():
    def fatal(name):
        return os._exit(3) if name == "file-300" else name

    names = [f"file-{i}" for i in range(400)]
    errors = []
    pipe = on_workers(ap.from_iterable(names), fatal, on_error=lambda *both: errors.append(both))
    assert list(pipe) == names[:300] + names[301:]
    ((error, element),) = errors
    assert (type(error), element) == (WorkerError, "file-300")
    assert "'file-300' killed 3 workers (exit code 3)" in str(error)


def test_a_function_that_kills_workers_as_it_loads_is_an_error():
    class Bomb:
        def __reduce__(self):
            return os._exit, (4,)

        def __call__(self, x):
            return x

    with pytest.raises(WorkerError, match=r"loading the function \(exit code 4\)"):
        list(on_workers(ap.range(3), Bomb(), on_error="skip"))


def test_a_slow_element_holds_back_no_finished_one(tmp_path):
    def gated(x):
        while x == 5000 and not (tmp_path / "open").exists():
            time.sleep(0.01)
        return x

    received = []
    for x in on_workers(ap.range(6000), gated):
        received.append(x)
        if x == 4999:
            (tmp_path / "open").touch()
    assert received == list(range(6000))


def hang_at(position, marker):
    def call(x):
        if x == position:
            marker.with_suffix(".new").write_text(str(os.getpid()))
            marker.with_suffix(".new").rename(marker)
            time.sleep(600)
        return x

    return call


def test_a_timeout_kills_the_worker_and_the_rest_go_on(tmp_path):
    pipe = on_workers(ap.range(5), hang_at(2, tmp_path / "pid"), timeout=1.5, on_error="skip")
    assert list(pipe) == [0, 1, 3, 4]
    eventually(lambda: has_ended(int((tmp_path / "pid").read_text())))


def test_loading_does_not_count_towards_a_timeout():
    class SlowToLoad:
        def __reduce__(self):
            return eval, ("__import__('time').sleep(1.5) or abs",)

        def __call__(self, x):
            raise AssertionError

    assert list(on_workers(ap.range(-2, 0), SlowToLoad(), timeout=1)) == [2, 1]


def test_closing_kills_a_worker_in_a_long_call(tmp_path):
    with on_workers(ap.range(5), hang_at(1, tmp_path / "pid"), 2).iterate() as run:
        assert next(run) == 0
        eventually((tmp_path / "pid").exists)
    eventually(lambda: has_ended(int((tmp_path / "pid").read_text())))


def test_breaking_again_and_again_leaks_nothing(run_script):
    output = run_script("""
        import psutil
        pipe = ap.range(10**9).map(lambda i: np.full(9000, i), executor="process", concurrency=2)
        for _ in range(60):
            for array in pipe:
                if array[0] == 5:
                    break
        me = psutil.Process()
        print(len(me.children()), me.num_fds())
    """)
    workers, descriptors = map(int, output.split())
    assert workers <= 8
    assert descriptors <= 32


BUSY_WORKER = """
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.

    def work(x):
        print(os.getpid(), flush=True)
        {call}

    for _ in ap.range(1).map(work, executor="process"):
        pass
"""


@pytest.mark.parametrize("call", ["__import__('time').sleep(600)", "sum(range(10**13))"])
def test_workers_end_with_a_killed_parent_even_holding_the_gil(start_script, call):
    parent = start_script(BUSY_WORKER.format(call=call))
    worker = int(parent.stdout.readline())
    parent.kill()
    try:
        eventually(lambda: has_ended(worker), 5)
    finally:
        if not has_ended(worker):
            os.kill(worker, signal.SIGKILL)


@pytest.mark.parametrize("stage", ["map(work,", "interleave(lambda x: [work(x)], 2,"])
def test_a_script_ends_quietly_while_its_workers_are_busy(run_script, stage):
    output = run_script(f"""
        import time
        def work(x):
            time.sleep(600 * x)
            return x
        run = ap.range(2).{stage} executor="process").iterate()
        print(next(run))
    """)
    assert output == "0"


def test_ctrl_c_gives_one_traceback(start_script):
    parent = start_script(BUSY_WORKER.format(call="__import__('time').sleep(600)"))
    worker = int(parent.stdout.readline())
    os.killpg(parent.pid, signal.SIGINT)
    _, errors = parent.communicate(timeout=30)
    assert errors.count("Traceback") == 1
    assert errors.strip().endswith("KeyboardInterrupt")
    assert has_ended(worker)


def test_a_forked_child_gets_its_own_workers_and_keeps_its_arrays(run_script):
    output = run_script("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        def make(start):
            numbers = ap.range(start, start + 20)
            fill = lambda i: (np.full(9000, i), os.getpid())
            return list(numbers.map(fill, executor="process", concurrency=1))

        before = make(0)
        worker = before[0][1]
        wait, go = os.pipe()
        if (child := os.fork()) == 0:
            os.read(wait, 1)
            intact = all((array == i).all() for i, (array, _) in enumerate(before))
            print(intact, make(0)[0][1] != worker)
            raise SystemExit
        del before
        make(100)
        os.write(go, b"x")
        os.waitpid(child, 0)
        print(make(0)[0][1] == worker)
    """)
    assert output.split() == ["True", "True", "True"]


def test_workers_share_no_random_stream_but_agree_on_hashes(run_script, tmp_path):
    (tmp_path / "seeded.py").write_text(
        "import os, random, time, numpy as np\n"
        "random.seed(0); np.random.seed(0); rng = np.random.default_rng(0)\n"
        "def draw(i):\n"
        "    open(f'{os.getpid()}.pid', 'w').close()\n"
        "    while sum(name.endswith('.pid') for name in os.listdir()) < 2: time.sleep(0.01)\n"
        "    return hash('text'), random.random(), np.random.rand(), rng.random()\n"
    )
    output = run_script("""
        import seeded
        rows = list(ap.range(20).map(seeded.draw, executor="process", concurrency=2))
        print(*(len(set(column)) for column in zip(*rows)))
    """)
    assert output == "1 20 20 20"


def test_native_libraries_get_one_thread_each(run_script):
    pytest.importorskip("cv2")
    pytest.importorskip("threadpoolctl")
    output = run_script("""
        os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "8"
        def count(_):
            import cv2, threadpoolctl
            pools = threadpoolctl.threadpool_info()
            return {cv2.getNumThreads(), *(pool["num_threads"] for pool in pools)}
        print(*ap.range(1).map(count, executor="process"))
    """)
    assert output == "{1}"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_workers_stay_on_the_parents_cpus(run_script):
    output = run_script("""
        pipe = ap.range(50).map(lambda _: len(os.sched_getaffinity(0)), executor="process")
        list(pipe)
        cpu = {min(os.sched_getaffinity(0))}
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), cpu)
        print(set(pipe))
    """)
    assert output == "{1}"
