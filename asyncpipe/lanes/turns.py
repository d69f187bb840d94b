"""The outputs of workers that take turns, put back in their order. See `core/split.py`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.lanes.remote import Link


async def in_turns(links: Sequence[Link]) -> Stream:
    """Each chunk is all that has arrived, up to the first turn that has not."""
    workers, turn = len(links), 0
    while await links[turn % workers].wait():
        due = [links[(turn + offset) % workers] for offset in range(workers)]
        count = min(link.ready() * workers + offset for offset, link in enumerate(due))
        last = min((link.early_end for link in links if link.early_end is not None), default=None)
        if last is not None:
            count = min(count, last + 1 - turn)
        yield _take(due[:count], count)
        turn += count
        if last is not None and turn > last:
            await links[last % workers].wait()  # Raises what cut its batch short.
    for link in links:  # Their last reports are still to come.
        await link.wait()


def _take(due: Sequence[Link], count: int) -> Chunk:
    if len(due) == 1:
        return due[0].take(count)
    items: list[Any] = [None] * count
    afters = []
    for offset, link in enumerate(due):
        chunk = link.take(len(range(offset, count, len(due))))
        items[offset :: len(due)] = chunk.rows
        afters.append(chunk.after)
    return Chunk(items, partial(_state, afters))


def _state(afters: list[After], index: int) -> State:
    own, worker = divmod(index, len(afters))
    return afters[worker](own)
