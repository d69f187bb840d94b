"""Cuts short the jobs that run far longer than planned, so that their results stay few.

This is a thread, because the loop may be blocked by the consumer just when elements turn large,
and reading the clock after each call would cost a quarter of a trivial map's speed.
"""

import os
import threading
import time
from collections.abc import Callable

from asyncpipe.core import threads

_TICK_SECONDS = 0.01


class _Patrol:
    def __init__(self) -> None:
        self.deadlines: dict[Callable[[], object], float] = {}
        self._is_running = False
        self._lock = threading.Lock()

    def watch(self, cut_short: Callable[[], object], deadline: float) -> None:
        with self._lock:
            self.deadlines[cut_short] = deadline
            if not self._is_running:
                self._is_running = True
                threads.start(self._run)

    def forget(self, cut_short: Callable[[], object]) -> None:
        self.deadlines.pop(cut_short, None)

    def _run(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self._cut_late_jobs(time.perf_counter())
            with self._lock:
                if not self.deadlines:
                    self._is_running = False
                    return

    def _cut_late_jobs(self, now: float) -> None:
        for cut_short, deadline in self.deadlines.copy().items():
            if deadline < now:
                cut_short()
                self.forget(cut_short)


patrol = _Patrol()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Patrol.__init__(patrol))
