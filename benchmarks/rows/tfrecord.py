"""The classic tf.data input pipeline, on four-feature Examples. Both sides verify the checksums."""

from functools import partial

import asyncpipe as ap
from benchmarks import corpus
from benchmarks.harness import Row, shuffled
from benchmarks.targets import times_best

BATCH = 32
LANES = 4
SHUFFLE = 1000
FEATURES = {"id": int, "label": int, "source": bytes, "text": bytes}

shards = partial(corpus.files, "tfrecord")
read = partial(ap.read_tfrecord, features=FEATURES)


def batch_marks(batch):
    return [
        corpus.record_mark({"id": i, "label": label, "source": s.decode(), "text": text.decode()})
        for i, label, s, text in zip(*(batch[field] for field in corpus.FIELDS), strict=True)
    ]


row = Row(
    "tfrecord",
    "interleave, parse, shuffle(1000), batch(32), checksums on",
    size=32 * corpus.per_file("tfrecord"),
    step=corpus.per_file("tfrecord"),
    data=["tfrecord"],
    marks=batch_marks,
    expected=partial(corpus.marks, "tfrecord"),
    agree=shuffled,
    targets=[times_best(1.5)],
)


@row.ours
def pipeline(n):
    return ap.list_files(shards(n)).interleave(read, LANES).shuffle(SHUFFLE, seed=0).batch(BATCH)


def tf_features():
    import tensorflow as tf

    types = {int: tf.int64, bytes: tf.string}
    return {name: tf.io.FixedLenFeature((), types[kind]) for name, kind in FEATURES.items()}


def tf_records(n, **interleaving):
    """The interleaved records, and the description of their features."""
    import tensorflow as tf

    paths = tf.data.Dataset.from_tensor_slices(shards(n))
    return paths.interleave(tf.data.TFRecordDataset, LANES, **interleaving), tf_features()


@row.peer("tf.data", needs="tensorflow", share=1 / 8)
def tf_usual(n):
    import tensorflow as tf

    auto = tf.data.AUTOTUNE
    records, features = tf_records(n, num_parallel_calls=auto)
    parsed = records.map(lambda r: tf.io.parse_single_example(r, features), num_parallel_calls=auto)
    return parsed.shuffle(SHUFFLE).batch(BATCH).prefetch(auto).as_numpy_iterator


@row.peer("tf.data, batch(1024), parse, rebatch", needs="tensorflow", share=3 / 4)
def tf_tuned(n):
    import tensorflow as tf

    records, features = tf_records(n)
    blocks = records.shuffle(SHUFFLE).batch(1024).prefetch(2)
    parsed = blocks.map(lambda block: tf.io.parse_example(block, features))
    return parsed.rebatch(BATCH).prefetch(64).as_numpy_iterator
