"""What it costs to send each element to a thread and get it back in order.

Every judged contender is given a function of one element. Chunking by hand, so that the loader
sees only lists, is different work that is open to any loader; it is shown for SPDL.
"""

from itertools import chain

import numpy as np

import asyncpipe as ap
from benchmarks import peers
from benchmarks.harness import CORES, Row
from benchmarks.targets import times_best


def increment(x):
    return x + 1


row = Row(
    "threads",
    "a trivial ordered map on threads",
    size=1_000_000,
    marks=lambda x: [x],
    expected=lambda n: np.arange(n) + 1,
    targets=[times_best(2)],
)


@row.ours
def pipeline(n):
    return ap.range(n).map(increment, executor="thread")


@row.peer("torchdata.nodes", needs="torchdata", share=1 / 150)
def nodes_usual(n, workers=CORES, prebatch=None):
    from torchdata import nodes

    source = nodes.IterableWrapper(range(n))
    return nodes.Loader(nodes.ParallelMapper(source, increment, workers, prebatch=prebatch))


@row.peer("torchdata.nodes, prebatch=16384", needs="torchdata", share=1 / 2)
def nodes_tuned(n):
    return nodes_usual(n, workers=1, prebatch=16384)


def tf_mapped(n, calls):
    import tensorflow as tf

    return tf.data.Dataset.range(n).map(increment, num_parallel_calls=calls or tf.data.AUTOTUNE)


@row.peer("tf.data", needs="tensorflow", share=1 / 150)
def tf_usual(n):
    return tf_mapped(n, None).as_numpy_iterator


@row.peer("tf.data, handed over in batches", needs="tensorflow", share=1 / 25)
def tf_tuned(n):
    batches = tf_mapped(n, CORES).batch(1024)
    return lambda: chain.from_iterable(batch.tolist() for batch in batches.as_numpy_iterator())


@row.peer("SPDL", needs="spdl", share=1 / 1000)
def spdl_usual(n, **options):
    def stages(builder):
        return builder.pipe(increment, concurrency=CORES, output_order="input")

    return peers.spdl_passes(stages, range(n), **options)


@row.peer("SPDL, a deep thread queue as its sink", needs="spdl", share=1 / 500)
def spdl_tuned(n):
    return spdl_usual(n, buffer_size=1024, use_thread_output_queue=True)


@row.aside("SPDL, chunked by hand", needs="spdl")
def spdl_chunked(n):
    def stages(builder):
        return builder.pipe(lambda chunk: [increment(x) for x in chunk])

    chunks = [range(start, min(start + 16384, n)) for start in range(0, n, 16384)]
    one_pass = peers.spdl_passes(stages, chunks)
    return lambda: chain.from_iterable(one_pass())
