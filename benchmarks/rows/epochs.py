"""Arrays in memory with a `repeat(1)` before `batch`, which should cost next to nothing.

The limit is our own `shuffle().batch()` without the `repeat`, under the same kind of loop. The
row `arrays` sets that beside the peers. Variants change the columns or the size of a batch.
"""

from functools import partial

import asyncpipe as ap
from benchmarks import columns
from benchmarks.harness import ASYNC_FOR, FOR, Row, named, shuffled
from benchmarks.marks import in_batches_of, row_marks
from benchmarks.rows import arrays
from benchmarks.targets import of_own_limit

# Each job's shuffle buffer, and the share of the limit that it should reach.
_JOBS = {"arrays-repeat": (None, 0.9), "arrays-buffer": (10_000, 0.5)}


def epoch_row(job, variant="", layout=None, batch=256, size=1 << 22):
    buffer, least = _JOBS[job]

    def data(n):
        return columns.table(layout, range(n)) if layout else arrays.arrays(n)

    row = Row(
        **named(job, variant),
        about=f"{layout or 'features and labels'} in memory, "
        f"shuffle({buffer or ''}), repeat(1), batch({batch})",
        size=size,
        step=batch,
        marks=in_batches_of(batch),
        expected=lambda n: row_marks(data(n)),
        agree=shuffled,
        targets=[of_own_limit(least)],
    )

    @row.ours
    def pipeline(n):
        return ap.from_arrays(data(n)).shuffle(buffer, seed=0).repeat(1).batch(batch)

    @row.limit(f"{FOR}, no repeat", sync=True, best=True)
    @row.limit(f"{ASYNC_FOR}, no repeat", best=True)
    def without_repeat(n):
        return ap.from_arrays(data(n)).shuffle(seed=0).batch(batch)

    return row


def variants(job):
    variant = partial(epoch_row, job)
    return [
        variant("narrow", "narrow"),
        variant("wide", "wide", size=1 << 17),
        variant("mixed", "mixed", size=1 << 19),
        variant("batch4096", batch=4096),
        variant("batch32", batch=32, size=1 << 21),
    ]


repeated, buffered = map(epoch_row, _JOBS)
VARIANTS = [row for job in _JOBS for row in variants(job)]
