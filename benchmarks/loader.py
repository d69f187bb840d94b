"""What `asyncpipe.torch.Loader` adds to a training step: `python -m benchmarks loader`.

The figure is the time that the loop spends in `next`, over that of the same loop on the bare
pipeline, as a share of a step of 5 ms. The step waits, as a step on a GPU does, and on two ranks it
ends in a barrier that stands for the gradient exchange.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from time import perf_counter

import numpy as np

import asyncpipe as ap
from benchmarks.harness import Row
from benchmarks.targets import at_most

STEP_SECONDS, BATCH = 0.005, 32
UNIT = "% of a step"


def pipeline(steps, ranks, rank):
    ids = np.arange(steps * ranks * BATCH)
    samples = {"id": ids, "tokens": np.zeros((len(ids), 128), np.int32), "label": ids % 10}
    return ap.from_arrays(samples).shuffle(seed=0).shard(ranks, rank).batch(BATCH).prefetch()


def one_pass(batches, end_step):
    """The mean seconds in `next`, without the first call, which starts the pass; and the ids."""
    batches, seconds, ids = iter(batches), 0.0, []
    batch = next(batches)
    while batch is not None:
        ids += batch["id"].tolist()
        time.sleep(STEP_SECONDS)
        end_step()
        began = perf_counter()
        batch = next(batches, None)
        seconds += perf_counter() - began
    return seconds * BATCH / len(ids), ids


def shares(steps, repeat, ranks=1, rank=0, end_step=lambda: None):
    from asyncpipe.torch import Loader

    pipe, samples = pipeline(steps, ranks, rank), []
    loader = Loader(pipe, uneven="stop")
    for epoch in range(repeat + 1):
        bare, expected = one_pass(pipe.iterate(epoch=epoch), end_step)
        loader.set_epoch(epoch)
        loaded, ids = one_pass(loader, end_step)
        assert ids == expected, "the Loader gave other samples than its pipeline"
        samples.append(100 * (loaded - bare) / STEP_SECONDS)
    return samples[1:]


def on_two_ranks(steps, repeat):
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.loader", folder, str(steps), str(repeat)]
        with subprocess.Popen([*command, "1"], env=loopback, stdout=subprocess.DEVNULL) as other:
            try:
                return json.loads(subprocess.check_output([*command, "0"], env=loopback))
            except BaseException:
                other.kill()
                raise


def measure(row, contender, n, repeat):
    return {UNIT: contender.build(n, repeat)}


alone = Row(
    "loader", "the Loader on one rank", size=400, measure=measure, targets=[at_most(2, UNIT)]
)
alone.add("ours", "asyncpipe", needs="torch")(shares)

in_step = Row(
    "loader-ranks",
    "the Loader on two ranks, which exchange their states",
    size=400,
    measure=measure,
    targets=[at_most(2, UNIT)],
)
in_step.add("ours", "asyncpipe", needs="torch")(on_two_ranks)


if __name__ == "__main__":
    import torch.distributed as dist

    steps, repeat, rank = map(int, sys.argv[2:])
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", world_size=2, rank=rank)
    print(json.dumps(shares(steps, repeat, 2, rank, dist.barrier)))
    dist.destroy_process_group()
