"""How one contender is measured, inside a process of its own.

Imports, building the loader and one whole warm-up pass are outside the clock for all alike. In
that pass every item is checked against the row's expected output. The timed passes then all have
the same consumer, which only counts, and each must give as many outputs as the checked one.
A pass is timed from asking for its iterator to the iterator's end, and the median is reported.
The contenders of a row take turns, pass by pass. Async passes share one standard asyncio loop.
"""

import asyncio
import gc
from contextlib import contextmanager
from time import perf_counter

import numpy as np


class WrongOutput(Exception):
    pass


class Passes:
    """Runs the passes of one contender over n items."""

    def __init__(self, row, contender, n, runner):
        self._row, self._contender, self._n, self._runner = row, contender, n, runner
        self._loader = contender.build(n)
        self.outputs = None

    def marks(self):
        """The marks of all the items of one pass."""
        marks, mark = [], self._contender.marks or self._row.marks

        def visit(output):
            found = mark(output)
            # A view would keep its whole batch alive.
            marks.extend(found.copy() if isinstance(found, np.ndarray) else found)

        self._tally(self._consume(_visit, _visit_async, visit))
        return np.array(marks)

    def check(self):
        row = self._row
        got, expected = self.marks(), np.asarray(row.expected(self._n))
        if got.shape != expected.shape:
            raise WrongOutput(f"marks of shape {got.shape}, where {expected.shape} is right")
        if not row.agree(got, expected):
            raise WrongOutput(f"the {len(got)} items fail the check {row.agree.__name__}")

    def seconds(self):
        began = perf_counter()
        outputs = self._consume(_count, _count_async)
        seconds = perf_counter() - began
        self._tally(outputs)
        return seconds

    def _tally(self, outputs):
        if self.outputs not in (None, outputs):
            raise WrongOutput(f"one pass gave {self.outputs} outputs and another {outputs}")
        self.outputs = outputs

    def _consume(self, plain, on_loop, *args):
        loader = self._loader
        if not hasattr(loader, "__iter__") and callable(loader):
            loader = loader()
        if hasattr(loader, "__aiter__") and not self._contender.sync:
            return self._runner.run(on_loop(loader, *args))
        return plain(loader, *args)


def _visit(outputs, visit):
    return _count(map(visit, outputs))


async def _visit_async(outputs, visit):
    return await _count_async(visit(output) async for output in outputs)


def _count(outputs):
    count = 0
    for _ in outputs:
        count += 1
    return count


async def _count_async(outputs):
    count = 0
    async for _ in outputs:
        count += 1
    return count


def freeze_heap():
    """Otherwise each full collection would charge a contender for the size of its imports."""
    gc.collect()
    gc.freeze()


@contextmanager
def warmed_up(row, contender, n):
    """Gives the contender's passes, once it has been checked, and the runner of their loop."""
    with asyncio.Runner() as runner:
        passes = Passes(row, contender, n, runner)
        passes.check()
        freeze_heap()
        yield passes, runner


def take_turn():
    """Replaced in a contender's process by a wait for the others to have had a pass."""


def rate(row, contender, n, repeat):
    with warmed_up(row, contender, n) as (passes, _):
        rates = []
        for _ in range(repeat):
            take_turn()
            rates.append(n / passes.seconds())
        take_turn()  # So that ending this process falls in nobody's pass.
        return {"items/s": rates}


def latency(row, contender, n, repeat):
    """The mean time for one item."""
    return {"ms": [1000 / each for each in rate(row, contender, n, repeat)["items/s"]]}
