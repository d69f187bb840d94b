"""Object stores, always with an endpoint on loopback and dummy keys."""

import gzip
import json
import os
import subprocess
import sys
import traceback

import pytest

import asyncpipe as ap
from asyncpipe.core.errors import StateError, StorageError
from asyncpipe.storage import cloud, credentials, ranges
from asyncpipe.storage.config import Storage
from asyncpipe.storage.listing import parse, resolve
from asyncpipe.storage.reader import file_version, open_random
from tests.storage.reading import DATA, eventually, file, read
from tests.storage.server import Act

pytest.importorskip("obstore")
boto3 = pytest.importorskip("boto3")
moto = pytest.importorskip("moto.server")

pytestmark = pytest.mark.usefixtures("no_real_credentials")

KEYS = {"access_key_id": "dummy", "secret_access_key": "hush", "region": "us-east-1"}
# Keeps obstore's threads in Python after they have woken the loop, as a busy machine may.
LINGERING = """
import asyncio, atexit, os, threading, time
inside = []
atexit.register(lambda: inside and os._exit(1))
import asyncpipe as ap
call = asyncio.BaseEventLoop.call_soon_threadsafe
def lingering(*arguments, **options):
    if "Dummy" not in threading.current_thread().name:
        return call(*arguments, **options)
    inside.append(1)
    call(*arguments, **options)
    time.sleep(0.2)
    inside.pop()
asyncio.BaseEventLoop.call_soon_threadsafe = lingering
"""
ODD_KEYS = ["odd/a b", "odd/a#b", "odd/50%41", "odd/a[1]", "odd/a1", "odd/é+?&="]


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
    assert credentials.for_s3({})["endpoint"] == server.url


async def test_a_store_that_always_breaks_early_still_gets_there(context, server, faulty):
    server.always = Act(cut=3000, drip=(3000, 0.02))
    assert await read(context, faulty[0], options=faulty[1]) == DATA


def test_a_forked_child_is_refused(options, monkeypatch):
    monkeypatch.setattr(cloud, "_first_user", [os.getppid()])
    with pytest.raises(StorageError, match="fork"):
        cloud.connect("s3://box", Storage(options=options))


@pytest.fixture
def profile(tmp_path, monkeypatch):
    (config := tmp_path / "config").write_text(
        "[default]\nregion = eu-west-3\naws_access_key_id = found\naws_secret_access_key = dummy\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))


@pytest.mark.parametrize(
    ("given", "variables", "key", "region"),
    [
        ({"skip_signature": False}, {}, "found", "eu-west-3"),
        ({"config": {"aws_skip_signature": "false"}}, {}, "found", "eu-west-3"),
        ({}, {"AWS_SKIP_SIGNATURE": "false"}, "found", "eu-west-3"),
        ({"sse_kms_key_id": "k", "sse_bucket_key_enabled": True}, {}, "found", "eu-west-3"),
        ({"access_key_id": None}, {}, "found", "eu-west-3"),
        ({}, {"AWS_REGION": "us-west-2"}, "found", "us-west-2"),
        ({}, {"AWS_REGION": "us-west-2", "AWS_DEFAULT_REGION": "sa-east-1"}, "found", "us-west-2"),
        ({"aws_region": "ap-south-1"}, {"AWS_REGION": "us-west-2"}, "found", "ap-south-1"),
        ({"aws_access_key_id": "own", "aws_secret_access_key": "x"}, {}, "own", "us-east-1"),
        (
            {"access_key_id": "own", "secret_access_key": "x", "profile": "default"},
            {},
            "own",
            "eu-west-3",
        ),
        ({"skip_signature": True, "profile": "default"}, {}, None, None),
    ],
)
async def test_options_beat_the_environment_which_beats_the_profile(
    context, server, profile, monkeypatch, given, variables, key, region
):
    server.put("/box/a", DATA)
    # Should the profile be passed over, obstore must still ask nobody but this server.
    options = given | {"endpoint": server.url, "metadata_endpoint": server.url}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert await read(context, "s3://box/a", options=options) == DATA
    signature = server.requests[0].headers.get("authorization", "").split("=")[1:]
    assert (signature[0].split("/")[0:3:2] if signature else [None, None]) == [key, region]


def test_only_azures_own_credentials_turn_off_its_command(monkeypatch):
    monkeypatch.setattr(credentials.shutil, "which", lambda name: name)
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "other")
    assert credentials.for_azure({"skip_signature": False})["use_azure_cli"]
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "ZHVtbXk=")
    assert credentials.for_azure({}) == {}


async def test_abfss_takes_an_account_name(context, server):
    server.put("/box/a", DATA)
    options = {"account_name": "dummy", "account_key": "ZHVtbXk=", "endpoint": server.url}
    for url in "abfss://box@dummy.dfs.core.windows.net/a", "abfss://box/a":
        assert await read(context, url, options=options) == DATA
    with pytest.raises(StorageError, match="account other"):
        await read(context, "abfss://box@other.dfs.core.windows.net/a", options=options)


@pytest.mark.parametrize("login", ["public", "token", "provider", "key"])
async def test_an_object_that_cloud_storage_inflates(context, server, login):
    options = {
        "public": {"skip_signature": True},
        "token": {"bearer_token": "hush"},
        "provider": {"credential_provider": lambda: {"token": "hush", "expires_at": None}},
    }.get(login) or {"service_account_key": service_account_key(server)}
    options["base_url"] = server.url
    server.put("/box/a b#", DATA)
    server.always = act = Act(ranges=False, framing="chunked")
    server.plan = [act, Act(ranges=False, framing="chunked", cut=5000)]
    for offset in 0, 77:
        assert await read(context, "gs://box/a b#", offset, options=options) == DATA[offset:]
    opened = await open_random(context, file("gs://box/a b#", options=options))
    assert await opened.read(7, 99) == DATA[7:99]
    sent = {request.headers.get("authorization", "")[:10] for request in server.requests}
    assert sent == {{"public": "", "key": "Bearer eyJ"}.get(login, "Bearer hus")}


def service_account_key(server):
    pytest.importorskip("google.auth")
    trustme = pytest.importorskip("trustme")
    pem = trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()
    key = {"private_key": pem, "private_key_id": "1", "client_email": "reader@example.org"}
    return json.dumps(key | {"token_uri": server.url + "/token"})


async def test_a_missing_object_may_be_a_folder(context, options, put):
    put("table.parquet/part-0.parquet")
    with pytest.raises(FileNotFoundError, match=r"write s3://box/table\.parquet/"):
        await read(context, "s3://box/table.parquet", options=options)


@pytest.mark.slow
def test_programs_exit_cleanly(server):
    server.put("/box/a", b"a")
    storage = f"ap.Storage(options={KEYS | {'endpoint': server.url}!r})"
    uses = [
        f"list(ap.from_iterable(['s3://box/a']).fetch(storage={storage}))",
        f"ap.File('s3://box/a', {storage}).open().read()",
        f"next(run := iter(ap.from_iterable(['s3://box/a'] * 9999).fetch(storage={storage})))",
    ]
    for use in uses:
        subprocess.run([sys.executable, "-c", LINGERING + use], check=True)


def test_a_name_without_a_suffix_has_a_single_files_checkpoints(put, options):
    storage, url = Storage(options=options), put("plain", b"a\nb\nc\n")
    with ap.read_lines(ap.File(url, storage)).iterate() as run:
        next(run)
    assert list(ap.read_lines(url, storage=storage).iterate(state=run.state_dict())) == ["b", "c"]
    put("several/1.txt", b"a\nb\n"), put("several/2.txt", b"c\n")
    lines = ap.read_lines("s3://box/several", storage=storage)
    with lines.iterate() as run:
        next(run)
    assert list(lines.iterate(state=run.state_dict())) == ["b", "c"]
