"""One rank of a job under torchrun. It logs each step's tokens, and may die after a checkpoint."""

import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

import asyncpipe as ap
from asyncpipe.torch import Loader

SAVE_AT, KILL_AT = 7, 10


def tokens(row):
    return [1 + 8 * row["n"] + i for i in range(row["n"] * 5 % 8)]


def train(folder):
    ranks, rank = dist.get_world_size(), dist.get_rank()
    records = ap.read_jsonl(folder / "data", index=True).shuffle(seed=0, window_bytes=100_000)
    rows = records.shard(ranks, rank).map(tokens).pack(16).batch(4).prefetch()
    checkpoint = folder / "checkpoint.json"
    is_resumed = checkpoint.exists()
    loader = Loader(rows, uneven="keep" if is_resumed else "stop")
    if is_resumed:
        loader.load_state_dict(json.loads(checkpoint.read_text()))
    loader.set_epoch(0)
    for step, batch in enumerate(loader, 1):
        with (folder / f"log-{ranks}-{rank}").open("a") as log:
            print(batch["tokens"][batch["segment_ids"] > 0].tolist(), file=log)
        if not is_resumed:
            if (step, rank) == (SAVE_AT, 0):
                checkpoint.write_text(json.dumps(loader.state_dict()))
            dist.barrier()
            if (step, rank) == (KILL_AT, 1):
                os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(Path(sys.argv[1]))
    dist.barrier()
    dist.destroy_process_group()
