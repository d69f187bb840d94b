"""The stages that take the place of the usual ones in a service."""

import dataclasses
from collections import Counter

from asyncpipe.calls.node import Calling
from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.node import Node
from asyncpipe.serving.backlog import Backlog
from asyncpipe.serving.batching import ServedBatch
from asyncpipe.serving.direct_map import DirectMap, is_direct
from asyncpipe.serving.flat_map import ServedFlatMap
from asyncpipe.serving.list_map import ListMap
from asyncpipe.serving.requests import Requests, ServedRequests
from asyncpipe.serving.skipping import Skipping
from asyncpipe.serving.unbatch import ServedUnbatch
from asyncpipe.serving.waiting import Waiting
from asyncpipe.stages.batch import Batch
from asyncpipe.stages.flat_map import FlatMap
from asyncpipe.stages.map import Map
from asyncpipe.stages.prefetch import Prefetch
from asyncpipe.stages.unbatch import Unbatch


def check_servable(root: Node) -> None:
    nodes = list(root.walk())
    if not isinstance(nodes[0], Requests):
        raise ArgumentError("serve() needs a pipeline that starts with asyncpipe.requests()")
    open_batches: list[Node] = []
    streaming: set[Node] = set()
    for node in nodes:
        if isinstance(node, FlatMap):
            if len(open_batches) > 1 or streaming.intersection(open_batches):
                raise ArgumentError(
                    "in a service, a batch can pass through one flat_map, and a batch of batches "
                    "through none: unbatch() before this one"
                )
            streaming.update(open_batches)
        elif not node.servable:
            raise ArgumentError(
                f"{node.describe()} cannot give each request its own result, so it cannot be "
                "served. A service can use map, filter, flat_map, fetch, batches with unbatch, "
                "and prefetch"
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


def has_streams(root: Node) -> bool:
    return any(isinstance(node, FlatMap | ServedFlatMap) for node in root.walk())


def for_service(node: Node) -> Node:
    if node.calls is not None:
        node.calls = dataclasses.replace(node.calls, served=True)
    node.declare(on_demand=False)
    if isinstance(node, Requests):
        return ServedRequests()
    if isinstance(node, Batch):
        return ServedBatch(node)
    if isinstance(node, FlatMap):
        return ServedFlatMap(node)
    if isinstance(node, Prefetch):
        return node.source  # Requests that waited here could no longer join a batch.
    if type(node) is Map and _gives_batches(node.source) and is_direct(node):
        return DirectMap(node)
    has_backlog = node.inputs and isinstance(node.source, ServedRequests | ServedFlatMap)
    if isinstance(node, Calling) and not (has_backlog or _gives_batches(node.source)):
        node.inputs = (Waiting(node.source),)
    if type(node) is Map and node.calls.batch_size:
        return ListMap(node)
    return ServedUnbatch(node.source) if isinstance(node, Unbatch) else node


def _gives_batches(node: Node) -> bool:
    kinds = Counter(map(type, node.walk()))
    return kinds[ServedBatch] > kinds[ServedUnbatch]


def connect(root: Node) -> None:
    """Give the stages between a batch and its unbatch the line of that batch."""
    open_batches: list[ServedBatch] = []
    flat_maps: list[ServedFlatMap] = []
    for node in root.walk():
        # A step of a batched stream is not skipped, since all its callers would lose an output.
        if flat_maps and not any(batch.line.streams for batch in open_batches):
            _skip_outputs(node)
        if isinstance(node, ServedBatch):
            open_batches.append(node)
            for flat_map in flat_maps:  # The outputs of one stream should be able to fill a batch.
                flat_map.most_ahead = max(flat_map.most_ahead, 2 * node.appetite)
        elif isinstance(node, ServedUnbatch):
            node.line, node.is_last = open_batches.pop().line, node is root
        elif isinstance(node, ServedFlatMap):
            flat_maps.append(node)
            if open_batches:
                node.line = open_batches[-1].line
                node.line.streams = True


def _skip_outputs(node: Node) -> None:
    if isinstance(node, ServedFlatMap) and node.on_error != "raise":
        node.on_error = Skipping(node.on_error, node.name)
    elif node.calls is not None and node.calls.on_error != "raise":
        on_error = Skipping(node.calls.on_error, node.name)
        node.calls = dataclasses.replace(node.calls, on_error=on_error)


def backlogs_of(root: Node, batch_sizes: Counter[int]) -> list[Backlog]:
    """Where requests wait, from the first stage on. The batches count into `batch_sizes`."""
    backlogs: list[Backlog] = []
    for node in root.walk():
        if isinstance(node, ServedRequests):
            backlogs.append(node.inbox)
        elif isinstance(node, Waiting):
            backlogs.append(node.backlog)
        elif isinstance(node, ServedFlatMap):
            backlogs.append(node.outputs)
        elif isinstance(node, ServedBatch):
            node.line.sizes = batch_sizes
            backlogs.append(node.line)
    return list(dict.fromkeys(backlogs))
