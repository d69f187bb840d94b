"""On demand, the consumer steps the run's task and the stages call their functions directly.

None of that may show. The first message takes the usual way, so each test goes well past it.
"""

import asyncio
import contextvars
import random

import anyio
import numpy as np
import pytest

import asyncpipe as ap
from tests.stages.test_live_sources import filled, passed
from tests.support import assert_resumes_everywhere, notes, until

VARIABLE = contextvars.ContextVar("variable", default="unset")


async def at_once(x):
    return x


@pytest.fixture(params=["queue", "iterator"])
def live(request):
    async def messages(queue):
        while True:
            yield await queue.get()

    if request.param == "queue":
        return ap.from_queue
    return lambda queue: ap.from_iterable(messages(queue))


async def first(count, run):
    return [await anext(run) for _ in range(count)]


async def test_messages_cost_no_task_and_no_pass_of_the_loop(live, monkeypatch):
    monkeypatch.setattr("asyncpipe.core.context._TIME_SLICE", 1000)
    pipe = live(filled(100)).map(at_once).filter(at_once).map(abs, executor="loop")
    async with pipe.iterate() as run:
        await anext(run)
        passes = []
        asyncio.get_running_loop().call_soon(passes.append, 1)
        assert await first(90, run) == list(range(2, 92))
        assert (passes, len(asyncio.all_tasks())) == ([], 2)
        assert [stage.elements for stage in run.stats().stages] == [92, 92, 91, 91]


async def test_other_tasks_still_get_their_turn(live):
    queue = filled(1)

    async def again(x):
        queue.put_nowait(x)

    async with live(queue).map(again).iterate() as run:
        asyncio.get_running_loop().call_later(0.02, run.stop)
        assert len([x async for x in run]) >= 1


async def test_each_stage_has_its_own_context_variables(live):
    def setting(name, wait):
        async def stage(seen):
            before = VARIABLE.get()
            VARIABLE.set(name)
            await wait(0)
            return [*seen, before, VARIABLE.get()]

        return stage

    pipe = live(filled(9)).map(lambda x: at_once([])).map(setting("a", at_once))
    VARIABLE.set("start")
    async with pipe.map(setting("b", passed)).iterate() as run:
        assert await anext(run) == ["start", "a", "start", "b"]
        VARIABLE.set("consumer")
        assert await first(8, run) == [["a", "a", "b", "b"]] * 8
    assert VARIABLE.get() == "consumer"


async def test_timeouts_and_task_groups_in_a_function_never_reach_the_consumer(live):
    async def fail():
        raise KeyError

    async def fn(x):
        try:
            async with asyncio.timeout(0 if x % 4 == 0 else 20), asyncio.TaskGroup() as group:
                with anyio.move_on_after(0 if x % 4 == 1 else None):
                    if x % 4 == 2:
                        group.create_task(fail())
                    if x % 4 < 3:
                        await asyncio.Event().wait()
        except (TimeoutError, ExceptionGroup) as error:
            return type(error)

    async with live(filled(12)).map(fn).iterate() as run:
        assert await first(12, run) == [TimeoutError, None, ExceptionGroup, None] * 3
    assert asyncio.current_task().cancelling() == 0


async def test_a_consumer_that_is_cancelled_loses_no_message(live):
    rng, queue, received = random.Random(0), asyncio.Queue(), []

    async def fn(x):
        for _ in range(rng.randrange(4)):
            await asyncio.sleep(0)
        return x

    async with live(queue).map(fn).map(fn).iterate() as run:
        sent = 0
        while len(received) < 200:
            if rng.random() < 0.5:
                queue.put_nowait(sent)
                sent += 1
            asking = asyncio.ensure_future(anext(run))
            for _ in range(rng.randrange(8)):
                await asyncio.sleep(0)
            if not asking.cancel():
                received.append(asking.result())
            await asyncio.wait([asking])
    assert received == list(range(200))


async def test_a_future_that_others_await_too(live):
    loop = asyncio.get_running_loop()
    futures = [loop.create_future() for _ in range(5)]

    async def wait_for(x):
        return await futures[x]

    async def settle(x):
        loop.call_soon(futures[x].set_result, x)
        await futures[x]

    async with live(filled(5)).map(wait_for).iterate() as run:
        for x in range(5):
            other = asyncio.create_task(settle(x))
            assert await anext(run) == x
            await other


@pytest.mark.parametrize("turns", range(4))
async def test_closing_cancels_the_call_and_stop_lets_it_finish(live, turns):
    ended, released = [], asyncio.Event()

    async def fn(x):
        try:
            return await released.wait() and x if x == 5 else x
        finally:
            ended.append(x)

    for stops in False, True:
        async with live(queue := filled(9)).map(fn).iterate() as run:
            await first(5, run)
            asking = asyncio.ensure_future(anext(run, None))
            for _ in range(turns):
                await asyncio.sleep(0)
            if stops:
                run.stop()
                released.set()
                rest = [await asking, *[x async for x in run]]
                assert rest == ([5] if queue.qsize() == 3 else [None])
        await asking
        assert ended == list(range(9 - queue.qsize()))
        ended.clear()
    await until(lambda: len(asyncio.all_tasks()) == 1)


@pytest.mark.parametrize("wait", [at_once, passed])
async def test_errors_name_their_element_and_can_be_skipped_or_retried(live, wait):
    async def fn(x):
        return await wait(x) + 0 // (x % 4 - 3)

    async with live(filled(9)).map(fn).map(at_once).iterate() as run:
        assert await first(3, run) == [0, 1, 2]
        with pytest.raises(ZeroDivisionError) as caught:
            await anext(run)
    assert "map(fn), at element 3" in notes(caught.value)
    failed = []
    pipe = live(filled(9)).map(fn, retries=1, on_error=lambda _, x: failed.append(x))
    async with pipe.iterate() as run:
        assert await first(7, run) == [0, 1, 2, 4, 5, 6, 8]
        assert (failed, run.stats().stages[1].retries) == ([3, 7], 2)


async def test_a_cancel_that_escapes_from_the_function_is_an_error(live):
    async def fn(x):
        if x == 3:
            raise asyncio.CancelledError

    with pytest.raises(ap.PipelineError, match="CancelledError"):
        await live(filled(9)).map(fn).collect()


async def test_the_report_names_the_slow_stage(live):
    async def slow(x):
        await asyncio.sleep(0.03)

    async with live(filled(9)).map(at_once).map(slow).map(at_once).iterate() as run:
        await first(9, run)
        assert run.stats().bottleneck == "map(slow)"


async def test_a_reused_buffer_is_copied_where_results_are_held(live):
    buffer = np.zeros(1, int)

    async def fill(x):
        buffer[:] = x
        return buffer

    batch = await live(filled(30)).map(fill).batch(30).take(1).collect()
    assert batch[0].ravel().tolist() == list(range(30))


async def test_random_numbers_are_those_of_any_other_source(live):
    async def draw(x, rng):
        return rng.random()

    async with live(filled(9)).filter(at_once).random_map(draw, seed=1).iterate() as run:
        assert await first(8, run) == await ap.range(8).random_map(draw, seed=1).collect()


def test_states_are_exact_where_single_elements_and_chunks_alternate():
    async def numbers():
        for x in range(12):
            yield x

    async def is_kept(x):
        return x % 5

    def make():
        lanes = ap.from_iterable(numbers, read_ahead=False).flat_map(lambda x: [x] * (x % 3))
        return lanes.filter(is_kept).map(passed).window(2)

    assert assert_resumes_everywhere(make)[:3] == [[1, 2], [2, 4], [7, 8]]


def test_under_uvloop():
    uvloop = pytest.importorskip("uvloop")
    pipe = ap.from_queue(filled(50)).map(at_once).map(passed)

    async def main():
        async with pipe.iterate() as run:
            return await first(50, run)

    assert uvloop.run(main()) == list(range(50))


async def test_a_function_may_iterate_another_run(live):
    async with live(filled(20)).map(passed).iterate() as inner:

        async def paired(x):
            return x, await anext(inner)

        async with live(filled(20)).map(paired).iterate() as run:
            assert await first(20, run) == [(x, x) for x in range(20)]


def test_the_end_of_asyncio_run_ends_a_call_that_would_be_skipped():
    ended, runs = [], []

    async def fn(x):
        try:
            return x < 3 or await asyncio.Event().wait()
        finally:
            ended.append(x)

    async def main():
        runs.append(run := ap.from_queue(filled(9)).map(fn, on_error="skip").iterate())
        await first(3, run)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(run), 0.01)

    asyncio.run(main(), debug=True)
    assert ended == [0, 1, 2, 3]
