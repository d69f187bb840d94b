"""What the stages cost for each element, when the user's functions cost next to nothing.

Every judged contender applies the functions to one element at a time and gives NumPy batches.
Rewriting them to work on whole arrays is different work, open to any loader; it is shown for
tf.data, where it is the usual advice. The rate counts the elements of the source.
"""

from itertools import islice

import numpy as np

import asyncpipe as ap
from benchmarks.harness import Row
from benchmarks.targets import of_limit, times_best

BATCH = 32


def double(x):
    return x * 2


def keep(x):
    return x % 3 != 0


def expected(n):
    doubled = double(np.arange(n))
    return doubled[keep(doubled)]


row = Row(
    "chain",
    "range, map, filter, batch(32)",
    size=1_200_000,
    expected=expected,
    targets=[times_best(2), of_limit()],
)


@row.ours
def pipeline(n):
    return ap.range(n).map(double).filter(keep).batch(BATCH)


@row.peer("torchdata.nodes", needs="torchdata", share=1 / 3)
def nodes(n):
    from torchdata import nodes

    class Filter(nodes.BaseNode):  # The package has none.
        def __init__(self, source):
            super().__init__()
            self.source = source

        def reset(self, initial_state=None):
            super().reset(initial_state)
            self.source.reset(initial_state)

        def next(self):
            while not keep(x := next(self.source)):
                pass
            return x

        def get_state(self):
            return self.source.state_dict()

    kept = Filter(nodes.Mapper(nodes.IterableWrapper(range(n)), double))
    return nodes.Loader(nodes.Mapper(nodes.Batcher(kept, BATCH, drop_last=False), np.array))


@row.peer("streamable, for", needs="streamable", sync=True)
@row.peer("streamable, async for", needs="streamable", share=1 / 4)
def with_streamable(n):
    from streamable import stream

    return stream(range(n)).map(double).filter(keep).group(BATCH).map(np.array)


@row.peer("Grain", needs="grain", share=1 / 300)
def with_grain(n, **reading):
    import grain

    kept = grain.MapDataset.range(n).map(double).filter(keep)
    return kept.to_iter_dataset(grain.ReadOptions(**reading)).batch(BATCH)


@row.peer("Grain, no reader threads", needs="grain", share=1 / 30)
def grain_tuned(n):
    return with_grain(n, num_threads=0, prefetch_buffer_size=0)


def tf_chain(n):
    import tensorflow as tf

    return tf.data.Dataset.range(n).map(double).filter(keep).batch(BATCH)


@row.peer("tf.data", needs="tensorflow", share=1 / 150)
def tf_usual(n):
    return tf_chain(n).as_numpy_iterator


@row.peer("tf.data, fused and sequential", needs="tensorflow", share=1 / 50)
def tf_tuned(n):
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.map_parallelization = False
    options.experimental_optimization.map_and_filter_fusion = True
    return tf_chain(n).with_options(options).as_numpy_iterator


@row.aside("tf.data, functions on whole arrays", needs="tensorflow", share=1 / 4)
def tf_vectorised(n):
    import tensorflow as tf

    doubled = tf.data.Dataset.range(n).batch(4096).map(double)
    return doubled.map(lambda x: x[keep(x)]).rebatch(BATCH).as_numpy_iterator


@row.limit("plain generators")
def generators(n):
    def one_pass():
        kept = filter(keep, map(double, range(n)))
        while batch := list(islice(kept, BATCH)):
            yield np.array(batch)

    return one_pass
