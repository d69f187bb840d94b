"""The requests that wait for a batch, and how many batches may be on their way to `unbatch`."""

import dataclasses
from collections import Counter, deque

from asyncpipe.core.meter import Meter
from asyncpipe.serving.backlog import Backlog, Entry


@dataclasses.dataclass
class Failed:
    """The batch that a smaller one was part of."""

    size: int
    logs_left: int  # For its bad inputs. If the model is down, every input seems to be one.


class Line(Backlog):
    def __init__(self) -> None:
        super().__init__()
        # Parts of a batch, which leave as they are and before any other.
        self.regrouped: deque[tuple[list[Entry], Failed | None]] = deque()
        self.in_flight = 0
        self.is_forming = False  # Some requests have left the line for a batch that has yet to go.
        self.failures = 0
        self.sizes: Counter[int] = Counter()
        self.streams = False  # A flat_map comes before the unbatch.
        self.batch: Meter | None = None
        self.unbatch: Meter | None = None
        self._calls: list[Meter] = []

    @property
    def has_room(self) -> bool:
        """One more full batch may be on its way than the functions can take together."""
        if self.in_flight <= 1 or self.streams:
            return self.in_flight <= 1
        return self.in_flight <= sum(meter.concurrency for meter in self._later_calls())

    @property
    def is_idle(self) -> bool:
        """Whether another batch would go through the functions without waiting for one."""
        if not self.in_flight or self.streams or not (calls := self._later_calls()):
            return not self.in_flight
        if unmeasured := [meter.concurrency for meter in calls if not meter.busy_seconds]:
            return self.in_flight < max(unmeasured)
        # Little's law: the time that a batch takes, over the time between two at the slowest stage.
        passage = sum(meter.busy_seconds * meter.concurrency for meter in calls)
        return self.in_flight < round(passage / max(meter.busy_seconds for meter in calls))

    def make_way(self) -> None:
        """One batch fewer is in flight. Unless that lets another go, its callers wake first."""
        self.in_flight -= 1
        if self.count or self.regrouped or self.is_forming or self.streams:
            self.changed.wake()

    def _later_calls(self) -> list[Meter]:
        """The stages between batch and unbatch that make calls. All are open once a batch is."""
        if not self._calls:
            meter = self.unbatch
            while meter is not None and meter is not self.batch:
                if meter.placement:
                    self._calls.append(meter)
                meter = next(iter(meter.children.values()), None)
        return self._calls
