"""`read_json` beside the libraries that people read JSON arrays with.

`json.load` and `msgspec` hold a whole file and all its records in memory, and the others do not.
"""

import json
from functools import partial
from itertools import chain
from pathlib import Path

import asyncpipe as ap
from benchmarks import corpus, plain
from benchmarks.harness import Row
from benchmarks.marks import in_batches_of, row_marks
from benchmarks.targets import times_best

BATCH = 256
_PER_FILE = 32_768


def _write_flat(stem, ids):
    records = corpus._records(ids)
    stem.with_suffix(".json").write_text(json.dumps(records))
    return row_marks(plain.collated(records))


def _write_chats(stem, ids):
    """Indented conversations of four turns, with quotes and line breaks in their text."""
    texts = [record["text"] for record in corpus._records(ids)]
    turns = [{"from": "user", "value": f'"{text}"\n{text}'} for text in texts]
    chats = [{"id": i, "turns": (turns[at : at + 4] * 4)[:4]} for at, i in enumerate(ids)]
    stem.with_suffix(".json").write_text(json.dumps(chats, indent=2))
    return ids


corpus._PARTS["flat-json"] = (2, _PER_FILE, _write_flat)
corpus._PARTS["chat-json"] = (2, _PER_FILE // 4, _write_chats)


def with_json(path):
    with open(path, encoding="utf-8") as file:
        return json.load(file)


def with_msgspec(path):
    import msgspec

    return msgspec.json.decode(Path(path).read_bytes())


def with_ijson(path):
    import ijson

    with open(path, "rb") as file:
        yield from ijson.items(file, "item", use_float=True)


def make(name, about, part, batch=None, **options):
    size = corpus.per_file(part)
    row = Row(name, about, 4 * size, step=size, data=[part], targets=[times_best(1)], **options)
    paths = partial(corpus.files, part)

    def passes(read, n):
        def one_pass():
            records = chain.from_iterable(map(read, paths(n)))
            return plain.record_batches(records, batch) if batch else records

        return one_pass

    row.ours(lambda n: ap.read_json(paths(n)).batch(batch) if batch else ap.read_json(paths(n)))
    row.peer("json.load")(partial(passes, with_json))
    row.peer("ijson", needs="ijson", share=1 / 4)(partial(passes, with_ijson))
    row.aside("msgspec, a whole file at once")(partial(passes, with_msgspec))
    return row


def ids_of(part):
    return {
        "marks": lambda record: [record["id"]],
        "expected": lambda n: [index % (2 * corpus.per_file(part)) for index in range(n)],
    }


flat = make("json", "JSON arrays of flat records, as dicts", "flat-json", **ids_of("flat-json"))
chats = make("json-chats", "indented JSON arrays of chats", "chat-json", **ids_of("chat-json"))
batches = make(
    "json-batch",
    f"JSON arrays of flat records, batch({BATCH})",
    "flat-json",
    BATCH,
    marks=in_batches_of(BATCH),
    expected=partial(corpus.marks, "flat-json"),
)
