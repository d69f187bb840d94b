"""Reads leave the user file descriptors, and running out of them loses no record."""

import asyncio
import contextlib
import errno
import os
import resource
import threading

import psutil
import pytest

import asyncpipe as ap
from asyncpipe.core import descriptors
from asyncpipe.core.descriptors import is_out_of_descriptors
from asyncpipe.storage import plain
from asyncpipe.storage.quota import Quota
from asyncpipe.storage.reader import open_file
from asyncpipe.tuning.controller import controller_for
from tests.storage.reading import DATA, drain, file, read
from tests.storage.server import Act, Server

LIMIT = 96


@pytest.fixture
def few(monkeypatch):
    """Only our own sums see this limit, since the servers share the process."""
    monkeypatch.setattr(descriptors, "limit", lambda: LIMIT)
    monkeypatch.setattr(descriptors, "free", lambda: LIMIT)


@contextlib.contextmanager
def none_left():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))  # The standard streams have these.
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def connections_to(*servers):
    ports = {server.server_address[1] for server in servers}
    return sum(bool(c.raddr) and c.raddr.port in ports for c in psutil.Process().net_connections())


async def test_several_fetches_leave_a_third(few, server):
    url, server.always = server.put("/a", b"a"), Act(drip=(1, 0.01))
    pipe = ap.from_iterable([url] * 150).fetch(concurrency=150)
    async with contextlib.AsyncExitStack() as stack:
        runs = [await stack.enter_async_context(pipe.iterate()) for _ in range(3)]
        for run in runs:
            for _ in range(149):
                assert await anext(run) == b"a"
        assert connections_to(server) <= 2 * LIMIT // 3


async def test_idle_connections_to_many_hosts_are_closed(few, context):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(Server()) for _ in range(24)]
        for server in servers:
            assert await read(context, server.put("/a", b"a")) == b"a"
        await asyncio.sleep(0.01)
        assert connections_to(*servers) <= LIMIT // 16 + 1


@pytest.mark.parametrize("place", ["disk", "server", "cache", "server without ranges"])
async def test_more_open_files_than_the_share(few, context, server, tmp_path, monkeypatch, place):
    monkeypatch.setattr(plain, "BLOCK", 7000)
    monkeypatch.setattr("asyncpipe.storage.local.BLOCK", 7000)
    (tmp_path / "a").write_bytes(DATA)
    server.always = Act(ranges=place != "server without ranges")
    name = tmp_path / "a" if place == "disk" else server.put("/a", DATA)
    settings = {"cache_dir": tmp_path} if place == "cache" else {}
    await read(context, name, **settings)
    before = psutil.Process().num_fds()
    opened = [await open_file(context, file(name, **settings), offset=n) for n in range(LIMIT)]
    if place in ("disk", "cache"):
        assert psutil.Process().num_fds() - before <= LIMIT // 3
    for offset in [*range(LIMIT // 2, LIMIT), *range(LIMIT // 2)]:
        assert await drain(opened[offset]) == DATA[offset:]


async def test_a_file_that_is_replaced_between_blocks(few, context, tmp_path, monkeypatch):
    monkeypatch.setattr("asyncpipe.storage.local.BLOCK", 7000)
    (tmp_path / "a").write_bytes(DATA)
    opened = [await open_file(context, file(tmp_path / "a")) for _ in range(LIMIT)]
    (tmp_path / "b").write_bytes(DATA[::-1])
    os.replace(tmp_path / "b", tmp_path / "a")
    with pytest.raises(ap.StorageError, match="changed"):
        await drain(opened[-1])


async def test_a_cancelled_wait_loses_no_descriptor(few):
    quota = Quota()
    tasks = [asyncio.create_task(quota.borrow()) for _ in range(LIMIT)]
    await asyncio.sleep(0)
    quota.give_back(
        quota.size
    )  # Some of those who waited are admitted, and cancelled all the same.
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    async with asyncio.timeout(5):
        await quota.borrow(quota.size)
    quota.close()


def test_tuning_stays_within_the_limit(few):
    for placement in "task", "thread", "process", "executor":
        assert controller_for(placement, 1000).value <= LIMIT // 3


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENFILE])
@pytest.mark.parametrize("on_error", ["skip", lambda error, element: None])
def test_running_out_is_never_skipped(code, on_error):
    def load(_):
        try:
            raise ExceptionGroup("attempts", [OSError(code, "localised")])
        except ExceptionGroup:
            raise LookupError("no image") from None

    with pytest.raises(LookupError):
        list(ap.range(3).map(load, on_error=on_error))
    assert not is_out_of_descriptors(ValueError("bad line: Too many open files"))


async def test_every_transport_says_that_it_ran_out(context, server, other_server, client):
    await read(context, other_server.put("/a", b"a"), client=client)
    with none_left(), pytest.raises(ap.StorageError, match="ulimit") as caught:
        await read(context, server.put("/a", b"a"), client=client, retries=1)
    assert is_out_of_descriptors(caught.value)


async def test_an_object_store_says_that_it_ran_out(context, server):
    options = {"endpoint": server.url, "access_key_id": "x", "secret_access_key": "x"}
    server.put("/box/a", b"a")
    server.always = Act(headers={"Connection": "close"})
    assert await read(context, "s3://box/a", options=options) == b"a"
    with none_left(), pytest.raises(ap.StorageError, match="ulimit"):
        await read(context, "s3://box/a", options=options, retries=1)


@pytest.mark.parametrize("is_local", [True, False])
async def test_a_short_lack_is_waited_out(context, server, tmp_path, is_local):
    (tmp_path / "a").write_bytes(b"a")
    name = tmp_path / "a" if is_local else server.put("/a", b"a")
    server.always = Act(headers={"Connection": "close"})
    await read(context, name)
    with none_left() as restore:
        (timer := threading.Timer(0.05, restore)).start()
        assert await read(context, name, retries=20) == b"a"
    timer.join()
