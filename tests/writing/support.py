"""Jobs in each format, and ways to look at a folder."""

import json
from pathlib import Path

import numpy as np

import asyncpipe as ap

FORMATS = ["jsonl", "parquet", "webdataset", "tfrecord", "arrays"]


def row(n):
    return {"id": n, "text": "word " * (n % 7)}


def sample(n):
    return {"__key__": f"{n:04}", "cls": n, "txt": "word " * (n % 7)}


def vector(n):
    return np.full(3, n, np.int32)


def pipeline(format, count=25):
    return ap.range(count).map({"webdataset": sample, "arrays": vector}.get(format, row))


def ids(format, files):
    if not files:
        return []
    if format == "arrays":
        return [int(each[0]) for each in ap.read_arrays(files)]
    if format == "webdataset":
        return [int(each["cls"]) for each in ap.read_webdataset(files)]
    if format == "tfrecord":
        return [each["id"] for each in ap.read_tfrecord(files, features={"id": int})]
    return [each["id"] for each in getattr(ap, f"read_{format}")(files)]


def parts(folder):
    return sorted(map(str, Path(folder).glob("part-*")))


def lines(folder):
    return [
        json.loads(line) for part in parts(folder) for line in Path(part).read_text().splitlines()
    ]


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def output(files):
    """From `contents`: all of it but the records' bytes, in which tokens differ."""
    return {name: None if name.startswith("_asyncpipe") else data for name, data in files.items()}


def failing_at(bad):
    def check(n):
        if n == bad:
            raise ZeroDivisionError(n)
        return n

    return check


def write_job(folder, format, options=None, retries=8):
    """Three parts, whose states hold a shuffle buffer."""
    storage = ap.Storage(options=options, retries=retries)
    return pipeline(format).shuffle(4, seed=0).write(folder, format, max_rows=10, storage=storage)


def assert_only_final_parts(files, expected):
    """What a reader can see of a broken job is the beginning of the whole output."""
    visible = sorted(item for item in files.items() if not item[0].startswith("_"))
    assert visible == sorted(item for item in expected.items() if item[0][0] != "_")[: len(visible)]
