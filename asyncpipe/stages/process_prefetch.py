"""`prefetch(executor="process")`: everything upstream runs in worker processes."""

import logging
from contextlib import aclosing
from functools import partial
from time import perf_counter

from asyncpipe.calls.processes.shipment import Shipper
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.node import Node, seeds_of
from asyncpipe.core.split import Split
from asyncpipe.core.traits import Needs
from asyncpipe.lanes.remote import MOST_ELEMENTS, Link, Work
from asyncpipe.lanes.remote_worker import MESSAGES_AHEAD, Shipped, shared_allocator
from asyncpipe.lanes.turns import in_turns
from asyncpipe.stages.movable import why_not_movable, why_not_split
from asyncpipe.stages.prefetch import Prefetch
from asyncpipe.tuning.controller import Tuning

# How long the consumer should take over one message. Each costs it a few hand-overs of the GIL,
# but it also has to work through several after stop().
_MESSAGE_SECONDS = 0.05
_MESSAGE_BYTES = 32 << 20
_REMEMBERED_SECONDS = 1.0

logger = logging.getLogger("asyncpipe")


class ProcessPrefetch(Prefetch):
    splits = False

    def __init__(self, source: Node, size: int | None, workers: int) -> None:
        if reason := why_not_movable(source):
            raise ArgumentError(f"prefetch(executor='process') cannot move {reason}")
        if workers > 1 and (reason := why_not_split(source)):
            raise ArgumentError(f"prefetch(concurrency={workers}) cannot split {reason}")
        super().__init__(source, size)
        self._workers, self._owner = workers, Tuning()
        self.declare(makes_calls=True, in_worker=True)

    async def run(self, context: Context, state: State) -> Stream:
        workers, meter = self._count_workers(context), context.meter
        meter.placement, meter.concurrency = "process", workers
        meter.may_split = not why_not_split(self.source)
        work, appetite = self._work(context, workers), context.learned(_Appetite)
        links = []
        for worker in range(workers):
            own = context.descend(split=Split(worker, workers) if workers > 1 else None)
            links.append(Link(own, work, state, self._wanted(appetite, workers)))
            context.scope.defer(links[-1].close)
        async with aclosing(in_turns(links)) as chunks:
            async for chunk in chunks:
                count, given_at = len(chunk.items), perf_counter()
                yield chunk
                del chunk
                appetite.used(count, perf_counter() - given_at)
                for link in links:
                    link.wanted = self._wanted(appetite, workers)

    def _count_workers(self, context: Context) -> int:
        if self._workers > 1 and context.lineage.replayed:
            for node in self.source.walk():
                if node.keeps_history and not node.indexed:
                    logger.warning(
                        "prefetch uses one worker and not %d, since a later stage reads its input "
                        "again to resume, and checks that against all that %s has passed",
                        self._workers, node.name,
                    )  # fmt: skip
                    return 1
        return self._workers

    def _work(self, context: Context, workers: int) -> Work:
        shipping = context.run_scope.keep(self, partial(_Shipping, self.source, self._owner))
        memory = context.shared.budget.limit // (2 * workers * context.lanes) + 1
        return Work(
            name=f"the pipeline up to {self.source.name}",
            shipper=shipping.shipper,
            shipped=shipping.shipped,
            memory_limit=memory,
            message_bytes=min(_MESSAGE_BYTES // workers, memory // 8),
            roomy=True,
            unresumable=self.traits.unresumable,
        )

    def _wanted(self, appetite: "_Appetite", workers: int) -> int:
        """How many elements to ask of each worker at a time."""
        wanted = min(appetite.elements_in(_MESSAGE_SECONDS), MOST_ELEMENTS)
        if self._size is not None:  # As many messages wait in the worker as on their way.
            wanted = min(wanted, self._size // (2 * MESSAGES_AHEAD))
        return max(1, wanted // workers)

    def needs_of_input(self, needs: Needs) -> Needs:
        return super().needs_of_input(needs)._replace(lazy=False, allocator=shared_allocator)


class _Shipping:
    """The stages as they go to the workers, pickled once for all rounds of a repeat."""

    def __init__(self, source: Node, owner: Tuning) -> None:
        seeds = tuple(seeds_of(source))
        self.shipped = Shipped(partial(_open, source), seeds)
        counters = {*seeds, *(node.passes for node in source.walk())}
        self.shipper = Shipper(owner, "the pipeline before prefetch", counters)

    def close(self) -> None:
        pass


def _open(source: Node, context: Context, state: State, _: None) -> Stream:
    """In the worker."""
    return context.open_ahead(source, state)


class _Appetite:
    """How quickly the stages downstream have used elements up, of late."""

    def __init__(self) -> None:
        self._elements = self._seconds = 0.0

    def used(self, count: int, seconds: float) -> None:
        self._elements += count
        self._seconds += seconds
        if self._seconds > _REMEMBERED_SECONDS:
            self._elements *= _REMEMBERED_SECONDS / self._seconds
            self._seconds = _REMEMBERED_SECONDS

    def elements_in(self, seconds: float) -> int:
        # The first ones only fill buffers, which says nothing, so it grows by steps.
        return int(self._elements * min(2.0, seconds / (self._seconds or seconds)))
