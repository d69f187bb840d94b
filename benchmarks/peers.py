"""The set-up of peers and limits that several rows share."""

import multiprocessing
from functools import partial
from itertools import islice

import numpy as np

from benchmarks.harness import CORES


class _Mapped:
    """A map-style dataset."""

    def __init__(self, fn, items):
        self.fn, self.items = fn, items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.fn(self.items[index])


def data_loader(fn, items, batch_size=64, *, tuned=False, **options):
    """PyTorch's DataLoader with a worker for each core. Tuned, the workers outlive a pass."""
    from torch.utils.data import DataLoader

    if tuned:
        options = {"persistent_workers": True, "prefetch_factor": 4} | options
    return DataLoader(_Mapped(fn, items), batch_size, **{"num_workers": CORES} | options)


def hugging_face(builder, paths, **options):
    """A dataset that streams local files."""
    from datasets import load_dataset

    return load_dataset(builder, data_files=paths, split="train", streaming=True, **options)


def grain_workers(fn, n, batch_size=64, *, tuned=False):
    """Grain with a worker for each core. Tuned, they use no reader threads and buffer more.

    Its workers take seconds to start, so the passes are cut from one endless iterator, which gives
    the first timed pass a head start of a few batches.
    """
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    reading = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0) if tuned else None
    workers = grain.MultiprocessingOptions(CORES, per_worker_buffer_size=2 if tuned else 1)
    batches = grain.MapDataset.range(n).map(fn).batch(batch_size).repeat()
    endless = iter(batches.to_iter_dataset(reading).mp_prefetch(workers))
    return lambda: islice(endless, n // batch_size)


def spdl_passes(stages, items, *, buffer_size=3, **options):
    """`stages` adds to a builder that has its source. An SPDL pipeline runs only once."""
    from spdl.pipeline import PipelineBuilder

    def one_pass():
        builder = stages(PipelineBuilder().add_source(items)).add_sink(buffer_size)
        pipeline = builder.build(**{"num_threads": CORES, "max_failures": 0} | options)
        with pipeline.auto_stop():
            yield from pipeline

    return one_pass


def on_every_core(fn, items):
    """The physical limit of `fn`: a bare loop on each core, whose results must be tiny."""
    size = max(1, len(items) // (16 * CORES))
    pieces = [items[start : start + size] for start in range(0, len(items), size)]
    pool = multiprocessing.get_context("fork").Pool(CORES)
    return lambda: pool.imap(partial(_loop, fn), pieces)


def _loop(fn, items):
    return np.array([fn(item) for item in items])
