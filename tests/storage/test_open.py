import io
import random
import subprocess
import sys
import zipfile

import pytest

import asyncpipe as ap
from asyncpipe.storage import blocking, members, portal
from tests.storage.reading import DATA, eventually, file
from tests.storage.server import Act
from tests.storage.test_zips import zipped


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocking, "BLOCK", 1000)
    monkeypatch.setattr(members, "_ON_LOOP", 1000)
    monkeypatch.setattr(members, "_IN_MEMORY", 1000)
    monkeypatch.setattr(portal, "_IDLE_SECONDS", 0.05)


@pytest.mark.parametrize("place", ["disk", "server", "server without ranges"])
@pytest.mark.parametrize("method", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_it_behaves_like_any_binary_file(server, tmp_path, place, method):
    content = DATA if method is None else zipped({"x": DATA}, method)
    (path := tmp_path / "a.zip").write_bytes(content)
    server.always = Act(ranges=place == "server")
    name = str(path) if place == "disk" else server.put("/a.zip", content)
    rng, model = random.Random(0), io.BytesIO(DATA)
    with ap.File(name if method is None else f"{name}/x").open() as stream:
        assert (stream.seekable(), stream.readable(), stream.writable()) == (True, True, False)
        for _ in range(200):
            action, *arguments = rng.choice(
                [
                    ("seek", rng.randrange(len(DATA) + 99)),
                    ("seek", -rng.randrange(999), io.SEEK_END),
                    ("seek", 5, io.SEEK_CUR),
                    ("read", rng.choice([-1, 0, 1, 999, 12_345])),
                    ("readline",),
                    ("tell",),
                ]
            )
            assert getattr(stream, action)(*arguments) == getattr(model, action)(*arguments)
    assert stream.closed


def test_only_what_is_read_is_fetched_and_failures_are_retried(server):
    url = server.put("/a", DATA * 50)
    server.plan = [Act(status=503), Act(), Act(cut=10, how="reset")]
    with ap.File(url).open() as stream:
        stream.seek(-50, io.SEEK_END)
        assert stream.read() == DATA[-50:]
    assert server.sent < 2000


def test_the_file_cache_serves_the_second_time(server, tmp_path):
    cached = file(server.put("/a", DATA), cache_dir=tmp_path)
    for expected in len(DATA) + 1, 0:
        server.requests.clear()
        with cached.open() as stream:
            assert stream.read() == DATA
        assert server.sent == expected


def test_h5py_reads_a_slice_of_a_remote_file(server):
    h5py = pytest.importorskip("h5py")
    with h5py.File(buffer := io.BytesIO(), "w") as written:
        written["x"] = range(100_000)
    with (
        ap.File(server.put("/a.h5", buffer.getvalue())).open() as stream,
        h5py.File(stream) as read,
    ):
        assert list(read["x"][70_000:70_003]) == [70_000, 70_001, 70_002]
    assert server.sent < 80_000


def test_errors(server, tmp_path):
    for name in tmp_path / "gone", server.url + "/gone":
        with pytest.raises(FileNotFoundError, match="gone"):
            ap.File(name).open()
    with ap.File(server.put("/a", DATA)).open() as stream:
        server.put("/a", DATA[::-1])
        with pytest.raises(ap.StorageError, match="changed while"):
            stream.read(1)


async def test_files_share_connections_which_close_when_idle(server, monkeypatch):
    def first_byte(each):
        with each.open() as stream:
            return stream.raw.read(1)

    files = ap.list_files([server.put(f"/{n}", b"%d" % n) for n in range(9)])
    with ap.File(server.url + "/0").open():
        assert b"".join(await files.map(first_byte).collect()) == b"012345678"
    assert len({request.port for request in server.requests}) < 9
    await eventually(lambda: not server.connections)


@pytest.mark.slow
def test_a_file_left_open_does_not_disturb_the_exit(server):
    code = f"import asyncpipe as ap; f = ap.File({server.put('/a', DATA)!r}).open(); f.read(1)"
    done = subprocess.run([sys.executable, "-X", "dev", "-c", code], capture_output=True)
    assert done.returncode == 0
    assert b"Unclosed" not in done.stderr
    assert b"Traceback" not in done.stderr
