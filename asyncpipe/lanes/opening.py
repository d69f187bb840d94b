"""A lane is what a function made of one element. This is the one way to open it."""

import zlib
from collections.abc import AsyncIterable, Iterable
from contextlib import aclosing, suppress
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.calls.iterables import count_elements, read_iterable, traits_of
from asyncpipe.calls.iterators import too_short
from asyncpipe.core.chunk import After, Chunk, State, Stream, counted, refused
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError, ElementError, StateError
from asyncpipe.core.meter import LANE
from asyncpipe.core.node import MOST_DEPTH, Node, Plan, describe
from asyncpipe.core.randomness import Seed, derive
from asyncpipe.core.ranks import check_agreement
from asyncpipe.core.stopping import Stop
from asyncpipe.core.threads import raisable
from asyncpipe.core.traits import Needs, Traits
from asyncpipe.core.tree import table_problem
from asyncpipe.lanes.failures import Failed

_LONGEST_AT_ONCE = 1 << 16


class _PipelineState(NamedTuple):
    """Of a lane that is a Pipeline. That of an iterable is how many elements it has given."""

    stages: int  # A hash of them.
    upstream: State


def declare_lanes(node: Node) -> None:
    """Its lanes may have random stages, so it lends them a seed, and counts epochs once one has."""
    node.seed = Seed(None, counts=False)
    node.declare_replay()


def lanes_context(context: Context, node: Node) -> Context:
    """For all the lanes of a stage."""
    assert node.seed is not None
    if len(context.lineage.path) > MOST_DEPTH:
        raise ArgumentError(f"lanes can be nested at most {MOST_DEPTH} deep")
    return context.descend(lane_seed=derive(context.seed(node.seed)))


def lane_stop(context: Context) -> Stop:
    """What came from an input that may be live is worked through, so stop() spares its lane."""
    return Stop() if context.status.input_may_be_live else context.stop


def lane_context(lanes: Context, node: Node, position: int) -> Context:
    step = ("lane", node.traits.random_stages, node.traits.shards, position)
    context = lanes.descend(path=(*lanes.lineage.path, step))
    context.stop = lane_stop(lanes)
    return context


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


async def open_lane(context: Context, result: Any, state: State, needs: Needs) -> Stream:
    if is_in_memory(result):
        if (chunk := rest_of(result, state)) is not None:
            yield chunk
        return
    if type(result) is Failed:
        raise raisable(result.error)
    if isinstance(result, Plan):
        node, stages = result._node, _hash_of(result._node.signature())
        if state is not None and (isinstance(state, int) or state[0] != stages):
            raise _other_lane()
        state = state and _PipelineState(*state).upstream
    elif isinstance(result, Iterable | AsyncIterable):
        node, stages, state = _IterableLane(result, context.meter.name), None, count_in(state)
    else:
        raise not_a_lane(result)
    refusal = admit(context, node.traits)
    stream = context.open_ahead(context.shared.plan(node, needs), state, LANE, lane=True)
    async with aclosing(stream):
        async for items, after, _ in stream:
            if stages is not None:
                after = partial(_state, stages, after)
            yield Chunk(items, refusal or after)
            del items


def _state(stages: int, after: After, index: int) -> State:
    return _PipelineState(stages, after(index))


def admit(context: Context, lane: Traits) -> After | None:
    """Apply the rules that could not be checked before the lane existed.

    If it has no state that resumes exactly, gives the position that says so.
    """
    if lane.device is not None:
        raise ArgumentError("a lane cannot use the GPU: move that stage after the one with lanes")
    check_agreement(lane, context.lineage)
    context.status.learn(lane)
    return partial(refused, f"in a lane, {lane.unresumable}") if lane.unresumable else None


class _IterableLane(Node):
    kind = "from_iterable"

    def __init__(self, iterable: Any, stage: str) -> None:
        super().__init__()
        self._iterable, self.traits, self.name = iterable, traits_of(iterable), f"lane of {stage}"

    def run(self, context: Context, state: State) -> Stream:
        lists = read_iterable(context, self, self._iterable, state)
        return count_elements(context, lists, state, live=False)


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


def can_read_whole(result: Any) -> bool:
    return isinstance(result, Plan) and result._node.whole_reader() is not None


def read_if_small(result: Any, context: Context) -> Any:
    """On a thread: a `Whole`, or else the result as it is.

    A lane that fails here fails again when it is due, and is then reported as any other.
    """
    if isinstance(result, Plan) and (read := result._node.whole_reader()):
        node, began = result._node, perf_counter()
        with suppress(Exception):
            if not admit(context, node.traits) and (chunk := read(context)):
                items, after, _ = chunk
                chunk = Chunk(items, partial(_source_state, node.kind, node.settings, after))
                return Whole(node.name, node.kind, chunk, perf_counter() - began)
    return result


def _source_state(kind: str, settings: dict[str, Any], after: After, index: int) -> State:
    """Of a lane that is one source. Describing it takes too long to be done for each."""
    return _state(_hash_of([describe(kind, settings)]), after, index)


def _hash_of(stages: list[str]) -> int:
    return zlib.crc32("".join(stages).encode())
