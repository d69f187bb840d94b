"""The outputs of workers that take turns, put back in their order. See `core/split.py`."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.errors import WorkerError
from asyncpipe.lanes.remote import Link


async def in_turns(links: Sequence[Link]) -> Stream:
    """Each chunk is all that has arrived, up to the first turn that has not."""
    workers, turn = len(links), 0
    while await links[turn % workers].wait():
        due = [links[(turn + offset) % workers] for offset in range(workers)]
        count = min(link.ready() * workers + offset for offset, link in enumerate(due))
        last = min(link.split.last_turn if link.split else math.inf for link in links)
        count = int(min(count, last + 1 - turn))
        _check_sources(links)
        yield _take(due[:count], count)
        turn += count
        if turn > last:
            await links[(turn - 1) % workers].wait()  # Raises what cut its batch short.
    for link in links:  # Their last reports are still to come.
        await link.wait()
    _check_sources(links)


def _check_sources(links: Sequence[Link]) -> None:
    """A worker that replaces another has checked its source against the state."""
    seen = [link.split.tags for link in links if link.split and not link.was_replaced]
    longest = max(seen, key=len, default=[])
    if any(tags != longest[: len(tags)] for tags in seen):
        raise WorkerError(
            "the workers of prefetch found different files, so some would be lost or doubled. "
            "Leave the folder as it is while a pass begins, or give list_files a list of names"
        )


def _take(due: Sequence[Link], count: int) -> Chunk:
    if len(due) == 1:
        return due[0].take(count)
    chunks = [link.take(len(range(offset, count, len(due)))) for offset, link in enumerate(due)]
    items = blocks.merge([chunk.items for chunk in chunks], np.arange(count) % len(due))
    return Chunk(items, partial(_state, [chunk.after for chunk in chunks]))


def _state(afters: list[After], index: int) -> State:
    own, worker = divmod(index, len(afters))
    return afters[worker](own)
