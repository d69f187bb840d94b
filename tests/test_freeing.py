"""Elements are freed without the garbage collector, which large arrays seldom bring on."""

import asyncio
import gc
import time
import weakref
from collections import deque
from contextlib import suppress
from itertools import count

import pytest

import asyncpipe as ap
from tests.support import until, wait_until


class Element:
    pass


class Maker:
    def __init__(self):
        self.alive, self._numbers = weakref.WeakSet(), count()

    def __call__(self, _=None):
        element = Element()
        element.number = next(self._numbers)
        self.alive.add(element)
        return element

    def mapped(self, length=10**6):
        return ap.range(length).map(self)

    def generate(self, length=10**6):
        for _ in range(length):
            yield self()

    async def generate_async(self, length=10**6):
        for _ in range(length):
            await asyncio.sleep(0)
            yield self()


def slow(element):
    time.sleep(0.0001)
    return element


async def passing(element):
    await asyncio.sleep(0)
    return element


def picky(element):
    if element.number % 7 == 6:
        raise ValueError
    return element


async def picky_async(element):
    return picky(element)


@pytest.fixture
def make():
    gc.disable()
    yield Maker()
    gc.enable()


ENDLESS = {
    "prefetch": lambda make: make.mapped().prefetch(50),
    "tasks": lambda make: make.mapped().map(passing, concurrency=4).prefetch(),
    "threads": lambda make: make.mapped().map(slow, concurrency=3).batch(4, collate=list),
    "timeout": lambda make: make.mapped().map(slow, timeout=50).prefetch(),
    "lanes": lambda make: ap.range(99).interleave(lambda _: make.mapped(), 3),
    "generator": lambda make: ap.zip(make.mapped(), ap.from_iterable(make.generate)).prefetch(),
    "async generator": lambda make: ap.from_iterable(make.generate_async).prefetch(9),
}
SKIP = {"on_error": "skip"}
FINITE = {
    "generators": lambda make: ap.range(9).interleave(lambda _: make.generate(30), 3),
    "flat_map": lambda make: ap.range(9).flat_map(lambda _: make.generate(30)).map(slow),
    "raise": lambda make: make.mapped(99).map(picky).prefetch(),
    "skip": lambda make: make.mapped(99).map(picky, **SKIP),
    "skip async": lambda make: make.mapped(99).map(picky_async, concurrency=3, **SKIP),
    "callback": lambda make: make.mapped(99).map(picky, on_error=lambda error, element: None),
    "batch_size": lambda make: make.mapped(99).map(
        lambda elements: list(map(picky, elements)), batch_size=4, **SKIP
    ),
    "a lane's function": lambda make: make.mapped(99).flat_map(lambda x: [picky(x)], **SKIP),
    "a lane": lambda make: ap.range(9).interleave(
        lambda _: map(picky, make.generate(30)), 3, **SKIP
    ),
    "an async lane": lambda make: ap.range(9).interleave(
        lambda _: (picky(x) async for x in make.generate_async(30)), 3, **SKIP
    ),
}


@pytest.mark.parametrize("build", ENDLESS.values(), ids=ENDLESS)
def test_after_leaving_for(make, build):
    for pause in [0, 0.0002, 0.001] * 5:
        with build(make).iterate() as run:
            next(run)
            time.sleep(pause)
    wait_until(lambda: not make.alive)


@pytest.mark.parametrize("build", ENDLESS.values(), ids=ENDLESS)
async def test_after_leaving_async_for(make, build):
    for turns in range(15):
        async with build(make).iterate() as run:
            await anext(run)
            for _ in range(turns):
                await asyncio.sleep(0)
    await until(lambda: not make.alive)


@pytest.mark.parametrize("build", FINITE.values(), ids=FINITE)
def test_after_ends_and_errors(make, build):
    with suppress(ValueError):
        deque(build(make), maxlen=0)
    wait_until(lambda: not make.alive)
