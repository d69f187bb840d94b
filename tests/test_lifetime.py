"""Runs stop, whatever ends them, and leave nothing behind."""

import asyncio
import gc
import itertools
import os
import signal
import sqlite3
import subprocess
import sys
import textwrap
import threading
import time
import weakref

import anyio
import psutil
import pytest

import asyncpipe as ap
from asyncpipe.core.context import Shared
from tests.support import until, wait_until


class Tracked:
    """Sources whose `finally` blocks are counted."""

    def __init__(self):
        self.opened = self.closed = 0

    def sync(self):
        self.opened += 1
        try:
            yield from itertools.count()
        finally:
            self.closed += 1

    async def asynchronous(self):
        self.opened += 1
        try:
            for value in itertools.count():
                await asyncio.sleep(0)
                yield value
        finally:
            await asyncio.sleep(0)  # Cleanup that awaits must not be cancelled.
            self.closed += 1

    def pipeline(self):
        lanes = ap.range(3).interleave(lambda i: self.asynchronous() if i else self.sync(), 2)
        return ap.zip(lanes, ap.from_iterable(self.sync)).map(str, concurrency=2).prefetch()


async def by_break(pipe):
    async for _ in pipe:
        break


async def by_dropping(pipe):
    await anext(aiter(pipe))


async def by_cancel(pipe, times=1):
    started = asyncio.Event()

    async def consume():
        async with pipe.iterate() as run:
            async for _ in run:
                started.set()

    task = asyncio.create_task(consume())
    await started.wait()
    for _ in range(times):
        task.cancel()
        await asyncio.sleep(0)
    with pytest.raises(asyncio.CancelledError):
        await task


async def by_two_cancels(pipe):
    await by_cancel(pipe, 2)


async def by_anyio_scope(pipe):
    with anyio.CancelScope() as scope:
        async with pipe.iterate() as run:
            async for _ in run:
                scope.cancel()
    assert scope.cancelled_caught
    assert len(asyncio.all_tasks()) == 1


async def by_error(pipe):
    with pytest.raises(ZeroDivisionError):
        await pipe.map(lambda _: 1 / 0).collect()


WAYS = [by_break, by_dropping, by_cancel, by_two_cancels, by_anyio_scope, by_error]


@pytest.mark.parametrize("leave", WAYS)
async def test_leaving_runs_upstream_finally_blocks(leave):
    tracked = Tracked()
    await leave(tracked.pipeline())
    await until(lambda: len(asyncio.all_tasks()) == 1 and tracked.closed == tracked.opened)
    assert tracked.opened >= 2


@pytest.mark.slow
async def test_a_thousand_early_exits_leave_everything_flat():
    tracked, process = Tracked(), psutil.Process()
    pipe = tracked.pipeline()

    async def measure(rounds):
        for leave in itertools.islice(itertools.cycle(WAYS), rounds):
            await leave(pipe)
            await until(lambda: len(asyncio.all_tasks()) == 1)
        await until(lambda: tracked.closed == tracked.opened)
        gc.collect()
        return threading.active_count(), process.num_fds(), len(gc.get_objects())

    threads, descriptors, objects = await measure(60)
    later_threads, later_descriptors, later_objects = await measure(1000)
    assert later_threads <= threads + 8
    assert later_descriptors <= descriptors
    assert later_objects < objects + 1000


async def test_a_cancelled_task_that_is_kept_does_not_keep_its_run():
    tracked = Tracked()

    async def consume():
        async for _ in ap.from_iterable(tracked.asynchronous).filter(lambda x: False):
            pass

    task = asyncio.create_task(consume())
    await until(lambda: tracked.opened)
    task.cancel()
    await until(lambda: tracked.closed)
    assert task.cancelled()


def test_break_closes_at_once_under_for():
    tracked = Tracked()
    for _ in tracked.pipeline():
        break
    wait_until(lambda: tracked.closed == tracked.opened)
    assert tracked.opened >= 2


async def test_a_timed_out_anext_loses_nothing():
    queue = asyncio.Queue()
    async with ap.from_queue(queue).map(str).iterate() as run:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(run), 0.01)
        queue.put_nowait(1)
        assert await anext(run) == "1"


def test_a_blocked_call_holds_up_nothing_and_is_cleaned_up_later():
    release, closed = threading.Event(), threading.Event()

    def source():
        try:
            yield 1
            release.wait()
            yield 2
        finally:
            closed.set()

    with ap.from_iterable(source).iterate() as run:
        assert next(run) == 1
    release.set()
    assert closed.wait(20)


def test_closing_frees_the_read_ahead():
    class Big:
        pass

    alive = weakref.WeakSet()

    def make(_):
        alive.add(item := Big())
        return item

    with ap.range(10**6).map(make).prefetch(50).iterate() as run:
        next(run)
    wait_until(lambda: not alive)
    assert list(run) == []


def script(body, **options):
    code = "import asyncpipe as ap, asyncio, os, sys, time\n" + textwrap.dedent(body)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code], **pipes, **options)


def test_a_script_ends_while_a_run_is_held_in_a_global():
    process = script("""
        def source():
            try:
                yield from range(10**9)
            finally:
                print("closed", flush=True)
        run = ap.from_iterable(source).map(lambda x: x and time.sleep(1000)).iterate()
        next(run)
    """)
    assert process.communicate(timeout=60) == ("closed\n", "")
    assert process.returncode == 0


@pytest.mark.parametrize("consume", ["list(run)", "asyncio.run(anext_of(run))"])
def test_ctrl_c_gives_one_traceback(consume):
    process = script(f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGWINCH, lambda *_: None)
        async def anext_of(run):
            await anext(run)
        def stuck(x):
            print("ready", flush=True)
            time.sleep(1000)
        run = ap.range(9).map(stuck).prefetch().iterate()
        {consume}
    """)

    def has_ended():
        # If a signal lands just before a blocking call, Python runs its handler only at the next.
        process.send_signal(signal.SIGWINCH)
        return process.poll() is not None

    with process:
        try:
            assert process.stdout.readline() == "ready\n"
            process.send_signal(signal.SIGINT)
            wait_until(has_ended, 60)
        finally:
            process.kill()
        errors = process.stderr.read()
    assert errors.endswith("KeyboardInterrupt\n")
    # asyncio.run itself chains the interrupt to a CancelledError.
    assert errors.count("Traceback") == 1 + errors.count("During handling")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_a_fork_an_old_run_refuses_and_a_new_one_works():
    process = script("""
        import warnings
        warnings.simplefilter("ignore")
        pipe = ap.range(10**7).map(abs)
        run = iter(pipe)
        next(run)
        if os.fork() == 0:
            try:
                list(run)
            except ap.PipelineError as error:
                print("fork" in str(error), list(pipe.take(3)), flush=True)
            sys.exit()
        os.wait()
        print(next(run))
    """)
    assert process.communicate(timeout=60) == ("True [0, 1, 2]\n1\n", "")


async def test_for_works_inside_a_running_loop():
    assert list(ap.range(3).map(abs)) == [0, 1, 2]


def test_for_on_the_pipelines_own_loop_is_refused():
    async def nested(x):
        return list(ap.range(x))

    with pytest.raises(ap.PipelineError, match="async for"):
        list(ap.range(3).map(nested))


def test_for_inside_a_mapped_function_works():
    assert list(ap.range(4).map(lambda n: sum(ap.range(n).map(abs)))) == [0, 0, 1, 3]


async def test_one_run_cannot_switch_interface():
    with ap.range(10**6).iterate() as run:
        next(run)
        with pytest.raises(ap.PipelineError, match="started by `for`"):
            async for _ in run:
                pass


async def test_tasks_and_threads_can_share_a_run():
    run = ap.range(5000).map(abs).iterate()

    async def drain():
        return [x async for x in run if not await asyncio.sleep(0)]

    assert sorted(itertools.chain(*await asyncio.gather(drain(), drain()))) == list(range(5000))
    shared = ap.range(50000).map(abs).iterate()
    parts = await asyncio.gather(*(asyncio.to_thread(list, shared) for _ in range(3)))
    assert sorted(itertools.chain(*parts)) == list(range(50000))


async def test_the_first_element_does_not_wait_for_the_buffers():
    async def source():
        yield 1
        await asyncio.Event().wait()

    pipe = ap.from_iterable(source).map(abs, concurrency=50, buffer_size=10**6).prefetch(10**6)
    async with pipe.flat_map(lambda x: [x]).interleave(lambda x: [x]).iterate() as run:
        assert await anext(run) == 1


def test_a_sudden_slow_element_holds_back_no_finished_one():
    release = threading.Event()
    pipe = ap.range(10**6).map(lambda x: release.wait() if x == 54321 else x)
    with pipe.iterate() as run:
        assert list(itertools.islice(run, 54321)) == list(range(54321))
        release.set()
        assert (next(run), next(run)) == (True, 54322)


def test_an_endless_repeat_of_nothing_ends():
    assert list(ap.range(0).repeat()) == list(ap.range(5).filter(lambda x: False).repeat()) == []


def test_a_generator_over_an_sqlite_cursor():
    def rows():
        connection = sqlite3.connect(":memory:")
        try:
            counting = "with recursive n(i) as (select 0 union all select i + 1 from n) "
            yield from connection.execute(counting + "select i from n limit 5000")
        finally:
            connection.close()

    assert list(ap.from_iterable(rows).map(sum).repeat(2)) == [*range(5000)] * 2
    assert len(list(ap.range(2).flat_map(lambda _: rows()).take(6000))) == 6000


def test_an_async_client_survives_two_for_passes():
    client = {}

    async def ask(x):
        loop = client.setdefault("loop", asyncio.get_running_loop())
        return await loop.run_in_executor(None, abs, x)

    pipe = ap.range(3).map(ask)
    assert list(pipe) == list(pipe) == [0, 1, 2]


async def test_a_generator_may_keep_a_cancel_scope_open_across_yields():
    closed = []

    async def source():
        with anyio.move_on_after(1000):
            try:
                for value in itertools.count():
                    yield value
            finally:
                closed.append(True)

    for pipe in (ap.from_iterable(source), ap.from_iterable(source()).map(abs).batch(1).unbatch()):
        assert await pipe.take(3).collect() == [0, 1, 2]
    assert closed == [True, True]


def test_on_uvloop():
    uvloop = pytest.importorskip("uvloop")
    pipe = ap.range(50).interleave(lambda n: ap.range(n).map(abs, concurrency=2)).batch(7).unbatch()
    assert uvloop.run(pipe.collect()) == list(pipe)


def test_an_exit_in_a_task_of_the_users_reaches_for_and_spares_later_passes():
    process = script(
        """
        import asyncio, sys

        async def leave():
            sys.exit(3)

        async def fn(x):
            await asyncio.create_task(leave())

        try:
            list(ap.range(3).map(fn))
        except SystemExit as error:
            print(error.code, list(ap.range(2)))
        """
    )
    try:
        assert process.communicate(timeout=20)[0].strip() == "3 [0, 1]"
    finally:
        process.kill()


async def test_no_two_lanes_parse_a_whole_block_in_one_pass_of_the_loop():
    shared, events = Shared(1 << 20), []

    async def lane(name):
        for _ in range(3):
            await shared.wait_to_parse(512 << 10)
            events.append(name)

    lanes = asyncio.gather(*map(lane, "abcd"))
    while not lanes.done():
        events.append(" ")
        await asyncio.sleep(0)
    assert sorted("".join(events).split()) == sorted("abcd" * 3)


async def test_calls_still_overlap_on_a_loop_that_others_keep_busy():
    passes = 0

    async def call(x):
        for _ in range(3):
            await asyncio.sleep(0)

    run = asyncio.create_task(ap.range(640).map(call, concurrency=64).collect())
    while not run.done():
        time.sleep(0.003)
        passes += 1
        await asyncio.sleep(0)
    assert passes < 320  # One call at a time would need over 1,920.
