"""What the stages downstream have decided for one that they open."""

from typing import Any, NamedTuple

from asyncpipe.core.split import Split


class Lineage(NamedTuple):
    """It travels with a lane to a process."""

    epoch: int = 0
    numbered: bool = False  # The epoch was given, so all ranks have the same.
    again: bool = False  # An earlier pass that was not numbered either has been used.
    path: tuple[Any, ...] = ()  # The rounds of repeats, and the lanes, that lead here.
    lane_seed: int = 0  # Stands in for the seeds that the stages of a lane were not given.
    rounds: float = 0  # How often the repeats downstream will open this; 0 without one.
    before_shard: bool = False
    replayed: bool = False  # A stage downstream resumes by reading this one's output again.
    version: int = 2  # The checkpoint format in whose terms this pass began to count positions.
    dealt: int = 0  # In version 1, the elements that an earlier set of ranks had consumed.
    split: Split | None = None  # This worker makes only its own part of the output.
    ranks: int = 1  # A shard will deal this order out, so a block shuffle makes so many streams.
    sliced: bool = False  # On the way there, take or skip keeps only a part of it.
