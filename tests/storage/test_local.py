import asyncio
import os
import random
import threading

import pytest

from asyncpipe.core import threads
from asyncpipe.core.errors import StateError, StorageError
from asyncpipe.storage.reader import file_version, open_file, open_random
from asyncpipe.storage.reply import BLOCK
from tests.storage.reading import drain, eventually, file, read

LARGE = random.Random(1).randbytes(2 * BLOCK + 5)


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "a #%41 é").write_bytes(LARGE)
    return path


@pytest.mark.parametrize("size", [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, len(LARGE)])
async def test_any_size_from_any_offset(context, path, size):
    path.write_bytes(LARGE[:size])
    for offset in {0, size // 2, size}:
        assert await read(context, path, offset) == LARGE[offset:size]
    assert await read(context, path.as_uri()) == LARGE[:size]


async def test_a_small_file_costs_one_hop(context, path, monkeypatch):
    hops, start = [], threads.start
    monkeypatch.setattr(threads, "start", lambda work: (hops.append(work), start(work)))
    path.write_bytes(b"small")
    assert await read(context, path) == b"small"
    assert (len(hops), context.scope.streams) == (1, {})


async def test_errors_name_the_file_and_the_way_out(context, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"cannot read .*gone") as caught:
        await read(context, tmp_path / "gone")
    assert isinstance(caught.value, StorageError)
    with pytest.raises(StorageError, match=r"write .*/$"):
        await read(context, tmp_path)
    with pytest.raises(StorageError, match="three slashes"):
        await read(context, "file://data/x")


@pytest.mark.parametrize("new", [LARGE[:BLOCK], LARGE[::-1], LARGE * 2], ids=len)
async def test_a_file_that_is_rewritten_under_the_reader(context, path, new):
    os.utime(path, (1, 1))
    opened, ranges = await open_file(context, file(path)), await open_random(context, file(path))
    assert await ranges.read(5, 50) == LARGE[5:50]
    path.write_bytes(new)
    for attempt in drain(opened), ranges.read(5, 50):
        with pytest.raises(StorageError, match="changed while"):
            await attempt
    with pytest.raises(StateError, match="has changed"):
        await read(context, path, 5, opened.version)


async def test_versions_agree_and_are_recorded(context, path):
    context.files_read = {}
    opened, ranges = await open_file(context, file(path)), await open_random(context, file(path))
    assert opened.version == ranges.version == await file_version(context, file(path))
    assert context.files_read == {str(path): opened.version}


async def test_a_pipe_is_read_as_it_is_written(context, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=(LARGE,))
    writer.start()
    assert await read(context, pipe) == LARGE
    writer.join()


@pytest.mark.parametrize("first", [b"", b"first"])
async def test_a_blocked_read_is_abandoned_and_closed_when_it_returns(context, tmp_path, first):
    os.mkfifo(pipe := tmp_path / "pipe")
    task = asyncio.create_task(read(context, pipe))
    with await threads.off_loop(open, pipe, "wb", 0) as writer:
        if first:
            writer.write(first)
            await eventually(lambda: context.scope.streams)
        task.cancel()
        await asyncio.wait([task])

        def closed():
            try:
                writer.write(b"x")
            except BrokenPipeError:
                return True

        await eventually(closed)
