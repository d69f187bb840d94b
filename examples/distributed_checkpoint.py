"""Saves a model and its Loader with torch.distributed.checkpoint, and resumes on any ranks.

    torchrun --nproc-per-node=2 examples/distributed_checkpoint.py FOLDER

Stop it at any time, and start it again with the same folder. It needs the `torch` extra.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.nn  # Imported later, it would keep the process group alive at the exit.

import asyncpipe as ap
from asyncpipe.torch import Loader


def train(folder):
    points = np.random.default_rng(0).normal(size=(1000, 8)).astype(np.float32)
    samples = ap.from_arrays((points, points[:, :4].argmax(axis=1))).shuffle(seed=0)
    loader = Loader(samples.shard(dist.get_world_size(), dist.get_rank()).batch(16), uneven="stop")

    model = torch.nn.Linear(8, 4)
    state = {"model": model, "loader": loader, "step": 0}
    # A checkpoint is whole once it has its metadata.
    if whole := sorted(folder.glob("step-*/.metadata")):
        dcp.load(state, checkpoint_id=whole[-1].parent)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    for epoch in range(loader.epoch, 3):
        loader.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(parallel(x), y).backward()
            optimizer.step()
            state["step"] += 1
            if state["step"] % 20 == 0:
                dcp.save(state, checkpoint_id=folder / f"step-{state['step']:06}")
    if dist.get_rank() == 0:
        print(f"finished after step {state['step']}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(Path(sys.argv[1]))
    dist.destroy_process_group()
