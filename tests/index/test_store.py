"""The index is built once, kept, and built again where it must be."""

import os
import subprocess
import sys
import threading

import pytest

import asyncpipe as ap
from asyncpipe.index import store
from asyncpipe.sources import indexing
from tests.index.corpus import contents, numbers, serve, write
from tests.storage.server import Act

COUNT = "import asyncpipe as ap, sys; print(len(ap.read_jsonl(sys.argv[1:], index=True)))"


def total(server):
    return sum(len(body) for body, _ in server.objects.values())


def test_only_new_and_changed_files_are_scanned(server):
    urls = serve(server, "jsonl", [500] * 4)
    assert len(ap.read_jsonl(urls[:3], index=True)) == 1500
    server.requests.clear()
    server.put("/0.jsonl", b'{"n": 7}\n')
    assert len(ap.read_jsonl(urls, index=True)) == 1501
    assert server.sent < len(server.objects["/3.jsonl"][0]) + 100


def test_a_state_is_refused_once_a_file_has_changed(tmp_path):
    files = write(tmp_path / "data", "jsonl", [50, 50])
    records = ap.read_jsonl(files, index=True).shuffle(seed=0)
    with records.iterate() as run:
        next(run)
        state = run.state_dict()
    files[1].write_bytes(b'{"n": -1}\n' * 50)
    with pytest.raises(ap.StateError, match="changed"):
        list(records.iterate(state=state))
    assert sorted(numbers(records)) == [-1] * 50 + list(range(50))


def test_among_very_many_remote_files_a_change_is_noticed_at_the_read(server, monkeypatch):
    monkeypatch.setattr(indexing, "_MOST_CHECKED", 1)
    urls = serve(server, "jsonl", [5, 5])
    len(ap.read_jsonl(urls, index=True))
    server.put("/1.jsonl", b'{"n": 9}\n')
    with pytest.raises(ap.FormatError, match=r"1\.jsonl has changed since it was indexed"):
        list(ap.read_jsonl(urls, index=True, on_error="skip"))
    assert numbers(ap.read_jsonl(urls, index=True)) == [0, 1, 2, 3, 4, 9]


def test_a_file_with_no_version_is_not_trusted_by_the_next_reader(server):
    server.always = Act(validators=())
    url = server.put("/a.jsonl", b'{"n":1}\n{"n":2}\n')
    assert numbers(ap.read_jsonl(url, index=True)) == [1, 2]
    server.put("/a.jsonl", b'{"n":123456789}\n')
    assert numbers(ap.read_jsonl(url, index=True)) == [123456789]


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-3], lambda b: b[:30] + b"?" + b[31:], bytes.lower]
)
def test_a_damaged_index_is_built_again(tmp_path, damage, caplog):
    files, place = write(tmp_path / "data", "jsonl", [50, 50]), tmp_path / "kept.index"
    len(ap.read_jsonl(files, index=place))
    place.write_bytes(damage(place.read_bytes()))
    assert numbers(ap.read_jsonl(files, index=place)) == list(range(100))
    assert "built again" in caplog.text
    assert len(store.decoded(place.read_bytes(), "")) == 2


def test_a_file_of_the_users_is_never_overwritten(tmp_path):
    files = write(tmp_path / "data", "jsonl", [5])
    with pytest.raises(ap.ArgumentError, match="among the files"):
        len(ap.read_jsonl(files, index=files[0]))
    (notes := tmp_path / "notes").write_text("mine")
    len(ap.read_jsonl(files, index=notes))
    assert [path.read_text() for path in tmp_path.glob("notes.*")] == ["mine"]


def test_another_machine_uses_the_index_at_a_path_or_url(server, tmp_path, monkeypatch):
    urls, folder = serve(server, "jsonl", [500] * 3), tmp_path / "shared"
    len(ap.read_jsonl(urls, index=f"{folder}/"))
    url = server.put("/the.index", next(folder.glob("*.index")).read_bytes())
    for place in folder, url:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
        server.requests.clear()
        assert len(ap.read_jsonl(urls, index=place)) == 1500
        assert server.sent < total(server) / 10


def test_it_needs_no_place_to_write(tmp_path, monkeypatch, caplog):
    files = write(tmp_path / "data", "jsonl", [50])
    monkeypatch.setenv("XDG_CACHE_HOME", str(files[0]))
    assert len(ap.read_jsonl(files, index=True)) == 50
    assert "cannot be kept" in caplog.text
    assert os.listdir(tmp_path / "data") == [files[0].name]


def test_a_missing_file_is_an_error_or_is_skipped_until_it_comes(tmp_path):
    files = write(tmp_path / "data", "jsonl", [5, 5])
    files[0].unlink()
    with pytest.raises(FileNotFoundError):
        len(ap.read_jsonl(files, index=True))
    records = ap.read_jsonl(files, index=True, on_error="skip")
    assert numbers(records) == [5, 6, 7, 8, 9]
    files[0].write_bytes(next(contents("jsonl", [5])))
    assert numbers(records) == list(range(10))


def test_ranks_that_start_together_scan_once(server):
    urls = serve(server, "jsonl", [2000] * 10)
    server.always = Act(drip=(1 << 15, 0.02))
    command = [sys.executable, "-c", COUNT, *urls]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert [int(rank.communicate()[0]) for rank in ranks] == [20_000] * 3
    assert server.sent < 1.01 * total(server)


def test_a_scan_that_is_killed_goes_on_where_it_stood(server, tmp_path):
    urls, stalled = serve(server, "jsonl", [500] * 12), threading.Event()
    stall = Act(cut=0, how="stall", before=stalled.set)
    server.always = lambda request: stall if request.target == "/11.jsonl" else Act()
    with subprocess.Popen([sys.executable, "-c", COUNT, *urls]) as scan:
        stalled.wait()
        while not (kept := list((tmp_path / "cache").rglob("*.index"))):
            stalled.wait(0.01)
        scan.kill()
    done = len(store.decoded(kept[0].read_bytes(), ""))
    server.always = Act()
    # The server may yet answer what the killed scan asked for, so the new requests are marked.
    marked = ap.Storage(headers={"x-again": "yes"})
    assert len(ap.read_jsonl(urls, index=True, storage=marked)) == 6000
    again = [request for request in server.requests if "x-again" in request.headers]
    assert done >= 1 and sum(request.sent > 1 for request in again) == 12 - done
