import itertools
import os
import pickle
import traceback

import pytest

import asyncpipe as ap
from asyncpipe.sources.files import file_versions
from asyncpipe.storage import download
from asyncpipe.storage.reader import open_file, open_random
from tests.storage.hub import Hub
from tests.storage.reading import DATA
from tests.storage.server import Act
from tests.storage.test_zips import zipped

REPO = "hf://datasets/own/set"
LINES = [f"line {n}" for n in range(500)]
FILES = {
    ".gitattributes": b"lfs",
    "README.md": b"about",
    "data/test/a b#%41.txt": b"odd\n",
    "data/train-0.txt": "\n".join(LINES).encode(),
    "data/train-1.txt": b"one\n",
    "data/train-2.txt": b"two\n",
    "media/big.bin": DATA,
    "media/clips.zip": zipped({"a.txt": DATA, "b.txt": b"b"}),
}


@pytest.fixture(autouse=True)
def hub(server, other_server, monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", server.url + "/")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    hub = Hub(server, other_server)
    hub.commit(FILES)
    return hub


def paths(pattern):
    return [file.removeprefix(f"{REPO}/") for file in ap.list_files(REPO + pattern)]


def test_globs_and_folders():
    data = list(FILES)[2:]
    assert paths("") == paths("/") == data
    assert paths("/data") == paths("/data/") == paths("/**/*.txt") == data[:4]
    assert paths("/data/train-*.{txt,csv}") == paths("/data/train-{0..2}.txt") == data[1:4]
    assert paths("/*") == ["README.md"]
    assert list(ap.list_files(REPO).fetch()) == [FILES[path] for path in data]
    assert list(ap.list_files(f"{REPO}/media/*.zip/*.txt").fetch()) == [DATA, b"b"]
    assert list(ap.read_lines(f"{REPO}/media/clips.zip/b.txt")) == ["b"]
    with ap.File(f"{REPO}/media/big.bin").open() as stream:
        assert stream.read() == DATA


@pytest.mark.parametrize(
    ("revision", "spelling"),
    [
        ("v1.0", "v1.0"),
        ("refs/pr/3", "refs/pr/3"),
        ("refs/convert/parquet", "refs%2Fconvert%2Fparquet"),
        ("refs/convert/parquet", "~parquet"),
        ("other", None),
    ],
)
def test_revisions(hub, revision, spelling):
    commit = hub.commit({"x.txt": b"there\n"}, revision)
    for name in "/x.txt", "/*.txt", "":
        assert list(ap.read_lines(f"{REPO}@{spelling or commit}{name}")) == ["there"]


def test_a_run_stays_on_one_commit(hub):
    def push(element):
        hub.commit(dict.fromkeys([*FILES, "data/train-3.txt"], b"pushed\n"))
        return element

    first, later = (
        ap.read_lines(f"{REPO}/data/train-1.txt"),
        ap.read_lines(f"{REPO}/data/*[23].txt"),
    )
    by_name = ap.from_iterable([f"{REPO}/data/train-2.txt"]).fetch()
    pipe = ap.concatenate(first.map(push), later, by_name)
    assert list(pipe) == ["one", "two", b"two\n"]
    assert len(hub.asked("revision")) == 1
    assert list(later) == ["pushed"] * 2


@pytest.mark.parametrize("pattern", ["train-[12].txt", "train-{1,2}.txt"])
def test_a_listed_file_takes_its_commit_along(hub, pattern):
    files = pickle.loads(pickle.dumps(list(ap.list_files(f"{REPO}/data/{pattern}"))))
    hub.commit({"x": b""})
    assert list(ap.read_lines(files)) == ["one", "two"]


@pytest.mark.parametrize("name", ["train-0.txt", "train-*.txt"])
def test_a_checkpoint_outlives_only_commits_that_leave_its_files_alone(hub, name):
    pipe = ap.read_lines(f"{REPO}/data/{name}")
    with pipe.iterate() as run:
        head, state = list(itertools.islice(run, 99)), run.state_dict()
    hub.commit(FILES | {"README.md": b"more"})
    assert (head + list(pipe.iterate(state=state)))[:500] == LINES
    hub.commit(FILES | {"data/train-0.txt": b"x\n" * 9999})
    with pytest.raises(ap.StateError, match="has changed"):
        list(pipe.iterate(state=state))


async def test_a_listing_tells_the_versions(context, hub):
    files = await ap.list_files(REPO).collect()
    versions = await file_versions(context, files)
    assert not hub.asked("resolve")
    assert await file_versions(context, [ap.File(str(file)) for file in files]) == versions
    assert [(await open_file(context, file)).version for file in files[:5]] == versions[:5]


async def test_a_signed_url_is_used_until_it_expires(context, hub):
    file = ap.File(f"{REPO}/media/big.bin")
    for expected in 1, 2:
        for start in range(5):
            opened = await open_random(context, file)
            assert await opened.read(start, 99) == DATA[start:99]
        assert len(hub.asked("resolve")) == expected
        hub.signature += 1
    assert context.meter.retries == 0


def test_the_file_cache_spares_the_hub(hub, tmp_path):
    pipe = ap.list_files(f"{REPO}/data/", storage=ap.Storage(cache_dir=tmp_path)).fetch()
    assert list(pipe) == list(pipe)
    assert len(hub.asked("resolve")) == 4


@pytest.mark.parametrize("source", ["variable", "file", "headers"])
def test_the_token_goes_only_to_the_hub(hub, monkeypatch, tmp_path, client, source):
    hub.token = "Bearer hush"
    with pytest.raises(PermissionError, match="HF_TOKEN"):
        paths("")
    if source == "variable":
        monkeypatch.setenv("HF_TOKEN", "hush")
    (tmp_path / "token").write_text("hush\n" if source == "file" else "stale")
    headers = {"Authorization": hub.token} if source == "headers" else None
    storage = ap.Storage(headers=headers, client=client)
    files = ap.list_files(f"{REPO}/media/*.zip/a.txt", storage=storage)
    assert list(files.fetch()) == [DATA]
    assert len(hub.cdn.requests) > 1
    assert "hush" not in repr(hub.cdn.requests)


def test_a_next_page_on_another_host_gets_no_token(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hush")
    page = hub.cdn.put("/page", b'[{"type": "file", "path": "data/z.txt", "oid": "1"}]')
    hub.server.put(f"/api/datasets/own/set/tree/{hub.revisions['main']}/data", b"[]")
    hub.server.plan = [Act(headers={"Link": f'<{page}?Signature=0>; rel="next"'})]
    (file,) = ap.list_files(f"{REPO}@{hub.revisions['main']}/data/*")
    assert file.relative == "z.txt"
    assert "hush" not in repr(hub.cdn.requests)


def test_a_rate_limit_is_waited_out(hub, monkeypatch):
    waits = []

    async def sleep(seconds):
        waits.append(int(seconds))

    monkeypatch.setattr(download, "sleep", sleep)
    hub.server.plan = [Act(status=429, headers={"RateLimit": '"api";r=0;t=55'})]
    assert len(paths("/data/")) == 4
    assert waits == [55]


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        (f"{REPO}/gone.txt", FileNotFoundError, "own/set/gone.txt"),
        (f"{REPO}/gone", FileNotFoundError, "own/set/gone"),
        (f"{REPO}/gone/*", FileNotFoundError, "no file matches"),
        (f"{REPO}@v9/*", FileNotFoundError, "revision v9"),
        ("hf://datasets/own/typo/*", PermissionError, "Check the name own/typo"),
        ("hf://own/set/a.txt", ap.ArgumentError, "hf://datasets/owner/name"),
        (f"{REPO}/../other/a.txt", ap.ArgumentError, "hf://datasets/owner/name"),
    ],
)
def test_errors(monkeypatch, name, kind, message):
    monkeypatch.setenv("HF_TOKEN", "hush")
    with pytest.raises(kind, match=message) as caught:
        list(ap.read_lines(name))
    assert "hush" not in "".join(traceback.format_exception(caught.value))


def test_another_kind_of_server_is_named(hub):
    hub.server.put("/api/datasets/own/set/revision/main", b"<html>")
    hub.server.plan = [Act()]
    with pytest.raises(ap.StorageError, match="HF_ENDPOINT"):
        paths("")


def test_files_can_be_indexed(tmp_path):
    pipe = ap.read_lines(f"{REPO}/data/train-*", index=tmp_path / "index")
    assert sorted(pipe.shuffle(seed=0)) == sorted([*LINES, "one", "two"])
    assert list(pipe.skip(499)) == [LINES[-1], "one", "two"]


@pytest.mark.slow
def test_worker_processes_read_one_commit_or_raise(hub, server):
    names = ap.from_iterable([f"{REPO}/data/train-{n}.txt" for n in (1, 2, 1)])
    assert list(names.interleave(ap.read_lines, 1, executor="process", concurrency=1)) == [
        "one", "two", "one",
    ]  # fmt: skip
    assert len(hub.asked("revision")) == 1

    pushes, answer = itertools.count(), server.always

    def pushing(request):
        if "/revision/" in request.target:
            hub.commit(FILES | {"pushed": b"%d" % next(pushes)})
        return answer(request)

    server.always = pushing
    with pytest.raises(ap.StorageError, match="set@main changed while worker processes"):
        list(names.fetch().prefetch(executor="process", concurrency=2))
