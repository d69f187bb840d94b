"""The batch stages that hold elements, in workers and at `stop()`."""

import asyncio

import pytest

import asyncpipe as ap
from tests.support import plain, run_with_states

STAGES = {
    "key": lambda rows: rows.batch(3, key=lambda row: len(row["x"])),
    "whole": lambda rows: rows.pack(6, split=False, lookahead=4),
    "split": lambda rows: rows.pack(6, pad_value={"x": 0}),
    "window": lambda rows: rows.window(2).batch(2, collate={"x": list}),
}
each_stage = pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)


def row(number):
    return {"x": [number + 1] * (1 + number * number % 5)}


def numbers_in(value):
    if isinstance(value, dict):
        return numbers_in(value["x"])
    return [n for part in value for n in numbers_in(part)] if isinstance(value, list) else [value]


@each_stage
async def test_stop_delivers_every_message_that_was_taken(stage):
    queue, outputs = asyncio.Queue(), []
    for number in range(500):
        queue.put_nowait(row(number))
    async with stage(ap.from_queue(queue)).iterate() as run:
        async for output in run:
            outputs.append(plain(output))
            run.stop()
    taken = [row(number) for number in range(500 - queue.qsize())]
    assert sorted(filter(None, numbers_in(outputs))) == numbers_in(taken)


@pytest.mark.slow
@each_stage
def test_a_worker_gives_the_same_outputs_and_states(stage):
    pipe = stage(ap.range(40).map(row))
    moved = pipe.prefetch(executor="process")
    items, states = run_with_states(pipe, epoch=0)
    assert run_with_states(moved, epoch=0) == (items, states)
    assert plain(list(moved.iterate(state=states[3]))) == items[3:]
