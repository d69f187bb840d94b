"""The same pipelines against moto's S3 and against Azurite, Microsoft's emulator of Azure."""

import asyncio
import base64
import gzip
import io
import itertools
import os
import re
import shutil
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncpipe as ap
from asyncpipe.storage import cloud, ranges
from tests.storage.reading import DATA, read
from tests.storage.test_cloud import KEYS, ODD_KEYS, s3  # noqa: F401
from tests.storage.test_zips import JPEGS, PHOTOS, zipped

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_real_credentials")]

ACCOUNT = {"account_name": "dummy", "account_key": base64.b64encode(b"not a secret").decode()}


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    """The endpoint of an account that has the container `box`."""
    if not (program := shutil.which("azurite-blob")):
        pytest.skip("needs Azurite: npm install --global azurite")
    blob = pytest.importorskip("azure.storage.blob")  # obstore cannot make a container.
    flags = "--disableTelemetry --inMemoryPersistence --skipApiVersionCheck --silent"
    with subprocess.Popen(
        [program, *flags.split(), "--blobHost", "127.0.0.1", "--blobPort", "0"],
        cwd=tmp_path_factory.mktemp("azurite"),
        env=os.environ | {"AZURITE_ACCOUNTS": ":".join(ACCOUNT.values())},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            lines = (re.search(r"listens on (http://\S+)", line) for line in process.stdout)
            endpoint = f"{next(filter(None, lines))[1]}/dummy"
            with blob.ContainerClient(endpoint, "box", credential=ACCOUNT) as container:
                container.create_container()
            yield endpoint
        finally:
            process.kill()


class Store:
    def __init__(self, root, options):
        self.root, self.options = root, options
        self.storage = ap.Storage(options=options)
        self._store = cloud.connect(root, self.storage)

    def put(self, key, content=b"", **attributes):
        self._store.put(key, content, attributes=attributes)
        return f"{self.root}/{key}"

    def keys(self, pattern):
        files = ap.list_files(f"{self.root}/{pattern}", storage=self.storage)
        return [file.removeprefix(f"{self.root}/") for file in files]


@pytest.fixture(params=["s3://box", "az://box", "abfss://box@dummy.dfs.core.windows.net"])
def store(request):
    if request.param.startswith("s3"):
        endpoint = request.getfixturevalue("s3").meta.endpoint_url
        return Store(request.param, KEYS | {"endpoint": endpoint})
    return Store(request.param, ACCOUNT | {"endpoint": request.getfixturevalue("azurite")})


@pytest.mark.parametrize("content", [b"", DATA * 99], ids=len)
async def test_streams_and_parallel_ranges(context, store, content, monkeypatch):
    monkeypatch.setattr(ranges, "PART", 300_000)
    monkeypatch.setattr(ranges.Ranges, "_judge", lambda self, *_: setattr(self, "_starved", True))
    url = store.put("data", content)
    for offset in {0, len(content) // 2, len(content)}:
        assert await read(context, url, offset, options=store.options) == content[offset:]
    with await asyncio.to_thread(ap.File(url, store.storage).open) as stream:
        assert stream.read() == content


def test_odd_keys(store):
    for key in ODD_KEYS:
        store.put(key, key.encode())
    files = ap.list_files(f"{store.root}/odd/*", storage=store.storage)
    assert list(files.fetch()) == [key.encode() for key in sorted(ODD_KEYS)]


def test_a_folder_as_spark_leaves_it(store):
    pq.write_table(pa.table({"x": [1, 2]}), table := io.BytesIO())
    parts = ["out/a/part-0.parquet", "out/b/part-0.parquet"]
    for key in parts:
        store.put(key, table.getvalue())
    for key in "out/_SUCCESS", "out/a/.part-0.parquet.crc":
        store.put(key)
    for key in "out", "out/a", "out/void":
        store.put(key, hdi_isfolder="true")
    assert store.keys("out") == store.keys("out/") == store.keys("out/*/*") == parts
    assert store.keys("out/*") == ["out/_SUCCESS"]
    rows = ap.read_parquet(f"{store.root}/out", storage=store.storage)
    assert list(rows) == [{"x": 1}, {"x": 2}] * 2


def test_zips(store):
    archive = store.put("zips/photos.zip", zipped(PHOTOS))
    store.put("zips/unpacked.zip/cat/9.jpg", b"nine")
    expected = [PHOTOS[name] for name in JPEGS]
    assert list(ap.list_files(f"{archive}/**/*.jpg", storage=store.storage).fetch()) == expected
    both = ap.list_files(f"{store.root}/zips/*.zip/cat/?.jpg", storage=store.storage)
    assert list(both.fetch()) == [b"one", b"nine"]


def test_a_stored_content_encoding(store):
    url = store.put("packed.txt", gzip.compress(b"a\nb\n"), **{"Content-Encoding": "gzip"})
    assert list(ap.read_lines(url, storage=store.storage)) == ["a", "b"]


def test_resuming_and_the_cache(store, tmp_path):
    lines = [str(n) for n in range(50_000)]
    url = store.put("lines.txt", "\n".join(lines).encode())
    pipe = ap.read_lines(url, storage=ap.Storage(options=store.options, cache_dir=tmp_path))
    with pipe.iterate() as run:
        head, state = list(itertools.islice(run, 30_000)), run.state_dict()
    assert head + list(pipe.iterate(state=state)) == list(pipe) == list(pipe) == lines
    store.put("lines.txt", b"new")
    assert list(pipe) == ["new"]
    with pytest.raises(ap.StateError, match="has changed"):
        list(pipe.iterate(state=state))


def test_what_is_missing(store):
    for name in "gone", "gone.txt", "gone/", "gone/*":
        with pytest.raises(FileNotFoundError, match="gone"):
            list(ap.read_lines(f"{store.root}/{name}", storage=store.storage))
