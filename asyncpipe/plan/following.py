"""Follows the messages of a source with `on_done` through the stages, and to the consumer.

The stages of a service hand tickets on, so they do the same with receipts. Any other is run inside
an adapter, which taps its input and works out what each of its outputs came of. A stage that no
adapter is right for is refused.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import aclosing
from functools import partial
from typing import Any

from asyncpipe.calls.node import Calling
from asyncpipe.calls.receipts import Acknowledgements, Receipt, release
from asyncpipe.core.chunk import NO_STATE, Chunk, State, Stream
from asyncpipe.core.context import Context, Input, Shared
from asyncpipe.core.errors import ArgumentError, PipelineError, StateError
from asyncpipe.core.node import Node
from asyncpipe.core.stopping import Stopped
from asyncpipe.sources.on_done import OnDone

Adapter = Callable[[Input, Context], Stream]

_MARK = "on_done at"
_HAND_TICKETS_ON = ("enumerate", "prefetch", "progress", "write")


def is_followed(root: Node) -> bool:
    return any(isinstance(node, OnDone) for node in root.walk())


def follow(root: Node) -> Node:
    """`root` is a planned copy, which this changes."""
    acknowledgements = Acknowledgements()
    consumed = _Adapted(_followed(root, acknowledgements), partial(_consumed, acknowledgements))
    consumed.bounded = True  # So it is pulled only when the consumer asks.
    return consumed


def _followed(node: Node, acknowledgements: Acknowledgements) -> Node:
    if not is_followed(node):
        return node
    node.inputs = tuple([_followed(source, acknowledgements) for source in node.inputs])
    # Neither fused stages nor columns have a place for tickets.
    node.fusion, node.needs = None, node.needs._replace(columns=False, unseen=False, lazy=False)
    if isinstance(node, OnDone):
        node.acknowledgements = acknowledgements
        return node
    if adapter := _adapter_for(node):
        return _Adapted(node, adapter)
    hands_tickets_on = node.calls is not None or node.kind in _HAND_TICKETS_ON
    drops_by_itself = node.traits.lossy != node.source.traits.lossy
    if hands_tickets_on and (isinstance(node, Calling) or not drops_by_itself):
        return node
    raise ArgumentError(
        f"on_done cannot tell when {node.name} has finished with a message. It can follow maps, "
        "filters, flat_map, batches, unbatch, window, pack, shuffle, take, skip, prefetch, merge, "
        "zip, concatenate, and mix without a cost. In place of interleave or apply, use map with "
        "concurrency= and then flat_map"
    )


def _adapter_for(node: Node) -> Adapter | None:
    if node.kind in ("take", "skip", "take_while"):
        return partial(_one_at_a_time, expands=False)
    if node.kind in ("flat_map", "unbatch"):
        return partial(_one_at_a_time, expands=True)
    if node.kind in ("window", "pack"):
        return partial(_by_state, drops_rest=bool(node.settings.get("drop_remainder")))
    looks_inside = any(map(callable, node.content))
    if node.kind in ("shuffle", "merge", "concatenate", "mix", "zip") and not looks_inside:
        return _in_boxes
    return None


class _Adapted(Node):
    """Stands for a stage under its own name, so that errors and reports do not change."""

    def __init__(self, stage: Node, adapter: Adapter) -> None:
        self.kind = stage.kind
        super().__init__(*stage.inputs)
        self.name, self.traits = stage.name, stage.traits
        self.needs, self.seed, self.buffers = stage.needs, stage.seed, stage.buffers
        self._stage, self._adapter = stage, adapter

    def bind(self, shared: Shared) -> None:
        self._stage.bind(shared)

    def run(self, context: Context, state: State) -> Stream:
        return self._adapter(self._stage.resume, context)


def _singly(chunk: Chunk) -> Iterator[tuple[Chunk, Any]]:
    """Each element, and its ticket."""
    if chunk.tickets is None:
        raise PipelineError("on_done has lost track of the messages in one of the stages")
    for item, ticket in zip(chunk.rows, chunk.tickets, strict=True):
        yield Chunk([item], NO_STATE), ticket


async def _consumed(acknowledgements: Acknowledgements, stage: Input, context: Context) -> Stream:
    """The consumer has finished with an element when it asks for the next."""
    acknowledgements.open(context)
    try:
        async with aclosing(stage(context, None)) as stream:
            async for chunk in stream:
                for element, ticket in _singly(chunk):
                    acknowledgements.check()
                    yield element
                    del element
                    release(ticket)
                del chunk
                acknowledgements.check()
    except Stopped:
        context.status.draining = True  # It is raised again once this has ended.
    await acknowledgements.catch_up(0)
    acknowledgements.check()


async def _one_at_a_time(stage: Input, context: Context, *, expands: bool) -> Stream:
    """For a stage that has given all that comes of one input by the time it asks for the next."""
    current: Any = None

    async def tap(source: Stream) -> Stream:
        nonlocal current
        async with aclosing(source):
            async for chunk in source:
                for element, ticket in _singly(chunk):
                    current = Receipt(ticket) if expands else ticket
                    yield element
                    release(current)

    context.status.on_demand = True  # So the stage reads nothing ahead.
    async with aclosing(stage(context.replace(tap=tap), None)) as stream:
        async for chunk in stream:
            rows, ticket = chunk.rows, current
            if expands:
                current.holders += len(rows)
            else:
                current = None
            yield Chunk(rows, NO_STATE, [ticket] * len(rows))
            del chunk, rows


class _Box:
    __slots__ = ("element", "ticket")

    def __init__(self, element: Any, ticket: Any) -> None:
        self.element, self.ticket = element, ticket


async def _in_boxes(stage: Input, context: Context) -> Stream:
    """For a stage that only moves elements, or puts them in tuples."""

    async def tap(source: Stream) -> Stream:
        async with aclosing(source):
            async for chunk in source:
                tickets = chunk.tickets or [None] * len(chunk.items)
                yield Chunk(list(map(_Box, chunk.rows, tickets)), NO_STATE)
                del chunk

    async with aclosing(stage(context.replace(tap=tap), None)) as stream:
        async for chunk in stream:
            elements, tickets = zip(*map(_unboxed, chunk.rows), strict=True)
            yield Chunk(list(elements), NO_STATE, list(tickets))
            del chunk, elements


def _unboxed(output: Any) -> tuple[Any, Any]:
    if type(output) is _Box:
        return output.element, output.ticket
    return tuple([box.element for box in output]), [box.ticket for box in output]


async def _by_state(stage: Input, context: Context, *, drops_rest: bool) -> Stream:
    """For a stage that holds a stretch of its input: its state says where a replay would start.

    The inputs before that place are finished with once all the outputs so far are.
    """
    held: deque[Any] = deque()
    passed, last = 0, Receipt([], holders=0)

    async def tap(source: Stream) -> Stream:
        async with aclosing(source):
            async for chunk in source:
                after = partial(_marked, passed + len(held))
                held.extend(chunk.tickets or ())
                yield Chunk(chunk.items, after)
                del chunk

    def following_last(count: int) -> Receipt:
        nonlocal passed, last
        receipt = Receipt([held.popleft() for _ in range(count)])
        if last.holders:
            receipt.holders += 1
            last.then.append(receipt)
        passed, last = passed + count, receipt
        return receipt

    async with aclosing(stage(context.replace(tap=tap), None)) as stream:
        async for chunk in stream:
            places = (_replayed_from(chunk, index) for index in range(len(chunk.items)))
            tickets = [following_last(max(0, place - passed)) for place in places]
            yield Chunk(chunk.rows, NO_STATE, tickets)
            del chunk
    if not drops_rest:
        release(following_last(len(held)))


def _marked(before: int, index: int) -> State:
    return [_MARK, before + index + 1]


def _replayed_from(chunk: Chunk, index: int) -> int:
    try:
        unseen, places = [chunk.after(index)], []
    except StateError:
        return 0
    while unseen:
        part = unseen.pop()
        if isinstance(part, list) and part[:1] == [_MARK]:
            places.append(part[1])
        elif isinstance(part, list | tuple | dict):
            unseen += part.values() if isinstance(part, dict) else part
    return min(places, default=0)
