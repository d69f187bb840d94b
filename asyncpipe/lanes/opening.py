"""A lane: what the function of `flat_map` or `interleave` made of one element."""

import zlib
from collections.abc import AsyncIterable, Iterable
from contextlib import aclosing, suppress
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.calls.iterating import too_short
from asyncpipe.core.chunk import Chunk, State, Stream, counted, join, refused, tagged
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError, ElementError, StateError
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.meter import LANE
from asyncpipe.core.node import Node, Plan
from asyncpipe.core.randomness import Seed, derive
from asyncpipe.core.scope import Stop
from asyncpipe.core.tree import table_problem
from asyncpipe.sources.iterables import FromIterable
from asyncpipe.stages.sharding import needs_epoch, refuse_disagreement

_LONGEST_AT_ONCE = 1 << 16
_BYTES_IN_ONE_GO = 2 << 20
_SECONDS_IN_ONE_GO = 0.02


class Laned(Node):
    """A stage with lanes. They may hold random stages, so it counts epochs and lends a seed."""

    replays = flushes = True

    def __init__(self, source: Node, **settings: Any) -> None:
        super().__init__(source, **settings)
        self.dice = Seed(None)

    def lanes_context(self, context: Context) -> Context:
        """A message taken from a live source is worked through, so stop() spares its lane."""
        assert self.dice is not None
        context = context.descend(lane_seed=derive(context.seed(self.dice)))
        return context.replace(stop=Stop()) if self.traits.live else context

    def lane_context(self, lanes: Context, position: int) -> Context:
        step = ("lane", self.traits.random_stages, self.traits.shards, position)
        return lanes.descend(path=(*lanes.lineage.path, step))


def is_in_memory(result: Any) -> bool:
    kind = type(result)
    if kind is range or (kind is np.ndarray and result.ndim):
        return len(result[: _LONGEST_AT_ONCE + 1]) <= _LONGEST_AT_ONCE
    return kind is list or kind is tuple


def rest_of(result: Any, state: State) -> Chunk | None:
    """What remains of a lane that `is_in_memory`."""
    skip = count_in(state)
    if skip > len(result):
        raise too_short(skip)
    return Chunk(list(result[skip:]), partial(counted, skip)) if skip < len(result) else None


def count_in(state: State) -> int:
    """The state of a lane over an iterable is how many elements it has given."""
    if state is not None and not isinstance(state, int):
        raise _other_lane()
    return state or 0


def _other_lane() -> StateError:
    return StateError(
        "cannot resume: a lane has other stages, arguments or files than when the state was saved. "
        "Restore them, or start the epoch again with iterate(epoch=state['epoch'])"
    )


def not_a_lane(result: Any) -> ElementError:
    return ElementError(
        table_problem(result)
        or "the function must return a Pipeline, an iterable or an async iterable, not "
        f"{type(result).__name__}. For one result an element, use map"
    )


class Lane(Node):
    """State: a count, or for a Pipeline `[a hash of its stages, its state]`."""

    kind = "lane"
    inner = True

    def __init__(self, result: Any) -> None:
        super().__init__()
        self._result = result

    async def run(self, context: Context, state: State) -> Stream:
        result = self._result
        if is_in_memory(result):
            if (chunk := rest_of(result, state)) is not None:
                yield chunk
            return
        if isinstance(result, Plan):
            node = result._node
            problem, stages = _check(node, context), _hash_of_stages(node)
            if state is not None and (isinstance(state, int) or state[0] != stages):
                raise _other_lane()
            stream = context.open(node, state and state[1], LANE, lane=True)
        elif isinstance(result, Iterable | AsyncIterable):
            node = FromIterable(result, read_ahead=True)
            node.name = f"lane of {context.meter.name}"
            problem, stages = node.traits.unresumable, None
            stream = context.open(node, count_in(state), LANE, lane=True)
        else:
            raise not_a_lane(result)
        async with aclosing(stream):
            async for items, after, _ in stream:
                if problem:
                    after = partial(refused, f"in a lane, {problem}")
                elif stages is not None:
                    after = partial(tagged, stages, after)
                yield Chunk(items, after)
                del items


class Whole(NamedTuple):
    """A small lane that was read in one go, which spares it a task and a buffer."""

    name: str
    kind: str
    chunk: Chunk
    seconds: float

    def opened(self, context: Context) -> Chunk:
        meter = context.meter.child(LANE, self.name, self.kind)
        meter.elements += len(self.chunk.items)
        meter.pull_clock += self.seconds
        meter.failures_in_a_row = 0
        return self.chunk


def may_be_small(result: Any) -> bool:
    return isinstance(result, Plan) and result._node.may_be_small


def read_if_small(result: Any, context: Context) -> Any:
    """On a thread: a `Whole`, or else the result as it is.

    A lane that fails here fails again in its turn, and is then reported as any other.
    """
    if may_be_small(result):
        node, began = result._node, perf_counter()
        with suppress(Exception):
            if not _check(node, context) and (chunks := node.read_whole(context)):
                items, after, _ = join(chunks)
                chunk = Chunk(items, partial(tagged, _hash_of_stages(node), after))
                return Whole(node.name, node.kind, chunk, perf_counter() - began)
    return result


def read_small_lanes(results: list[Any], context: Context) -> list[Any]:
    """On a thread. If the disk is slow, the rest are left to be opened concurrently."""
    lanes, room = results.copy(), min(_BYTES_IN_ONE_GO, context.shared.budget.limit // 16)
    deadline = perf_counter() + _SECONDS_IN_ONE_GO
    for index, result in enumerate(results):
        lane = lanes[index] = read_if_small(result, context)
        room -= weigh_all(lane.chunk.items) if type(lane) is Whole else 0
        if room < 0 or perf_counter() > deadline:
            break
    return lanes


def _hash_of_stages(node: Node) -> int:
    return zlib.crc32("".join(node.signature()).encode())


def _check(node: Node, context: Context) -> str:
    """Apply the rules that could not be checked before the lane existed; why it has no state."""
    traits, lineage = node.traits, context.lineage
    context.meter.lossy |= bool(traits.lossy)
    if traits.device is not None:
        raise ArgumentError("a lane cannot use the GPU: move that stage after the one with lanes")
    if lineage.before_shard:
        refuse_disagreement(node)
    varying = traits.needs_epoch or (traits.varies if lineage.before_shard else "")
    if varying and not (lineage.numbered or lineage.rounds):
        raise needs_epoch(varying)
    return traits.unresumable or (traits.unordered if lineage.replayed else "")
