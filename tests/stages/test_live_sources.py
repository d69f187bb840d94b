"""A live source cannot be read twice, so nothing taken from it may be lost."""

import asyncio
import itertools
import threading

import anyio
import pytest

import asyncpipe as ap
from tests.support import plain, until, wait_until


def filled(count):
    queue = asyncio.Queue()
    for value in range(count):
        queue.put_nowait(value)
    return queue


async def passed(x):
    await asyncio.sleep(0)
    return x


async def passing(elements):
    async for x in elements:
        yield x


ON_DEMAND = {
    "bare": lambda p: p,
    "map": lambda p: p.map(abs).map(passed),
    "filter": lambda p: p.filter(lambda x: True).enumerate(),
    "flat_map": lambda p: p.flat_map(lambda x: [x]),
    "apply": lambda p: p.apply(passing),
    "zip": lambda p: ap.zip(ap.range(99), p),
}


@pytest.mark.parametrize("stage", ON_DEMAND)
async def test_break_and_take_swallow_no_message(stage):
    queue = filled(20)
    pipe = ON_DEMAND[stage](ap.from_queue(queue))
    assert len(await pipe.take(3).collect()) == 3
    assert queue.qsize() == 17
    async for _ in pipe:
        await asyncio.sleep(0.02)
        break
    await until(lambda: len(asyncio.all_tasks()) == 1)
    assert queue.qsize() == 16
    with pipe.iterate() as run:
        next(run)
        await asyncio.sleep(0.02)
    assert queue.qsize() == 15


async def test_read_ahead_overrides_either_way():
    queue = filled(20)
    async with ap.from_iterable(queue, read_ahead=True).iterate() as run:
        await anext(run)
        await until(lambda: queue.qsize() < 19)
    numbers = itertools.count()
    assert list(ap.from_iterable(numbers, read_ahead=False).map(abs).take(3)) == [0, 1, 2]
    assert next(numbers) == 3


HOLDING = {
    "batch": lambda p: p.map(passed, concurrency=4).batch(7).prefetch().unbatch(),
    "timeout": lambda p: p.batch(7, timeout=1000).unbatch(),
    "shuffle": lambda p: p.shuffle(5).map(abs, executor="thread"),
    "interleave": lambda p: p.interleave(lambda x: ap.range(x, x + 1).map(passed)),
    "flat_map": lambda p: p.prefetch(5).flat_map(lambda x: iter([x])),
    "apply": lambda p: p.apply(passing).window(3).unbatch(),
}


@pytest.mark.parametrize("available", [17, 100_000])
@pytest.mark.parametrize("stage", HOLDING)
async def test_stop_delivers_all_that_was_taken(stage, available):
    queue, received = filled(available), []
    async with HOLDING[stage](ap.from_queue(queue)).iterate() as run:
        async for x in run:
            received.append(x)
            if len(received) == 3:
                await asyncio.sleep(0.02)
                run.stop()
    assert sorted(received) == list(range(available - queue.qsize()))
    assert len(received) < 100_000


@pytest.mark.parametrize("turns", range(6))
async def test_stop_while_an_anyio_stream_hands_over(turns):
    send, receive = anyio.create_memory_object_stream(1)
    with send, receive:
        run = ap.from_queue(receive).iterate()
        consumer = asyncio.create_task(run._collect())
        await until(lambda: send.statistics().tasks_waiting_receive)
        run.stop()
        for _ in range(turns):
            await asyncio.sleep(0)
        send.send_nowait("message")
        assert len(await consumer) + send.statistics().current_buffer_used == 1


async def test_a_closed_anyio_stream_ends_the_run():
    send, receive = anyio.create_memory_object_stream(5)
    with receive:
        with send:
            send.send_nowait(1)
        assert await ap.from_iterable(receive).collect() == [1]


def test_stop_from_another_thread_on_a_sync_iterator():
    numbers, received = itertools.count(), []
    with ap.from_iterable(numbers).map(abs).batch(1000).iterate() as run:
        for batch in run:
            if not received:
                threading.Thread(target=run.stop).start()
            received += batch.tolist()
    assert received == list(range(next(numbers)))


async def test_stop_ends_a_wait_inside_an_async_generator():
    async def messages():
        yield 1
        asyncio.get_running_loop().call_later(0.05, run.stop)
        await asyncio.Event().wait()

    for source in (messages, messages()):
        async with ap.from_iterable(source).batch(4).iterate() as run:
            assert plain([batch async for batch in run]) == [[1]]


def test_a_live_source_has_no_second_pass_and_no_state():
    pipe = ap.from_iterable(iter(range(3)))
    with pytest.raises(ap.StateError, match="live source"):
        pipe.iterate().state_dict()
    with pytest.raises(ap.ArgumentError, match="second pass"):
        pipe.repeat()
    assert list(pipe) == [0, 1, 2]
    with pytest.raises(ap.PipelineError, match="generator function"):
        list(pipe)
    assert list(ap.from_iterable(iter("ab")).cache().repeat(2)) == list("abab")


def test_the_state_after_stop_is_exact_or_refused():
    pipe = ap.range(10**6).map(abs).batch(10)
    with pipe.iterate() as run:
        next(run)
        run.stop()
        received = 10 + sum(map(len, run))
    assert received < 10**6
    assert next(pipe.iterate(state=run.state_dict()))[0] == received
    with ap.from_iterable(itertools.count).shuffle(100).iterate() as run:
        next(run)
        run.stop()
        list(run)
    with pytest.raises(ap.StateError, match="before calling stop"):
        run.state_dict()


async def test_zip_takes_no_message_that_would_find_no_partner():
    queue = filled(9)
    assert len(await ap.zip(ap.from_queue(queue), ap.range(3)).collect()) == 3
    assert queue.qsize() == 6


async def test_stop_leaves_zip_a_partner_for_each_message_that_was_read():
    queue = filled(300)
    numbers = ap.from_iterable(itertools.count, read_ahead=False)
    async with ap.zip(ap.from_queue(queue).prefetch(300), numbers).iterate() as run:
        first = await anext(run)
        await until(queue.empty)
        run.stop()
        assert [first] + [pair async for pair in run] == [(x, x) for x in range(300)]


async def test_stop_reaches_a_source_that_apply_pulls_from_tasks_of_its_own():
    async def stage(elements):
        while (x := await asyncio.ensure_future(anext(elements, None))) is not None:
            yield x

    async with ap.from_queue(filled(2)).apply(stage).iterate() as run, asyncio.timeout(20):
        assert [await anext(run), await anext(run)] == [0, 1]
        asyncio.get_running_loop().call_later(0.05, run.stop)
        assert [x async for x in run] == []


@pytest.mark.parametrize("awaits", [False, True])
@pytest.mark.parametrize("stage", ["flat_map", "interleave"])
async def test_stop_delivers_the_lists_made_of_what_a_generator_function_gave(stage, awaits):
    taken = []

    async def messages():
        for value in itertools.count():
            taken.append(value)
            yield value

    lane = (lambda x: passed([x] * 3)) if awaits else (lambda x: [x] * 3)
    async with getattr(ap.from_iterable(messages), stage)(lane).iterate() as run:
        received = [await anext(run) for _ in range(100)]
        run.stop()
        received += [x async for x in run]
    assert sorted(received) == sorted(taken * 3)


@pytest.mark.parametrize("lane", [itertools.count, lambda x: ap.range(x, 10**15)])
async def test_stop_ends_flat_map_at_a_lane_that_is_a_source_itself(lane):
    async with ap.range(10**6).flat_map(lane).iterate() as run, asyncio.timeout(20):
        received = [await anext(run)]
        run.stop()
        received += [x async for x in run]
    assert received == list(range(len(received)))


@pytest.mark.parametrize("stage", ["zip", "shard"])
def test_a_batch_that_stop_ended_early_never_shifts_pairs_or_shards(stage):
    partners = []

    def numbers():
        yield from range(3)
        wait_until(lambda: stage == "shard" or len(partners) >= 6)
        run.stop()
        yield from range(3, 100)

    batches = ap.from_iterable(numbers).batch(3)
    paired = ap.zip(batches, ap.range(100).map(partners.append).batch(3))
    with (paired if stage == "zip" else batches.shard(1, 0)).iterate() as run:
        assert len(list(run)) == 2
        with pytest.raises(ap.StateError, match="stop"):
            run.state_dict()
