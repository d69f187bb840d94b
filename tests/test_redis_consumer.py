"""The Redis example against a real server, with its process killed at random."""

import random
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

from tests.support import wait_until

EXAMPLE = Path(__file__).parent.parent / "examples" / "redis_consumer.py"
SERVER = shutil.which("redis-server") or shutil.which("valkey-server")
KILLS, EACH_ROUND = 6, 400

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SERVER, reason="needs redis-server or valkey-server"),
]


@contextmanager
def running(*command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def server(tmp_path):
    redis = pytest.importorskip("redis")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"redis://127.0.0.1:{port}"

    def is_up():
        assert process.poll() is None
        with suppress(redis.ConnectionError):
            return client.ping()

    options = "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", tmp_path
    with running(SERVER, *options) as process, redis.from_url(url, decode_responses=True) as client:
        wait_until(is_up)
        client.xgroup_create("orders", "bookkeepers", id="0", mkstream=True)
        yield url, client


def test_no_message_is_lost_however_the_consumer_is_killed(server, tmp_path):
    (url, client), path, rng = server, tmp_path / "orders.sqlite", random.Random(0)
    consumer, sent, caught_in_flight = (sys.executable, EXAMPLE, url, path), {}, 0

    def progress():
        """The number of the last message that was handed out, and those not yet acknowledged."""
        time.sleep(0.02)  # So that waiting leaves the consumer some of the machine.
        [group] = client.xinfo_groups("orders")
        pending = client.xpending_range("orders", "bookkeepers", "-", "+", len(sent))
        return int(group["last-delivered-id"][:-2]), {each["message_id"] for each in pending}

    def dealt_with():
        with closing(sqlite3.connect(path)) as database:
            rows = dict(database.execute("select key, cents from orders"))
        return rows | {fields["key"]: "bad" for _, fields in client.xrange("orders:rejected")}

    for _ in range(KILLS):
        with client.pipeline() as adding:
            for number in range(len(sent) + 1, len(sent) + EACH_ROUND + 1):
                sent[key := f"{number}-0"] = "bad" if number % 97 == 0 else number
                adding.xadd("orders", {"item": "tea", "cents": sent[key]}, id=key)
            adding.execute()
        before, _ = progress()
        with running(*consumer):
            wait_until(lambda before=before: progress()[0] > before, 60)
            time.sleep(rng.uniform(0, 0.3))
        last, pending = progress()
        acknowledged = {f"{number}-0" for number in range(1, last + 1)} - pending
        assert acknowledged <= dealt_with().keys()
        caught_in_flight += bool(pending)
    assert caught_in_flight > KILLS // 2

    client.xadd("orders", {"item": "tea", "cents": 0}, id=(key := f"{len(sent) + 1}-0"))
    sent[key] = 0
    with running(*consumer) as process:
        wait_until(lambda: progress() == (len(sent), set()), 60)
        process.terminate()
        assert process.wait(20) == 0
    assert dealt_with() == sent
