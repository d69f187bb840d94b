"""`stop()` of a zip whose inputs are all live."""

import asyncio
import itertools

import pytest

import asyncpipe as ap
from asyncpipe.stages import zip as zipping


def filled(count):
    queue = asyncio.Queue()
    for message in range(count):
        queue.put_nowait(message)
    return queue


async def until_empty(queue):
    while not queue.empty():
        await asyncio.sleep(0.001)


async def test_a_message_that_was_taken_waits_for_its_partner(monkeypatch):
    monkeypatch.setattr(zipping, "_PARTNER_SECONDS", 60)
    left, right = filled(1), filled(0)
    async with ap.zip(ap.from_queue(left), ap.from_queue(right)).iterate() as run:
        waiting = asyncio.ensure_future(anext(run))
        await until_empty(left)
        run.stop()
        await asyncio.sleep(0.01)
        for queue in left, right, right:
            queue.put_nowait("late")
        assert [await waiting] + [pair async for pair in run] == [(0, "late")]
    assert (left.qsize(), right.qsize()) == (1, 1)


@pytest.mark.parametrize("step", [1, -1])
async def test_what_one_input_read_ahead_gets_partners(step):
    ahead, other = filled(50), filled(80)
    inputs = [ap.from_queue(ahead).prefetch(50), ap.from_queue(other)]
    async with ap.zip(*inputs[::step]).iterate() as run:
        first = await anext(run)
        await until_empty(ahead)
        run.stop()
        assert [first] + [pair async for pair in run] == [(n, n) for n in range(50)]
    assert other.qsize() == 30


async def stopped_while_waiting(pipe, emptied, received):
    async with pipe.iterate() as run:
        watcher = asyncio.create_task(until_empty(emptied))
        watcher.add_done_callback(lambda _: run.stop())
        async for element in run:
            received.append(element)


async def test_a_partner_that_never_comes_is_an_error_after_all_else(monkeypatch):
    monkeypatch.setattr(zipping, "_PARTNER_SECONDS", 0.01)
    left, received = filled(4), []
    pipe = ap.zip(ap.from_queue(left), ap.from_queue(filled(3))).shuffle(10)
    with pytest.raises(ap.PipelineError, match="found no partner") as raised:
        await stopped_while_waiting(pipe, left, received)
    assert (sorted(received), raised.value.unpaired) == ([(0, 0), (1, 1), (2, 2)], [3])


async def test_an_unacknowledged_message_or_a_spare_number_is_no_loss(monkeypatch):
    monkeypatch.setattr(zipping, "_PARTNER_SECONDS", 0.01)
    left, received, done = filled(2), [], []
    inputs = ap.from_queue(left, on_done=done.append), ap.from_queue(filled(1))
    await stopped_while_waiting(
        ap.zip(ap.from_iterable(itertools.count()), *inputs), left, received
    )
    assert (received, done) == ([(0, 0, 0)], [0])
