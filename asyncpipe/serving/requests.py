"""The source of a service."""

from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.node import Node
from asyncpipe.core.pace import Pace
from asyncpipe.serving.backlog import Backlog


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
        pace = Pace(context)
        while True:
            if (chunk := self.inbox.take_chunk(pace)) is None:
                await self.inbox.changed.wait()
            else:
                yield chunk
                del chunk
