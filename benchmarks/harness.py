"""A row is one workload: the contenders that do it, the right output, and the targets.

A contender is a function of `n`, the number of items to process. It imports its library, builds
its loader and returns either that, if it can be iterated repeatedly, or a function that starts a
pass. Both may be sync or async. Only the passes are timed.

    row = Row("squares", "square n integers", size=1_000_000,
              expected=lambda n: np.arange(n) ** 2, targets=[times_best(2)])

    @row.ours
    def pipeline(n):
        return ap.range(n).map(square)

    @row.peer("streamable", needs="streamable", share=0.25)
    def with_streamable(n):
        from streamable import stream
        return stream(range(n)).map(square)

Each peer appears as usually written and, where it has anything to tune, as an expert would write
it. A slow one gets a `share` of the items, still enough for its start to be a small part of a pass.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partialmethod

import numpy as np

from asyncpipe.core import machine
from benchmarks import measure

CORES = machine.cores()
ASYNC_FOR, FOR = "asyncpipe, async for", "asyncpipe, for"
_QUICK_SHARE = 1 / 32


def in_order(got, expected):
    return np.array_equal(got, expected)


def in_any_order(got, expected):
    return np.array_equal(np.sort(got, axis=0), np.sort(expected, axis=0))


def shuffled(got, expected):
    return in_any_order(got, expected) and not in_order(got, expected)


@dataclass
class Contender:
    name: str
    build: Callable
    role: str  # "ours", "peer", "limit", or "aside" for one that is shown but sets no target.
    needs: str = ""  # Modules, separated by spaces.
    share: float = 1
    sync: bool = False  # Use `for` even though `async for` would work.
    marks: Callable | None = None  # In place of the row's.
    best: bool = False  # The one to beat, as far as is known: `--best` leaves out the others.


@dataclass
class Row:
    name: str
    about: str
    size: int  # Items in a pass.
    expected: Callable | None = None  # n -> the marks of a right pass, as an array.
    marks: Callable = np.atleast_1d  # One output -> a list or array, an entry for each item.
    agree: Callable = in_order
    step: int = 1  # Every n is a multiple of this.
    targets: Sequence[Callable] = ()
    data: Sequence[str] = ()  # The parts of the corpus that it reads.
    http: bool = False
    variant_of: str = ""  # Another row's name. A variant runs only if named, or with `--variants`.
    measure: Callable = measure.rate  # (row, contender, n, repeat) -> {unit: samples}
    contenders: dict[str, Contender] = field(default_factory=dict)

    def add(self, role, name, **options):
        """A decorator that enters a contender."""

        def enter(build):
            self.contenders[name] = Contender(name, build, role, **options)
            return build

        return enter

    peer = partialmethod(add, "peer")
    limit = partialmethod(add, "limit")
    aside = partialmethod(add, "aside")

    def ours(self, build=None, **options):
        """A decorator, with or without options, that enters a pipeline under both kinds of loop."""
        if build is None:
            return lambda build: self.ours(build, **options)
        self.add("ours", ASYNC_FOR, **options)(build)
        return self.add("ours", FOR, sync=True, **options)(build)

    def items(self, contender, quick):
        wanted = self.size * contender.share * (_QUICK_SHARE if quick else 1)
        return max(1, round(wanted / self.step)) * self.step


def named(job, variant):
    """The arguments of `Row` that name a job or, unless `variant` is empty, a variant of it."""
    return {"name": f"{job}-{variant}", "variant_of": job} if variant else {"name": job}


def rows_of(module):
    """The rows among a module's globals and in its list VARIANTS, by name."""
    names = vars(importlib.import_module(module))
    values = [*names.values(), *names.get("VARIANTS", ())]
    return {value.name: value for value in values if isinstance(value, Row)}
