import asyncio
import gc
import gzip
import os
import pickle
import random
import threading

import pytest

import asyncpipe as ap
from asyncpipe.core import threads
from asyncpipe.core.errors import ArgumentError, ElementError, StorageError
from tests.storage.reading import DATA, eventually
from tests.storage.server import Act

GZIP = {"Content-Encoding": "gzip"}


def fetch(names, **options):
    return ap.from_iterable(names).fetch(**options)


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content)
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize("options", [{}, {"concurrency": 1}, {"concurrency": 9, "retries": 1}])
@pytest.mark.parametrize("remote_share", [0, 0.05, 0.5, 1])
async def test_paths_and_urls_in_any_mixture(server, save, options, remote_share):
    rng = random.Random(0)
    contents = [DATA[: rng.randrange(999)] for _ in range(100)] + [b"", DATA * 300]
    names = [
        server.put(f"/{n}", content) if rng.random() < remote_share else save(str(n), content)
        for n, content in enumerate(contents)
    ]
    server.plan = [Act(status=503), Act(cut=3), Act(gzip="dynamic")]
    got = await fetch(names, **options).collect()
    assert got == contents
    assert set(map(type, got)) == {bytes}
    await eventually(lambda: not server.connections)


def test_data_is_never_a_pattern(server, save, tmp_path):
    save("a1", b"wrong")
    names = [save("a[1]", b"x"), tmp_path / "a[1]", server.put("/{1..2}*", b"x")]
    assert list(fetch([*names, (tmp_path / "a[1]").as_uri()])) == [b"x"] * 4
    for pattern in "a*", "a{1..1}":
        with pytest.raises(FileNotFoundError):
            list(fetch([tmp_path / pattern]))


def test_local_files_share_their_hops(save, monkeypatch):
    hops, notify = [], threads.notify
    monkeypatch.setattr(threads, "notify", lambda *args: (hops.append(1), notify(*args)))
    monkeypatch.setattr("asyncpipe.stages.fetch.off_loop", None)
    assert sum(map(len, fetch([save("a", b"x")] * 5000, concurrency=1))) == 5000
    assert len(hops) < 2500


def test_requests_overlap(server):
    everyone = threading.Barrier(20, timeout=30)
    server.always = Act(before=everyone.wait)
    assert list(fetch([server.put("/a", b"a")] * 40, concurrency=20)) == [b"a"] * 40


@pytest.mark.parametrize("remote", [False, True])
def test_columns(server, save, remote):
    name = server.put("/a", b"x") if remote else save("a", b"x")
    assert list(fetch([(name, 7)], input_col=0)) == [(b"x", 7)]
    pipe = pickle.loads(pickle.dumps(fetch([{"at": name}], input_col="at", output_col="data")))
    assert list(pipe) == [{"at": name, "data": b"x"}]


def test_a_file_brings_its_storage_unless_another_is_given(server):
    files = ap.list_files(server.put("/a", b"x"), storage=ap.Storage(headers={"K": "own"}))
    list(files.fetch()), list(files.fetch(storage=ap.Storage(headers={"K": "other"})))
    assert [request.headers["k"] for request in server.requests] == ["own", "other"]


def test_errors_can_be_skipped(server, save, tmp_path):
    bad = [str(tmp_path / "gone"), str(tmp_path), "a\0b", None, server.url + "/gone", "ftp://a/b"]
    assert list(fetch([save("a", b"a"), *bad, server.put("/b", b"b")], on_error="skip")) == [
        b"a",
        b"b",
    ]


def test_mistakes_are_named():
    with pytest.raises(ElementError, match="input_col"):
        list(fetch([{"url": "x"}]))
    for options in {"executor": "process"}, {"input_col": [0, 1]}:
        with pytest.raises(ArgumentError, match="fetch takes"):
            fetch([], **options)


def test_the_limit_on_one_object(server, save):
    storage = ap.Storage(max_object_size=len(DATA))
    assert list(fetch([save("a", DATA), server.put("/a", DATA)], storage=storage)) == [DATA] * 2
    large = server.put("/b", DATA + b"!")
    cases = [
        (save("b", DATA + b"!"), Act()),
        (large, Act(framing="chunked")),
        (large, Act(headers={"Content-Length": 1 << 50}, framing="close", cut=0, how="stall")),
        (server.put("/c", gzip.compress(bytes(1 << 20)) * 500), Act(headers=GZIP)),
    ]
    for name, server.always in cases:
        with pytest.raises(StorageError, match=r"limit of 20000 bytes.*max_object_size"):
            list(fetch([name], storage=storage))


def test_a_pipe_is_read_whole_up_to_the_limit(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for limit, expected in (len(DATA), [DATA]), (len(DATA) - 1, []):
        (writer := threading.Thread(target=pipe.write_bytes, args=(DATA,))).start()
        storage = ap.Storage(max_object_size=limit)
        assert list(fetch([pipe], storage=storage, on_error="skip")) == expected
        writer.join()


def test_a_second_epoch_downloads_nothing(server, tmp_path):
    urls = [server.put(f"/{n}", DATA[n:]) for n in range(20)]
    pipe = fetch(urls, storage=ap.Storage(cache_dir=tmp_path))
    for _ in range(2):
        server.requests.clear()
        assert list(pipe) == [DATA[n:] for n in range(20)]
    assert server.sent == 0


async def test_a_service_keeps_nothing_from_its_requests(server):
    server.put("/a", b"x")

    async def round_of_requests(number):
        urls = [f"{server.url}/{'ab'[n % 2]}?{number}-{n}" for n in range(200)]
        answers = await asyncio.gather(*map(service, urls), return_exceptions=True)
        assert answers[::2] == [b"x"] * 100
        assert all(isinstance(answer, FileNotFoundError) for answer in answers[1::2])
        del answers
        server.requests.clear()
        await asyncio.sleep(0)
        gc.collect()
        return len(gc.get_objects())

    async with ap.requests().fetch(concurrency=4).serve() as service:
        counts = [await round_of_requests(number) for number in range(5)]
    assert counts[-1] - counts[1] < 400


@pytest.mark.parametrize("remote", [False, True])
def test_a_disk_cache_notices_that_a_fetched_file_changed(server, save, tmp_path, remote):
    for content in b"old", b"newer":
        name = server.put("/a", content) if remote else save("a", content)
        assert list(fetch([name]).cache(tmp_path / "cache")) == [content]


def test_a_later_error_names_the_file_that_was_fetched(server, tmp_path, caplog):
    (tmp_path / "bad").write_bytes(b"not a number")
    names = [server.put("/good", b"12"), server.put("/bad", b"oops"), str(tmp_path / "bad")]
    assert list(ap.from_iterable(names).fetch().map(int, on_error="skip")) == [12]
    for name in names[1:]:
        assert f"fetched from {name}" in caplog.text
