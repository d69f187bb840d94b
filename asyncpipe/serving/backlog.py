"""The order in which waiting requests are taken."""

from bisect import insort
from collections import deque
from collections.abc import Iterable
from typing import Any

from asyncpipe.calls.dispatch import Abandoned
from asyncpipe.core.chunk import NO_STATE, Chunk
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.pace import Pace
from asyncpipe.core.scope import Signal
from asyncpipe.serving.tickets import ServedTicket

PATIENCE = 64  # So many requests may overtake those of a lower priority...
SHARE = 8  # ...and from then on, one in so many is the oldest of those.
_MOST_AT_ONCE, _MOST_IF_RANKED = 64, 4
_RANKED_BYTES = 256 << 20

Entry = tuple[Any, ServedTicket]


class Backlog:
    """Requests that wait for a stage to take them, in a queue for each priority."""

    def __init__(self) -> None:
        self.changed = Signal()
        self.count = 0
        self.is_ranked = False  # The service has been given a priority.
        self._queues: dict[float, deque[Entry]] = {}  # None is empty.
        self._priorities: list[float] = []  # Rising.
        self._overtaken = self._request_bytes = 0
        self._purge_at = PATIENCE

    def add(self, item: Any, ticket: ServedTicket) -> None:
        if self.count >= self._purge_at:
            self._purge()
        self._queue_of(ticket.priority).append((item, ticket))
        self.count += 1

    def add_chunk(self, chunk: Chunk) -> None:
        if self.is_ranked:
            self._request_bytes = weigh_all(chunk.items) // len(chunk.items)
        for item, ticket in zip(chunk.items, chunk.tickets or (), strict=True):
            self.add(item, ticket)

    @property
    def takes_all(self) -> bool:
        """An urgent request cannot overtake inside the earlier stages, so they must not back up."""
        return self.is_ranked and self.count * self._request_bytes < _RANKED_BYTES

    def take_chunk(self, pace: Pace) -> Chunk | None:
        """Few at a time for a slow stage, so that the rest can still be reordered."""
        most = _MOST_IF_RANKED if self.is_ranked else _MOST_AT_ONCE
        if not (self.count and (taken := self.take(min(pace.next_size(), most)))):
            return None
        return Chunk([item for item, _ in taken], NO_STATE, [ticket for _, ticket in taken])

    def put_back(self, entries: list[Entry]) -> None:
        for entry in reversed(entries):
            self._queue_of(entry[1].priority).appendleft(entry)
        self.count += len(entries)

    def take(self, count: int) -> list[Entry]:
        taken: list[Entry] = []
        while self._priorities and len(taken) < count:
            highest, wanted = self._priorities[-1], count - len(taken)
            if len(self._priorities) == 1:
                self._overtaken = 0
                taken += self._take_from(highest, wanted, wanted)
                continue
            self._overtaken += 1
            if self._overtaken > PATIENCE and not self._overtaken % SHARE:
                highest = min(self._priorities[:-1], key=lambda p: self._queues[p][0][1].arrived)
            taken += self._take_from(highest, 1, wanted)
        return taken

    def _take_from(self, priority: float, count: int, places: int) -> list[Entry]:
        """The oldest, unless those are close to their deadlines and not all get one of the
        `places`: then the newest.

        In strict order an overloaded service would only ever start requests about to expire.
        """
        queue = self._queues[priority]
        taken: list[Entry] = []
        self.count -= len(queue)
        while queue and has_left(queue[0][1]):
            queue.popleft()
        pop = queue.pop if len(queue) > places and queue[0][1].late else queue.popleft
        while queue and len(taken) < count:
            if not has_left((entry := pop())[1]):
                taken.append(entry)
        self.count += len(queue)
        if not queue:
            del self._queues[priority]
            self._priorities.remove(priority)
        return taken

    def entries(self) -> list[Entry]:
        """Safe from any thread."""
        return [entry for queue in list(self._queues.values()) for entry in list(queue)]

    def _queue_of(self, priority: float) -> deque[Entry]:
        if (queue := self._queues.get(priority)) is None:
            queue = self._queues[priority] = deque()
            insort(self._priorities, priority)
        return queue

    def _purge(self) -> None:
        """While the stages are stuck, the inputs of callers who have left would pile up."""
        entries = still_wanted(self.entries())
        self._queues, self._priorities, self.count = {}, [], 0
        self.put_back(entries)
        self._purge_at = max(PATIENCE, 2 * self.count)


def has_left(ticket: ServedTicket) -> bool:
    if not ticket.abandoned:
        return False
    ticket.fail(Abandoned())
    return True


def still_wanted(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if not has_left(entry[1])]
