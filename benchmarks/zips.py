"""The members of a zip to bytes, in the order of their names, beside `zipfile`.

    python -m benchmarks zips

Each pass opens the archive, as an epoch does. asyncpipe remembers a directory that it has read, so
the first pass of a process costs one `ZipFile(path)` more than these rows show.
"""

import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from zlib import crc32

import numpy as np

import asyncpipe as ap
from benchmarks import corpus, nginx
from benchmarks.harness import CORES, Row
from benchmarks.targets import times_best


def photos(n):
    """Deflated, as Kaggle's are, though JPEGs hardly shrink."""
    return (Path(path).read_bytes() for path in corpus.files("photos", n))


def texts(n):
    rng = np.random.default_rng(0)
    return (" ".join(map(str, rng.zipf(1.3, 400).tolist())).encode() for _ in range(n))


def archive_of(contents, n):
    path = corpus.ROOT / "zips" / f"{contents.__name__}-{n}.zip"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        with zipfile.ZipFile(unfinished, "w", zipfile.ZIP_DEFLATED) as archive:
            for number, content in enumerate(contents(n)):
                archive.writestr(f"{number // 1000:03}/{number:06}.bin", content)
        unfinished.rename(path)
    return str(path)


def checksums(path):
    """Of the contents as they were written. Making those again would take longer than a row."""
    with zipfile.ZipFile(path) as archive:
        return [member.CRC for member in archive.infolist()]


def with_zipfile(opener):
    with opener() as file, zipfile.ZipFile(file) as archive:
        yield from map(archive.read, sorted(archive.namelist()))


def with_threads(path):
    with zipfile.ZipFile(path) as archive, ThreadPoolExecutor(CORES) as pool:
        names = iter(sorted(archive.namelist()))
        groups = iter(lambda: list(islice(names, 64)), [])
        for contents in pool.map(lambda group: list(map(archive.read, group)), groups):
            yield from contents


class HttpFile(io.RawIOBase):
    """The least that `zipfile` needs to read a URL by ranges."""

    def __init__(self, url):
        import httpx

        self.client, self.url, self.position = httpx.Client(), url, 0
        self.size = int(self._get(0, 1).headers["content-range"].rpartition("/")[2])

    def _get(self, start, stop):
        return self.client.get(self.url, headers={"Range": f"bytes={start}-{stop - 1}"})

    def readable(self):
        return True

    def seekable(self):
        return True

    def seek(self, offset, whence=0):
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer):
        if self.position >= self.size:
            return 0
        data = self._get(self.position, self.position + len(buffer)).content
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def close(self):
        self.client.close()


def zip_row(name, about, contents, size, http=False):
    row = Row(
        name,
        about,
        size=size,
        data=["photos"] if contents is photos else [],
        http=http,
        marks=lambda data: [crc32(data)],
        expected=lambda n: checksums(archive_of(contents, n)),
        targets=[times_best(1)],
    )

    def location(n):
        return (nginx.url if http else str)(archive_of(contents, n))

    @row.ours
    def pipeline(n):
        return ap.list_files(f"{location(n)}/**/*.bin").fetch()

    if http:

        @row.peer("zipfile over ranges of 1 MiB")
        def ranged(n):
            url = location(n)
            return partial(with_zipfile, lambda: io.BufferedReader(HttpFile(url), 1 << 20))

    else:
        row.peer("zipfile")(lambda n: partial(with_zipfile, partial(open, location(n), "rb")))
        row.peer("zipfile on threads")(lambda n: partial(with_threads, location(n)))
    return row


large = zip_row("zip-photos", "80 KB JPEGs in a local zip", photos, 4096)
small = zip_row("zip-texts", "1 KB texts in a local zip", texts, 100_000)
remote = zip_row("zip-http", "80 KB JPEGs in a zip over HTTP", photos, 2048, http=True)
