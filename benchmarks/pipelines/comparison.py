"""A pipeline beside a plain version of the same work, as a row of the harness.

    def plain_doubled(numbers):
        return (numbers[at : at + 32] * 2 for at in range(0, len(numbers), 32))

    @beside(plain_doubled, np.arange, size=100_000)
    def doubled(numbers):
        return ap.from_arrays(numbers).map(lambda x: x * 2).batch(32)

The input is made outside the clock, but the pipeline is built anew inside it for each pass, so
that a small size shows what starting costs. Both sides share one process and take turns there,
since starting a process for each would take longer than the measuring.
"""

import asyncio
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.harness import Contender, Row, in_order
from benchmarks.marks import row_marks
from benchmarks.measure import Passes, freeze_heap

SMALL = 400
LOOPS = ("async for", "for")
_MORE_SMALL_PASSES = 3  # They are short, and so noisier.


def batch_marks(batch):
    """They also depend on the batch's size, so both sides must cut at the same places."""
    marks = row_marks(batch)
    return marks + np.uint64(len(marks))


def beside(plain, make_input, size, *, agree=in_order, marks=None, needs=""):
    """A decorator that makes a row of a function from the input to a pipeline."""

    def make_row(pipeline):
        def measure(row, contender, n, repeat):
            small = _compare(row, pipeline, plain, make_input, SMALL, _MORE_SMALL_PASSES * repeat)
            large = _compare(row, pipeline, plain, make_input, n, repeat)
            sizes = {"small": small, "large": large}
            return {f"{size}, {side}": ms for size in sizes for side, ms in sizes[size].items()}

        row = Row(
            pipeline.__name__.replace("_", "-"),
            "milliseconds for a pass, beside a plain version",
            size,
            marks=marks or (batch_marks if agree is in_order else row_marks),
            agree=agree,
            step=SMALL,
            measure=measure,
        )
        row.add("ours", "asyncpipe", needs=needs)(pipeline)
        return row

    return make_row


def _compare(row, pipeline, plain, make_input, n, repeat):
    """The milliseconds of each pass, for the plain version and for each kind of loop."""
    source = make_input(n)
    with asyncio.Runner() as runner:

        def passes(row, function, sync=False):
            contender = Contender("", lambda n: partial(function, source), "", sync=sync)
            return Passes(row, contender, n, runner)

        sides = {"plain": passes(row, plain)}
        expected = sides["plain"].marks()
        checked = replace(row, expected=lambda n: expected)
        for loop in LOOPS:
            sides[loop] = passes(checked, pipeline, sync=loop == "for")
            sides[loop].check()
        freeze_heap()
        samples = defaultdict(list)
        for _ in range(repeat):
            for side, each in sides.items():
                samples[side].append(1000 * each.seconds())
        return samples
