"""Thousands of local JSONL files of ten rows each, where opening a file is most of the work."""

from functools import partial

import asyncpipe as ap
from benchmarks import corpus
from benchmarks.harness import Row
from benchmarks.rows.tables import each_file, json_loads
from benchmarks.targets import of_limit, times_best

_PART = "tiny-jsonl"

row = Row(
    "tiny",
    "5,000 local JSONL files of ten rows, three times over",
    size=15_000 * corpus.per_file(_PART),
    step=corpus.per_file(_PART),
    data=[_PART],
    marks=lambda record: [corpus.record_mark(record)],
    expected=partial(corpus.marks, _PART),
    targets=[times_best(0.8), of_limit()],
)


@row.ours
def pipeline(n):
    return ap.read_jsonl(corpus.files(_PART, n))


def msgspec_whole(decoder, path):
    with open(path, "rb", buffering=0) as file:
        yield decoder.decode_lines(file.read())


row.peer("a plain loop", best=True)(each_file(_PART, json_loads))


@row.limit("a tuned loop: unbuffered reads and msgspec")
def tuned(n):
    import msgspec

    return each_file(_PART, partial(msgspec_whole, msgspec.json.Decoder()))(n)
