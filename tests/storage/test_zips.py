import io
import itertools
import json
import os
import random
import struct
import tempfile
import zipfile
from collections import Counter
from importlib import import_module
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncpipe as ap
from asyncpipe.sources import stream_blocks
from asyncpipe.sources.files import file_versions
from asyncpipe.storage import archives, local_zips, members, zips
from asyncpipe.storage.reader import file_version, open_file, open_random
from tests.storage.reading import DATA, drain, eventually
from tests.storage.server import Act

METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
PHOTOS = {
    "README.md": b"about",
    "__MACOSX/cat/._1.jpg": b"junk",
    "cat/": b"",
    "cat/1.jpg": b"one",
    "cat/é 50%41 #?.jpg": b"odd",
    "dog/deep/2.jpg": DATA,
    "dog/empty.txt": b"",
}
JPEGS = ["cat/1.jpg", "cat/é 50%41 #?.jpg", "dog/deep/2.jpg"]


def zipped(contents, method=zipfile.ZIP_DEFLATED, comment=b""):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method, compresslevel=1) as archive:
        archive.comment = comment
        for name, content in contents.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.fixture(params=["disk", "server"])
def put(request, tmp_path, server):
    def put(name, content):
        if request.param == "server":
            return server.put(f"/{name}", content)
        (tmp_path / name).write_bytes(content)
        return str(tmp_path / name)

    return put


def fetched(files, **options):
    return list(ap.list_files(files, **options).fetch())


def test_globs_folders_and_names(put):
    archive = put("Photos.ZIP", zipped(PHOTOS, comment=b"x" * 60_000))
    files = list(ap.list_files(f"{archive}/**/*.{{jpg,png}}"))
    assert [file.relative for file in files] == JPEGS
    expected = [PHOTOS[name] for name in JPEGS]
    assert fetched(files) == list(ap.from_iterable(map(str, files)).fetch()) == expected
    assert fetched(f"{archive}/") == [*expected, b""]
    assert fetched(f"{archive}/dog/") == [DATA, b""]
    assert fetched(f"{archive}/cat/1.jpg") == [b"one"]
    assert zipfile.is_zipfile(io.BytesIO(*fetched(archive)))
    with pytest.raises(FileNotFoundError, match="no such member"):
        fetched(f"{archive}/cat/9.jpg")
    with pytest.raises(FileNotFoundError, match="no file matches"):
        fetched(f"{archive}/*.png")


def test_several_archives_and_a_folder_of_such_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.zip").write_bytes(zipped({"d/x.txt": b"a"}))
    Path("b.zip/d").mkdir(parents=True)
    Path("b.zip/d/x.txt").write_bytes(b"b")
    Path("b.zip/c.zip").write_bytes(zipped({"d/x.txt": b"c"}))
    assert fetched("*.zip/d/*.txt") == fetched("{a,b}.zip/d") == [b"a", b"b"]
    assert list(ap.read_lines(["b.zip/c.zip/d/x.txt", "b.zip/d/x.txt"])) == ["c", "b"]


def test_a_url_that_only_looks_like_a_member(server):
    server.put("/described.zip", b'{"size": 1}')
    urls = [server.put(f"/{name}.zip/content", b"x") for name in ("described", "absent")]
    assert fetched(urls) == [b"x", b"x"]


def test_a_signature_reaches_the_server_but_no_name(server):
    url = server.put("/a.zip", zipped(PHOTOS))
    pipe = ap.list_files(f"{url}/cat/*?sig=hush")
    assert list(pipe.fetch()) == [b"one", b"odd"]
    assert {request.target for request in server.requests} == {"/a.zip?sig=hush"}
    assert "hush" not in repr(list(pipe)) + repr(pipe)


@pytest.mark.parametrize("method", METHODS)
async def test_every_way_to_read_agrees(context, put, method, monkeypatch, tmp_path):
    for name in "BLOCK", "_REMOTE_PIECE", "_ON_LOOP", "_IN_MEMORY":
        monkeypatch.setattr(members, name, 9000)
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    contents = {"empty": b"", "small": b"ab" * 50, "large": DATA + bytes(30_000) + DATA[:99]}
    archive = put("a.zip", b"#!/bin/sh\n" + zipped(contents, method))
    for name, content in contents.items():
        file = ap.File(f"{archive}/{name}")
        version = await file_version(context, file)
        assert await file_versions(context, [file]) == [version]
        for offset in 0, len(content) // 2, len(content) // 3, len(content):
            opened = await open_file(context, file, offset=offset, version=version)
            assert (opened.size, await drain(opened)) == (len(content), content[offset:])
        opened = await open_random(context, file, version=version)
        assert (opened.size, await opened.read(7, 30_000)) == (len(content), content[7:30_000])
    assert len(os.listdir(tempfile.tempdir)) == (method != zipfile.ZIP_STORED)
    await context.scope.close()
    assert not os.listdir(tempfile.tempdir)


def test_zstandard_members(put):
    library = (
        zipfile if hasattr(zipfile, "ZIP_ZSTANDARD") else import_module("backports.zstd.zipfile")
    )
    with library.ZipFile(buffer := io.BytesIO(), "w", library.ZIP_ZSTANDARD) as archive:
        archive.writestr("a", "line\n" * 200_000)
    name = put("a.zip", buffer.getvalue()) + "/a"
    assert fetched(name) == [b"line\n" * 200_000]
    assert list(ap.read_lines(name)) == ["line"] * 200_000


async def test_a_zip_of_one_file_reads_as_that_file(context, put):
    pq.write_table(pa.table({"x": [1, 2]}), table := io.BytesIO())
    extras = {"__MACOSX/._t.csv": b"junk", "README.txt": b"about"}
    csv = put("t.csv.zip", zipped({"t.csv": "x\n1\n2\n"} | extras))
    assert await ap.read_csv([csv, csv], types={"x": int}).collect() == [{"x": 1}, {"x": 2}] * 2
    parquet = put("t.zip", zipped({"t.parquet": table.getvalue()}))
    assert await ap.read_parquet(parquet).collect() == [{"x": 1}, {"x": 2}]
    (version,) = await file_versions(context, [ap.File(csv)])
    assert (await open_file(context, ap.File(csv))).version == version
    assert (await open_random(context, ap.File(csv))).version == version
    assert await ap.read_lines(put("misnamed.zip", b"text\n")).collect() == ["text"]
    with pytest.raises(ap.StorageError, match=r"a zip of 2 files .* name one.*two.zip/a"):
        await ap.read_lines(put("two.zip", zipped({"a": "1", "b": "2"}))).collect()


def test_resuming_is_exact_or_refused(put):
    contents = {f"{n}.txt": "".join(f"{n}-{i}\n" for i in range(30)) for n in range(4)}
    pipe = ap.read_lines(put("a.zip", zipped(contents)) + "/*.txt")
    with pipe.iterate() as run:
        head = list(itertools.islice(run, 45))
        state = json.loads(json.dumps(run.state_dict()))
    put("a.zip", zipped(contents | {"new.md": "x"}, zipfile.ZIP_STORED))
    assert head + list(pipe.iterate(state=state)) == "".join(contents.values()).split()
    put("a.zip", zipped(contents | {"1.txt": "other\n" * 99}))
    with pytest.raises(ap.StateError, match=r"1\.txt has changed"):
        list(pipe.iterate(state=state))


def test_a_listed_file_follows_a_rewritten_archive(put):
    files = list(ap.list_files(put("a.zip", zipped({"x": "old"})) + "/*"))
    put("a.zip", zipped({"before": "padding", "x": "new"}))
    assert fetched(files) == [b"new"]


def test_a_disk_cache_notices_a_changed_member(put, tmp_path):
    archive = put("a.zip", zipped({"x": "old"}))
    pipe = ap.from_iterable([f"{archive}/x"]).fetch().cache(tmp_path / "cache")
    assert list(pipe) == list(pipe) == [b"old"]
    put("a.zip", zipped({"x": "newer"}))
    assert list(pipe) == [b"newer"]


def test_names_as_macos_and_windows_write_them(put):
    data = zipped({"caf??.txt": "mac", "win|b.txt": "win", "./dot.txt": "dot"}, zipfile.ZIP_STORED)
    data = data.replace(b"caf??", "café".encode()).replace(b"win|", b"win\\")
    names = [file.relative for file in ap.list_files(put("a.zip", data) + "/")]
    assert names == ["café.txt", "dot.txt", "win/b.txt"]


@pytest.mark.parametrize(
    ("offset", "form", "value", "message"),
    [
        (8, "<H", 1, "password"),
        (10, "<H", 9, "Deflate64"),
        (16, "<I", 0, "CRC"),
        (20, "<I", 99_999, "not where"),
        (24, "<I", 5, "CRC"),
        (24, "<I", 9_999_999, "cut short"),
        (38, "<I", 0o120777 << 16, "symbolic link"),
    ],
)
def test_a_bad_member_is_named_and_can_be_skipped(put, offset, form, value, message):
    data = bytearray(zipped({"bad": "x\n" * 99, "good": "y\n"}))
    struct.pack_into(form, data, data.index(b"PK\x01\x02") + offset, value)
    files = put("a.zip", bytes(data)) + "/*"
    for pipe in ap.list_files(files).fetch(), ap.read_lines(files):
        with pytest.raises(ap.StorageError, match=rf"a\.zip/bad.*{message}"):
            list(pipe)
    assert list(ap.list_files(files).fetch(on_error="skip")) == [b"y\n"]


def test_damage_anywhere_is_an_error_or_harmless(tmp_path):
    rng, whole = random.Random(0), zipped({"a": "text " * 40})
    for number in range(400):
        data = bytearray(whole)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        (path := tmp_path / f"{number}.zip").write_bytes(data)
        try:
            with ap.File(f"{path}/a").open() as stream:
                assert stream.read() == b"text " * 40
        except ap.StorageError:
            pass


def test_limits(put):
    archive = put("a.zip", data := zipped({"bomb": bytes(99_999)}))
    with pytest.raises(ap.StorageError, match="max_object_size"):
        fetched(f"{archive}/bomb", storage=ap.Storage(max_object_size=9999))
    cut = put("cut.zip", data[:-30])
    for name in cut, f"{cut}/*", f"{cut}/bomb":
        with pytest.raises(ap.StorageError, match="not a whole zip"):
            list(ap.read_lines(name))


def test_neighbours_share_requests_and_others_are_read_exactly(server):
    contents = {f"{n:04}": random.Random(n).randbytes(1000) for n in range(3000)}
    data = zipped(contents, zipfile.ZIP_STORED)
    files = ap.list_files(server.put("/a.zip", data) + "/*")
    assert list(files.fetch(concurrency=1)) == list(contents.values())
    assert len(server.requests) < 15
    assert server.sent < 1.1 * len(data)
    server.requests.clear()
    assert len(set(files.shuffle(seed=0).take(15).fetch())) == 15
    assert server.sent < 16_000
    assert set(files.shuffle(seed=0).fetch()) == set(contents.values())
    assert len(server.requests) < 100


@pytest.mark.parametrize("act", [Act(ranges=False), Act(cut=5000), Act(validators=())])
def test_awkward_servers(server, act):
    server.always = act
    url = server.put("/a.zip", zipped(PHOTOS))
    assert fetched(f"{url}/**/*.jpg") == [PHOTOS[name] for name in JPEGS]


async def test_copies_of_archives_do_not_pile_up(context, server, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_MOST_COPIES", 2)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    server.always = Act(ranges=False)
    for number in range(6):
        url = server.put(f"/{number}.zip", zipped({"x": str(number)}))
        assert await drain(await open_file(context, ap.File(url))) == b"%d" % number
    await eventually(lambda: len(os.listdir(tmp_path)) == 2)
    await context.scope.close()
    assert not os.listdir(tmp_path)


def test_listed_members_need_no_directory(put, monkeypatch):
    files = list(ap.list_files(put("a.zip", zipped(PHOTOS)) + "/cat/*"))
    monkeypatch.setattr(zips, "directories", None)
    assert fetched(files) == [b"one", b"odd"]


@pytest.mark.slow
def test_worker_processes(put):
    files = ap.list_files(put("a.zip", zipped({f"{n}.txt": f"{n}\n" for n in range(9)})) + "/")
    lanes = files.interleave(ap.read_lines, 2, executor="process", concurrency=2)
    assert list(lanes) == list("012345678")
    opened = files.map(lambda file: file.open().read(1), executor="process", concurrency=2)
    assert b"".join(opened) == b"012345678"


@pytest.mark.slow
def test_more_members_than_a_classic_zip_holds(put):
    contents = {f"{n % 7}/{n}": b"%d" % n for n in range(66_000)}
    assert fetched(put("a.zip", zipped(contents)) + "/") == list(
        map(contents.get, sorted(contents))
    )


@pytest.mark.parametrize("method", METHODS[:2])
def test_members_can_be_indexed(put, tmp_path, method, monkeypatch):
    monkeypatch.setattr(members, "_ON_LOOP", 100)
    monkeypatch.setattr(members, "_IN_MEMORY", 100)
    contents = {f"{n}.txt": "".join(f"{n}-{i}\n" for i in range(99)) for n in range(3)}
    files = [put("a.zip", zipped(contents, method)) + "/", put("b.zip", zipped({"x": "x\ny\n"}))]
    lines = [*"".join(contents.values()).split(), "x", "y"]
    pipe = ap.read_lines(files, index=tmp_path / "index")
    assert list(pipe.skip(150)) == lines[150:]
    assert sorted(pipe.shuffle(seed=0)) == sorted(lines)


@pytest.mark.parametrize(("largest_in_order", "most_times"), [(1 << 20, 1), (0, 2)])
def test_a_shuffle_does_not_unpack_members_again_and_again(
    tmp_path, monkeypatch, largest_in_order, most_times
):
    monkeypatch.setattr(stream_blocks, "_LARGEST_READ_IN_ORDER", largest_in_order)
    monkeypatch.setattr(members, "_IN_MEMORY", 100)
    monkeypatch.setattr(members, "_COPIED_BYTES", 100)
    monkeypatch.setattr("asyncpipe.index.reading._MOST_FILES", 1 + 15 * bool(largest_in_order))
    contents = {f"{n}": "".join(f"{n}-{i:0999}\n" for i in range(300)) for n in range(24)}
    (tmp_path / "a.zip").write_bytes(zipped(contents))
    pipe = ap.read_lines(f"{tmp_path}/a.zip/", index=tmp_path / "index")
    assert len(pipe) == 7200
    unpacked, unpacker = Counter(), zips.Unpacker
    monkeypatch.setattr(
        zips, "Unpacker", lambda name, member: unpacked.update([name]) or unpacker(name, member)
    )
    assert sorted(pipe.shuffle(seed=0, window_bytes=1 << 20)) == sorted(
        "".join(contents.values()).split()
    )
    assert max(unpacked.values()) <= most_times


async def test_copies_leave_room_on_the_disk(context, tmp_path, monkeypatch):
    monkeypatch.setattr(members, "_IN_MEMORY", 100)
    monkeypatch.setattr(members, "_COPIED_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    monkeypatch.setattr(members, "_free_bytes", lambda: 1000 * (8 - len(os.listdir(scratch))))
    scratch.mkdir()
    (tmp_path / "a.zip").write_bytes(zipped({f"{n}": bytes(1000) for n in range(9)}))
    counts = []
    for n in [*range(9)] * 2:
        await open_random(context, ap.File(f"{tmp_path}/a.zip/{n}"))
        counts.append(len(os.listdir(scratch)))
    assert (max(counts[:9]), max(counts)) == (1, 5)


def test_neighbours_on_disk_share_reads_and_notice_a_new_archive(tmp_path, monkeypatch):
    rng = random.Random(0)
    contents = {f"{n:03}": rng.randbytes(rng.choice([0, 900, 900, 20_000])) for n in range(200)}
    (archive := tmp_path / "a.zip").write_bytes(zipped(contents))
    files = list(ap.list_files(f"{archive}/"))
    reads, read_at = [], local_zips._read_at
    monkeypatch.setattr(local_zips, "_read_at", lambda *args: reads.append(1) or read_at(*args))

    def read(files):
        return {file.relative: local_zips.read_member(file, 1 << 20)[0] for file in files}

    with local_zips.keeping_open():
        assert read(files) == contents and len(reads) < 60
        assert read(rng.sample(files, 200)) == contents
        archive.write_bytes(zipped(dict.fromkeys(contents, "new")))
        large = [file for file in files if file.member.size > 900]
        assert read(large[:1]) == {large[0].relative: b"new"}
    assert set(read(files).values()) == {b"new"}
