"""`merge`: elements as they arrive."""

import asyncio

import pytest

import asyncpipe as ap
from tests.stages.test_live_sources import filled
from tests.support import until, until_error


async def test_an_idle_input_holds_back_no_other():
    queues = asyncio.Queue(), asyncio.Queue()
    async with ap.merge(*map(ap.from_queue, queues)).iterate() as run, asyncio.timeout(20):
        for message in 0, 1, 3, 5, 4:
            queues[message % 2].put_nowait(message)
            assert await anext(run) == message
    await until(lambda: len(asyncio.all_tasks()) == 1)


def test_all_elements_come_and_each_input_keeps_its_order():
    pipe = ap.merge(ap.range(500), ap.range(-1, -300, -1).map(int), ap.range(0))
    items = list(pipe)
    assert len(pipe) == len(items) == 799
    assert [x for x in items if x >= 0] == list(range(500))
    assert [x for x in items if x < 0] == list(range(-1, -300, -1))


async def test_busy_inputs_take_turns_and_lose_at_most_one_message_each_at_a_break():
    queues = filled(100), filled(100), filled(100)
    assert len(await ap.merge(*map(ap.from_queue, queues)).take(30).collect()) == 30
    assert all(queue.qsize() in (89, 90) for queue in queues)


@pytest.mark.parametrize("after", range(1, 8))
async def test_stop_delivers_all_that_was_taken(after):
    queues, received = (filled(2), filled(50), filled(50)), 0
    a, b, c = map(ap.from_queue, queues)
    async with ap.merge(a, b.prefetch(5), c.batch(3).unbatch()).batch(2).iterate() as run:
        async for batch in run:
            received += len(batch)
            if received >= after:
                run.stop()
    assert received == 102 - sum(queue.qsize() for queue in queues) < 102


def test_an_error_ends_it_though_another_input_is_idle():
    pipe = ap.merge(ap.from_queue(asyncio.Queue()), ap.range(2, -1, -1).map(lambda x: 2 // x))
    assert until_error(pipe, ZeroDivisionError)[0] == [1, 2]


def test_it_has_no_state_and_takes_only_pipelines():
    with pytest.raises(ap.StateError, match="arrive"):
        ap.merge(ap.range(1), ap.range(1)).iterate().state_dict()
    with pytest.raises(ap.ArgumentTypeError, match=r"merge\(a, b\)"):
        ap.merge([ap.range(1)])
