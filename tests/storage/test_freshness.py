"""A disk cache over files that failed, that name no version, or whose URLs hold a secret."""

import logging
import os
import threading
import time

import pytest

import asyncpipe as ap
from asyncpipe.storage import local
from tests.storage.server import Act

STALL = Act(cut=-1, how="stall")
ONCE = ap.Storage(retries=0)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def urls(server):
    return [server.put(f"/{n}", b"%d" % n) for n in range(3)]


def built(pipe):
    with pipe.iterate() as run:
        elements = list(run)
    assert len(run.stats().stages) > 1
    return elements


def served(pipe):
    with pipe.iterate() as run:
        elements = list(run)
    assert [stage.name for stage in run.stats().stages] == ["cache"]
    return elements


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize("trouble", [STALL, Act(status=500)])
def test_a_skipped_fetch_is_tried_again(server, urls, folder, trouble, again, retries):
    names = ap.from_iterable(urls + urls[:1] * again)
    options = {"on_error": "skip", "timeout": 0.5, "concurrency": 1, "retries": retries}
    pipe = names.fetch(storage=ONCE, **options).cache(folder)
    whole = [b"0", b"1", b"2"] + [b"0"] * again
    server.plan = [trouble] * (1 + retries)
    assert built(pipe) == whole[1:]
    assert built(pipe) == served(pipe) == whole


def test_a_local_read_that_ends_too_late_is_tried_again(tmp_path, folder, monkeypatch):
    paths = [tmp_path / "0", tmp_path / "1"]
    for path in paths:
        path.write_text(path.name)
    gave_up, read_whole = threading.Event(), local.read_whole

    def slow(location, storage):
        if location.endswith("0"):
            gave_up.wait(30)
        elif not gave_up.is_set():
            gave_up.set()
            time.sleep(0.1)
        return read_whole(location, storage)

    monkeypatch.setattr(local, "read_whole", slow)
    pipe = ap.from_iterable(paths).fetch(on_error="skip", timeout=0.5, concurrency=1).cache(folder)
    assert built(pipe) == [b"1"]
    assert built(pipe) == served(pipe) == [b"0", b"1"]


def test_a_file_that_a_reader_skipped_once_of_twice_is_read_again(server, urls, folder):
    lines = ap.range(2).flat_map(lambda _: ap.read_jsonl(urls[0], storage=ONCE, on_error="skip"))
    server.plan = [Act(status=500)]
    assert built(lines.cache(folder)) == [0]
    assert built(lines.cache(folder)) == served(lines.cache(folder)) == [0, 0]


def test_a_retry_that_succeeds_spoils_nothing(server, urls, folder):
    pipe = ap.from_iterable(urls).fetch(on_error="skip", timeout=0.5, retries=1).cache(folder)
    server.plan = [STALL]
    assert built(pipe) == served(pipe) == [b"0", b"1", b"2"]


def test_a_fetch_that_was_only_read_ahead_spoils_nothing(server, urls, folder):
    server.always = lambda request: STALL if request.target == "/2" else Act(drip=(1, 0.05))
    fetched = ap.from_iterable(urls).fetch(concurrency=3, timeout=30)
    pipe = fetched.take_while(lambda content: content != b"1").cache(folder)
    assert built(pipe) == [b"0"]
    server.always = Act()
    assert served(pipe) == [b"0"]


@pytest.mark.parametrize("framing", ["length", "chunked"])
@pytest.mark.parametrize("read", [ap.read_lines, lambda urls: ap.list_files(urls).fetch()])
def test_a_named_file_without_a_version_needs_a_key(server, urls, folder, read, framing):
    server.always = Act(validators=(), framing=framing)
    with pytest.raises(ap.ArgumentError, match=f"{urls[0]}.*ETag.*key="):
        list(read(urls).cache(folder))
    pipe = read(urls).cache(folder, key="v1")
    assert built(pipe) == served(pipe)
    server.put("/1", b"longer")
    assert built(pipe) == list(read(urls))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe_needs_a_key(tmp_path, folder):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ap.ArgumentError, match=r"pipe.*key="):
        list(ap.read_lines(tmp_path / "pipe").cache(folder))


@pytest.mark.parametrize("read", [ap.Pipeline.fetch, lambda urls: urls.flat_map(ap.read_lines)])
def test_a_file_found_without_a_version_is_never_fresh(server, urls, folder, caplog, read):
    server.always = Act(validators=())
    source = read(ap.from_iterable(urls))
    built(source.cache(folder))
    server.put("/1", b"9")
    assert built(source.cache(folder)) == list(source)
    (warning,) = warnings(caplog)
    assert "ETag" in warning and "key=" in warning
    assert built(source.cache(folder, key="v1")) == served(source.cache(folder, key="v1"))


SECRETS = {
    "query": lambda url: url + "?token=hush",
    "signature": lambda url: url + "?X-Amz-Signature=hush",
    "password": lambda url: url.replace("//", "//me:hush@"),
}


@pytest.fixture
def guarded(server, folder, caplog):
    """The server wants the secret, and nothing that is stored or logged may show it."""
    caplog.set_level(logging.INFO, "asyncpipe")
    server.always = lambda request: Act(
        status=None if "hush" in request.target or "authorization" in request.headers else 403
    )
    yield
    assert not any("hush" in record.getMessage() for record in caplog.get_records("call"))
    assert not any(b"hush" in path.read_bytes() for path in folder.iterdir())


@pytest.mark.parametrize("secret", SECRETS)
@pytest.mark.parametrize("in_rows", [False, True])
def test_urls_that_the_pipeline_holds_are_checked(server, urls, folder, guarded, secret, in_rows):
    full = list(map(SECRETS[secret], urls))
    names = ap.from_iterable(full)
    if in_rows:
        names = ap.from_iterable([{"url": url, "n": [1]} for url in full]).map(lambda r: r["url"])
    pipe = names.fetch().cache(folder)
    assert built(pipe) == served(pipe) == [b"0", b"1", b"2"]
    server.put("/1", b"9")
    assert built(pipe) == served(pipe) == [b"0", b"9", b"2"]


@pytest.mark.parametrize("secret", SECRETS)
def test_urls_that_a_function_makes_need_a_key(server, urls, folder, guarded, caplog, secret):
    source = ap.from_iterable(urls).map(SECRETS[secret]).fetch()
    assert built(source.cache(folder)) == built(source.cache(folder))
    (warning,) = warnings(caplog)
    assert "query" in warning and "key=" in warning
    keyed = source.cache(folder, key="v1")
    assert built(keyed) == served(keyed) == [b"0", b"1", b"2"]


def test_a_key_stands_for_a_missing_file_but_not_for_a_failure(server, urls, folder):
    names = ap.from_iterable([*urls, server.url + "/none"]).map(SECRETS["query"])
    pipe = names.fetch(storage=ONCE, on_error="skip", concurrency=1).cache(folder, key="v1")
    server.plan = [Act(status=500)]
    assert built(pipe) == [b"1", b"2"]
    assert built(pipe) == served(pipe) == [b"0", b"1", b"2"]


def test_a_url_with_a_query_beside_a_glob(urls, tmp_path, folder, guarded):
    (tmp_path / "a.txt").write_text("a")
    pipe = ap.read_lines([tmp_path / "*.txt", urls[0] + "?token=hush"]).cache(folder)
    assert built(pipe) == served(pipe) == ["a", "0"]


@pytest.mark.parametrize("own", [None, "theirs"])
def test_each_file_is_checked_with_its_own_headers(server, other_server, folder, own):
    index = server.put("/index.txt", other_server.put("/image", b"pixels").encode())
    names = ap.read_lines(index, storage=ap.Storage(headers={"x-token": "ours"}))
    pipe = names.fetch(storage=own and ap.Storage(headers={"x-token": own})).cache(folder)
    assert built(pipe) == served(pipe) == [b"pixels"]
    assert {request.headers.get("x-token") for request in server.requests} == {"ours"}
    assert {request.headers.get("x-token") for request in other_server.requests} == {own}
