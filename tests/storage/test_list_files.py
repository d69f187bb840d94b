import json
import os
import threading
from pathlib import Path

import pytest

import asyncpipe as ap
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError, StateError
from asyncpipe.sources.files import UNREAD, file_versions
from asyncpipe.storage.reader import file_version

TREE = ["b.txt", "a.txt", "a1.txt", "a[1].txt", "{x,y}.txt", ".hid.txt", "d/e/f.txt", "[v]/g.txt"]


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in map(Path, TREE):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(path.name)


@pytest.mark.parametrize(
    ("files", "names"),
    [
        ("a.txt", "a.txt"),
        (Path("a.txt"), "a.txt"),
        ("?.txt", "a.txt b.txt"),
        ("*", "a.txt a1.txt a[1].txt b.txt {x,y}.txt"),
        ("**/[fg].txt", "[v]/g.txt d/e/f.txt"),
        (Path("d/**"), "d/e/f.txt"),
        ("{b,a}.txt", "b.txt a.txt"),
        ("{b,a?}.t*", "b.txt a1.txt"),
        (["b.txt", Path("a?.txt"), "b.txt"], "b.txt a1.txt b.txt"),
        ({"b.txt", "a.txt"}, "a.txt b.txt"),
        ("a[1].txt", "a[1].txt"),
        ("a[12].txt", "a1.txt"),
        ("{x,y}.txt", "{x,y}.txt"),
        ("[v]/*.txt", "[v]/g.txt"),
        (ap.File("*{1..2}"), "*{1..2}"),
    ],
)
def test_names_and_patterns(files, names):
    assert list(ap.list_files(files)) == names.split()


def test_home_and_file_urls(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert list(ap.list_files("~/b.*")) == [str(tmp_path / "b.txt")]
    odd = tmp_path / "a[1].txt"
    assert list(ap.list_files(odd.as_uri())) == [str(odd)]


def test_a_url_has_braces_but_its_query_has_not(server):
    files = ap.list_files(server.url + "/s-{09..10}.tar?k={1..2}*")
    assert len(files) == 2
    assert list(files) == [f"{server.url}/s-{n}.tar?k={{1..2}}*" for n in ("09", "10")]
    assert not server.requests


@pytest.mark.parametrize("files", ["*.tar", ["a.txt", "*.tar"], "gone.txt", "gone{1..3}"])
def test_no_match_is_an_error(files):
    pipe = ap.list_files(files)
    with pytest.raises(FileNotFoundError, match=r"\*\.tar|gone"):
        list(pipe)


@pytest.mark.parametrize(
    "files",
    [
        [],
        "",
        None,
        3,
        b"a",
        [["a"]],
        {"a": "b"},
        ap.range(3),
        "ftp://a/b",
        "s3://a:b@c/d",
    ],
)
def test_bad_arguments_fail_when_built(files):
    with pytest.raises((ArgumentError, ArgumentTypeError)):
        ap.list_files(files)


def test_files_carry_their_storage():
    first, second = ap.Storage(retries=1), ap.Storage(retries=2)
    files = list(ap.list_files("?.txt", storage=first))
    assert [file.storage for file in ap.list_files(files)] == [first, first]
    assert [file.storage for file in ap.list_files(files, storage=second)] == [second, second]
    with pytest.raises(TypeError, match="Storage"):
        ap.list_files("a.txt", storage={"retries": 1})


async def test_lists_once_a_run_and_off_the_loop(monkeypatch):
    callers, scandir = [], os.scandir

    def spy(*arguments, **options):
        callers.append(threading.current_thread())
        return scandir(*arguments, **options)

    monkeypatch.setattr(os, "scandir", spy)
    assert await ap.list_files("?.txt").repeat(3).collect() == ["a.txt", "b.txt"] * 3
    assert len(callers) == 1
    assert callers[0] is not threading.current_thread()


def state_after_one(pipe):
    with pipe.iterate() as run:
        next(run)
        return json.loads(json.dumps(run.state_dict()))


def test_a_state_is_tied_to_the_list():
    state = state_after_one(ap.list_files("?.txt"))
    assert list(ap.list_files("?.txt").iterate(state=state)) == ["b.txt"]
    Path("b.txt").rename("c.txt")
    with pytest.raises(StateError, match="files"):
        list(ap.list_files("?.txt").iterate(state=state))


def test_a_state_outlives_a_signature_and_does_not_hold_it(server):
    url = server.url + "/{1..2}?Signature="
    state = state_after_one(ap.list_files(url + "hush"))
    assert "hush" not in json.dumps(state) + repr(ap.list_files(url + "hush"))
    assert list(ap.list_files(url + "new").iterate(state=state)) == [
        server.url + "/2?Signature=new"
    ]


async def test_versions(context, server):
    files = [ap.File(name) for name in (server.put("/a", b"a"), "a.txt", server.put("/b", b"b"))]
    expected = [await file_version(context, file) for file in files]
    assert await file_versions(context, files) == expected
    missing = [ap.File(server.url + "/z"), ap.File("missing.txt")]
    assert await file_versions(context, missing) == [UNREAD] * 2
