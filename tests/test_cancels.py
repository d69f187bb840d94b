"""Closing ends a run whatever the user's async code makes of the cancel."""

import asyncio
import contextlib

import pytest

import asyncpipe as ap
from tests.support import until


class Stubborn:
    """Waits until it is cancelled, and then goes on or raises something else."""

    def __init__(self, error):
        self.error, self.waits = error, 0

    async def wait(self, result=None):
        self.waits += 1
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        if self.error:
            raise self.error
        return result

    async def endless(self):
        while True:
            yield await self.wait(0)

    async def ending(self):
        yield 0
        await self.wait()


def late(stubborn):
    async def fn(x):
        return x if x < 3000 else await stubborn.wait(x)

    return fn


PLACES = {
    "map": lambda s: ap.range(5).map(s.wait),
    "retried map": lambda s: ap.range(5).map(s.wait, retries=5),
    "long job of a lambda": lambda s: ap.range(10**5).map(lambda x: late(s)(x)),
    "source": lambda s: ap.from_iterable(s.endless),
    "source that ends": lambda s: ap.from_iterable(s.ending()).batch(9).prefetch(1),
    "live source": lambda s: ap.from_iterable(s.endless()),
    "maker of a source": lambda s: ap.from_iterable(lambda: s.wait([1, 2, 3])),
    "maker of a lane": lambda s: ap.range(5).flat_map(lambda x: s.wait([x])),
    "lane": lambda s: ap.range(5).interleave(lambda _: s.endless()),
    "apply": lambda s: ap.range(5).apply(lambda _: s.endless()),
    "on_error": lambda s: ap.range(5).map(lambda x: 1 / 0, on_error=lambda *_: s.wait()),
}


@pytest.mark.parametrize("error", [None, ConnectionError])
@pytest.mark.parametrize("place", PLACES)
async def test_code_that_swallows_the_cancel_cannot_keep_a_run_open(place, error):
    stubborn = Stubborn(error)
    consumer = asyncio.create_task(PLACES[place](stubborn).collect())
    await until(lambda: stubborn.waits)
    consumer.cancel()
    await until(lambda: len(asyncio.all_tasks()) == 1)
    assert consumer.cancelled()


async def test_a_source_that_left_a_cancel_pending_can_be_stopped_and_closed():
    async def source():
        # As a TaskGroup does before Python 3.13, when a child fails during its exit.
        asyncio.current_task().cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0)
        yield 0
        await asyncio.Event().wait()

    async with ap.from_iterable(source()).iterate() as run:
        asyncio.get_running_loop().call_later(0.05, run.stop)
        assert [x async for x in run] == [0]
    assert await anext(aiter(ap.from_iterable(source()))) == 0
    await until(lambda: len(asyncio.all_tasks()) == 1)


@pytest.mark.parametrize("read_ahead", [False, True])
def test_the_end_of_asyncio_run_does_not_cut_cleanup_short(read_ahead):
    closed, kept = [], []

    async def source():
        try:
            yield 0
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.02)
            closed.append(True)

    async def main():
        kept.append(ap.from_iterable(source, read_ahead=read_ahead).map(abs).iterate())
        await anext(kept[0])

    asyncio.run(main())
    assert closed
