"""The file cache."""

import asyncio
import errno
import os
import subprocess
import sys
import zlib
from functools import partial

import pytest

from asyncpipe.core.errors import StateError, StorageError
from asyncpipe.storage import cache
from asyncpipe.storage.reader import file_version, open_file, open_random
from tests.storage.reading import DATA, drain, eventually, file, read
from tests.storage.server import Act

READER = """
import asyncio, sys, zlib
from tests.storage.reading import new_context, read

async def main(folder, *urls):
    context = new_context()
    for url in urls:
        print(zlib.crc32(await read(context, url, cache_dir=folder, cache_size=70_000)))
    await context.scope.close()

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
def cached(context, tmp_path):
    return partial(read, context, cache_dir=tmp_path)


@pytest.fixture
def stored(tmp_path):
    return lambda pattern="*": sorted(tmp_path.glob(f"asyncpipe-files-v1/{pattern}"))


@pytest.fixture
def start_reader(tmp_path, pytestconfig):
    command = [sys.executable, "-c", READER, tmp_path]
    return lambda *urls: subprocess.Popen(
        [*command, *urls], cwd=pytestconfig.rootpath, stdout=subprocess.PIPE
    )


@pytest.mark.parametrize("act", [Act(), Act(gzip="stored"), Act(framing="chunked"), Act(cut=7000)])
@pytest.mark.parametrize("content", [b"", DATA, DATA * 60], ids=len)
async def test_a_second_pass_downloads_nothing(server, cached, act, content):
    url = server.put("/a", content)
    server.plan = [act]
    assert await cached(url) == content
    server.requests.clear()
    assert await cached(url) == content
    assert await cached(url, len(content) // 3) == content[len(content) // 3 :]
    assert server.sent == 0


async def test_it_streams_while_it_fills_and_keeps_no_half(context, server, tmp_path, stored):
    server.always = Act(cut=10, how="stall")
    opened = await open_file(context, file(server.put("/a", DATA), cache_dir=tmp_path))
    blocks = opened.blocks()
    assert await anext(blocks) == DATA[:10]
    await blocks.aclose()
    assert stored() == []


async def test_a_failed_or_resumed_read_leaves_no_entry(server, cached, stored):
    url = server.put("/a", DATA)
    server.plan = [Act(cut=99), Act(status=403)]
    with pytest.raises(StorageError):
        await cached(url)
    assert await cached(url, 5) == DATA[5:]
    assert stored() == []


async def test_a_changed_object_is_not_served_from_its_old_copy(context, server, cached):
    url = server.put("/a", DATA)
    await cached(url)
    version = await file_version(context, file(url))
    assert await cached(url, 9, version) == DATA[9:]
    server.put("/a", DATA[::-1])
    assert await cached(url) == DATA[::-1]
    with pytest.raises(StateError):
        await cached(url, 9, version)


async def test_an_object_without_a_version_is_kept_only_on_trust(server, cached, stored):
    server.always = Act(validators=())
    assert await cached(server.put("/a", b"old"), revalidate=False) == b"old"
    assert await cached(server.put("/a", b"new")) == b"new"
    await cached(server.put("/b", DATA))
    assert len(stored()) == 1


async def test_without_revalidation_no_server_is_needed(context, server, tmp_path):
    trusting = file(server.put("/a", DATA), cache_dir=tmp_path, revalidate=False)
    for _ in range(2):
        server.requests.clear()
        opened = await open_file(context, trusting)
        assert await drain(opened) == DATA
        assert await (await open_random(context, trusting)).read(3, 9) == DATA[3:9]
        assert await file_version(context, trusting) == opened.version
    assert server.requests == []


async def test_names_neither_collide_nor_tell(server, cached, stored):
    urls = [server.put(path, path.encode()) for path in ("/x/data", "/y/data")]
    for signature in "hush1", "hush2":
        got = [await cached(f"{url}?sig={signature}", revalidate=False) for url in urls]
        assert got == [b"/x/data", b"/y/data"]
    assert len(server.requests) == len(stored()) == 2
    assert not any(b"hush" in bytes(path) + path.read_bytes() for path in stored())


async def test_ranges_are_cached_by_version(context, server, tmp_path):
    async def columns():
        opened = await open_random(context, file(server.url + "/a", cache_dir=tmp_path))
        return [await opened.read(0, 50), await opened.read(900, 990)]

    for content in DATA, DATA[::-1]:
        server.put("/a", content)
        for _ in range(2):
            server.requests.clear()
            assert await columns() == [content[:50], content[900:990]]
        assert server.sent == 0


async def test_eviction_takes_the_least_recently_used_and_only_ours(server, cached, stored):
    small = partial(cached, cache_size=70_000)
    urls = [server.put(f"/{n}", DATA) for n in range(4)]
    for url in urls[:3]:
        await small(url)
    for entry in stored():
        os.utime(entry, (1, 1))
    (foreign := stored()[0].with_name("notes.entry")).write_bytes(DATA)
    os.utime(foreign, (0, 0))
    for url in urls[0], urls[3]:
        await small(url)
    assert await small(server.put("/huge", DATA * 4)) == DATA * 4
    assert foreign.exists()
    assert sum(path.stat().st_size for path in stored() if path != foreign) <= 70_000
    server.requests.clear()
    await small(urls[0]), await small(urls[3])
    assert server.sent == 0


async def test_an_object_of_unknown_size_cannot_overfill_it(server, cached, stored):
    server.always = Act(framing="chunked")
    assert await cached(server.put("/a", DATA * 9), cache_size=70_000) == DATA * 9
    assert stored() == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: data[9:],
        lambda data: data.replace(b'"format": 1', b'"format": 2'),
    ],
)
async def test_a_damaged_entry_is_downloaded_again(server, cached, stored, damage):
    await cached(url := server.put("/a", DATA))
    (entry,) = stored()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert await cached(url) == DATA
    assert entry.read_bytes() == whole


async def test_a_full_disk_loses_nothing(server, cached, stored, monkeypatch, caplog):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache.os, "fsync", full)
    for _ in range(2):
        assert await cached(server.put("/a", DATA)) == DATA
    assert stored() == []
    assert caplog.text.count("No space left") == 1


async def test_a_folder_that_cannot_be_made_loses_nothing(server, cached, tmp_path):
    (tmp_path / "file").touch()
    assert await cached(server.put("/a", DATA), cache_dir=tmp_path / "file") == DATA


async def test_a_killed_writer_leaves_nothing_that_matters(server, cached, stored, start_reader):
    url = server.put("/a", DATA)
    server.plan = [Act(cut=999, how="stall")]
    with start_reader(url) as writer:
        await eventually(stored)
        writer.kill()
    (part,) = stored()
    os.utime(part, (1, 1))
    assert await cached(url) == DATA
    assert [path.suffix for path in stored()] == [".entry"]


async def test_processes_share_it_while_they_evict(server, cached, stored, start_reader):
    contents = [DATA[n:] for n in range(5)]
    urls = [server.put(f"/{n}", content) for n, content in enumerate(contents)]
    order = [0, 1, 0, 2, 1, 3, 4, 3, 0] * 6
    readers = [start_reader(*(urls[n] for n in order)) for _ in range(2)]
    for reader in readers:
        output, _ = await asyncio.to_thread(reader.communicate)
        assert list(map(int, output.split())) == [zlib.crc32(contents[n]) for n in order]
    assert stored("*.part") == []
    server.requests.clear()
    assert await cached(urls[0]) == DATA
    assert server.sent == 0


async def test_a_body_whose_end_cannot_be_confirmed_is_not_kept(server, cached, stored):
    url = server.put("/a", DATA)
    server.always = Act(framing="close", ranges=False)
    server.plan = [Act(framing="close", ranges=False, cut=100)]
    await cached(url)
    assert (stored(), await cached(url)) == ([], DATA)


@pytest.mark.parametrize(
    ("validator", "revalidate", "kept"),
    [("Last-Modified", True, False), ("ETag", False, False), ("ETag", True, True)],
)
async def test_content_that_depends_on_a_header_is_not_served_to_another(
    server, cached, stored, validator, revalidate, kept
):
    server.always = Act(headers={"Vary": "X-Tenant"}, validators=(validator,))
    for tenant in "ab":
        url = server.put("/a", tenant.encode())
        content = await cached(url, headers={"X-Tenant": tenant}, revalidate=revalidate)
        assert (content, bool(stored())) == (tenant.encode(), kept)
