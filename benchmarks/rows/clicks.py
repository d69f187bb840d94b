"""A click log in Parquet or CSV, through a shuffle buffer, to batches that are dicts of arrays.

The tuned peers and the limits permute a window of at least the buffer's size at a time, which is
what an expert settles for. Variants change the columns or the size of a batch.
"""

from functools import partial

import asyncpipe as ap
from benchmarks import blocks, columns, corpus, peers
from benchmarks.harness import Row, named, shuffled
from benchmarks.marks import in_batches_of
from benchmarks.targets import of_limit, times_best

SHUFFLE = 100_000
_TF_BLOCK = 4096  # tf.data is quickest when it parses many lines in one call.


def job(name, suffix, least, read, variant, layout, batch, files, buffer=SHUFFLE):
    """A row with asyncpipe entered, and a function from n to its paths."""
    part = f"{layout}-{suffix}"
    row = Row(
        **named(name, variant),
        about=f"{suffix} of {len(columns.types(layout))} columns ({layout}), "
        f"{f'shuffle({buffer:_})' if buffer else 'index=True, shuffle()'}, batch({batch})",
        size=files * corpus.per_file(part),
        step=corpus.per_file(part),
        data=[part],
        marks=in_batches_of(batch),
        expected=partial(corpus.marks, part),
        agree=shuffled,
        targets=[times_best(least), of_limit()],
    )
    paths = partial(corpus.files, part)
    row.ours(lambda n: read(paths(n)).shuffle(buffer, seed=0).batch(batch), needs="pyarrow")
    return row, paths


def in_batches(pieces, batch, window=SHUFFLE):
    return blocks.shuffled_batches(blocks.read_ahead(pieces), batch, window)


def enter_hugging_face(row, builder, paths, batch, window, share=1 / 8, **tuning):
    """`share` is for its usual form, which shuffles row by row."""

    @row.peer("Hugging Face", needs="datasets", share=share)
    def usual(n):
        records = peers.hugging_face(builder, paths(n)).shuffle(seed=0, buffer_size=window)
        return partial(records.with_format("numpy").iter, batch)

    @row.peer("Hugging Face, Arrow batches", needs="datasets", best=True)
    def tuned(n):
        tables = peers.hugging_face(builder, paths(n), **tuning).with_format("arrow")
        # Pieces of one file each are not copied on their way out.
        return lambda: in_batches(map(blocks.from_arrow, tables.iter(row.step)), batch, window)


def enter_polars(row, read, paths, batch):
    @row.limit("Polars by hand", needs="polars")
    def by_hand(n):
        import polars

        def block(path):
            return {column.name: column.to_numpy() for column in read(polars, path)}

        files = paths(n)
        return lambda: in_batches(map(block, files), batch)


def polars_csv(types, polars, path):
    return polars.read_csv(path, schema=polars.Schema(types))


def enter_pyarrow(row, read, paths, batch):
    @row.limit("pyarrow by hand", needs="pyarrow")
    def by_hand(n):
        files = paths(n)
        return lambda: in_batches(read(files), batch)


def enter_like_indexed(row, paths, batch):
    """The others mix `SHUFFLE` rows at a time, and their batches are views of those."""

    @row.aside("pyarrow, the same window and batches", needs="pyarrow")
    def by_hand(n):
        files = paths(n)
        return lambda: blocks.like_indexed(blocks.read_ahead(blocks.parquet_blocks(files)), batch)


def enter_tf_data(row, types, paths, batch):
    """It cannot parse a bool, so those are read as text and compared."""

    def defaults(tf):
        kinds = {int: tf.int64, float: tf.float64}
        return [tf.zeros((), kinds.get(kind, tf.string)) for kind in types.values()]

    def with_bools(values):
        return {key: x == "true" if types[key] is bool else x for key, x in values.items()}

    @row.peer("tf.data", needs="tensorflow", share=1 / 8)
    def usual(n):
        import tensorflow as tf

        batches = tf.data.experimental.make_csv_dataset(
            paths(n), batch, column_defaults=defaults(tf), num_epochs=1, shuffle_buffer_size=SHUFFLE
        )
        return batches.map(with_bools).as_numpy_iterator

    @row.peer("tf.data, parsing in bulk", needs="tensorflow", share=1 / 2)
    def tuned(n):
        import tensorflow as tf

        def parse(lines):
            values = tf.io.decode_csv(lines, defaults(tf), use_quote_delim=False)
            return with_bools(dict(zip(types, values, strict=True)))

        files = tf.data.Dataset.from_tensor_slices(paths(n))
        lines = files.flat_map(lambda path: tf.data.TextLineDataset(path).skip(1))
        parsed = lines.shuffle(SHUFFLE).batch(_TF_BLOCK).map(parse, tf.data.AUTOTUNE).prefetch(2)
        return lambda: blocks.batches(parsed.as_numpy_iterator(), batch)


def parquet_row(variant="", layout="clicks", batch=4096, files=16, *, indexed=False):
    if indexed:
        read = partial(corpus.indexed, ap.read_parquet)
        row, paths = job("clicksindexed", "parquet", 1, read, variant, layout, batch, files, None)
    else:
        row, paths = job("clicks", "parquet", 0.6, ap.read_parquet, variant, layout, batch, files)
    enter_hugging_face(row, "parquet", paths, batch, SHUFFLE, share=1 / files)
    enter_polars(row, lambda polars, path: polars.read_parquet(path), paths, batch)
    enter_pyarrow(row, blocks.parquet_blocks, paths, batch)
    if indexed:
        enter_like_indexed(row, paths, batch)
    return row


def csv_row(variant="", layout="clicks", batch=4096, files=8):
    types = columns.types(layout)
    read = partial(ap.read_csv, types=types)
    row, paths = job("clickscsv", "csv", 1.5, read, variant, layout, batch, files)
    tuning = {"chunksize": row.step, "na_filter": False}
    enter_hugging_face(row, "csv", paths, batch, SHUFFLE, **tuning)
    enter_tf_data(row, types, paths, batch)
    enter_polars(row, partial(polars_csv, types), paths, batch)
    enter_pyarrow(row, partial(blocks.csv_blocks, types=types), paths, batch)
    return row


parquet, indexed, commas = parquet_row(), parquet_row(indexed=True), csv_row()
VARIANTS = [
    parquet_row("narrow", "narrow", files=96, indexed=True),
    parquet_row("mixed", "mixed", files=16, indexed=True),
    parquet_row("narrow", "narrow", files=96),
    parquet_row("wide", "wide", files=16),
    parquet_row("mixed", "mixed", files=16),
    parquet_row("batch256", batch=256),
    parquet_row("batch32", batch=32, files=8),
    csv_row("narrow", "narrow", files=48),
    csv_row("wide", "wide", files=8),
    csv_row("mixed", "mixed", files=8),
    csv_row("batch256", batch=256),
    csv_row("batch32", batch=32, files=4),
]
