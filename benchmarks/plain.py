"""What people write when they have no loader: stages in plain Python, one element at a time."""

import itertools
import random
from bisect import bisect

import numpy as np


def batched(items, size):
    items = iter(items)
    return iter(lambda: list(itertools.islice(items, size)), [])


def buffer_shuffled(items, size):
    held = []
    for item in items:
        held.append(item)
        if len(held) > size:
            slot = random.randrange(size)
            held[slot], held[-1] = held[-1], held[slot]
            yield held.pop()
    yield from held


def round_robin(lanes, width):
    for group in batched(lanes, width):
        yield from itertools.chain.from_iterable(zip(*group, strict=True))


def pad(rows):
    out = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for index, row in enumerate(rows):
        out[index, : len(row)] = row
    return out


def bucketed(rows, boundaries, size):
    buckets = [[] for _ in range(len(boundaries) + 1)]
    for row in rows:
        bucket = buckets[bisect(boundaries, len(row))]
        bucket.append(row)
        if len(bucket) == size:
            yield pad(bucket)
            bucket.clear()
    yield from map(pad, filter(None, buckets))


def collated(records):
    """One dict for many: text in lists, and all else in arrays."""
    columns = {key: [record[key] for record in records] for key in records[0]}
    return {
        key: values if isinstance(values[0], str) else np.array(values)
        for key, values in columns.items()
    }


def record_batches(records, size):
    return map(collated, batched(records, size))


def shuffled_windows(items, size):
    """Shuffles each run of `size` items. It mixes less than a buffer does, but is quicker."""
    rng = np.random.default_rng(0)
    for window in batched(items, size):
        rng.shuffle(window)
        yield from window


def jsonl_records(paths):
    return itertools.chain.from_iterable(itertools.chain.from_iterable(map(msgspec_blocks, paths)))


def msgspec_blocks(path):
    import msgspec

    decoder = msgspec.json.Decoder()
    with open(path, "rb") as file:
        while block := file.read(1 << 17) + file.readline():
            yield decoder.decode_lines(block)
