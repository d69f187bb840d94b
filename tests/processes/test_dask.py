import asyncio
import concurrent.futures
import os
import runpy
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import asyncpipe as ap
from tests.processes.conftest import first_time

distributed = pytest.importorskip("distributed")

from asyncpipe.dask import DaskExecutor  # noqa: E402

LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_the_output_is_the_same_as_on_threads(client):
    def noisy(x, rng):
        return {"x": x, "noise": rng.random(3)}

    def run(executor):
        pipe = ap.range(300).shuffle(seed=1).random_map(noisy, seed=2, executor=executor)
        return list(pipe.batch(32))

    np.testing.assert_equal(run(DaskExecutor(client)), run("thread"))


@pytest.mark.parametrize("wrap", [DaskExecutor, distributed.Client.get_executor])
def test_equal_elements_are_separate_calls(client, wrap):
    pipe = ap.from_iterable([8] * 30).map(os.urandom, executor=wrap(client), concurrency=8)
    assert len(set(pipe)) == 30


def test_an_exception_arrives_after_the_elements_before_it(client):
    received = []
    with pytest.raises(ZeroDivisionError):
        for x in ap.range(-3, 3).map(lambda x: 6 // x, executor=DaskExecutor(client)):
            received.append(x)
    assert received == [-2, -3, -6]


async def test_an_asynchronous_client(client):
    address = client.scheduler.address
    async with distributed.Client(address, asynchronous=True, set_as_default=False) as other:
        pipe = ap.range(50).map(lambda x: -x, executor=DaskExecutor(other))
        assert await pipe.collect() == [-x for x in range(50)]


def test_bad_arguments(client):
    with pytest.raises(TypeError, match=r"distributed\.Client"):
        DaskExecutor("tcp://127.0.0.1:1")
    with pytest.raises(ValueError, match="resources"):
        DaskExecutor(client, pure=True)


def test_a_lost_worker_loses_nothing(client, tmp_path):
    ballast = os.urandom(1 << 20)  # Too large to ride with every task.

    def fragile(x):
        if x == 150 and first_time(tmp_path / "killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        return x + len(ballast)

    pipe = ap.range(400).map(fragile, executor=DaskExecutor(client), concurrency=4)
    assert list(pipe) == [x + len(ballast) for x in range(400)]
    assert (tmp_path / "killed").exists()


def test_the_example_decodes_shards_on_the_workers(client, tmp_path):
    pytest.importorskip("PIL")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "dask_preprocessing.py"))
    shards = example["write_shards"](tmp_path, shards=4, samples=20)
    batches = list(example["thumbnails"](shards, DaskExecutor(client)))
    assert [batch["image"].shape for batch in batches] == [(64, 32, 32, 3), (16, 32, 32, 3)]
    np.testing.assert_equal(batches, list(example["thumbnails"](shards, "thread")))


def test_a_cancel_at_any_moment_leaves_the_client_usable(client, monkeypatch):
    executor, gather, futures = DaskExecutor(client), client._gather_remote, []

    async def cancelling_first(*arguments):
        futures[0].cancel()
        await asyncio.sleep(0.05)
        return await gather(*arguments)

    monkeypatch.setattr(client, "_gather_remote", cancelling_first)
    futures.append(executor.submit(time.sleep, 0.05))
    with pytest.raises(concurrent.futures.CancelledError):
        futures[0].result()
    assert executor.submit(abs, -1).result() == client.submit(abs, -1).result() == 1
