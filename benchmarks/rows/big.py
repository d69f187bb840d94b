"""Large arrays from worker processes. No contender may overwrite a batch that it has delivered."""

import numpy as np

import asyncpipe as ap
from benchmarks import peers
from benchmarks.harness import Row
from benchmarks.targets import times_best

BATCH = 64
SHAPE = (3, 224, 224)


def make_image(index):
    return np.full(SHAPE, index, np.float32)


def extremes(batch):
    """The least and greatest value of each image, so that every value is checked."""
    images = np.asarray(batch).reshape(-1, np.prod(SHAPE))
    return np.stack([images.min(axis=1), images.max(axis=1)], axis=1)


row = Row(
    "big",
    "processes return float32 3x224x224, batch(64)",
    size=6144,
    step=2 * BATCH,
    marks=extremes,
    expected=lambda n: np.stack([np.arange(n)] * 2, axis=1),
    targets=[times_best(4)],
)


@row.ours
def pipeline(n):
    return ap.range(n).map(make_image, executor="process").batch(BATCH)


@row.peer("DataLoader", needs="torch", share=1 / 3)
def loader_usual(n):
    return peers.data_loader(make_image, range(n))


@row.peer("DataLoader, persistent", needs="torch", share=1 / 3)
def loader_tuned(n):
    return peers.data_loader(make_image, range(n), tuned=True)


@row.peer("Grain", needs="grain", share=1 / 16)  # Its buffers would soon fill the memory.
def grain_usual(n):
    return peers.grain_workers(make_image, n)


@row.peer("Grain, no reader threads", needs="grain", share=1 / 6)
def grain_tuned(n):
    return peers.grain_workers(make_image, n, tuned=True)
