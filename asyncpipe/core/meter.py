"""The running totals of one stage, which the report and the autotuner read."""

LANE = -1  # The slot of the meters of a stage's lanes; its inputs have 0, 1, ...


class Meter:
    """All lanes of a stage, and all rounds of a repeat, add to the same meters."""

    def __init__(self, name: str, kind: str) -> None:
        self.name = name
        self.kind = kind
        self.children: dict[tuple[int, str], Meter] = {}
        self.elements = 0
        self.open = 0  # How many of its streams are, or were when stop() came.
        # Each pull subtracts its start and adds its end, so that one in progress counts too.
        self.pull_clock = 0.0
        self.pulls_open = 0
        self.placement = ""  # Where its calls run.
        self.concurrency = 1
        self.peak_concurrency = 1
        self.lanes = 0
        self.tuned = False
        self.may_split = False  # It runs its input in worker processes, and could use more.
        self.busy_seconds = 0.0  # Time in its calls, divided by the concurrency at the time.
        self.cpu_seconds = 0.0
        self.buffered = 0
        self.retries = 0
        self.skipped = 0
        self.failures_in_a_row = 0

    def child(self, slot: int, name: str, kind: str) -> "Meter":
        meter = self.children.get((slot, name))
        if meter is None:
            meter = self.children[slot, name] = Meter(name, kind)
        return meter

    def waited_on(self, now: float) -> float:
        """Seconds that the next stage has spent waiting for this one."""
        return self.pull_clock + self.pulls_open * now

    def busiest_upstream(self) -> float:
        """The most `busy_seconds` of any stage that still feeds this one."""
        children = [child for child in self.children.values() if child.open]
        return max(
            [max(each.busy_seconds, each.busiest_upstream()) for each in children], default=0
        )

    def total_retries(self) -> int:
        return self.retries + sum(child.total_retries() for child in self.children.values())
