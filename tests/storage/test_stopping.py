"""`stop()` does not wait for a server, and leaves a state that resumes exactly."""

import asyncio
import gzip
import io
import random
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncpipe as ap
from asyncpipe.core.stopping import Stop, Stopped
from asyncpipe.sources.waiting import unless_stopped
from tests.storage.reading import eventually
from tests.storage.server import Act

WORDS = [random.Random(n).randbytes(100).hex() for n in range(2000)]
TEXT = "\n".join(WORDS).encode()
PATIENT = ap.Storage(timeout=None, retries=1000)
TROUBLES = {
    "no headers": Act(cut=-1, how="stall"),
    "no body": Act(cut=0, how="stall"),
    "busy": Act(status=503, headers={"Retry-After": "200"}),
}


def tar():
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for number, word in enumerate(WORDS[:200]):
            (info := tarfile.TarInfo(f"{number}.txt")).size = len(word)
            archive.addfile(info, io.BytesIO(word.encode()))
    return out.getvalue()


def parquet():
    pq.write_table(pa.table({"word": WORDS}), out := io.BytesIO(), row_group_size=200)
    return out.getvalue()


READERS = {
    "lines": (ap.read_lines, lambda: TEXT),
    "gzip": (ap.read_lines, lambda: gzip.compress(TEXT)),
    "tar": (ap.read_webdataset, tar),
    "parquet": (ap.read_parquet, parquet),
}


async def stopped_when(pipe, condition):
    """What a run gave, and its state, if stopped once `condition(given)` holds."""
    given = []

    async def consume():
        async for element in run:
            given.append(element)

    async with asyncio.timeout(20), pipe.iterate() as run:
        task = asyncio.create_task(consume())
        await eventually(lambda: condition(given))
        await asyncio.sleep(0.05)
        assert not task.done()
        run.stop()
        await task
    return given, run.state_dict()


async def rest(pipe, state=None):
    return [element async for element in pipe.iterate(state=state)]


async def whole(pipe):
    return [element async for element in pipe.iterate(epoch=0)]


@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize("kind", READERS)
async def test_while_a_file_opens(server, client, kind, trouble):
    read, content = READERS[kind]
    storage = ap.Storage(timeout=None, client=client)
    pipe = read(server.put("/a", content()), storage=storage)
    server.always = TROUBLES[trouble]
    given, state = await stopped_when(pipe, lambda _: server.requests)
    server.always = Act()
    assert given + await rest(pipe, state) == await whole(pipe)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("kind", READERS)
async def test_in_the_midst_of_a_file(server, kind, shuffled):
    read, make = READERS[kind]
    content = make()
    half = len(content) // 2
    pipe = read([server.put(f"/{n}", content) for n in range(2)], storage=PATIENT)
    pipe = pipe.shuffle(5, seed=0) if shuffled else pipe

    def stall_halfway(request):
        if kind != "parquet":
            return Act(cut=half, how="stall")
        return TROUBLES["no body"] if half < request.start < 1.5 * half else Act()

    server.always = stall_halfway
    given, state = await stopped_when(pipe, bool)
    server.always = Act()
    assert given + await rest(pipe, state) == await whole(pipe)


async def test_a_file_is_not_skipped_for_it(server, caplog):
    pipe = ap.read_jsonl(server.put("/a", b"123\n" * 1000), storage=PATIENT, on_error="skip")
    server.always = Act(cut=2001, how="stall")
    given, state = await stopped_when(pipe, bool)
    server.always = Act()
    assert given + await rest(pipe, state) == [123] * 1000
    assert not caplog.records


async def test_in_a_lane_of_another_process(server):
    files = ap.list_files(server.put("/a", TEXT), storage=PATIENT)
    pipe = files.interleave(ap.read_lines, 1, executor="process")
    server.always = Act(cut=len(TEXT) // 2, how="stall")
    given, state = await stopped_when(pipe, bool)
    server.always = Act()
    assert given + await rest(pipe, state) == WORDS


async def test_while_a_disk_cache_asks_for_versions(server, tmp_path):
    pipe = ap.read_lines(server.put("/a", TEXT), storage=PATIENT).cache(tmp_path)
    server.always = TROUBLES["no headers"]
    given, state = await stopped_when(pipe, lambda _: server.requests)
    server.always = Act()
    assert given + await rest(pipe, state) == WORDS


async def test_while_a_bucket_is_listed(server):
    pytest.importorskip("obstore")
    options = {"endpoint": server.url, "skip_signature": True, "region": "us-east-1"}
    pipe = ap.list_files("s3://box/*", storage=ap.Storage(options=options, retries=0))
    server.always = TROUBLES["no headers"]
    given, _ = await stopped_when(pipe, lambda _: server.requests)
    assert given == []


@pytest.mark.parametrize("also_cancelled", [False, True])
async def test_a_read_cannot_hide_the_stop_or_another_cancel(also_cancelled):
    async def read():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            raise ap.StorageError("broken") from None

    async def outcome():
        try:
            await unless_stopped(stop, read)
        except (Stopped, asyncio.CancelledError) as error:
            return type(error), asyncio.current_task().cancelling()

    stop = Stop()
    task = asyncio.create_task(outcome())
    await asyncio.sleep(0)
    stop.announce()
    if also_cancelled:
        task.cancel()
    assert await task == ((asyncio.CancelledError, 1) if also_cancelled else (Stopped, 0))
