"""What the meters of a run say: figures for each stage, and which one holds the rest back."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from time import perf_counter
from typing import Any

from asyncpipe.core import machine
from asyncpipe.core.engine import Engine
from asyncpipe.core.meter import LANE, Meter
from asyncpipe.tuning import rendering

CONSUMER = "consumer"
REQUESTS = "requests"
_SATURATED = 0.5  # A service whose stages all work less than this share of the time has room.
_SELDOM = 0.25  # A consumer that waits less than this share of its time is the slow part.
_CONTENDED = 0.05  # A consumer that loses this share of the run to the GIL is told so.
_ALL_CORES = "keeps all {} cores busy: make it cheaper, cache() it, or use more machines"


@dataclasses.dataclass(frozen=True)
class StageStats:
    """The figures of one stage, in `Stats.stages`.

        retried = {stage.name: stage.retries for stage in run.stats().stages}

    Attributes:
        name: the stage and its function, or the `name` that it was given.
        depth: 0 on the main line, and more inside a lane or a branch.
        elements: how many it has given.
        rate: elements a second.
        busy: seconds of its own work, divided by its concurrency.
        waiting: seconds that it waited for its input.
        concurrency: the calls or lanes that it now allows at once.
        buffered_bytes: what it now holds of the memory budget.
        retries: how many attempts were repeated.
        skipped: how many errors were skipped.
    """

    name: str
    depth: int
    elements: int
    rate: float
    busy: float
    waiting: float
    concurrency: int
    buffered_bytes: int
    retries: int
    skipped: int


@dataclasses.dataclass(frozen=True, repr=False)
class Stats:
    """What `Run.stats` gives. It prints as a table, and shows as bars in a notebook.

        print(run.stats().advice)

    Attributes:
        seconds: how long the run has lasted.
        consumer_waiting: seconds that your loop waited for elements.
        gil_waiting: seconds that a `for` loop's own steps lost to the stages' threads.
        stages: the figures of each stage, from the source to the consumer.
        bottleneck: the name of the stage that holds the others back, or "consumer".
        advice: what to try.
    """

    seconds: float
    consumer_waiting: float
    gil_waiting: float
    stages: list[StageStats]
    bottleneck: str
    advice: str

    def as_dict(self) -> dict[str, Any]:
        """The same figures as plain values, for JSON or a log."""
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        return rendering.table(self.as_dict())

    def _repr_html_(self) -> str:
        return rendering.html(self.as_dict())


def measure(engine: Engine, *, may_move: bool = False) -> Stats:
    """With `may_move`, prefetch(executor="process") could be added to the pipeline."""
    now = engine.ended_at or perf_counter()
    seconds = now - engine.started_at if engine.started_at else 0.0
    consumer = engine.meter
    waited = consumer.waited_on(now)
    gil = engine.gil.share * max(0.0, seconds - waited)
    rows = [row for root in _children(consumer) for row in _rows(root, now, seconds, 0, 1.0)]
    stats = partial(Stats, seconds, waited, gil, [stage for _, stage in rows])
    if not rows:
        return stats(CONSUMER, "Nothing has run yet.")
    meter, slowest = max(rows, key=lambda row: row[1].busy)
    contention = _contention(gil / seconds, may_move=may_move)
    if waited < _SELDOM * seconds or seconds - waited > slowest.busy:
        advice = (
            f"The bottleneck is the consumer, which waits for data {waited / seconds:.0%} of the "
            f"time{'.' if contention else ': a faster pipeline would gain no more than that.'}"
        )
        return stats(CONSUMER, advice + contention)
    diagnosis = _diagnose_moved(meter, slowest, waited, _prefetch_after(meter, consumer))
    return stats(slowest.name, f"The bottleneck is {slowest.name}, which {diagnosis}.{contention}")


def measure_service(engine: Engine | None) -> Stats:
    """A service waits for its callers and holds batches back on purpose, so only calls count."""
    if engine is None:
        return Stats(0.0, 0.0, 0.0, [], REQUESTS, "Nothing has run yet.")
    now = engine.ended_at or perf_counter()
    seconds = now - engine.started_at
    rows = [
        (meter, dataclasses.replace(stage, busy=min(meter.busy_seconds, seconds)))
        for root in _children(engine.meter)
        for meter, stage in _rows(root, now, seconds, 0, 1.0)
    ]
    stats = partial(Stats, seconds, seconds, 0.0, [stage for _, stage in rows])
    if not any(stage.busy for _, stage in rows):
        return stats(REQUESTS, "No function has run yet.")
    meter, slowest = max(rows, key=lambda row: row[1].busy)
    share = slowest.busy / seconds
    if share < _SATURATED:
        advice = f"The service has room: its busiest stage, {slowest.name}, works {share:.0%} of"
        return stats(slowest.name, f"{advice} the time.")
    if _takes_batches(meter) and not meter.retries:
        diagnosis = (
            f"works on batches {share:.0%} of the time: try larger batches, or more replicas with "
            "per_worker and concurrency"
        )
    elif meter.kind == "flat_map":
        diagnosis = f"makes outputs {share:.0%} of the time: try a batch before it"
    else:
        diagnosis = _diagnose(meter, slowest, meter.cpu_seconds / slowest.busy)
    return stats(slowest.name, f"The bottleneck is {slowest.name}, which {diagnosis}.")


def _takes_batches(meter: Meter) -> bool:
    """Whether the nearest stage before it that groups or splits elements is one that groups."""
    for source in _children(meter):
        is_batch = "batch" in source.kind or source.kind == "bucket_by_length"
        return source.kind != "unbatch" and (is_batch or _takes_batches(source))
    return False


def _contention(share: float, *, may_move: bool) -> str:
    if share < _CONTENDED:
        return ""
    remedy = (
        "run the stages in a worker with prefetch(executor='process'), before any device stage"
        if may_move
        else "give the maps that still run in this process executor='process'"
    )
    return f" The consumer's own steps wait for the GIL {share:.0%} of the time: {remedy}."


def _prefetch_after(stage: Meter, top: Meter, nearest: Meter | None = None) -> Meter | None:
    """The prefetch in whose worker processes the stage runs, if any."""
    if top is stage:
        return nearest
    if top.kind == "prefetch" and top.placement == "process":
        nearest = top
    found = (_prefetch_after(stage, child, nearest) for child in list(top.children.values()))
    return next(filter(None, found), None)


def _children(meter: Meter, *, lanes: bool = False) -> list[Meter]:
    return [child for (slot, _), child in list(meter.children.items()) if (slot == LANE) == lanes]


def _rows(
    meter: Meter, now: float, seconds: float, depth: int, share: float
) -> Iterator[tuple[Meter, StageStats]]:
    """`share` scales the times of lanes, which overlap, to the wait that they caused together."""
    inputs, lanes = _children(meter), _children(meter, lanes=True)
    for source in inputs:
        yield from _rows(source, now, seconds, depth + (len(inputs) > 1), share)
    waits = [source.waited_on(now) for source in inputs]
    waiting = sum(waits) if meter.kind == "concatenate" else max(waits, default=0.0)
    # The next stage's wait is this one's doing, unless this one was waiting too.
    own = max(0.0, meter.waited_on(now) - waiting)
    in_lanes = sum(lane.waited_on(now) for lane in lanes)
    for lane in lanes:
        overlap = min(1.0, own / in_lanes) if in_lanes else 1.0
        yield from _rows(lane, now, seconds, depth + 1, share * overlap)
    busy = max(own - in_lanes, meter.busy_seconds) * share
    yield meter, StageStats(
        name=meter.name,
        depth=depth,
        elements=meter.elements,
        rate=meter.elements / seconds if seconds else 0.0,
        busy=min(busy, seconds),
        waiting=min(waiting * share, seconds),
        concurrency=meter.lanes or meter.concurrency,
        buffered_bytes=meter.buffered,
        retries=meter.retries,
        skipped=meter.skipped,
    )  # fmt: skip


def _diagnose_moved(meter: Meter, stage: StageStats, waited: float, prefetch: Meter | None) -> str:
    """More workers are the plainest remedy for a stage that computes in those of a prefetch."""
    cores_used = meter.cpu_seconds / max(stage.busy, waited)
    if prefetch is None:
        return _diagnose(meter, stage, cores_used)
    workers, cores = prefetch.concurrency, machine.cores()
    if workers >= cores and cores_used > 0.6 * cores:
        return _ALL_CORES.format(cores)
    diagnosis = _diagnose(meter, stage, cores_used / workers)
    if prefetch.may_split and workers < cores and not meter.retries:
        return f"runs in {workers} worker(s): raise prefetch's concurrency. In each it {diagnosis}"
    return diagnosis


def _diagnose(meter: Meter, stage: StageStats, cores_used: float) -> str:
    cores, placement = machine.cores(), meter.placement
    if stage.retries > 0.1 * stage.elements and stage.retries > 3:
        return (
            f"retried {stage.retries} times: if the server is throttling, lower rate or concurrency"
        )
    if meter.kind.startswith("read_"):
        return (
            "reads and parses files: try reading more at once with interleave, "
            "its executor='process', or Storage(cache_dir=...)"
        )
    if meter.kind == "prefetch" and placement == "process":
        return (
            "starts its workers and carries elements from them: in a long run, send fewer and "
            "larger ones, as batch() before it does"
        )
    if meter.kind not in ("map", "random_map", "filter", "fetch"):
        if meter.kind in ("from_iterable", "from_queue", "requests", "flat_map", "interleave"):
            return "waits for elements: move slow work into a map, or interleave several sources"
        return "is busy with its own work: give it fewer or smaller elements"
    if placement == "loop":
        return "runs on the event loop: try executor='thread' or executor='process'"
    if placement == "thread" and cores_used > 0.6 and cores > 1:
        if meter.peak_concurrency == 1:
            return "computes on one thread: try executor='thread', or 'process' for pure Python"
        if cores_used < 1.2:
            return "holds the GIL: try executor='process'"
    if placement != "task" and cores_used > 0.6 * cores:
        return _ALL_CORES.format(cores)
    if meter.tuned:
        return (
            f"gained nothing beyond {stage.concurrency} calls at once: speed up what they wait for"
        )
    return f"makes {stage.concurrency} call(s) at a time: try concurrency=asyncpipe.AUTOTUNE"
