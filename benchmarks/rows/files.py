"""Small local files to bytes, in order: alone, and followed by a Python function.

A thread that reads needs the GIL back after each system call, so a busy Python stage can slow it
far more than its own work explains. The second row shows how much.
"""

import asyncio
from functools import partial
from zlib import crc32

import asyncpipe as ap
from benchmarks import corpus
from benchmarks.harness import Row
from benchmarks.rows.gil import churn
from benchmarks.targets import of_limit, times_best

photos = partial(corpus.files, "photos")


def read(path):
    with open(path, "rb", buffering=0) as file:
        return file.read()


alone = Row(
    "files",
    "80 KB local files",
    size=12_288,
    data=["photos"],
    marks=lambda data: [crc32(data)],
    expected=partial(corpus.marks, "photos"),
    targets=[of_limit(0.6), times_best()],
)


@alone.ours
def pipeline(n):
    return ap.from_iterable(photos(n)).fetch()


@alone.peer("aiofiles", needs="aiofiles", share=1 / 8)
def aiofiles_usual(n, at_once=1, **opening):
    import aiofiles

    paths = photos(n)

    async def read_async(path):
        async with aiofiles.open(path, "rb", **opening) as file:
            return await file.read()

    async def one_pass():
        for start in range(0, n, at_once):
            reads = [read_async(path) for path in paths[start : start + at_once]]
            for data in await asyncio.gather(*reads) if at_once > 1 else [await reads[0]]:
                yield data

    return one_pass


@alone.peer("aiofiles, unbuffered, 32 at a time", needs="aiofiles", share=1 / 6)
def aiofiles_tuned(n):
    return aiofiles_usual(n, at_once=32, buffering=0)


@alone.limit("a blocking loop")
def blocking(n):
    return partial(map, read, photos(n))


def digest(data):
    return churn(len(data) + data[len(data) // 2])


def digests(n):
    once = [digest(read(path)) for path in photos(corpus.PHOTOS)]
    return [once[index % corpus.PHOTOS] for index in range(n)]


then_map = Row(
    "files-map",
    "80 KB local files, then 40 us of Python on each",
    size=6144,
    data=["photos"],
    expected=digests,
    targets=[of_limit()],
)


@then_map.ours
def mapped_pipeline(n):
    return pipeline(n).map(digest)


@then_map.limit("a blocking loop")
def mapped_blocking(n):
    contents = blocking(n)
    return lambda: map(digest, contents())
