"""What flows along a pipeline before it runs: traits downstream, and needs upstream."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Traits(NamedTuple):
    """What holds for a node because of it or anything upstream. A string gives the reason."""

    live: bool = False  # It has no second pass.
    may_be_live: bool = False  # What was taken might not come again, so stop() delivers it all.
    on_demand: bool = False  # No stage may read it before the next one asks.
    makes_calls: bool = False  # Its elements have cost calls of the user's functions.
    unordered: str = ""  # A second pass may give another order.
    lossy: str = ""  # A second pass may skip other errors.
    unseeded: str = ""
    varies: str = ""  # It changes with the epoch, and no repeat numbers its passes.
    reshuffled: bool = False  # Which elements come first changes with the epoch.
    repeats: bool = False
    in_blocks: bool = False  # It reads indexed files.
    has_gaps: bool = False  # Positions of an indexed source may turn out to be empty.
    needs_epoch: str = ""  # It must be run with iterate(epoch=...).
    ignores_epoch: str = ""  # It gives one order in every pass, unless those are numbered.
    unresumable: str = ""
    in_worker: bool = False  # A prefetch has moved stages to a worker process.
    shards: tuple[tuple[int, int], ...] = ()
    random_stages: int = 0
    device: Any = None  # The GPU that the elements are on.

    @classmethod
    def merged(cls, inputs: list[Traits]) -> Traits:
        if len(inputs) < 2:
            return inputs[0] if inputs else _NO_TRAITS
        first = [next(filter(None, values), values[0]) for values in zip(*inputs, strict=True)]
        return cls(*first)._replace(random_stages=max(each.random_stages for each in inputs))

    @property
    def disagreement(self) -> str:
        """Why two ranks could see different sequences here, with the way out."""
        if self.unseeded:
            return f"{self.unseeded} has no seed: give it the same seed= on every rank"
        reason = self.unordered or self.lossy
        return reason and f"{reason}: move shard() before it"


_NO_TRAITS = Traits()


class Needs(NamedTuple):
    """What the stages downstream ask of a node. The defaults are right for any of them."""

    held: bool = True  # An element may still be in use when the next one is made.
    most_ahead: int | None = None  # The size of the nearest buffer that the user has bounded.
    most: int | None = None  # No more elements than these will be used.
    buffered: bool = False  # The user has asked a later stage to read ahead.
    last: bool = False  # Nothing downstream depends on where a batch ends.
    batch_size: int = 0  # The next stage stacks this many elements at a time.
    columns: bool = False  # It takes any block. Otherwise it is given lists.
    unseen: bool = False  # No rows will be made, so even rows are worth turning into columns.
    scattered: bool = False  # The elements of a block will be moved one by one, as in a shuffle.
    late_rows: bool = False  # It holds elements for long, and takes a block that `awaits_rows`.
    lazy: bool = False  # Elements may stay in their source's arrays until the default collate.
    # Given the context, what makes the arrays of a batch as np.empty does.
    allocator: Callable[[Any], Callable[..., Any]] | None = None
    consumer: Any = None  # The next stage, without its inputs, if that `takes_back` elements.

    def passed_on(self) -> Needs:
        """For the input of a stage that hands each element on before it asks for another."""
        return Needs(self.held, self.most_ahead, buffered=self.buffered)

    def moved(self) -> Needs:
        """The same, if that stage never looks at an element."""
        return self.merged()._replace(lazy=self.lazy)

    def merged(self) -> Needs:
        """The same, if it puts the elements of several sources in one stream."""
        needs = self.passed_on()
        return needs._replace(columns=self.columns, unseen=self.unseen, scattered=self.scattered)


CONSUMER_NEEDS = Needs(held=False, last=True)
