"""`pack(split=False)`: how full its rows are, and how many examples it packs in a second.

Lengths are log-normal, as those of fine-tuning sets roughly are, and truncated to a row. Beside it
stand two ways in plain Python: rows in the order of arrival, and best-fit decreasing over each
thousand examples. All make the same batches of tokens, segment ids and positions.
"""

from bisect import bisect_left, insort
from functools import partial

import numpy as np

import asyncpipe as ap
from benchmarks import measure
from benchmarks.harness import Row, in_any_order
from benchmarks.targets import at_most, times

BATCH, LOOKAHEAD = 8, 1000


def examples(median, length, n):
    """Each is its own number, from 1, many times over."""
    sizes = np.random.default_rng(0).lognormal(np.log(median), 0.7, n).clip(1, length)
    return [np.full(int(size), number) for number, size in enumerate(sizes, 1)]


def expected(median, length, n):
    return [each[0] * len(each) * (length + 1) + len(each) for each in examples(median, length, n)]


def marks(batch):
    """For each segment, a number made of its sum and its length."""
    is_real, length = batch["segment_ids"] > 0, batch["tokens"].shape[1]
    starts = np.flatnonzero(batch["positions"][is_real] == 0)
    return np.add.reduceat(batch["tokens"][is_real] * (length + 1) + 1, starts)


def rate_and_padding(row, contender, n, repeat):
    loader = contender.build(n)
    batches = loader() if callable(loader) else loader
    counts = [(np.sum(batch["segment_ids"] == 0), batch["segment_ids"].size) for batch in batches]
    padding, places = np.sum(counts, axis=0).tolist()
    return measure.rate(row, contender, n, repeat) | {"% padding": [100 * padding / places]}


def in_order(sequences, length):
    row, room = [], length
    for sequence in sequences:
        if len(sequence) > room:
            yield row
            row, room = [], length
        row.append(sequence)
        room -= len(sequence)
    yield row


def best_fit_decreasing(sequences, length):
    for start in range(0, len(sequences), LOOKAHEAD):
        rows, rooms = [], []
        for sequence in sorted(sequences[start : start + LOOKAHEAD], key=len, reverse=True):
            if (place := bisect_left(rooms, (len(sequence), 0))) < len(rooms):
                room, number = rooms.pop(place)
            else:
                room, number = length, len(rows)
                rows.append([])
            rows[number].append(sequence)
            insort(rooms, (room - len(sequence), number))
        yield from rows


def batches_of(arrange, sequences, length):
    rows, places = list(arrange(sequences, length)), np.arange(length, dtype=np.int32)
    for start in range(0, len(rows), BATCH):
        some = rows[start : start + BATCH]
        tokens = np.zeros((len(some), length), np.int64)
        segment_ids, positions = np.zeros((2, len(some), length), np.int32)
        for index, row in enumerate(some):
            end = 0
            for number, sequence in enumerate(row, 1):
                where = index, slice(end, end := end + len(sequence))
                tokens[where], segment_ids[where] = sequence, number
                positions[where] = places[: len(sequence)]
        yield {"tokens": tokens, "segment_ids": segment_ids, "positions": positions}


def packing_row(name, median, length):
    row = Row(
        name,
        f"pack whole examples of about {median} tokens into rows of {length}",
        size=40_000,
        expected=partial(expected, median, length),
        marks=marks,
        agree=in_any_order,
        measure=rate_and_padding,
        targets=[at_most(2, "% padding"), times("aside")],
    )

    @row.ours
    def pipeline(n):
        source = ap.from_iterable(examples(median, length, n))
        return source.pack(length, split=False, lookahead=LOOKAHEAD).batch(BATCH)

    def plain(arrange, n):
        return partial(batches_of, arrange, examples(median, length, n), length)

    row.aside("plain Python, in order")(partial(plain, in_order))
    row.aside("plain Python, best-fit decreasing")(partial(plain, best_fit_decreasing))
    return row


chats = packing_row("pack-chats", 300, 2048)
long = packing_row("pack-long", 660, 2048)
short = packing_row("pack-short", 45, 8192)
