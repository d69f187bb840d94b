"""JSONL of an id, a text and a score, through a shuffle buffer, to batches of columns."""

from functools import partial

import asyncpipe as ap
from benchmarks import corpus, plain
from benchmarks.harness import Row, shuffled
from benchmarks.marks import in_batches_of
from benchmarks.rows.clicks import enter_hugging_face
from benchmarks.targets import of_limit, times_best

BATCH = 256
SHUFFLE = 10_000
_PART = "scored-jsonl"

paths = partial(corpus.files, _PART)
row = Row(
    "textbatch",
    f"JSONL of id, text and score, shuffle({SHUFFLE:_}), batch({BATCH})",
    size=32 * corpus.per_file(_PART),
    step=corpus.per_file(_PART),
    data=[_PART],
    marks=in_batches_of(BATCH),
    expected=partial(corpus.marks, _PART),
    agree=shuffled,
    targets=[times_best(1.2), of_limit()],
)


@row.ours
def pipeline(n):
    return ap.read_jsonl(paths(n)).shuffle(SHUFFLE, seed=0).batch(BATCH)


enter_hugging_face(row, "json", paths, BATCH, SHUFFLE)


@row.limit("msgspec by hand")
def by_hand(n):
    records = partial(plain.jsonl_records, paths(n))
    return lambda: plain.record_batches(plain.shuffled_windows(records(), SHUFFLE), BATCH)
