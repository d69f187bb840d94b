"""Whole pipelines over a bad network."""

import gzip
import io
import itertools
import json
import tarfile

import pytest

import asyncpipe as ap
from asyncpipe.core.errors import StorageError
from tests.storage.server import Act

LINES = [f"line {number} {number**9}" for number in range(500)]
TEXT = "\n".join(LINES).encode()


def shard(count):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for number in range(count):
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = len(TEXT)
            archive.addfile(member, io.BytesIO(TEXT))
    return buffer.getvalue()


def test_a_cut_off_line_is_never_a_record(server):
    server.plan, server.always = [Act(cut=len(LINES[0]) + 20)], Act(status=503)
    got = []
    with pytest.raises(StorageError, match="503"):
        for line in ap.read_lines(server.put("/a", TEXT)):
            got.append(line)
    assert got == LINES[:2]


@pytest.mark.parametrize("name", ["/a.txt", "/a.txt.gz"])
@pytest.mark.parametrize("mode", ["", "stored", "dynamic"])
@pytest.mark.parametrize("compressed", [False, True])
def test_records_survive_resets_and_a_restart(server, name, mode, compressed):
    url = server.put(name, gzip.compress(TEXT) if compressed else TEXT)
    server.always = Act(gzip=mode)
    server.plan = [Act(gzip=mode, cut=cut, how="reset") for cut in (700, 2000)]
    with ap.read_lines(url).iterate() as run:
        head = list(itertools.islice(run, 333))
        state = json.loads(json.dumps(run.state_dict()))
    server.plan = [Act(gzip=mode, cut=cut, how="reset") for cut in (700, 2000)]
    assert head + list(ap.read_lines(url).iterate(state=state)) == LINES


def test_no_secret_in_a_sample_or_a_checkpoint(server):
    url = server.put("/a.tar", shard(3)).replace("//", "//me:{0}@") + "?Signature={0}"
    with ap.read_webdataset(url.format("hush")).iterate() as run:
        assert next(run)["__url__"] == server.url + "/a.tar"
        state = run.state_dict()
        assert "hush" not in json.dumps(state) + str(run.stats())
    rest = ap.read_webdataset(url.format("renewed")).iterate(state=state)
    assert [sample["__key__"] for sample in rest] == ["1", "2"]


def test_a_second_epoch_of_shards_downloads_nothing(server, tmp_path):
    for number in range(4):
        server.put(f"/{number}.tar", shard(5 + number))
    files = ap.list_files(server.url + "/{0..3}.tar", storage=ap.Storage(cache_dir=tmp_path))
    pipe = files.interleave(ap.read_webdataset)
    server.always = Act(drip=(4096, 0.001))
    first = list(pipe)
    server.requests.clear()
    assert list(pipe) == first
    assert (len(first), server.sent) == (26, 0)
