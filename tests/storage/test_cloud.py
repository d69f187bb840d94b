"""Object stores, always with an endpoint on loopback and dummy keys."""

import gzip
import os
import traceback

import pytest

from asyncpipe.core.errors import StateError, StorageError
from asyncpipe.storage import cloud, ranges
from asyncpipe.storage.config import Storage
from asyncpipe.storage.listing import parse, resolve
from asyncpipe.storage.reader import file_version, open_random
from tests.storage.reading import DATA, eventually, file, read
from tests.storage.server import Act

pytest.importorskip("obstore")
boto3 = pytest.importorskip("boto3")
moto = pytest.importorskip("moto.server")

KEYS = {"access_key_id": "dummy", "secret_access_key": "hush", "region": "us-east-1"}
ODD_KEYS = ["odd/a b", "odd/a#b", "odd/50%41", "odd/a[1]", "odd/a1", "odd/é+?&="]


@pytest.fixture(scope="module", autouse=True)
def no_real_credentials(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "AZURE_", "GOOGLE_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture(scope="module")
def s3(no_real_credentials):
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    client = boto3.client(
        "s3",
        endpoint_url="http://{}:{}".format(*server.get_host_and_port()),
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        region_name="us-east-1",
    )
    client.create_bucket(Bucket="box")
    yield client
    client.close()
    server.stop()
    server._server.server_close()


@pytest.fixture
def options(s3):
    return KEYS | {"endpoint": s3.meta.endpoint_url}


@pytest.fixture
def put(s3):
    def put(key, content=b"", **more):
        s3.put_object(Bucket="box", Key=key, Body=content, **more)
        return f"s3://box/{key}"

    return put


@pytest.fixture
def keys(options):
    return lambda pattern: [
        name.removeprefix("s3://box/")
        for name in resolve(parse(f"s3://box/{pattern}", Storage(options=options)))
    ]


@pytest.mark.parametrize("content", [b"", DATA, DATA * 99], ids=len)
async def test_streams_and_ranges(context, put, options, content):
    url = put("data", content)
    for offset in {0, len(content) // 2, len(content)}:
        assert await read(context, url, offset, options=options) == content[offset:]
    opened = await open_random(context, file(url, options=options))
    assert (opened.size, await opened.read(7, 99)) == (len(content), content[7:99])


async def test_parallel_ranges(context, put, options, monkeypatch):
    monkeypatch.setattr(ranges, "PART", 300_000)
    monkeypatch.setattr(ranges.Ranges, "_judge", lambda self, *_: setattr(self, "_starved", True))
    assert await read(context, put("large", DATA * 99), options=options) == DATA * 99


async def test_odd_keys(context, put, keys, options):
    for key in ODD_KEYS:
        assert await read(context, put(key, key.encode()), options=options) == key.encode()
    assert keys("odd/*") == sorted(ODD_KEYS)
    assert (keys("odd/a[1]"), keys("odd/a[12]")) == (["odd/a[1]"], ["odd/a1"])


def test_globs(put, keys):
    tree = ["t/.hid/x.tar", "t/a.tar", "t/a.txt", "t/u/b.tar", "t/u/v/c.tar", "t/w[1]/d.tar"]
    for key in [*tree, "t/", "t/u/", "t2/e.tar"]:
        put(key)
    assert keys("t/*.tar") == ["t/a.tar"]
    assert keys("t/*") == ["t/a.tar", "t/a.txt"]
    assert keys("t/*/*.tar") == ["t/u/b.tar", "t/w[1]/d.tar"]
    assert keys("t/w[1]/*") == ["t/w[1]/d.tar"]
    assert keys("t/**/*.tar") == ["t/a.tar", *tree[3:]]
    assert keys("t/**") == tree[1:]
    assert keys("{t2,t}/?.tar") == ["t2/e.tar", "t/a.tar"]
    with pytest.raises(FileNotFoundError, match="no file matches"):
        keys("t/*.zip")


def test_folders(put, keys):
    data = ["f/a.tar", "f/empty.tar", "f/k=1/deep/b.tar"]
    markers = ["f/", "f/k=1/", "f/k=1", "f/void/", "f/old_$folder$"]
    for key in [*data, *markers, "f/_SUCCESS", "f/README.md", "f/.tmp/c.tar", "f2/d.tar"]:
        put(key, b"x" if key == "f/a.tar" else b"")
    assert keys("f") == keys("f/") == data
    assert keys("f/*") == ["f/README.md", "f/_SUCCESS", *data[:2]]
    assert keys("f/**") == ["f/README.md", "f/_SUCCESS", *data]
    assert keys("f/k=*/") == data[2:]
    assert set(data) < set(keys(""))
    put("f2", b"a file too")
    assert (keys("f2"), keys("f2/"), keys("f3")) == (["f2"], ["f2/d.tar"], ["f3"])


def test_a_listing_of_several_pages(s3, keys):
    backend = pytest.importorskip("moto.s3.models").s3_backends["123456789012"]["aws"]
    names = [f"many/{n:04}" for n in range(1100)]
    for name in names:
        backend.put_object("box", name, b"x")
    assert keys("many/*") == keys("many/**") == names


async def test_missing_things_fail_at_once(context, options):
    with pytest.raises(FileNotFoundError, match="s3://box/none"):
        await read(context, "s3://box/none", options=options)
    with pytest.raises(StorageError, match="s3://nobox"):
        resolve(parse("s3://nobox/*", Storage(options=options)))
    with pytest.raises(StorageError, match="colour"):
        await read(context, "s3://box/none", options=options | {"colour": "red"})
    assert context.meter.retries == 0


async def test_versions_and_the_cache(context, put, options, tmp_path):
    settings = {"options": options, "cache_dir": tmp_path}
    url = put("versioned", DATA)
    version = await file_version(context, file(url, **settings))
    assert await read(context, url, 0, version, **settings) == DATA
    (entry,) = tmp_path.glob("*/*.entry")
    entry.write_bytes(entry.read_bytes().replace(DATA[:4], b"COPY"))
    assert await read(context, url, **settings) == b"COPY" + DATA[4:]
    put("versioned", b"new")
    assert await read(context, url, **settings) == b"new"
    with pytest.raises(StateError):
        await read(context, url, 999, version, options=options)


async def test_a_stored_content_encoding(context, put, options):
    url = put("packed", gzip.compress(DATA), ContentEncoding="gzip")
    assert await read(context, url, 77, options=options) == DATA[77:]


@pytest.fixture(params=["s3", "az"])
def faulty(request, server):
    """An object of the misbehaving server, and the options that reach it as a store."""
    server.put("/box/a", DATA)
    azure = {"account_name": "dummy", "account_key": "ZHVtbXk="}
    options = (KEYS if request.param == "s3" else azure) | {"endpoint": server.url}
    return f"{request.param}://box/a", options


async def test_faults_are_retried_by_the_one_reader(context, server, faulty):
    url, options = faulty
    cuts = [Act(cut=3000, how=how) for how in ("close", "reset", "stall")]
    server.plan = [Act(status=503), Act(status=429), Act(cut=-1), *cuts]
    assert await read(context, url, options=options, timeout=0.3) == DATA
    assert context.meter.retries >= 6
    await context.scope.close()
    await eventually(lambda: not server.connections)


async def test_refusals_and_changes(context, server, faulty):
    url, options = faulty
    server.plan = [Act(status=403)]
    with pytest.raises(PermissionError) as caught:
        await read(context, url, options=options)
    assert len(server.requests) == 1
    assert "hush" not in "".join(traceback.format_exception(caught.value))
    server.plan = [
        Act(cut=99, drip=(99, 0.05)),
        Act(before=lambda: server.put("/box/a", b"x" * 999)),
    ]
    with pytest.raises(StorageError, match="changed while"):
        await read(context, url, options=options)


@pytest.mark.parametrize("source", ["environment", "profile", "option"])
async def test_credentials_are_found(context, server, tmp_path, monkeypatch, source):
    server.put("/box/a", DATA)
    options = {"profile": "work"} if source == "option" else {}
    options["endpoint"] = server.url
    if source == "environment":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "found")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-3")
    else:
        (config := tmp_path / "config").write_text(
            "[profile work]\nregion = eu-west-3\n"
            "aws_access_key_id = found\naws_secret_access_key = dummy\n"
        )
        monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
        if source == "profile":
            monkeypatch.setenv("AWS_PROFILE", "work")
    assert await read(context, "s3://box/a", options=options) == DATA
    signature = server.requests[0].headers["authorization"]
    assert "Credential=found/" in signature
    assert "/eu-west-3/" in signature


def test_a_profile_may_name_the_endpoint(server, tmp_path, monkeypatch):
    (config := tmp_path / "config").write_text(
        f"[default]\nendpoint_url = {server.url}\n"
        "aws_access_key_id = dummy\naws_secret_access_key = dummy\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    assert cloud._with_credentials("s3", {})["endpoint"] == server.url


async def test_a_store_that_always_breaks_early_still_gets_there(context, server, faulty):
    server.always = Act(cut=3000, drip=(3000, 0.02))
    assert await read(context, faulty[0], options=faulty[1]) == DATA


def test_a_forked_child_is_refused(options, monkeypatch):
    monkeypatch.setattr(cloud, "_first_user", [os.getppid()])
    with pytest.raises(StorageError, match="fork"):
        cloud.connect("s3://box", Storage(options=options))
