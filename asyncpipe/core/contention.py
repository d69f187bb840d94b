"""How long a `for` loop's own steps wait for the GIL because of the library's threads.

Python does not tell, so it is worked out from what Linux counts. A thread that waits for the GIL
is off the CPU, has given that up of its own accord, and does so at least once in each switch
interval; and one of our threads is on the CPU meanwhile. Each of the three bounds the wait.
"""

import contextlib
import sys
import threading
import time
from typing import NamedTuple

_SAMPLE_EVERY_SECONDS = 0.05
_OWN_PAUSES = 2  # In each step, so many are put down to the step itself, as for a GPU or a sleep.
_QUIET = 0.1  # Our threads ran for less than this share of the time that the consumer did not.


class _Reading(NamedTuple):
    wall: float
    cpu: float
    pauses: int
    ours: dict[int, float]  # The CPU time of each of our threads.


def _read() -> _Reading:
    import resource  # Windows has none.

    ours = {}
    for thread in threading.enumerate():
        if thread.name.startswith("asyncpipe-") and (number := thread.native_id):
            # The id of a thread's clock on Linux. pthread_getcpuclockid crashes if it has ended.
            with contextlib.suppress(OSError):
                ours[number] = time.clock_gettime(~number << 3 | 6)
    ours.pop(threading.get_native_id(), None)
    pauses = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return _Reading(time.perf_counter(), time.thread_time(), pauses, ours)


class GilWatch:
    """Samples the stretches in which the consumer works through a chunk."""

    def __init__(self) -> None:
        self._due = 0.0 if sys.platform == "linux" else float("inf")
        self._began: tuple[_Reading, int, int] | None = None  # With the thread, and its steps.
        self._seconds = self._waited = 0.0
        self._steps = self._quiet_steps = 0
        self._absent = self._quiet_absent = 0.0  # Seconds off the CPU.

    def steps_begin(self, steps: int) -> None:
        if time.perf_counter() >= self._due:
            reading = _read()
            self._began = reading, threading.get_ident(), steps
            self._due = reading.wall + _SAMPLE_EVERY_SECONDS

    def steps_end(self) -> None:
        if self._began is None:
            return
        (before, thread, steps), self._began = self._began, None
        if thread != threading.get_ident():
            return
        now = _read()
        absent = max(0.0, now.wall - before.wall - (now.cpu - before.cpu))
        ours = sum(cpu - before.ours.get(number, 0.0) for number, cpu in now.ours.items())
        pauses = now.pauses - before.pauses - _OWN_PAUSES * steps
        self._waited += max(0.0, min(absent, ours, pauses * sys.getswitchinterval()))
        self._seconds += now.wall - before.wall
        self._steps += steps
        self._absent += absent
        if ours < _QUIET * absent:
            self._quiet_steps += steps
            self._quiet_absent += absent

    @property
    def share(self) -> float:
        """Of the time of the consumer's steps."""
        waited = self._waited
        if self._quiet_steps:  # What a step is absent for while we are idle is its own doing.
            own = self._quiet_absent / self._quiet_steps * self._steps
            waited = max(0.0, min(waited, self._absent - own))
        return waited / self._seconds if self._seconds else 0.0
