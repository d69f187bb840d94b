"""The resumable reader against a server that fails in every way that it knows."""

import asyncio
import email.utils
import gzip
import random
import socket
import time
import zlib

import pytest

from asyncpipe.core.errors import StateError, StorageError
from asyncpipe.storage import download
from asyncpipe.storage.reader import file_version, open_file, open_random
from asyncpipe.storage.reply import BLOCK
from tests.storage.reading import DATA, drain, eventually, file, read
from tests.storage.server import Act


@pytest.fixture
def url(server):
    return server.put("/data", DATA)


@pytest.fixture
def waits(monkeypatch):
    """The back-off delays, which are recorded and not waited for."""
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(download, "sleep", sleep)
    return waits


@pytest.mark.parametrize("how", ["close", "reset"])
@pytest.mark.parametrize("framing", ["length", "chunked", "close"])
async def test_a_break_at_every_byte(context, server, client, how, framing):
    url = server.put("/small", DATA[:12])
    for cut in range(-1, 12):
        server.plan = [Act(cut=cut, how=how, framing=framing)]
        assert await read(context, url, client=client) == DATA[:12]


async def test_progress_refills_the_retry_budget(context, server, client, url):
    server.always = Act(cut=500)
    assert await read(context, url, client=client, retries=1) == DATA
    assert context.meter.retries >= 39
    assert server.sent < 1.01 * len(DATA)


@pytest.mark.parametrize("seed", range(4))
async def test_random_faults_change_nothing(context, server, client, url, seed):
    rng = random.Random(seed)
    for _ in range(6):
        validators = rng.choice([("ETag",), ("Last-Modified",), ()])
        encoded = ["", "", "stored", "dynamic"] if validators == ("ETag",) else [""]
        server.always = Act(validators=validators)
        server.plan = [
            Act(
                status=rng.choice([None, None, None, 503]),
                cut=rng.randrange(-1, 9000),
                how=rng.choice(["close", "reset"]),
                ranges=rng.random() < 0.7,
                gzip=rng.choice(encoded),
                validators=validators,
            )
            for _ in range(6)
        ]
        offset = rng.choice([0, 1, len(DATA), rng.randrange(len(DATA))])
        assert await read(context, url, offset, client=client) == DATA[offset:]


@pytest.mark.parametrize("cut", [-1, 0, 5000])
async def test_a_stall_is_resumed(context, server, client, url, cut):
    server.plan = [Act(cut=cut, how="stall")]
    assert await read(context, url, client=client, timeout=0.1) == DATA
    assert asyncio.current_task().cancelling() == 0


async def test_endless_silence_is_an_error(context, server, url):
    server.always = Act(cut=0, how="stall")
    with pytest.raises(StorageError, match=r"at byte 0: the server was silent for 0\.05 s"):
        await read(context, url, timeout=0.05, retries=1)


async def test_a_timeout_is_for_idleness_not_for_the_file_or_the_consumer(context, server, url):
    await read(context, url)
    server.always = Act(drip=(400, 0.02))
    opened = await open_file(context, file(url, timeout=0.6, retries=0))
    blocks = []
    async for block in opened.blocks():
        blocks.append(block)
        if len(blocks) == 1:
            await asyncio.sleep(0.8)
    assert b"".join(blocks) == DATA


async def test_a_blocked_loop_is_not_a_silent_server(context, server, url):
    await read(context, url)
    loop = asyncio.get_running_loop()
    server.plan = [Act(before=lambda: loop.call_soon_threadsafe(time.sleep, 0.8))]
    assert await read(context, url, timeout=0.6, retries=0) == DATA


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504])
async def test_backs_off_with_jitter(context, server, client, url, waits, status):
    server.plan = [Act(status=status)] * 5
    assert await read(context, url, client=client) == DATA
    shares = [wait / (download.FIRST_DELAY * 2**n) for n, wait in enumerate(waits)]
    assert len(set(shares)) == context.meter.retries == 5
    assert all(0.5 <= share <= 1 for share in shares)


async def test_honours_retry_after(context, server, url, waits):
    date = email.utils.formatdate(time.time() + 200, usegmt=True)
    values = ["7", date, "99999999", "soon", "nan", "-5"]
    server.plan = [Act(status=429, headers={"Retry-After": value}) for value in values]
    assert await read(context, url) == DATA
    assert waits[1] == pytest.approx(175, abs=26)
    assert [round(wait) for wait in waits[:1] + waits[2:]] == [7, 300, 0, 0, 0]


@pytest.mark.parametrize(
    ("status", "kind"),
    [(403, PermissionError), (404, FileNotFoundError), (400, StorageError), (304, StorageError)],
)
async def test_a_refusal_fails_at_once(context, server, client, url, status, kind):
    server.always = Act(status=status)
    with pytest.raises(kind, match=url) as caught:
        await read(context, url, client=client)
    assert isinstance(caught.value, StorageError)
    assert len(server.requests) == 1


async def test_gives_up_and_says_where(context, server, url):
    server.plan, server.always = [Act(cut=123)], Act(status=503)
    with pytest.raises(StorageError, match=r"at byte 123: HTTP status 503 \(tried 4 times"):
        await read(context, url, retries=3)


async def test_nobody_listens(context, client):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{ours.getsockname()[1]}/x"
        with pytest.raises(StorageError, match="tried 3 times"):
            await read(context, url, client=client, retries=2)


async def test_an_ignored_range_doubles_no_byte(context, server, client, url):
    server.plan = [Act(cut=cut, ranges=False) for cut in (7000, 3000, 7000, 15000)]
    server.always = Act(ranges=False)
    assert await read(context, url, client=client) == DATA
    assert await read(context, url, 1234, client=client) == DATA[1234:]


async def test_a_range_from_the_wrong_byte_is_refused(context, server, url):
    server.always = Act(headers={"Content-Range": "bytes 600-19999/20000"})
    with pytest.raises(StorageError, match="wrong byte"):
        await read(context, url, 500)


@pytest.mark.parametrize("validators", [("ETag",), ()])
@pytest.mark.parametrize("new", [DATA[::-1], DATA[:100], DATA * 2, b""], ids=len)
async def test_an_object_that_changes_is_an_error(context, server, client, url, validators, new):
    server.always = Act(validators=validators)
    server.plan = [
        Act(cut=5000, validators=validators),
        Act(before=lambda: server.put("/data", new), validators=validators),
    ]
    with pytest.raises(StorageError, match="changed while"):
        await read(context, url, client=client)


async def test_a_new_modification_time_is_a_change(context, server, url):
    later = {"Last-Modified": "Fri, 02 Jan 2026 00:00:00 GMT"}
    server.plan = [Act(cut=9, validators=("Last-Modified",)), Act(validators=(), headers=later)]
    with pytest.raises(StorageError, match="changed while"):
        await read(context, url)


async def test_a_saved_version_is_checked(context, server, url):
    version = await file_version(context, file(url))
    assert await read(context, url, 15_000, version) == DATA[15_000:]
    assert await read(context, url, len(DATA), version) == b""
    assert server.sent < 5010
    server.put("/data", DATA[::-1])
    with pytest.raises(StateError, match=r"iterate\(epoch="):
        await read(context, url, 15_000, version)
    with pytest.raises(StateError, match="has changed"):
        await open_random(context, file(url), version=version)


@pytest.mark.parametrize("mode", ["stored", "dynamic"])
@pytest.mark.parametrize("framing", ["length", "chunked", "close"])
async def test_unasked_gzip_is_undone(context, server, client, mode, framing):
    text = DATA.hex().encode()
    url = server.put("/text", text)
    server.always = Act(gzip=mode, framing=framing)
    for offset in 0, 777, len(text) - 5, len(text):
        server.plan = [Act(gzip=mode, framing=framing, cut=cut) for cut in (5000, 15_000)]
        assert await read(context, url, offset, client=client) == text[offset:]
    assert server.requests[0].headers["accept-encoding"] == "identity"


@pytest.mark.parametrize(
    ("coding", "body"),
    [
        ("gzip", gzip.compress(DATA[:9]) + gzip.compress(DATA[9:])),
        ("deflate", zlib.compress(DATA)),
        ("deflate, GZIP", gzip.compress(zlib.compress(DATA))),
        ("utf-8", DATA),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_other_encodings(context, server, coding, body):
    server.always = Act(headers={"Content-Encoding": coding})
    assert await read(context, server.put("/x", body)) == DATA


@pytest.mark.parametrize(
    ("coding", "body"), [("br", b"?"), ("gzip", gzip.compress(b"a" * 99)[:-4]), ("gzip", b"a" * 99)]
)
async def test_an_encoding_that_cannot_be_undone(context, server, coding, body):
    server.always = Act(headers={"Content-Encoding": coding})
    with pytest.raises(StorageError, match=f"Content-Encoding {coding}"):
        await read(context, server.put("/x", body))


@pytest.mark.parametrize("mode", ["", "stored"])
async def test_blocks_are_bounded(context, server, client, mode):
    server.always = Act(gzip=mode)
    opened = await open_file(context, file(server.put("/zeros", bytes(5 << 20)), client=client))
    sizes = [len(block) async for block in opened.blocks()]
    assert sum(sizes) == 5 << 20
    assert max(sizes) <= BLOCK


async def test_the_first_block_does_not_wait_for_the_rest(context, server, client, url):
    server.always = Act(cut=10, how="stall")
    opened = await open_file(context, file(url, client=client, timeout=None))
    blocks = opened.blocks()
    assert await anext(blocks) == DATA[:10]
    await blocks.aclose()
    await eventually(lambda: not server.connections)


async def test_an_empty_object(context, server, client):
    empty = file(server.put("/empty", b""), client=client)
    opened = await open_file(context, empty)
    assert (opened.size, await drain(opened)) == (0, b"")
    assert await file_version(context, empty) == opened.version
    assert (await open_random(context, empty)).size == 0


async def test_random_access_fetches_only_what_is_asked(context, server, client, url):
    opened = await open_random(context, file(url, client=client))
    server.plan = [Act(cut=40), Act(status=503)]
    spans = [(0, 100), (19_950, 20_500), (7000, 7100), (5, 5)]
    parts = await asyncio.gather(*(opened.read(*span) for span in spans))
    assert parts == [DATA[start:stop] for start, stop in spans]
    assert (opened.size, server.sent) == (len(DATA), 251)
    server.put("/data", DATA[::-1])
    with pytest.raises(StorageError, match="changed while"):
        await opened.read(0, 10)


@pytest.mark.parametrize("act", [Act(ranges=False), Act(gzip="stored"), Act(validators=())])
async def test_random_access_without_ranges(context, server, url, act, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    server.always = act
    opened = await open_random(context, file(url))
    asked = len(server.requests)
    assert [await opened.read(900, 999), await opened.read(3, 9)] == [DATA[900:999], DATA[3:9]]
    assert (opened.size, len(server.requests)) == (len(DATA), asked)
    await context.scope.close()
    assert not list(tmp_path.iterdir())


async def test_connections_are_reused_and_end_with_the_run(context, server, client, url):
    for _ in range(5):
        await read(context, url, client=client)
    assert len({request.port for request in server.requests}) == 1
    assert not context.scope.streams
    server.always = Act(cut=10, how="stall")
    await open_file(context, file(url, client=client))
    await context.scope.close()
    await eventually(lambda: not server.connections)
    assert client is None or not client.is_closed


async def test_a_cancel_closes_the_connection(context, server, client, url):
    server.always = Act(cut=-1, how="stall")
    task = asyncio.create_task(read(context, url, client=client))
    await eventually(lambda: server.requests)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await eventually(lambda: not server.connections)
