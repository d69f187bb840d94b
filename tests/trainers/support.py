"""What the jobs of all frameworks share."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import torch

import asyncpipe as ap
from asyncpipe.torch import Loader

SAMPLES, BATCH, EPOCHS = 25, 3, 3


def place():
    return int(os.getenv("WORLD_SIZE", 1)), int(os.getenv("RANK", 0))


def example(number):
    tokens = np.array([number, number % 7, number % 3])
    return {"input_ids": tokens, "labels": tokens}


def batches(sized, ranks, rank):
    """On two ranks, one has a batch more than the other."""
    numbers = ap.range(SAMPLES).shuffle(seed=0).shard(ranks, rank)
    if not sized:  # Like a reader of files, with a state that has more than a count.
        numbers = numbers.filter(lambda number: True).shuffle(4, seed=0)
    return numbers.map(example).batch(BATCH)


def training(sized):
    return Loader(batches(sized, *place()), uneven="stop")


def validation(count=11, sized=True):
    numbers = ap.range(count).shard(*place())
    numbers = numbers if sized else numbers.filter(lambda number: True)
    return Loader(numbers.map(example).batch(2), uneven="keep")


def steps_an_epoch(ranks):
    return -(-(SAMPLES // ranks) // BATCH)


def unbroken(sized, ranks, rank):
    """What a rank must train on, worked out with no Loader and no trainer."""
    epochs = [batches(sized, ranks, rank).iterate(epoch=epoch) for epoch in range(EPOCHS)]
    return [ids(batch) for epoch in epochs for batch in list(epoch)[: steps_an_epoch(ranks)]]


def ids(batch):
    return batch["input_ids"][:, 0].tolist()


def record(batch):
    with open(f"trained-{place()[1]}.jsonl", "a") as log:
        print(json.dumps(ids(batch)), file=log)


def recorded(folder, rank):
    """What a rank has trained on since this was last called."""
    log = Path(folder, f"trained-{rank}.jsonl")
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return list(map(json.loads, lines))


def kill():
    """The last rank dies, once all have come here."""
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    ranks, rank = place()
    if rank == ranks - 1:
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    signal.pause()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, input_ids, labels):
        return {"loss": (self.weight * input_ids[:, 0]).mean(), "logits": input_ids * 1.0}


def check_kills(launch, train, ranks, sized, **arguments):
    """`train` saves in the step `save_at` or after the epoch `save_after`, and is then killed.

    It is killed in the middle of epoch 0, in its last step, early in epoch 1 and after it.
    """
    steps, trained = steps_an_epoch(ranks), [[] for _ in range(ranks)]
    kills = [{"save_at": 2}, {"save_at": steps}, {"save_at": steps + 1}, {"save_after": 1}]
    for plan in *kills, {}:
        folder = launch(train, ranks, is_killed=bool(plan), sized=sized, **plan, **arguments)
        for rank in range(ranks):
            trained[rank] += recorded(folder, rank)
    assert trained == [unbroken(sized, ranks, rank) for rank in range(ranks)]


def check_other_ranks(launch, train, before, after):
    """The rest of the first epoch comes once, but for less than a step at its end."""
    folder = launch(train, before, is_killed=True, sized=True, save_at=3)
    seen = [n for rank in range(before) for batch in recorded(folder, rank) for n in batch]
    launch(train, after, is_killed=True, sized=True, save_after=0)
    seen += [n for rank in range(after) for batch in recorded(folder, rank) for n in batch]
    assert len(seen) == len(set(seen)) > SAMPLES - after
