"""Large objects over several connections."""

import asyncio
import random
from dataclasses import replace

import pytest

from asyncpipe.core.errors import StorageError
from asyncpipe.storage import ranges
from asyncpipe.storage.download import RangeReader
from asyncpipe.storage.reader import open_file, open_random
from asyncpipe.storage.session import session_of
from tests.storage.reading import eventually, file, read
from tests.storage.server import Act

PART = 20_000
LARGE = random.Random(2).randbytes(12 * PART + 7)
SLOW = Act(drip=(2500, 0.004))


@pytest.fixture
def url(server, monkeypatch):
    monkeypatch.setattr(ranges, "PART", PART)
    monkeypatch.setattr(ranges, "_PATIENCE", 0.005)
    # A reader that is held up finds the data waiting, and rightly sees no slow connection. So it
    # gets one drip at a time, on a clock that only the drips move.
    (size, pause), clock, read_block = SLOW.drip, [0.0], RangeReader.read

    async def read_drip(cursor):
        clock[0] += pause
        return await read_block(cursor)

    monkeypatch.setattr(RangeReader, "read", read_drip)
    monkeypatch.setattr(ranges, "perf_counter", lambda: clock[0])
    for transport in "aiohttp", "httpx":
        monkeypatch.setattr(f"asyncpipe.storage.{transport}_transport.BLOCK", size)
    server.always = SLOW
    return server.put("/large", LARGE)


async def watch(context, work):
    """The result, and the most extra connections and bytes that were in use on the way."""
    task, connections, held = asyncio.ensure_future(work), 0, 0
    while not task.done():
        connections = max(connections, session_of(context).extra_connections)
        held = max(held, context.shared.budget.used)
        await asyncio.sleep(0.001)
    return task.result(), connections, held


@pytest.mark.parametrize("offset", [0, 12_345])
async def test_a_slow_connection_gets_company(context, server, client, url, offset):
    content, connections, _ = await watch(context, read(context, url, offset, client=client))
    assert content == LARGE[offset:]
    assert connections == 8
    assert context.shared.budget.used == context.meter.retries == 0


async def test_a_long_range_is_split_too(context, server, url):
    opened = await open_random(context, file(url))
    assert await opened.read(99, 11 * PART) == LARGE[99 : 11 * PART]
    assert len(server.requests) > 3


async def test_many_streams_share_the_extra_connections(context, url):
    reads = asyncio.gather(*(read(context, url, parallel_ranges=3) for _ in range(8)))
    contents, connections, _ = await watch(context, reads)
    assert (contents, connections) == ([LARGE] * 8, 3)


async def test_parts_stay_within_the_memory_budget(context, url):
    context.shared.budget.limit = 5 * PART
    content, _, held = await watch(context, read(context, url))
    assert (content, held) == (LARGE, 2 * PART)


async def test_one_connection_where_more_would_not_help(context, server, url):
    assert await read(context, url, parallel_ranges=0) == LARGE
    server.always = replace(SLOW, validators=())
    assert await read(context, url) == LARGE
    assert len(server.requests) == 2


async def test_a_slow_consumer_needs_no_more_connections(context, server, url, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(ranges, "perf_counter", lambda: clock.append(clock[-1] + 0.01) or clock[-1])
    opened = await open_file(context, file(url))
    async for _ in opened.blocks():
        clock.append(clock[-1] + 1)
    assert len(server.requests) == 1


@pytest.mark.parametrize("seed", range(4))
async def test_parts_that_fail_change_nothing(context, server, url, seed):
    rng = random.Random(seed)
    cuts = [replace(SLOW, cut=rng.randrange(PART), how=how) for how in ("close", "reset")]
    faults = [SLOW, Act(status=503), Act(ranges=False), Act(gzip="dynamic"), *cuts]
    server.plan = [SLOW, *rng.choices(faults, [6, 2, 1, seed // 3, 3, 3], k=20)]
    assert await read(context, url, retries=30) == LARGE


async def test_the_first_connection_goes_on_if_no_other_is_allowed(context, server, url):
    server.plan, server.always = [Act(drip=(500, 0.002))], Act(status=403)
    blocks = (await open_file(context, file(url))).blocks()
    content = b""
    async for block in blocks:
        content += block
        await eventually(lambda: not session_of(context).extra_connections)
    assert content == LARGE
    assert len(server.requests) > 1


async def test_a_change_between_parts_is_an_error(context, server, url):
    change = Act(before=lambda: server.put("/large", LARGE[::-1]))
    server.plan = [replace(SLOW, cut=5 * PART), change]
    with pytest.raises(StorageError, match="changed while"):
        await read(context, url)


async def test_leaving_early_stops_every_part(context, server, url):
    server.plan, server.always = [SLOW], Act(cut=10, how="stall")
    blocks = (await open_file(context, file(url))).blocks()
    while not session_of(context).extra_connections:
        await anext(blocks)
    await eventually(lambda: len(server.requests) == 9)
    await blocks.aclose()
    assert session_of(context).extra_connections == context.shared.budget.used == 0
    await eventually(lambda: not server.connections)
