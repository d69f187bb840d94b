"""`flat_map` in a service: the lanes of all requests are open at once, each in a task."""

import asyncio
from contextlib import aclosing
from typing import Any

from asyncpipe.calls.dispatch import Abandoned
from asyncpipe.core import faults
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.memory import weigh
from asyncpipe.core.node import Node
from asyncpipe.core.pace import Pace
from asyncpipe.core.scope import Signal, end, is_our_cancel
from asyncpipe.serving.backlog import Backlog, has_left
from asyncpipe.serving.batch_tickets import BatchTicket
from asyncpipe.serving.batched_streams import BatchedStream
from asyncpipe.serving.lanes import LaneReader
from asyncpipe.serving.line import Line
from asyncpipe.serving.streams import END, Part
from asyncpipe.stages.flat_map import FlatMap

# A batch has the function to itself for this long, by how many were open before it. Taking turns
# sooner would make batches small and hold the state of many. Never taking turns would let long
# streams starve the callers behind them.
_SECONDS_ALONE = (1.0, 4.0, 16.0)


class ServedFlatMap(Node):
    kind = "flat_map"
    most_ahead = 16  # Outputs of one lane that its caller has not read.
    line: Line | None = None  # Of the batch that it follows.

    def __init__(self, node: FlatMap) -> None:
        super().__init__(node.source)
        self.name, self.fn, self.is_async = node.name, node.fn, node.is_async
        self.on_error: faults.OnError = node.on_error
        self.outputs = Backlog()

    async def run(self, context: Context, state: State) -> Stream:
        stage = _Stage(self, context)
        context.spawn(stage.open_lanes(context.open(self.source, None)))
        pace = Pace(context)
        while stage.crash is None:
            if (chunk := self.outputs.take_chunk(pace)) is None:
                await self.outputs.changed.wait()
            else:
                yield chunk
                del chunk
        raise stage.crash


class _Stage:
    """What the lanes of one run have in common."""

    def __init__(self, node: ServedFlatMap, context: Context) -> None:
        self.node, self.context = node, context
        self.reader = LaneReader(context, node.fn, node.is_async, node.traits.device)
        self.outputs = node.outputs
        self.crash: BaseException | None = None

    async def open_lanes(self, source: Stream) -> None:
        line = self.node.line
        try:
            async with aclosing(source):
                async for chunk in source:
                    for item, ticket in zip(chunk.items, chunk.tickets or (), strict=True):
                        if not has_left(ticket):
                            _Lane(self, item, ticket)
                        while line is not None and ticket.is_in_flight:
                            await line.changed.wait()
                    del chunk, item, ticket
        except BaseException as error:
            self.give_up(error)

    def give_up(self, error: BaseException) -> None:
        if is_our_cancel(error):
            raise error
        self.crash = self.crash or error
        self.outputs.changed.wake()


class _Lane:
    """Makes outputs while their reader has room, and is cancelled when that leaves."""

    def __init__(self, stage: _Stage, item: Any, ticket: Part | BatchTicket) -> None:
        self._stage, meter = stage, stage.context.meter
        self._changed = Signal()
        self._is_in_call = False
        self._timer: asyncio.TimerHandle | None = None
        self._owner: Part | BatchedStream
        if isinstance(ticket, Part):
            self._owner, ticket.on_change = ticket, self._on_change
        else:
            self._owner = BatchedStream(ticket, self._on_change)
            seconds = _SECONDS_ALONE[min(meter.lanes, len(_SECONDS_ALONE) - 1)]
            self._timer = asyncio.get_running_loop().call_later(seconds, ticket.give_way)
        meter.lanes += 1
        self._task = ticket.variables.copy().run(stage.context.spawn, self._run(item, ticket))
        self._task.add_done_callback(self._ended)

    def _on_change(self) -> None:
        self._changed.wake()
        if self._is_in_call and self._owner.abandoned:
            end(self._task, patient=False)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._stage.context.meter.lanes -= 1
        if self._timer is not None:
            self._timer.cancel()
        if isinstance(self._owner, Part):
            self._owner.on_change = None
        else:
            self._owner.fail(Abandoned())  # This does nothing to a batch that has its outcome.
        del self._task  # Its cancel has a traceback that leads back here.

    async def _run(self, item: Any, ticket: Part | BatchTicket) -> None:
        stage = self._stage
        try:
            try:
                await self._read(item, ticket)
            except BaseException as error:
                if is_our_cancel(error):
                    raise
                owner: Any = self._owner
                on_error = stage.node.on_error
                await faults.report(stage.context, on_error, error, item, "at a request", owner)
            else:
                self._owner.finish()
        except BaseException as error:
            stage.give_up(error)

    async def _read(self, item: Any, ticket: Part | BatchTicket) -> None:
        owner, outputs, most_ahead = self._owner, self._stage.outputs, self._stage.node.most_ahead
        async with aclosing(self._stage.reader.read(item, ticket)) as lane:
            while await self._has_room():
                self._is_in_call = True
                try:
                    step = await anext(lane, None)
                finally:
                    self._is_in_call = False
                if step is None or step.value is END or owner.abandoned:
                    return
                outputs.add(step.value, owner.branch(step.variables, most_ahead, weigh(step.value)))
                outputs.changed.wake()
                del step

    async def _has_room(self) -> bool:
        """Waits for room. False if nobody wants more."""
        while not (self._owner.abandoned or self._owner.has_room):
            await self._changed.wait()
        return not self._owner.abandoned
