"""Helpers that many tests share."""

import asyncio
import json
import random
import time

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.core.node import Passing


class Rechunk(Passing):
    """Moves the chunk boundaries at random, which must never show."""

    kind = "rechunk"

    def __init__(self, source, seed):
        super().__init__(source)
        self._seed = seed

    async def run(self, context, state):
        rng = random.Random(self._seed)
        async for chunk in context.open(self.source, state):
            start = 0
            while start < len(chunk.items):
                stop = start + rng.choice([1, 1, 2, 5, 50])
                yield chunk.cut(start, stop)
                start = stop
                if rng.random() < 0.3:
                    await asyncio.sleep(0)

    def needs_of_input(self, needs):
        return needs.moved()._replace(last=needs.last)


def rechunked(pipe, seed=0):
    return ap.Pipeline(Rechunk(pipe._node, seed))


def plain(value):
    """Arrays as lists, at any depth, so that == works."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    return value


def through_json(state):
    return json.loads(json.dumps(state))


def run_with_states(pipe, **options):
    """The elements, and the state before each of them and after the last."""
    with pipe.iterate(**options) as run:
        items, states = [], [through_json(run.state_dict())]
        for item in run:
            items.append(plain(item))
            states.append(through_json(run.state_dict()))
    return items, states


def assert_resumes_everywhere(make, every=1):
    """From each cut, a newly built pipeline gives the rest, and passes through the same states."""
    items, states = run_with_states(make(), epoch=3)
    for cut in {*range(0, len(states), every), len(items)}:
        assert run_with_states(make(), state=states[cut]) == (items[cut:], states[cut:]), cut
    return items


def until_error(pipe, kind):
    """The elements before the error, and the error."""
    items = []
    try:
        for item in pipe:
            items.append(plain(item))
    except kind as error:
        return items, error
    raise AssertionError(f"no {kind.__name__} after {items}")


def notes(error):
    return "\n".join(getattr(error, "__notes__", ()))


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


async def until(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.002)


def seeds(quick, stop, start=0):
    """The first few run by default, and the others with the slow tests."""
    rest = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(start + quick, stop))
    return [*range(start, start + quick), *rest]
