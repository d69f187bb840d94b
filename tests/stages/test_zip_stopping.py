"""`stop()` of a zip whose inputs are all live."""

import asyncio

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


async def test_a_partner_that_never_comes_is_reported(monkeypatch, caplog):
    monkeypatch.setattr(zipping, "_PARTNER_SECONDS", 0.01)
    left = filled(1)
    async with ap.zip(ap.from_queue(left), ap.from_queue(filled(0))).iterate() as run:
        waiting = asyncio.ensure_future(anext(run, None))
        await until_empty(left)
        run.stop()
        assert await waiting is None
    assert "found no partner" in caplog.text
