"""What a worker tells its parent beside the elements, so that the run seems to be in one place."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from asyncpipe.calls.job import never_skipped
from asyncpipe.core.context import Context
from asyncpipe.core.errors import StorageError
from asyncpipe.core.meter import Meter
from asyncpipe.core.randomness import Seed
from asyncpipe.core.split import Split
from asyncpipe.core.traits import Traits

# A meter, by the arguments of `Meter.child` that lead to it from the top.
_Path = tuple[tuple[int, str, str], ...]
_Figures = dict[str, Any]

_COUNTS = ("elements", "skipped", "retries", "cpu_seconds", "buffered")
_TIMES = ("pull_clock", "busy_seconds")
_SETTINGS = ("placement", "concurrency", "peak_concurrency", "lanes", "tuned")

logger = logging.getLogger("asyncpipe")


class Report(NamedTuple):
    meters: dict[_Path, _Figures]  # Only what has changed: counts and times, and by how much.
    files: list[tuple[Any, str]]
    logs: list[_Figures]
    traits: Traits
    seeds_count: list[bool]  # Each seed's `counts`, which a random lane sets.
    split: Split | None  # As it stands now.
    commits: dict[str, str]


class Reporter(logging.Handler):
    """In the worker. While it is entered, what the library logs goes into the reports."""

    def __init__(self, context: Context, top: Meter, seeds: Sequence[Seed], level: int) -> None:
        super().__init__(level)
        self._context, self._top, self._seeds = context, top, seeds
        self._figures: dict[_Path, _Figures] = {}
        self._files: dict[Any, str] = {}
        self._logs: deque[_Figures] = deque()

    def __enter__(self) -> "Reporter":
        self._before = logger.level, logger.propagate
        logger.setLevel(self.level)
        logger.propagate = False
        logger.addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        logger.removeHandler(self)
        level, logger.propagate = self._before
        logger.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        # As text, since the arguments may not pickle.
        text = {"msg": self.format(record), "args": None, "exc_info": None, "exc_text": None}
        self._logs.append(vars(record) | text)

    def report(self) -> Report:
        """What has happened since the last one."""
        context = self._context
        old_figures, self._figures = self._figures, dict(_read_meters(self._top, ()))
        old_files, self._files = self._files, (context.files_read or {}).copy()
        return Report(
            {path: _changes(old_figures.get(path, {}), now) for path, now in self._figures.items()},
            list(self._files.items() - old_files.items()),
            [self._logs.popleft() for _ in range(len(self._logs))],
            context.status.as_traits(),
            [seed.counts for seed in self._seeds],
            context.lineage.split,
            context.shared.commits.copy(),
        )


def _read_meters(meter: Meter, path: _Path) -> Iterator[tuple[_Path, _Figures]]:
    for (slot, name), child in list(meter.children.items()):
        below = (*path, (slot, name, child.kind))
        figures = {field: getattr(child, field) for field in (*_COUNTS, *_TIMES, *_SETTINGS)}
        yield below, figures | {"pull_clock": child.waited_on(perf_counter())}
        yield from _read_meters(child, below)


def _changes(old: _Figures, new: _Figures) -> _Figures:
    return {
        field: value if field in _SETTINGS else value - old.get(field, 0)
        for field, value in new.items()
        if value != old.get(field)
    }


class Absorber:
    """In the parent: enters one worker's reports as if its stages had run under `context`."""

    def __init__(self, context: Context, seeds: Sequence[Seed]) -> None:
        self._context, self._seeds = context, seeds
        # Workers that take turns run side by side, so their times do not add up.
        self._workers = context.lineage.split.workers if context.lineage.split else 1
        self._meters: dict[_Path, Meter] = {(): context.meter}
        self._buffered: dict[Meter, int] = {}

    def absorb(self, report: Report) -> None:
        context = self._context
        self._check_commits(report.commits)
        context.status.learn(report.traits)
        for seed, counts in zip(self._seeds, report.seeds_count, strict=True):
            seed.counts |= counts
        for path, changes in report.meters.items():
            if path not in self._meters:
                self._meters[path] = self._meters[path[:-1]].child(*path[-1])
            self._add(self._meters[path], changes)
        if context.files_read is not None:
            for file, version in report.files:
                context.files_read[file] = version
        for fields in report.logs:
            if logger.isEnabledFor(fields["levelno"]):
                logger.handle(logging.makeLogRecord(fields))

    def _check_commits(self, commits: dict[str, str]) -> None:
        """Workers that start together each ask the Hub, and a push may fall between them."""
        for name, commit in commits.items():
            if (first := self._context.shared.commits.setdefault(name, commit)) != commit:
                raise never_skipped(
                    StorageError(
                        f"{name} changed while worker processes were starting, so they read two "
                        f"commits, {first} and {commit}. Run again, or write a commit after the @"
                    )
                )

    def _add(self, meter: Meter, changes: _Figures) -> None:
        for field, value in changes.items():
            if field in _SETTINGS:
                setattr(meter, field, value)
            else:
                share = value / self._workers if field in _TIMES else value
                setattr(meter, field, getattr(meter, field) + share)
        self._buffered[meter] = self._buffered.get(meter, 0) + changes.get("buffered", 0)

    def release(self) -> None:
        """The worker has gone, and holds nothing any more."""
        while self._buffered:
            meter, size = self._buffered.popitem()
            meter.buffered -= size
