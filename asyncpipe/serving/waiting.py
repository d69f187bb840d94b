"""Where requests wait between two stages of a service, and urgent ones overtake."""

from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node
from asyncpipe.core.pace import Pace
from asyncpipe.serving.backlog import Backlog


class Waiting(Node):
    """Without it, all that a quick stage has done would queue up in order inside a slow one.

    It runs as part of the stage after it, and so has no line in the report.
    """

    kind = "waiting"

    def __init__(self, source: Node) -> None:
        super().__init__(source)
        self.backlog = Backlog()

    async def open_ahead(self, context: Context, state: State) -> Stream:
        backlog, pace = self.backlog, Pace(context)
        source = context.open_ahead(self.source, state)
        # Reading ahead takes a task, which is spared until a priority has been given.
        while not backlog.is_ranked:
            if (chunk := backlog.take_chunk(pace)) is not None:
                yield chunk
            elif (chunk := await anext(source, None)) is not None:
                backlog.add_chunk(chunk)
            else:
                return
            del chunk
        buffer = Buffer(context, source, arrived=backlog.changed)
        while True:
            if buffer.ready and (backlog.takes_all or not backlog.count):
                if (chunk := buffer.take()) is None:
                    return
                backlog.add_chunk(chunk)
            if (chunk := backlog.take_chunk(pace)) is not None:
                yield chunk
            elif not buffer.ready:
                await backlog.changed.wait()
            del chunk
