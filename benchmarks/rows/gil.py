"""Pure Python on processes. The limit is the same function in a bare loop on every core at once."""

import numpy as np

import asyncpipe as ap
from benchmarks import peers
from benchmarks.harness import Row
from benchmarks.targets import of_limit, times_best

BATCH = 64
_ROUNDS = 800


def churn(x):
    """About 40 microseconds of bytecode. It also works on a whole array, which is the check."""
    for step in range(_ROUNDS):
        x = (x * 31 + step) % 1_000_003
    return x


row = Row(
    "gil",
    "40 us of Python an element on processes, batch(64)",
    size=24_576,
    step=2 * BATCH,
    expected=lambda n: churn(np.arange(n)),
    targets=[of_limit(0.85), times_best()],
)


@row.ours
def pipeline(n):
    return ap.range(n).map(churn, executor="process").batch(BATCH)


@row.peer("DataLoader", needs="torch", share=1 / 2)
def loader_usual(n):
    return peers.data_loader(churn, range(n))


@row.peer("DataLoader, persistent, NumPy batches", needs="torch", share=1 / 2)
def loader_tuned(n):
    # A small array is cheaper to pickle than a tensor is to put in shared memory.
    return peers.data_loader(churn, range(n), tuned=True, collate_fn=np.array)


@row.peer("Grain", needs="grain", share=1 / 3)
def grain_usual(n):
    return peers.grain_workers(churn, n)


@row.peer("Grain, no reader threads", needs="grain", share=1 / 2)
def grain_tuned(n):
    return peers.grain_workers(churn, n, tuned=True)


@row.limit("a bare loop on every core")
def bare_loops(n):
    return peers.on_every_core(churn, range(n))
