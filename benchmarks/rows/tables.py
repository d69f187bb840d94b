"""JSONL, CSV and Parquet files to one dict for each row, in order.

Hugging Face datasets streams the local files, offline. Tuned, it hands over Arrow batches, which
the consumer turns into dicts. CSV values are strings, except that Hugging Face makes integers of
the two short numeric columns.
"""

import csv
import json
from functools import partial
from itertools import chain

import asyncpipe as ap
from benchmarks import corpus, peers
from benchmarks.harness import Row
from benchmarks.plain import msgspec_blocks
from benchmarks.targets import of_limit, times_best

_ROWS_AT_ONCE = 2048


def table_row(part, files, least, read, builder, **tuning):
    """A row with asyncpipe and Hugging Face entered."""
    row = Row(
        part,
        f"{part} rows as dicts",
        size=files * corpus.per_file(part),
        step=corpus.per_file(part),
        data=[part],
        marks=lambda record: [corpus.record_mark(record)],
        expected=partial(corpus.marks, part),
        targets=[times_best(least), of_limit()],
    )

    @row.ours(needs="" if part == "jsonl" else "pyarrow")
    def pipeline(n):
        return read(corpus.files(part, n))

    @row.peer("Hugging Face", needs="datasets", share=2 / files)
    def usual(n, **options):
        return peers.hugging_face(builder, corpus.files(part, n), **options)

    @row.peer("Hugging Face, Arrow batches", needs="datasets", share=1 / 2)
    def tuned(n):
        tables = usual(n, **tuning).with_format("arrow")
        return lambda: chain.from_iterable(t.to_pylist() for t in tables.iter(_ROWS_AT_ONCE))

    return row


def each_file(part, rows_of_file):
    """A contender that goes through the files with a generator of lists or iterators of rows."""

    def build(n):
        paths = corpus.files(part, n)
        return lambda: chain.from_iterable(chain.from_iterable(map(rows_of_file, paths)))

    return build


def json_loads(path):
    with open(path, encoding="utf-8") as file:
        yield map(json.loads, file)


def dict_reader(path):
    with open(path, newline="", encoding="utf-8") as file:
        yield csv.DictReader(file)


def as_dicts(batch):
    columns = (column.to_numpy(zero_copy_only=False).tolist() for column in batch.columns)
    return [
        {"id": i, "label": label, "source": source, "text": text}
        for i, label, source, text in zip(*columns, strict=True)
    ]


def arrow_csv(path):
    import pyarrow.csv

    strings = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(corpus.FIELDS, "string"))
    return map(as_dicts, pyarrow.csv.open_csv(path, convert_options=strings))


def arrow_parquet(path):
    import pyarrow.parquet

    return map(as_dicts, pyarrow.parquet.ParquetFile(path).iter_batches(_ROWS_AT_ONCE))


jsonl = table_row("jsonl", 32, 2, ap.read_jsonl, "json")
jsonl.peer("a json.loads loop", share=1 / 4)(each_file("jsonl", json_loads))
jsonl.limit("msgspec over blocks")(each_file("jsonl", msgspec_blocks))

commas = table_row("csv", 24, 1.5, ap.read_csv, "csv", na_filter=False, chunksize=16384)
commas.peer("csv.DictReader", share=1 / 3)(each_file("csv", dict_reader))
commas.limit("pyarrow and dict literals", needs="pyarrow")(each_file("csv", arrow_csv))

parquet = table_row("parquet", 32, 1, ap.read_parquet, "parquet")
parquet.limit("pyarrow and dict literals", needs="pyarrow")(each_file("parquet", arrow_parquet))
