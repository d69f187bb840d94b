"""The source of a service."""

from collections import deque
from typing import Any

from asyncpipe.calls.dispatch import Abandoned
from asyncpipe.core.chunk import NO_STATE, Chunk, State, Stream, Ticket
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.node import Node
from asyncpipe.core.pace import Pace
from asyncpipe.core.scope import Signal

_MOST_AT_ONCE = 64

Entry = tuple[Any, Ticket]


class Backlog:
    """Requests that wait for a stage to take them."""

    def __init__(self) -> None:
        self.waiting: deque[Entry] = deque()
        self.changed = Signal()

    def take(self, count: int) -> list[Entry]:
        """The oldest, unless those are close to their deadlines: then the newest.

        In strict order an overloaded service would only ever start requests about to expire.
        """
        waiting = self.waiting
        taken: list[Entry] = []
        while waiting and has_left(waiting[0][1]):
            waiting.popleft()
        pop = waiting.pop if len(waiting) > count and waiting[0][1].late else waiting.popleft
        while waiting and len(taken) < count:
            if not has_left((entry := pop())[1]):
                taken.append(entry)
        return taken

    def purge(self) -> None:
        self.waiting = deque(entry for entry in self.waiting if not has_left(entry[1]))


class Requests(Node):
    kind = "requests"
    servable = True

    def __init__(self) -> None:
        super().__init__()
        self.declare(live=True, unresumable="a service has no position")

    def run(self, context: Context, state: State) -> Stream:
        raise ArgumentError("requests() is the input of a service: end the pipeline in serve()")


class ServedRequests(Node):
    kind = "requests"

    def __init__(self) -> None:
        super().__init__()
        self.declare(live=True, may_be_live=True)
        self.inbox = Backlog()

    async def run(self, context: Context, state: State) -> Stream:
        inbox = self.inbox
        # Few at a time for slow stages, so that the rest can still be reordered.
        pace = Pace(context)
        while True:
            while not inbox.waiting:
                await inbox.changed.wait()
            if taken := inbox.take(min(pace.next_size(), _MOST_AT_ONCE)):
                yield Chunk([item for item, _ in taken], NO_STATE, [ticket for _, ticket in taken])
                del taken


def has_left(ticket: Ticket) -> bool:
    if not ticket.abandoned:
        return False
    ticket.fail(Abandoned())
    return True
