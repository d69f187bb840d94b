"""The source of a service."""

from asyncpipe.core.chunk import NO_STATE, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.node import Node
from asyncpipe.core.pace import Pace
from asyncpipe.serving.backlog import Backlog

_MOST_AT_ONCE = 64
_MOST_IF_RANKED = 4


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
            while not inbox.count:
                await inbox.changed.wait()
            most = _MOST_IF_RANKED if inbox.is_ranked else _MOST_AT_ONCE
            if taken := inbox.take(min(pace.next_size(), most)):
                yield Chunk([item for item, _ in taken], NO_STATE, [ticket for _, ticket in taken])
                del taken
