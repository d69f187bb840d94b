"""The stages that take the place of the usual ones in a service."""

import dataclasses
from typing import Any

from asyncpipe.calls.around import around_calls
from asyncpipe.core import faults
from asyncpipe.core.chunk import NO_STATE, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.node import Node, Passing
from asyncpipe.core.threads import off_loop
from asyncpipe.elements.splitting import split
from asyncpipe.serving.batching import ServedBatch
from asyncpipe.serving.isolation import TupleCheck, detached
from asyncpipe.serving.requests import Requests, ServedRequests
from asyncpipe.stages.batch import LIGHT_BYTES, Batch
from asyncpipe.stages.prefetch import Prefetch
from asyncpipe.stages.unbatch import Unbatch


def check_servable(root: Node) -> None:
    nodes = list(root.walk())
    if not isinstance(nodes[0], Requests):
        raise ArgumentError("serve() needs a pipeline that starts with asyncpipe.requests()")
    open_batches: list[Node] = []
    for node in nodes:
        if not node.servable:
            raise ArgumentError(
                f"{node.describe()} cannot give each request its own result, so it cannot be "
                "served. A service can use map, filter, fetch, batches with unbatch, and prefetch"
            )
        if isinstance(node, Batch):
            open_batches.append(node)
        elif isinstance(node, Unbatch):
            if not open_batches:
                raise ArgumentError("in a service, unbatch() needs a batch before it")
            open_batches.pop()
    if open_batches:
        raise ArgumentError(
            f"{open_batches[-1].kind}() needs an unbatch() after it, "
            "so that each caller gets their own result"
        )


def for_service(node: Node) -> Node:
    if node.calls is not None:
        node.calls = dataclasses.replace(node.calls, served=True)
    node.declare(on_demand=False)
    if isinstance(node, Requests):
        return ServedRequests()
    if isinstance(node, Batch):
        return ServedBatch(node)
    if isinstance(node, Prefetch):
        return node.source  # Requests that waited here could no longer join a batch.
    return ServedUnbatch(node.source) if isinstance(node, Unbatch) else node


def connect(root: Node) -> None:
    """Tell each batch of the calls between it and its unbatch."""
    open_batches: list[ServedBatch] = []
    for node in root.walk():
        if isinstance(node, ServedBatch):
            open_batches.append(node)
        elif isinstance(node, ServedUnbatch):
            open_batches.pop()
        elif node.calls is not None:
            for batch in open_batches:
                batch.line.later_calls.append(node.calls)
                if not isinstance(node, Passing):
                    batch.line.last_calls = node.calls


class ServedUnbatch(Node):
    kind = "unbatch"

    async def run(self, context: Context, state: State) -> Stream:
        check_tuples, around = TupleCheck(), around_calls(context, self.traits.device)

        def own_rows(rows: list[Any]) -> list[Any]:
            with around():
                return detached(rows)

        async for chunk in context.open(self.source, None):
            for batch, ticket in zip(chunk.items, chunk.tickets or (), strict=True):
                try:
                    rows = split(batch)
                    check_tuples(batch, len(ticket))
                    is_light = weigh_all(rows) < LIGHT_BYTES
                    rows = own_rows(rows) if is_light else await off_loop(own_rows, rows)
                    members = ticket.dissolve(len(rows))
                except Exception as error:
                    await faults.report(context, "raise", error, batch, "at a batch", ticket)
                else:
                    yield Chunk(rows, NO_STATE, members)
                    del rows
            del chunk, batch
