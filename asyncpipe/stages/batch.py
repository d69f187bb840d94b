"""Every kind of batch: a rule forms groups, and a stream of calls collates them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from asyncpipe.calls.around import around_calls
from asyncpipe.calls.function import Function
from asyncpipe.calls.job import is_async
from asyncpipe.calls.ledgers import hand_over_in_order
from asyncpipe.calls.node import keyed
from asyncpipe.calls.options import Calls
from asyncpipe.calls.runners import LightOrThreadRunner
from asyncpipe.calls.stream import call_each
from asyncpipe.core import checks, handover, machine
from asyncpipe.core.arrays import ArrayPool
from asyncpipe.core.blocks import Block, Columnar
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context, Input
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError
from asyncpipe.core.handover import Change, Debt
from asyncpipe.core.holding import Gathering, newest_states, starting_at
from asyncpipe.core.memory import weigh
from asyncpipe.core.node import ENDLESS, Node, describe
from asyncpipe.core.traits import Needs
from asyncpipe.core.tree import branches
from asyncpipe.elements import collating
from asyncpipe.elements.by_field import CollateByField
from asyncpipe.elements.collating import Allocate
from asyncpipe.elements.grouping import ByCost, ByKey, ByLength, BySize
from asyncpipe.elements.groups import Grouping, groups
from asyncpipe.elements.padding import Padding

Collate = Callable[[list[Any]], Any]

LIGHT_BYTES = 1 << 18  # Copying this much takes about as long as a hop to a thread.
_MOST_LIGHT_FIELDS = 16
_MOST_COPY_THREADS = 8


class Batch(Gathering):
    """`collate` is the user's function, a `Padding`, a `CollateByField`, or None for the default.

    With `key`, the rule sees `(key(element), element)` pairs.
    """

    calls: Calls
    in_place = False  # Set by the planner if the rows arrive side by side, in memory of their own.

    def __init__(
        self,
        kind: str,
        source: Node,
        grouping: Grouping,
        collate: Any,
        key: Callable[[Any], Any] | None = None,
        **settings: Any,
    ) -> None:
        self.kind = kind
        super().__init__(source, **settings)
        checks.flag("drop_remainder", grouping.drop_remainder)
        self.grouping, self.key, self.content = grouping, key, (collate, key)
        self.collate: Any = collate if collate is None else checks.function("collate", collate)
        self.size: int = settings.get("size", 0) if key is None else 0  # Of consecutive elements.
        self._takes_columns = collate is None or isinstance(collate, Padding)
        chosen = collate.chosen.values() if isinstance(collate, CollateByField) else None
        self.is_ours = self._takes_columns or (
            chosen is not None and all(f is list for f in chosen)
        )
        self.servable = not grouping.drop_remainder
        self.splits = bool(self.size) and grouping.timeout is None
        if key is not None or not (self.is_ours or collate is list):
            self.declare(makes_calls=True)
        if grouping.reorders:
            self.declare_replay()
        if grouping.timeout is not None:
            checks.number("timeout", grouping.timeout, zero=True)
            # Reading ahead would send a batch off before it had to go.
            self.declare(unordered="a batch has a timeout", on_demand=True)
        self.calls = Calls(
            concurrency=min(machine.cores(), _MOST_COPY_THREADS) if self.is_ours else 1
        )
        self.length, self.takes_back = self.measure(), grouping.reorders

    def measure(self) -> float | None:
        length, grouping = self.source.length, self.grouping
        if length == ENDLESS:
            return ENDLESS
        if not self.size or length is None or grouping.timeout is not None:
            return None
        return (length + (0 if grouping.drop_remainder else self.size - 1)) // self.size

    def run(self, context: Context, state: State) -> Stream:
        return self.collated(context, self._groups, state, self.collator(context))

    def elements(self, context: Context, state: State) -> Stream:
        if split := context.lineage.split:
            return split.in_groups(
                self.size,
                self.grouping.drop_remainder,
                lambda inner: context.descend(split=inner).open_ahead(self.source, state),
            )
        if self.key is None:
            return context.open_ahead(self.source, state)
        return keyed(context, state, self.source, self.key, served=self.calls.served)

    def _groups(self, context: Context, state: State) -> Stream:
        return groups(context, self.elements, state, self.grouping, is_last=self.needs.last)

    def allocator(self, context: Context) -> Allocate:
        if self.needs.allocator is not None:
            return self.needs.allocator(context)
        return context.run_scope.keep(self.calls.tuning, ArrayPool).empty

    def collator(self, context: Context) -> Collate:
        collate: Collate = self.collate
        if not self.is_ours:
            return partial(collate, np.empty) if isinstance(collate, CollateByField) else collate
        default = collating.collate_in_place if self.in_place else collating.collate
        return partial(self.collate or default, self.allocator(context))

    def collated(self, context: Context, source: Input, state: State, collate: Collate) -> Stream:
        is_ours, device = self.is_ours or self.collate is list, self.traits.device
        if self.key is not None:
            collate = partial(_without_keys, collate)
        runner = partial(LightOrThreadRunner, _is_light, around_calls(context, device))
        function = Function(
            collate, is_async(self.collate), is_ours=is_ours, is_cheap=is_ours,
            runner=runner if is_ours else None, device=device,
        )  # fmt: skip
        return call_each(context, source, state, function, self.calls)

    def needs_of_input(self, needs: Needs) -> Needs:
        if not self.size:
            return Needs(buffered=needs.buffered)
        ours, lazy = self._takes_columns, self.collate is None
        as_it_comes = Needs(columns=ours, unseen=ours, lazy=lazy, buffered=needs.buffered)
        if self.grouping.timeout is not None:
            return as_it_comes
        # The batch that is being filled is a buffer too.
        ahead = needs.most_ahead and (needs.most_ahead + 1) * self.size
        most = needs.most and needs.most * self.size
        stacks = self.collate is None and needs.allocator is None
        size = self.size if stacks else 0
        return as_it_comes._replace(most_ahead=ahead, most=most, batch_size=size)

    def describe(self, needs: Needs = Node.needs) -> str:
        """A run may resume with another size for its last batch stage."""
        is_free = needs.last and self.size
        settings = {k: v for k, v in self.settings.items() if not (k == "size" and is_free)}
        return describe(self.kind, settings)

    def hand_over(self, states: list[State], change: Change) -> State:
        def of_elements(states: list[State], debts: list[Debt]) -> State:
            def of_input(states: list[State]) -> State:
                return handover.convert_input(self, states, debts, change)

            return of_input(states) if self.key is None else hand_over_in_order(states, of_input)

        def of_groups(states: list[State]) -> State:
            if not self.grouping.reorders:
                return of_elements(states, [])
            return [starting_at(of_elements(newest_states(states), self.debts(states, change)))]

        return hand_over_in_order(states, of_groups)

    async def held(self, context: Context, state: State) -> list[Any]:
        grouping = self.grouping._replace(drop_remainder=False)
        buckets = groups(context, self.elements, state, grouping, is_last=False)
        return [pair[1] async for chunk in buckets for bucket in chunk.items for pair in bucket]


def collate_of(given: Any, padding: Padding | None = None) -> Any:
    """A `Batch`'s collate, from the user's `collate=` and the options of a stage that pads."""
    if given is None:
        return padding
    if callable(given) or branches(given) is None:
        if padding is not None and not padding.is_default:
            raise ArgumentError(
                "collate replaces the padding, so give one or the other, or give a collate for "
                "some keys only, as in collate={'text': list}"
            )
        return given
    by_field = CollateByField(given, padding)
    if any(map(is_async, by_field.chosen.values())):
        raise ArgumentTypeError("the collate of one key cannot be async: await in a map after it")
    return by_field


def by_size(
    kind: str,
    source: Node,
    size: int,
    drop: bool,
    collate: Any,
    timeout: float | None,
    key: Callable[[Any], Any] | None = None,
) -> Batch:
    if key is None:
        grouping = Grouping(partial(BySize, size), drop, timeout)
        return Batch(kind, source, grouping, collate, size=size, drop_remainder=drop)
    grouping = Grouping(partial(ByKey, size), drop, timeout, reorders=True)
    return Batch(kind, source, grouping, collate, key, size=size, drop_remainder=drop, keyed=True)


def by_length(
    source: Node,
    length_fn: Callable[[Any], int],
    boundaries: list[float],
    sizes: list[int],
    drop: bool,
    collate: Any,
    timeout: float | None,
) -> Batch:
    grouping = Grouping(partial(ByLength, boundaries, sizes), drop, timeout, reorders=True)
    settings = {"boundaries": boundaries, "batch_sizes": sizes, "drop_remainder": drop}
    return Batch("bucket_by_length", source, grouping, collate, length_fn, **settings)


def by_cost(
    source: Node,
    cost_fn: Callable[[Any], float],
    budget: float,
    given: Any,
    padding: Padding,
    timeout: float | None,
) -> Batch:
    collate = collate_of(given, padding)
    multiple = padding.common_multiple
    grouping = Grouping(partial(ByCost, budget, collate is not given, multiple), timeout=timeout)
    settings = {"budget": budget} | ({"multiple_of": multiple} if multiple > 1 else {})
    return Batch("batch_by_cost", source, grouping, collate, cost_fn, **settings)


def _is_light(group: Block) -> bool:
    if isinstance(group, Columnar):
        # A thread would have to win the GIL back after each of many small copies.
        most = LIGHT_BYTES * min(group.fields, _MOST_LIGHT_FIELDS)
        return not group.blocks_thread and group.nbytes < most
    return len(group) * weigh(group[0]) < LIGHT_BYTES


def _without_keys(collate: Collate, pairs: list[tuple[Any, Any]]) -> Any:
    return collate([element for _, element in pairs])
