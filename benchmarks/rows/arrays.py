"""Shuffled batches of arrays in memory: 16 float32 features and an int64 label for each item.

A peer's smaller share fits the processor's caches better, which can only favour it.
"""

import numpy as np

import asyncpipe as ap
from benchmarks.harness import Row, shuffled
from benchmarks.targets import of_limit, times_best

BATCH = 256


def arrays(n):
    labels = np.arange(n)
    return np.repeat(labels.astype(np.float32)[:, None], 16, axis=1), labels


def labels_that_fit(batch):
    features, labels = map(np.asarray, batch)
    return np.where((features == labels[:, None]).all(axis=1), labels, -1)


row = Row(
    "arrays",
    "shuffle and batch(256) in memory",
    size=1 << 21,
    step=BATCH,
    marks=labels_that_fit,
    expected=np.arange,
    agree=shuffled,
    targets=[times_best(2), of_limit()],
)


@row.ours
def pipeline(n):
    return ap.from_arrays(arrays(n)).shuffle(seed=0).batch(BATCH)


@row.peer("DataLoader", needs="torch", share=1 / 32)
def loader_usual(n):
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    return DataLoader(TensorDataset(*map(torch.from_numpy, arrays(n))), BATCH, shuffle=True)


class Gathering:
    def __init__(self, n):
        self.features, self.labels = arrays(n)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, indices):
        return self.features.take(indices, axis=0), self.labels.take(indices)

    def __getitems__(self, indices):
        return self[np.array(indices)]


class IndexBatches:
    def __init__(self, n):
        self.n, self.rng = n, np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(self.n).reshape(-1, BATCH))


@row.peer("DataLoader, __getitems__", needs="torch", share=1 / 2)
def loader_getitems(n):
    from torch.utils.data import DataLoader

    return DataLoader(Gathering(n), BATCH, shuffle=True, collate_fn=lambda batch: batch)


@row.peer("DataLoader, a sampler of index arrays", needs="torch")
def loader_sampler(n):
    from torch.utils.data import DataLoader

    return DataLoader(Gathering(n), None, sampler=IndexBatches(n), collate_fn=lambda batch: batch)


@row.peer("tf.data", needs="tensorflow", share=1 / 16)
def tf_usual(n):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(arrays(n)).shuffle(n).batch(BATCH).as_numpy_iterator


@row.peer("tf.data, one gather a batch", needs="tensorflow", share=1 / 4)
def tf_tuned(n):
    import tensorflow as tf

    features, labels = map(tf.constant, arrays(n))

    def index_batches(_):
        order = tf.random.shuffle(tf.range(n))
        return tf.data.Dataset.from_tensor_slices(tf.reshape(order, (-1, BATCH)))

    indices = tf.data.Dataset.range(1).flat_map(index_batches)
    return indices.map(lambda i: (tf.gather(features, i), tf.gather(labels, i))).as_numpy_iterator


@row.limit("NumPy gather")
def gather(n):
    data, batches = Gathering(n), IndexBatches(n)
    return lambda: (data[indices] for indices in batches)
