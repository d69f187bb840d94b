"""What a service counts."""

import dataclasses
from bisect import bisect_left
from collections import Counter, deque
from itertools import accumulate
from typing import Any

from asyncpipe.tuning.report import Stats

OUTCOMES = ("served", "failed", "timed_out", "cancelled", "rejected")

_LATENCIES_KEPT = 4096
_BOUNDS = (
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
    1.0, 2.5, 5.0, 10.0, 30.0, 60.0,
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Histogram:
    """Durations in seconds, in the form that Prometheus takes.

    HistogramMetricFamily(name, about, buckets=histogram.buckets, sum_value=histogram.sum)
    """

    buckets: list[tuple[str, int]]  # Each bound up to "+Inf", with how many took at most that.
    sum: float
    count: int


@dataclasses.dataclass(frozen=True)
class ServiceStats:
    """What `Service.stats` gives. Counts and histograms only grow, and times are in seconds.

        print(service.stats().latency["p99"])

    Attributes:
        pending: inputs that were accepted and are not yet answered.
        queue_depth: inputs, and outputs of a `flat_map`, that wait for a stage or a batch.
        served: requests that got their result.
        failed: requests that got an error.
        timed_out: requests whose `timeout` passed.
        cancelled: requests whose caller left, and streams that were closed early.
        rejected: requests that the service had no room for.
        batch_sizes: how many batches had each size.
        latency: "p50", "p90" and "p99" of recent results.
        latency_histogram: the times until a result, or until a stream's first output.
        queue_time_histogram: the times until the model began on a request.
        pipeline: the report on the stages.
    """

    pending: int
    queue_depth: int
    served: int
    failed: int
    timed_out: int
    cancelled: int
    rejected: int
    batch_sizes: dict[int, int]
    latency: dict[str, float]
    latency_histogram: Histogram
    queue_time_histogram: Histogram
    pipeline: Stats

    def as_dict(self) -> dict[str, Any]:
        """The same figures as plain values, for JSON or a log."""
        return dataclasses.asdict(self)


class Durations:
    def __init__(self) -> None:
        self._counts = [0] * (len(_BOUNDS) + 1)
        self._sum = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(_BOUNDS, seconds)] += 1
        self._sum += seconds

    def histogram(self) -> Histogram:
        totals = list(accumulate(self._counts))
        buckets = list(zip([*map(str, _BOUNDS), "+Inf"], totals, strict=True))
        return Histogram(buckets, self._sum, totals[-1])


class Tally:
    """Written on the service's loop, and read from any thread."""

    def __init__(self) -> None:
        self.outcomes = dict.fromkeys(OUTCOMES, 0)
        self.batch_sizes: Counter[int] = Counter()
        self._recent: deque[float] = deque(maxlen=_LATENCIES_KEPT)
        self._latencies, self._queue_times = Durations(), Durations()

    def add_result(self, arrived: float, started: float, now: float) -> None:
        """`started` is 0 if no function in this process has run for the request."""
        self._recent.append(now - arrived)
        self._latencies.add(now - arrived)
        self._queue_times.add((started or now) - arrived)

    def stats(self, pending: int, queue_depth: int, pipeline: Stats) -> ServiceStats:
        recent = sorted(self._recent.copy()) or [0.0]
        return ServiceStats(
            pending=pending,
            queue_depth=queue_depth,
            batch_sizes=dict(sorted(dict(self.batch_sizes).items())),
            latency={f"p{p}": recent[len(recent) * p // 100] for p in (50, 90, 99)},
            latency_histogram=self._latencies.histogram(),
            queue_time_histogram=self._queue_times.histogram(),
            pipeline=pipeline,
            **self.outcomes,
        )
