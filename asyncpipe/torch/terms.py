"""What a trainer expects of a pass, and the checks that all trainers share."""

import math
from typing import NamedTuple

from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.node import Node


class Terms(NamedTuple):
    """The defaults are those of a plain loop."""

    epoch: int | None = None  # The trainer's, if the Loader is not told in time.
    reads_ahead: bool = False  # The trainer holds one element that it has not trained on.
    ends_at_length: bool = False  # It asks for no more than `len(loader)` elements.
    marks_last: bool = False  # It must know that an element is the last when it gets it.
    fills_in: bool = False  # With uneven="keep", the ranks must still take equally many steps.
    needs_all: bool = False  # It validates, so no rank's elements may be left out.
    saves_unasked: bool = False  # So a position that cannot be resumed is refused only on loading.
    skips: int = 0  # It resumes by passing over so many elements.


def check_shard(node: Node, ranks: int, rank: int, spelling: str) -> None:
    """Trainers divide a DataLoader's samples among the ranks, so users expect that here too."""
    shards = node.traits.shards
    if ranks == 1 or shards == ((ranks, rank),):
        return
    if len(shards) > 1 and math.prod(count for count, _ in shards) == ranks:
        return
    has = " and ".join(f"shard{each}" for each in shards) or "no shard()"
    raise ArgumentError(
        f"this is rank {rank} of {ranks}, but its pipeline has {has}, so samples would be doubled "
        f"or lost. Build it with {spelling}. If the ranks' data is divided in another way, as by a "
        "DistributedSampler, pass Loader(..., sharded=True)"
    )


def require_stop(uneven: str | None, ranks: int) -> None:
    if ranks > 1 and uneven != "stop":
        raise ArgumentError(
            "to train on several ranks, pass Loader(..., uneven='stop'): otherwise a rank that "
            "runs out first leaves the others waiting for ever"
        )
