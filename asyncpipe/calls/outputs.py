"""From results to chunks: filtering, reporting failures, and moving the position."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, compress, pairwise
from operator import truth
from types import CoroutineType
from typing import Any, cast

import numpy as np

from asyncpipe.calls.around import Around, awaited_inside
from asyncpipe.calls.dispatch import Abandoned, Outcome
from asyncpipe.calls.function import Function
from asyncpipe.calls.fusion import Computed, Halted
from asyncpipe.calls.job import Failure, are_flags
from asyncpipe.calls.ledgers import Ledger, Runs
from asyncpipe.calls.options import Calls
from asyncpipe.calls.receipts import release
from asyncpipe.calls.tickets import Tickets
from asyncpipe.core import faults
from asyncpipe.core.chunk import Chunk
from asyncpipe.core.context import Context
from asyncpipe.core.scope import cancellable, is_our_cancel
from asyncpipe.core.spans import Span

Delivery = tuple[Chunk | None, BaseException | None]  # A chunk, and the error to raise after it.

_FEW = 256  # Below this, calling NumPy costs more than it saves.


class Outputs:
    def __init__(
        self, context: Context, function: Function, calls: Calls, ledger: Ledger, around: Around
    ) -> None:
        self._context, self._function, self._calls = context, function, calls
        self._ledger, self._around = ledger, around
        self._tickets = ledger if isinstance(ledger, Tickets) else None
        self._is_isolated = calls.isolates and not function.is_ours
        self._receipts: dict[int, Any] = {}  # By position, after a source with on_done.

    def admit(self, span: Span) -> None:
        if span.tickets and self._tickets is None:
            self._receipts.update(enumerate(span.tickets, span.start))

    def is_computed(self, span: Span) -> bool:
        assert self._function.fusion is not None
        return type(span.items) is Computed and span.items.last >= self._function.fusion[1]

    async def of_computed(self, span: Span) -> Delivery:
        """This stage's part of what the fused thread has done."""
        assert self._function.fusion is not None
        block, place = span.items, self._function.fusion[1]
        runs, error = self._ledger.admit(span), None
        kept: Sequence[int] = range(span.start, span.stop)
        items: list[Any] = block
        if block.has_halted:
            kept, items = [], []
            for position, item in enumerate(block, span.start):
                if type(item) is Halted and item.place == place:
                    if item.result is False:
                        continue
                    outputs, error = await self._settle(position, item)
                    if error is not None:
                        break
                    if not outputs:
                        continue
                    item = outputs[0]
                self._context.meter.failures_in_a_row = 0
                kept.append(position)
                items.append(item)
        else:
            self._context.meter.failures_in_a_row = 0
        after = self._ledger.deliver(runs, kept)
        return Chunk(block.after(place, items), after) if items else None, error

    async def _settle(
        self, position: int, halted: Halted
    ) -> tuple[list[Any], BaseException | None]:
        """The output, if any, of a fused call that failed or has yet to be awaited."""
        result = halted.result
        if type(result) is CoroutineType:
            try:
                result = await cancellable(awaited_inside(self._around, result))
                if not self._function.is_filter:
                    return [result], None
                return [halted.element] if result else [], None
            except BaseException as error:
                if is_our_cancel(error):
                    raise
                result = Failure(error)
        return [], await self._report(position, halted.element, result)

    async def of_outcomes(self, outcomes: list[Outcome]) -> Delivery:
        is_filter, error = self._function.is_filter, None
        runs: list[tuple[int, int]] = []
        places: list[Sequence[int]] = []
        items: list[Any] = []
        for start, inputs, results, failed, _ in outcomes:
            positions: Sequence[int] = range(start, start + len(results))
            runs.append((start, start + len(results)))
            if self._is_isolated:
                inputs = [call.argument for call in inputs]
            if _to_flags(results, failed) if is_filter else failed:
                good, error = await self._report_failures(start, inputs, results)
                positions = [start + index for index in good]
                inputs, results = [inputs[i] for i in good], [results[i] for i in good]
            else:
                self._context.meter.failures_in_a_row = 0
            if is_filter:
                positions, results = _chosen(positions, results), list(compress(inputs, results))
            places.append(positions)
            if items:
                items += results
            else:
                items = results
            if error is not None:
                break
        kept, tickets = places[0] if len(places) == 1 else _chained(places), None
        if self._tickets is not None:
            tickets = self._tickets.hand_on(kept, worked_on=not self._function.is_cheap)
        elif self._receipts:
            tickets = self._hand_receipts_on(runs, kept)
        after = self._ledger.deliver(runs, kept)
        return Chunk(items, after, tickets) if items else None, error

    def _hand_receipts_on(self, runs: Runs, kept: Sequence[int]) -> list[Any]:
        """The others in `runs` were filtered out or skipped."""
        tickets = [self._receipts.pop(position) for position in kept]
        for start, stop in runs:
            release([self._receipts.pop(position, None) for position in range(start, stop)])
        return tickets

    async def _report_failures(
        self, start: int, inputs: list[Any], results: list[Any]
    ) -> tuple[list[int], BaseException | None]:
        """The indices of the good results, up to the first error that must be raised."""
        good = []
        for index, result in enumerate(results):
            if type(result) is not Failure:
                good.append(index)
                self._context.meter.failures_in_a_row = 0
                continue
            element = inputs[index] if self._function.key is None else inputs[index][0]
            if (error := await self._report(start + index, element, result)) is not None:
                for discarded in range(start + index, start + len(results)):
                    self._receipts.pop(discarded, None)
                return good, error
        return good, None

    async def _report(self, position: int, element: Any, failure: Failure) -> BaseException | None:
        """The error to raise, unless the element is skipped or its ticket fails."""
        ticket = self._tickets.waiting.pop(position, None) if self._tickets else None
        if ticket is not None and type(failure.error) is Abandoned:
            ticket.fail(failure.error)
            return None
        if self._ledger.place:
            position = self._ledger.place(position)
        on_error, where = (
            "raise" if failure.fatal else self._calls.on_error,
            f"at element {position}",
        )
        try:
            await faults.report(self._context, on_error, failure.error, element, where, ticket)
        except BaseException as error:
            if is_our_cancel(error):
                raise
            return error
        return None


def _to_flags(results: list[Any], failed: bool) -> bool:
    """Turn a predicate's results into True, False and failures. Says if there may be failures."""
    if not failed:
        if are_flags(results):
            return False
        with suppress(Exception):  # The slow way below finds which result raised.
            results[:] = map(truth, results)
            return False
    results[:] = map(_flag, results)
    return True


def _flag(result: Any) -> Any:
    try:
        return result if type(result) is Failure else bool(result)
    except Exception as error:  # An array, say, which is neither true nor false.
        return Failure(error)


def _chosen(positions: Sequence[int], flags: list[Any]) -> Sequence[int]:
    if type(positions) is range and len(flags) > _FEW:
        chosen: Any = np.flatnonzero(np.frombuffer(bytearray(flags), np.uint8) > 0)
        return cast("Sequence[int]", chosen + positions.start)
    return list(compress(positions, flags))


def _chained(places: list[Sequence[int]]) -> Sequence[int]:
    """The positions as one sequence; still a range if they are consecutive."""
    if all(type(place) is range for place in places):
        first, last = places[0][0], places[-1][-1]
        if all(a[-1] + 1 == b[0] for a, b in pairwise(places)):
            return range(first, last + 1)
    if any(isinstance(place, np.ndarray) for place in places):
        return cast("Sequence[int]", np.concatenate(places, dtype=np.int64, casting="unsafe"))
    return list(chain.from_iterable(places))
