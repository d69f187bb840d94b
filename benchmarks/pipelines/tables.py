"""Pipelines over records in Parquet, CSV, JSONL and TFRecord files."""

import random
from functools import cache, partial
from itertools import chain, islice, repeat

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import asyncpipe as ap
from benchmarks import blocks, columns, corpus, plain
from benchmarks.harness import in_any_order
from benchmarks.marks import row_marks
from benchmarks.pipelines.comparison import beside
from benchmarks.rows import tfrecord

HISTORY = 24
READINGS = {"ratio0": float, "ratio1": float}
WEIGHTS = [0.7, 0.3]


def files(part):
    return partial(corpus.files_of_size, part)


def plain_csv_windows(paths):
    table = blocks.joined(list(blocks.csv_blocks(paths, READINGS)))
    series = np.stack([table[name] for name in READINGS], axis=1)
    windows = sliding_window_view(series, HISTORY, axis=0).transpose(0, 2, 1)[::4]
    return (windows[start : start + 64].copy() for start in range(0, len(windows), 64))


@beside(plain_csv_windows, files("narrow-csv"), 40_000, needs="pyarrow")
def csv_windows(paths):
    readings = ap.read_csv(paths, types=READINGS).map(lambda row: [row["ratio0"], row["ratio1"]])
    return readings.window(HISTORY, 4, drop_remainder=True).map(np.array).batch(64)


def plain_parquet_strings(paths):
    return blocks.shuffled_batches(blocks.parquet_blocks(paths), 64, 2000)


@beside(plain_parquet_strings, files("parquet"), 60_000, agree=in_any_order, needs="pyarrow")
def parquet_strings(paths):
    return ap.read_parquet(paths).shuffle(2000, seed=0).batch(64).prefetch()


def embeddings_block(table):
    vectors = table["vector"].combine_chunks().flatten().to_numpy()
    return {"id": table["id"].to_numpy(), "vector": vectors.reshape(len(table), -1)}


def plain_parquet_embeddings(paths):
    return blocks.shuffled_batches(blocks.parquet_blocks(paths, embeddings_block), 256, 2000)


@beside(plain_parquet_embeddings, files("embeddings"), 8000, agree=in_any_order, needs="pyarrow")
def parquet_embeddings(paths):
    return ap.read_parquet(paths).shuffle(2000, seed=0).batch(256).prefetch()


def is_busy(row):
    """Like `example`, it works on a whole block too."""
    return row["count0"] > 10


def example(row):
    return {"id": row["id"], "total": row["price0"] * row["count1"], "city": row["city0"]}


def busy_examples(tables):
    return blocks.batches((example(blocks.rows(each, is_busy(each))) for each in tables), 256)


def plain_parquet_filtered(paths):
    return busy_examples(blocks.parquet_blocks(paths))


@beside(plain_parquet_filtered, files("mixed-parquet"), 40_000, needs="pyarrow")
def parquet_filter_map(paths):
    return ap.read_parquet(paths).filter(is_busy).map(example).batch(256).prefetch()


def plain_csv_filtered(paths):
    return busy_examples(blocks.csv_blocks(paths, columns.types("mixed")))


@beside(plain_csv_filtered, files("mixed-csv"), 20_000, needs="pyarrow")
def csv_filter_map(paths):
    return ap.read_csv(paths, types=columns.types("mixed")).filter(is_busy).map(example).batch(256)


def two_sources(part, n):
    """Each source has fewer rows than a mix draws from it, and the second has the higher ids."""
    paths = corpus.files_of_size(part, n // 2)
    return [paths[:2], paths[2:]], n


def id_and_row_marks(batch):
    return np.stack([batch["id"].astype(np.uint64), row_marks(batch)], axis=1)


def as_mixed(got, expected):
    """The draws differ, but each source must come in its own order, and in about its share."""
    second_begins = len(expected) // 4
    for in_second, weight in enumerate(WEIGHTS):
        ours, theirs = (x[(x[:, 0] >= second_begins) == in_second] for x in (got, expected))
        common = min(len(ours), len(theirs))
        if not np.array_equal(ours[:common], theirs[:common]):
            return False
        if abs(len(ours) - weight * len(got)) > 2 * len(got) ** 0.5:  # Over four deviations.
            return False
    return True


def mixed(read, source):
    groups, n = source
    return ap.mix([read(paths).repeat() for paths in groups], WEIGHTS, seed=0).take(n).batch(64)


def plain_mixed(read, source):
    groups, n = source
    endless = [chain.from_iterable(map(read, repeat(paths))) for paths in groups]
    return plain.record_batches(map(next, random.Random(0).choices(endless, WEIGHTS, k=n)), 64)


def parquet_records(paths):
    return chain.from_iterable(blocks.parquet_blocks(paths, lambda table: table.to_pylist()))


@beside(
    partial(plain_mixed, parquet_records),
    partial(two_sources, "parquet"),
    40_000,
    agree=as_mixed,
    marks=id_and_row_marks,
    needs="pyarrow",
)
def parquet_mix(source):
    return mixed(ap.read_parquet, source)


@beside(
    partial(plain_mixed, plain.jsonl_records),
    partial(two_sources, "jsonl"),
    40_000,
    agree=as_mixed,
    marks=id_and_row_marks,
)
def jsonl_mix(source):
    return mixed(ap.read_jsonl, source)


@cache  # Tracing its functions takes as long as a whole pass, and a job does that only once.
def tf_data_batches(*paths):
    import tensorflow as tf

    records = tf.data.TFRecordDataset(list(paths)).shuffle(2000).batch(1024)
    parsed = records.map(partial(tf.io.parse_example, features=tfrecord.tf_features()))
    return parsed.rebatch(128).prefetch(16)


def tf_data_features(paths):
    return tf_data_batches(*paths).as_numpy_iterator()


@beside(tf_data_features, files("tfrecord"), 32_000, agree=in_any_order, needs="tensorflow")
def tfrecord_features(paths):
    examples = ap.read_tfrecord(paths, features=tfrecord.FEATURES)
    return examples.shuffle(2000, seed=0).batch(128).prefetch()


def measured(record):
    return {"id": record["id"], "label": record["label"], "words": record["text"].count(" ") + 1}


def plain_cached(paths):
    kept = plain.collated(list(map(measured, plain.jsonl_records(paths))))
    return blocks.shuffled_batches([kept] * 4, 64, 1)


@beside(plain_cached, files("jsonl"), 20_000, agree=in_any_order)
def cached_epochs(paths):
    return ap.read_jsonl(paths).map(measured).cache().shuffle(5000, seed=0).repeat(4).batch(64)


def plain_sharded(paths):
    return plain.record_batches(islice(plain.jsonl_records(paths), 1 + 4 * 10, None, 4), 64)


@beside(plain_sharded, files("jsonl"), 100_000)
def sharded_jsonl(paths):
    return ap.read_jsonl(paths).shard(4, 1).skip(10).batch(64).prefetch()


def tiny_files(n):
    return corpus.files_of_size("jsonl", n, count=n // 10)


def plain_tiny_files(paths):
    lanes = (plain.jsonl_records([path]) for path in paths)
    return plain.record_batches(map(measured, plain.round_robin(lanes, 8)), 64)


@beside(plain_tiny_files, tiny_files, 8000)
def tiny_files_interleave(paths):
    return ap.list_files(paths).interleave(ap.read_jsonl, cycle_length=8).map(measured).batch(64)
