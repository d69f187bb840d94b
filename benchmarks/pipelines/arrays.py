"""Pipelines over arrays in memory."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import asyncpipe as ap
from benchmarks import blocks
from benchmarks.harness import in_any_order
from benchmarks.pipelines.comparison import beside

HISTORY = 24
PROJECTION = np.arange(16 * 8, dtype=np.float32).reshape(16, 8) % 5


def features(n):
    """Whole numbers, so that sums are the same in whatever order they are taken."""
    return np.random.default_rng(0).integers(100, size=(n, 16)).astype(np.float32)


def labelled(n):
    return {"x": features(n), "y": np.arange(n)}


def images(n):
    return np.random.default_rng(0).integers(256, size=(n, 28, 28), dtype=np.uint8), np.arange(n)


def slices(n, size):
    return (slice(start, start + size) for start in range(0, n, size))


def random_indices(n, size):
    order = np.random.default_rng(0).permutation(n)
    return (order[part] for part in slices(n, size))


def plain_array_windows(series):
    windows = sliding_window_view(series, HISTORY + 1, axis=0).transpose(0, 2, 1)
    return ((windows[i, :-1], windows[i, -1]) for i in random_indices(len(windows), 64))


@beside(plain_array_windows, features, 8000, agree=in_any_order)
def array_windows(series):
    windows = ap.from_arrays(series).window(HISTORY + 1, 1, drop_remainder=True)
    return windows.map(lambda w: (np.stack(w[:-1]), w[-1])).shuffle(1000, seed=0).batch(64)


def plain_zipped(data):
    x, y = data.values()
    return ((x.take(i, axis=0), y.take(i)) for i in random_indices(len(y), 64))


@beside(plain_zipped, labelled, 100_000, agree=in_any_order)
def zipped_arrays(data):
    pairs = ap.zip(ap.from_arrays(data["x"]), ap.from_arrays(data["y"]))
    return pairs.shuffle(1000, seed=0).batch(64).prefetch()


def plain_numbered(x):
    numbers = np.arange(len(x))
    return ((numbers[part], x[part] / 2) for part in slices(len(x), 128))


@beside(plain_numbered, features, 100_000)
def numbered_arrays(x):
    batches = ap.from_arrays(x).enumerate().batch(128)
    return batches.map(lambda numbers, rows: (numbers, rows / 2), unpack=True).prefetch()


def two_sets(n):
    return labelled(n * 3 // 4), labelled(n // 4)


def plain_joined(sets):
    return blocks.shuffled_batches([blocks.joined(sets)] * 2, 128, 1)


@beside(plain_joined, two_sets, 40_000, agree=in_any_order)
def joined_arrays(sets):
    return ap.concatenate(*map(ap.from_arrays, sets)).shuffle(5000, seed=0).repeat(2).batch(128)


def plain_sharded(data):
    mine = blocks.rows(data, slice(1 + 4 * 10, None, 4))
    return ({key: x.copy() for key, x in batch.items()} for batch in blocks.batches([mine], 64))


@beside(plain_sharded, labelled, 1_000_000)
def sharded_arrays(data):
    return ap.from_arrays(data).shard(4, 1).skip(10).batch(64).prefetch()


def plain_projected(x):
    projected = (x[part] @ PROJECTION for part in slices(len(x), 256))
    kept = ({"row": rows[rows[:, 0] > 1200]} for rows in projected)
    return (batch["row"] for batch in blocks.batches(kept, 32))


@beside(plain_projected, features, 100_000)
def batch_map_unbatch(x):
    projected = ap.from_arrays(x).batch(256).map(lambda rows: rows @ PROJECTION).unbatch()
    return projected.filter(lambda row: row[0] > 1200).batch(32)


def normalised(pixels, label):
    return pixels.astype(np.float32) / 128 - 1, label


def plain_normalised(data):
    pixels, labels = data
    return (normalised(pixels[i], labels[i]) for i in random_indices(len(labels), 64))


@beside(plain_normalised, images, 16_000, agree=in_any_order)
def normalised_images(data):
    return ap.from_arrays(data).shuffle(seed=0).map(normalised, unpack=True).batch(64).prefetch(2)


def short_source(n):
    return labelled(50), n


def plain_repeated(source):
    data, n = source
    rng = np.random.default_rng(0)
    order = rng.permuted(np.tile(np.arange(50), (n // 50, 1)), axis=1).ravel()
    return (blocks.rows(data, order[part]) for part in slices(n, 32))


@beside(plain_repeated, short_source, 40_000, agree=in_any_order)
def short_repeat(source):
    data, n = source
    return ap.from_arrays(data).shuffle(seed=0).repeat().take(n).batch(32)
