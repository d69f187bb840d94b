"""The examples, run as a user would run them."""

import asyncio
import contextlib
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import sklearn.datasets

from tests.support import wait_until

EXAMPLES = Path(__file__).parent.parent / "examples"
PHOTOS = Path(sklearn.datasets.__file__).parent / "images"
ANEMONE, BELL_COTE = 108, 442  # What the model makes of a dahlia and a pagoda.


def run(name, *arguments):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_main_job_learns():
    output = run("train_digits.py")
    assert float(re.search(r"test accuracy ([\d.]+)%", output)[1]) > 93
    assert "samples a second" in output
    assert "The bottleneck is" in output


@pytest.mark.slow
def test_the_main_job_on_the_users_shards_and_on_processes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    __import__("train_digits").write_digits(tmp_path)
    output = run("train_digits.py", f"{tmp_path}/*.tar", "--epochs=3", "--executor=process")
    assert float(re.search(r"epoch 2: training accuracy ([\d.]+)%", output)[1]) > 85


@pytest.mark.slow
def test_the_queue_consumer_loses_nothing():
    assert re.fullmatch(
        r"\d+ sent, [1-9]\d* stored, \d+ still queued, 0 lost\n", run("queue_consumer.py")
    )


@contextlib.contextmanager
def reserved_port():
    """A port that a server may ask for by number, and that Linux gives to no other test."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # Elsewhere the server would be refused too.
            holder.close()
        yield port


@contextlib.contextmanager
def served(name, *arguments):
    def is_up():
        assert process.poll() is None
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with (
        reserved_port() as port,
        subprocess.Popen(
            [sys.executable, EXAMPLES / name, f"--port={port}", *arguments]
        ) as process,
    ):
        try:
            wait_until(is_up, 100)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def test_a_stream_stops_when_its_client_leaves():
    with (
        served("streaming_endpoint.py") as url,
        httpx.Client(base_url=url, trust_env=False) as client,
    ):
        assert len(client.get("/squares?count=100").text.splitlines()) == 100
        with client.stream("GET", "/squares?count=1000000") as response:
            assert next(response.iter_lines()) == '{"number": 0, "square": 0}'
        wait_until(lambda: client.get("/streams").json()["open"] == 0)
        computed = client.get("/streams").json()["computed"]
        client.get("/squares?count=50")
        assert client.get("/streams").json()["computed"] == computed + 50


@pytest.mark.slow
async def test_the_classifier_on_uvicorn():
    pytest.importorskip("torch")
    hub = pytest.importorskip("huggingface_hub")
    if not hub.try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors"):
        pytest.skip("download the model first: hf download timm/resnet18.a1_in1k model.safetensors")
    flower, china = ((PHOTOS / name).read_bytes() for name in ("flower.jpg", "china.jpg"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        with served("classifier_server.py", "--max-pending=8") as url:
            async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client:

                async def post(*bodies):
                    return await asyncio.gather(
                        *(client.post("/classify", content=b) for b in bodies)
                    )

                replies = await post(flower, b"junk", china, flower[:5000], b"", flower)
                assert [reply.status_code for reply in replies] == [200, 400, 200, 400, 400, 200]
                assert [replies[i].json()["class"] for i in (0, 2, 5)] == [
                    ANEMONE,
                    BELL_COTE,
                    ANEMONE,
                ]
                assert {reply.status_code for reply in await post(*[china] * 80)} == {200, 503}
                metrics = (await client.get("/metrics")).text
    assert 'classifier_requests_total{outcome="failed"} 3.0' in metrics
    assert "classifier_batches_total{size=" in metrics
