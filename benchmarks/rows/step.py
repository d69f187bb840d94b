"""How much a loader slows the training step that it feeds. The rate counts steps.

The step makes many small PyTorch calls and needs the GIL back after each, so it waits behind any
thread that runs Python. The limit is the same step with its batches made beforehand. A blocking
step belongs in a plain `for`, so `async for` is not measured.
"""

import json
from functools import partial

import numpy as np

import asyncpipe as ap
from benchmarks import corpus, plain
from benchmarks.harness import FOR, Row
from benchmarks.rows import tar
from benchmarks.targets import shares_of_limit, times_best

BATCH = 128
CALLS = 1000
_WIDTH = 32
_PART = "text-shards"


def decode(sample):
    text = json.loads(sample["txt"])["text"]
    return {
        "letters": np.frombuffer(text.encode()[:_WIDTH].ljust(_WIDTH), np.uint8).astype(np.float32),
        "label": int(sample["cls"]),
        "mark": corpus.sample_mark(sample["__key__"], sample["cls"], sample["txt"]),
    }


def training(loader):
    """Passes that make one step on each of the loader's batches."""
    import torch

    torch.set_num_threads(1)  # So that the loader has a core to itself.
    weights = torch.eye(_WIDTH)

    def one_pass():
        for batch in loader:
            state = torch.as_tensor(batch["letters"])
            for _ in range(CALLS // 2):
                state = torch.relu(state @ weights)
            yield batch

    return one_pass


def shards(steps):
    return corpus.files(_PART, steps * BATCH)


def batches(steps):
    return ap.read_webdataset(shards(steps)).map(decode).batch(BATCH)


def bare_batches(paths):
    return plain.record_batches(map(decode, tar.bare_shards(paths)), BATCH)


row = Row(
    "step",
    f"steps of {CALLS:,} small PyTorch calls, each fed {BATCH} tar samples decoded in Python",
    size=256,
    step=corpus.per_file(_PART) // BATCH,
    data=[_PART],
    marks=lambda batch: np.asarray(batch["mark"]),
    expected=lambda steps: corpus.marks(_PART, steps * BATCH),
    targets=[times_best(1), shares_of_limit],
)


@row.add("ours", FOR, needs="torch")
def in_a_process(n):
    return training(batches(n).prefetch(executor="process", concurrency=1))


@row.aside("asyncpipe, plain prefetch", needs="torch")
def on_threads(n):
    return training(batches(n).prefetch())


@row.peer("DataLoader, one worker, WebDataset", needs="torch webdataset")
def loader_usual(n):
    from torch.utils.data import DataLoader

    return training(DataLoader(tar.webdataset(shards(n)).map(decode), BATCH, num_workers=1))


@row.peer("DataLoader, one persistent worker, bare parsing", needs="torch", best=True)
def loader_tuned(n):
    from torch.utils.data import DataLoader, IterableDataset

    class Batches(IterableDataset):
        __iter__ = staticmethod(partial(bare_batches, shards(n)))

    # Small arrays are cheaper to pickle than tensors are to put in shared memory.
    options = {"collate_fn": dict, "persistent_workers": True, "prefetch_factor": 4}
    return training(DataLoader(Batches(), None, num_workers=1, **options))


@row.limit("the step, unfed", needs="torch", best=True)
def unfed(n):
    return training(list(bare_batches(shards(n))))
