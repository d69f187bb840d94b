"""Files of numbered records in each format, with the reader and the way to a record's number."""

import gzip
import json
from functools import partial

import asyncpipe as ap
from tests.formats.support import example_of, tar_of, tfrecord_of


def _text(number):
    return "x" * (number * 7 % 40)


def _lines(numbers):
    return "".join(f"{n} {_text(n)}\r\n" for n in numbers).encode()


def _jsonl(numbers):
    rows = (json.dumps({"n": n, "text": _text(n)}) + "\n" * (1 + (n % 97 == 0)) for n in numbers)
    return "".join(rows).encode()


def _json(numbers):
    return json.dumps([{"n": n, "text": _text(n)} for n in numbers], indent=1).encode()


def _csv(numbers):
    return ("n;text\n" + "".join(f'{n};"{_text(n)}\n."\n' for n in numbers)).encode()


def _tar(numbers):
    return tar_of([(f"{n}.{key}", b"%d" % n) for n in numbers for key in ("cls", "txt")])


def _tfrecord(numbers):
    return tfrecord_of([example_of({"n": (int, [n])}) for n in numbers])


def _field(row):
    return int(row["n"])


FORMATS = {
    "lines": (_lines, ap.read_lines, lambda line: int(line.split()[0])),
    "jsonl": (_jsonl, ap.read_jsonl, _field),
    "json": (_json, ap.read_json, _field),
    "csv": (_csv, partial(ap.read_csv, types={"n": int}), _field),
    "tar": (_tar, ap.read_webdataset, lambda sample: int(sample["txt"])),
    "tfrecord": (_tfrecord, partial(ap.read_tfrecord, features={"n": int}), _field),
}


def contents(kind, counts, *, compressed=False):
    """The records are numbered from 0 through all the files."""
    start = 0
    for count in counts:
        content = FORMATS[kind][0](range(start, start + count))
        yield gzip.compress(content, 1) if compressed else content
        start += count


def write(folder, kind, counts, *, compressed=False):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{number:04}.{kind}" for number in range(len(counts))]
    for path, content in zip(paths, contents(kind, counts, compressed=compressed), strict=True):
        path.write_bytes(content)
    return paths


def serve(server, kind, counts, **options):
    files = enumerate(contents(kind, counts, **options))
    return [server.put(f"/{number}.{kind}", content) for number, content in files]


def numbers(elements):
    return [row["n"] for row in elements]
