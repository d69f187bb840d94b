"""Writing to S3: moto on loopback, with dummy keys, behind a server that can break any request."""

import contextlib
import io
import logging
import os
import signal
import socket
import struct
import threading
from itertools import count

import pytest

import asyncpipe as ap
from asyncpipe.storage import download
from tests.writing.support import FORMATS, assert_only_final_parts, ids, output, write_job
from tests.writing.victim import FAILED, FINISHED

pytest.importorskip("obstore")
moto = pytest.importorskip("moto.server")
models = pytest.importorskip("moto.s3.models")
serving = pytest.importorskip("werkzeug.serving")


class Store:
    """`fault(step, environ)` is called before and after each request is served, and may raise."""

    def __init__(self):
        self._app = moto.create_backend_app("s3")
        self._backend = models.s3_backends["123456789012"]["aws"]
        self._backend.create_bucket("written", "us-east-1")
        self._lock = threading.Lock()  # moto's conditional writes are not atomic by themselves.
        self._folders = count()
        self.options = {"access_key_id": "dummy", "secret_access_key": "dummy"}
        self.break_with(None)

    def break_with(self, fault):
        self._fault, self._steps = fault or (lambda step, environ: None), count()

    def __call__(self, environ, start_response):
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        environ["wsgi.input"] = io.BytesIO(body)
        try:
            with self._lock:
                self._fault(next(self._steps), environ)
                reply = list(self._app(environ, start_response))
                self._fault(next(self._steps), environ)
        except Refusal as refusal:
            start_response(str(refusal), [])
            return []
        return reply

    def new_folder(self):
        return f"s3://written/a b/{next(self._folders)}"

    def contents(self, folder):
        prefix = folder.removeprefix("s3://written/") + "/"
        with self._lock:
            bucket = self._backend.get_bucket("written")
            assert not bucket.multiparts
            keys = [key for key in bucket.keys if key.startswith(prefix)]
            return {key.removeprefix(prefix): bucket.keys[key].value for key in keys}

    def put(self, url, content):
        self._backend.put_object("written", url.removeprefix("s3://written/"), content)

    def assert_recovers(self, folder, format, expected):
        self.break_with(None)
        assert_only_final_parts(self.contents(folder), expected)
        write_job(folder, format, self.options)
        assert output(self.contents(folder)) == expected


class Refusal(Exception):
    """A status to answer with."""


def reset(environ):
    connection = environ["werkzeug.socket"]
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.shutdown(socket.SHUT_RDWR)
    raise ConnectionResetError


@pytest.fixture(scope="module", autouse=True)
def no_real_credentials():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setattr(download, "FIRST_DELAY", 0.001)
        patch.setattr(logging.getLogger("werkzeug"), "disabled", True)
        yield


@pytest.fixture(scope="module")
def running_store(no_real_credentials):
    store = Store()
    server = serving.make_server("127.0.0.1", 0, store, threaded=True)
    store.options |= {"endpoint": f"http://127.0.0.1:{server.port}", "region": "us-east-1"}
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    yield store
    server.shutdown()
    thread.join()


@pytest.fixture
def store(running_store):
    running_store.break_with(None)
    return running_store


@pytest.mark.parametrize("format", FORMATS)
def test_a_bucket_gets_what_a_disk_does(store, unbroken, format):
    folder = store.new_folder()
    files = write_job(folder + "/", format, store.options)
    assert output(store.contents(folder)) == unbroken(format)
    assert write_job(folder, format, store.options) == files
    assert sorted(ids(format, files)) == list(range(25))


def test_objects_of_others_are_refused_but_not_a_neighbour_or_a_folder_marker(store):
    folder = store.new_folder()
    store.put(f"{folder}/", b"")
    store.put(f"{folder}-neighbour/a", b"mine")
    assert len(write_job(folder, "jsonl", store.options)) == 3
    with pytest.raises(ap.StateError, match="holds 'a', which this job did not write"):
        write_job(f"{folder}-neighbour", "jsonl", store.options)
    assert store.contents(f"{folder}-neighbour") == {"a": b"mine"}


def test_a_bucket_that_cannot_be_written_fails_before_any_call(store):
    def read_only(step, environ):
        if environ["REQUEST_METHOD"] == "PUT":
            raise Refusal("403 Forbidden")

    pipe, storage = ap.range(3).map(pytest.fail), ap.Storage(options=store.options)
    with pytest.raises(ap.StorageError, match="cannot write to s3://missing"):
        pipe.write("s3://missing/out", "jsonl", storage=storage)
    store.break_with(read_only)
    with pytest.raises(PermissionError, match="cannot write to s3://written"):
        pipe.write(store.new_folder(), "jsonl", storage=storage)
    with pytest.raises(ap.ArgumentError, match="4 GiB"):
        pipe.write(store.new_folder(), "jsonl", storage=storage, max_bytes=5 << 30)


def test_a_store_that_ignores_conditions_is_reported(store, caplog):
    store.break_with(lambda step, environ: environ.pop("HTTP_IF_NONE_MATCH", None))
    write_job(store.new_folder(), "jsonl", store.options)
    assert "ignores conditional writes" in caplog.text


def test_every_third_reply_is_lost(store, unbroken):
    folder = store.new_folder()
    store.break_with(lambda step, environ: step % 6 == 1 and reset(environ))
    write_job(folder, "jsonl", store.options)
    assert output(store.contents(folder)) == unbroken("jsonl")


def test_of_two_writers_of_one_rank_one_commits(store):
    folder, storage, rivals = store.new_folder(), ap.Storage(options=store.options), [None]

    def overtaken(n):
        if n == 13 and rivals:
            rivals.pop()
            pipe.write(folder, "jsonl", max_rows=100, storage=storage)
        return n

    pipe = ap.range(30).map(overtaken)
    with pytest.raises(ap.StateError, match="another writer"):
        pipe.write(folder, "jsonl", storage=storage)
    assert list(ap.read_jsonl(pipe.write(folder, "jsonl", storage=storage))) == list(range(30))
    assert not [name for name in store.contents(folder) if name.endswith(".staged")]


@pytest.mark.slow
def test_a_kill_before_and_after_every_request(store, victims, unbroken):
    expected = unbroken("parquet")
    for fatal in count():
        folder, started = store.new_folder(), threading.Event()

        def kill(step, environ, fatal=fatal, started=started):
            if step == fatal and started.wait():
                os.kill(started.pid, signal.SIGKILL)
                reset(environ)

        store.break_with(kill)
        started.pid = victims.start(folder, "parquet", options=store.options)
        started.set()
        status = victims.wait()
        store.assert_recovers(folder, "parquet", expected)
        if status != -signal.SIGKILL:
            break
    assert status == FINISHED and fatal > 40


@pytest.mark.slow
@pytest.mark.parametrize("lasts", [False, True])
def test_a_reset_before_and_after_every_request(store, unbroken, lasts):
    expected = unbroken("jsonl")
    for first in count():
        folder, broken = store.new_folder(), []

        def fault(step, environ, first=first, broken=broken):
            if step == first or (lasts and step > first):
                broken.append(step)
                reset(environ)

        store.break_with(fault)
        try:
            write_job(folder, "jsonl", store.options, retries=1)
        except ap.StorageError as error:
            assert lasts and "tried 2 times" in str(error)
        else:
            assert output(store.contents(folder)) == expected and not (lasts and broken)
        store.assert_recovers(folder, "jsonl", expected)
        if not broken:
            break
    assert first > 40


@pytest.mark.slow
def test_a_full_store_and_a_full_spool(store, victims, unbroken):
    def full(step, environ):
        if step >= 24 and step % 2 == 0 and environ["REQUEST_METHOD"] == "PUT":
            raise Refusal("507 Insufficient Storage")

    folder = store.new_folder()
    assert victims.run(folder, "jsonl", options=store.options, room=150) == FAILED
    assert store.contents(folder) == {}
    store.break_with(full)
    with pytest.raises(ap.StorageError, match="507"):
        write_job(folder, "jsonl", store.options, retries=0)
    store.assert_recovers(folder, "jsonl", unbroken("jsonl"))
