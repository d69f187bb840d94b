"""AUTOTUNE for a concurrency: try another value now and then, and keep it if it paid.

Nothing here reads a clock. Times are passed in, so the logic runs as well on a virtual one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from asyncpipe.core import descriptors, machine
from asyncpipe.core.meter import Meter

_WINDOW_SECONDS = 0.05
_FIRST_REST, _LONGEST_REST = 0.4, 6.4
_THROTTLED = 1.0  # Retries a job.
_COMPUTING = 0.4  # Cores.
_CORES_FULL = 0.87
_CHANGED = 1.5  # A rate that moves by this factor belongs to another workload.


class Tuning:
    """What one stage keeps from pass to pass. It also tells that stage from all others."""

    learned = 0  # The concurrency last settled on; only a hint.
    # Which way to try next. If every pass began upward, short ones could only ever go up.
    upward = True

    def remember(self, controller: "Controller") -> None:
        self.learned, self.upward = controller.settled, controller.upward


class Window(NamedTuple):
    """What was measured at one value."""

    rate: float
    saturated: bool  # All workers were busy: neither the input nor the consumer held them back.
    cpu_share: float = 0.0  # Of all the cores, used by the whole process and the workers.
    own_cores: float = 0.0  # Kept busy by the calls.
    retries: int = 0
    jobs: int = 1

    @property
    def retry_share(self) -> float:
        return self.retries / self.jobs

    def more_retries_than(self, other: "Window") -> float:
        """The part of the difference in retries a job that chance does not explain."""
        pooled = (self.retries + other.retries) / (self.jobs + other.jobs)
        chance = 2 * math.sqrt(pooled * (1 / self.jobs + 1 / other.jobs))
        return max(0.0, self.retry_share - other.retry_share - chance)


class Controller:
    """`value` is what to run at now, and `settled` the last value that proved itself."""

    def __init__(self, start: int, ceiling: int, stride: float, upward: bool = True) -> None:
        self.value = self.settled = min(start, ceiling)
        self._ceiling = ceiling
        self._stride = self._longest_stride = stride
        self._reference = Window(0.0, False, jobs=1 << 30)
        self._rest = _FIRST_REST
        self._rest_until = 0.0
        self.upward = upward

    def update(self, window: Window, now: float) -> None:
        if window.retry_share > _THROTTLED and self.value <= self.settled:
            # Too noisy to compare anything, and plain enough not to need to.
            self.value = self.settled = max(1, self.value // 2)
            self._stride = min(self._stride, 2)
            return
        if self.value != self.settled:
            self._judge(window, now)
            return
        before, self._reference = self._reference, window
        if before.rate and not before.rate / _CHANGED < window.rate < before.rate * _CHANGED:
            self._rest, self._rest_until, self.upward = _FIRST_REST, now, True
            self._stride = self._longest_stride
        if window.more_retries_than(before):
            self._rest_until, self.upward = now, False
        if now >= self._rest_until:
            self._try_another(window, now)

    def _judge(self, window: Window, now: float) -> None:
        reference, step = self._reference, self.value / self.settled
        # Retries weigh heavily, but a steady share of them says nothing about the concurrency.
        relief = (1 + reference.more_retries_than(window)) / (
            1 + window.more_retries_than(reference)
        )
        gain = window.rate / reference.rate * relief**4
        # More has to earn its keep, and less has to cost next to nothing.
        needed = 1 + 0.1 * min(step - 1, 2) if step > 1 else 0.97
        if reference.own_cores > _COMPUTING and reference.cpu_share:
            # Work that computes goes as fast as it gets CPU time, which is far less noisy a figure.
            gain = (min if step > 1 else max)(gain, window.cpu_share / reference.cpu_share)
        if gain >= needed:
            if step > 1 and gain < 0.7 * step:
                self._stride = min(self._stride, 2)  # The knee is near.
            self.settled, self._reference, self._rest = self.value, window, _FIRST_REST
            self._try_another(window, now)
        elif step > 2:
            self._stride = 2
            self.value = self.settled
        else:
            self.value = self.settled
            self._reverse(now)

    def _try_another(self, window: Window, now: float) -> None:
        if not self.upward:
            self.value = max(1, self.value * 3 // 4)
        elif window.saturated and window.cpu_share < _CORES_FULL:
            stride = self._stride if window.own_cores < _COMPUTING else min(self._stride, 2)
            self.value = min(self._ceiling, max(self.value + 1, int(self.value * stride)))
        if self.value == self.settled:
            self._reverse(now)

    def _reverse(self, now: float) -> None:
        self.upward = not self.upward
        self._rest_until = now + self._rest
        self._rest = min(2 * self._rest, _LONGEST_REST)


def controller_for(placement: str, learned: int, upward: bool = True) -> Controller:
    """Where AUTOTUNE starts, how far it may go, and its largest step. Processes are dear to try."""
    cores = machine.cores()
    start, ceiling, stride = {
        "task": (16, 1024, 4.0),
        "thread": (min(cores, 8), 256, 4.0),
        "process": (cores, 4 * cores, 2.0),
        "loop": (1, 1, 1.0),
    }.get(placement, (2 * cores, 1024, 2.0))
    # A call may open a file or a connection, and a worker process takes two descriptors.
    ceiling = min(ceiling, max(1, descriptors.limit() // (16 if placement == "process" else 3)))
    return Controller(learned or start, ceiling, stride, upward)


class Tuner:
    """Cuts a stage's finished jobs into windows for a Controller.

    The stage counts as saturated when its `pressure` comes to `threshold` of the time.
    """

    def __init__(
        self,
        controller: Controller,
        meter: Meter,
        cores: int,
        threshold: float,
        cpu_clock: Callable[[], float],
    ) -> None:
        self._cpu_clock = cpu_clock
        self.controller = controller
        self._meter = meter
        self._cores = cores
        self._threshold = threshold
        self._changed_at = 0.0
        self._opened_at: float | None = None

    def record(self, began: float, now: float, elements: int, pressure: float) -> int:
        """Count one job, and return the concurrency to run at."""
        controller = self.controller
        if self._opened_at is None:
            # Jobs that began before the last change say nothing about it.
            if began >= self._changed_at:
                self._open(now)
            return controller.value
        self._jobs += 1
        self._elements += elements
        self._pressure += pressure
        seconds, value = now - self._opened_at, controller.value
        # Calls that began together end together, so a window must span a whole call.
        long_enough = seconds >= max(_WINDOW_SECONDS, now - began)
        if not long_enough or self._jobs < max(value, 4) or not self._elements:
            return value
        window = Window(
            rate=self._elements / seconds,
            saturated=self._pressure >= self._threshold * seconds,
            cpu_share=(self._cpu_clock() - self._all_cpu) / seconds / self._cores,
            own_cores=(self._meter.cpu_seconds - self._cpu) / seconds,
            retries=self._meter.total_retries() - self._retries,
            jobs=self._jobs,
        )
        controller.update(window, now)
        if controller.value == value:
            self._open(now)
        else:
            self._changed_at, self._opened_at = now, None
        return controller.value

    def _open(self, now: float) -> None:
        self._opened_at = now
        self._jobs = self._elements = 0
        self._pressure = 0.0
        self._cpu, self._all_cpu = self._meter.cpu_seconds, self._cpu_clock()
        self._retries = self._meter.total_retries()
