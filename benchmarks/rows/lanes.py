"""Parsers hold the GIL. These rows show what is gained by running whole lanes in processes.

Each lane reads a file, parses it and makes batches of 256, so the results that cross between
processes are as large as the input. There is no target.
"""

from functools import partial

import asyncpipe as ap
from benchmarks import corpus
from benchmarks.harness import Row, in_any_order
from benchmarks.rows import tfrecord
from benchmarks.targets import times

BATCH = 256


def jsonl_marks(batch):
    return [
        corpus.record_mark({field: batch[field][index] for field in corpus.FIELDS})
        for index in range(len(batch["id"]))
    ]


def lanes_row(part, files, read, marks):
    row = Row(
        f"{part}-lanes",
        f"read, parse and batch {part} in process lanes, against one process",
        size=files * corpus.per_file(part),
        step=corpus.per_file(part),
        data=[part],
        marks=marks,
        expected=partial(corpus.marks, part),
        agree=in_any_order,
        targets=[times("aside")],
    )

    def pipeline(n, executor=None):
        paths = ap.list_files(corpus.files(part, n))
        return paths.interleave(lambda path: read(path).batch(BATCH), executor=executor)

    row.add("ours", "asyncpipe, process lanes")(partial(pipeline, executor="process"))
    row.aside("asyncpipe, one process")(pipeline)
    return row


jsonl_lanes = lanes_row("jsonl", 16, ap.read_jsonl, jsonl_marks)
tfrecord_lanes = lanes_row("tfrecord", 32, tfrecord.read, tfrecord.batch_marks)
