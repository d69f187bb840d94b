"""`batch_size`: the dispatcher is given lists, and the rest of the stream still sees elements."""

import logging
from time import perf_counter
from typing import Any

from asyncpipe.calls.dispatch import Abandoned, Dispatcher, Outcome
from asyncpipe.calls.job import Failure, is_fatal
from asyncpipe.core.context import Context
from asyncpipe.core.scope import is_our_cancel
from asyncpipe.elements.batched import Miscounted

_LINGER_SECONDS = 0.005

logger = logging.getLogger("asyncpipe")


class Batches:
    """Lists end at multiples of `size`, so that neither timing nor a resume regroups elements.

    Only where the input may be live does a list leave early: when nothing else is being worked on.
    """

    def __init__(
        self, context: Context, dispatcher: Dispatcher, size: int, *, skips: bool, served: bool
    ) -> None:
        self._context, self._dispatcher, self._size = context, dispatcher, size
        self._skips, self._is_served = skips, served
        self._linger = 0 if served else _LINGER_SECONDS
        self._pending: list[Any] = []
        self._position = 0  # Of the first that is pending.
        self._pending_since = 0.0
        self._positions: dict[int, range] = {}  # Of each list's elements, by its number.
        self._lists = 0
        self._has_warned = False

    def submit(self, start: int, items: list[Any]) -> None:
        if start != self._position + len(self._pending):
            self.flush()
            self._position = start
        was_empty, taken = not self._pending, 0
        full = []
        while taken < len(items):
            missing = self._missing
            self._pending += items[taken : taken + missing]
            taken += missing
            if taken <= len(items):
                full.append(self._take_pending())
        if full:
            self._dispatcher.submit(self._lists - len(full), full)
        if self._pending and (was_empty or full):
            self._pending_since = perf_counter()
            self._dispatcher.supply.wake()

    @property
    def _missing(self) -> int:
        """How many more elements complete the pending list."""
        offset = 0 if self._context.status.may_be_live else self._position % self._size
        return self._size - (offset + len(self._pending)) % self._size

    def _take_pending(self) -> list[Any]:
        elements, self._pending = self._pending, []
        self._positions[self._lists] = range(self._position, self._position + len(elements))
        self._lists += 1
        self._position += len(elements)
        return elements

    def positions(self, number: int) -> range:
        """Of the elements of a list that has not been delivered."""
        return self._positions.get(number, range(0))

    def flush(self) -> None:
        if self._pending:
            self._dispatcher.submit(self._lists, [self._take_pending()])

    def flush_if_due(self) -> float | None:
        """Gives the seconds after which to ask again, if any."""
        may_leave = self._context.status.may_be_live and self._dispatcher.has_idle_worker
        if not (self._pending and may_leave):
            return None
        if (left := self._pending_since + self._linger - perf_counter()) > 0:
            return left
        self.flush()
        return None

    async def of_elements(self, outcomes: list[Outcome]) -> list[Outcome]:
        """An outcome for each list, up to the first failure that will be raised."""
        found = []
        for outcome in outcomes:
            pairs = zip(outcome.inputs, outcome.results, strict=True)
            for number, (inputs, results) in enumerate(pairs, outcome.start):
                if failed := type(results) is Failure:
                    results = await self._by_halves(inputs, results)
                start = self._positions.pop(number).start
                found.append(Outcome(start, inputs, results, failed, 0))
                if failed and self._ends_run(results[-1]):
                    return found
        return found

    def _ends_run(self, result: Any) -> bool:
        if self._is_served or type(result) is not Failure:
            return False
        return result.fatal or not self._skips

    async def _by_halves(self, inputs: list[Any], failure: Failure) -> list[Any]:
        """A result or a failure for each element of a list on which the function has failed."""
        if failure.fatal or is_fatal(failure.error) or isinstance(failure.error, Miscounted):
            return [Failure(failure.error, fatal=True)] * len(inputs)
        is_about_one = isinstance(failure.error, Exception) and type(failure.error) is not Abandoned
        if len(inputs) == 1 or not is_about_one:
            return [failure] * len(inputs)
        failure.error.__traceback__ = None  # It is never raised, and would hold the lists.
        results: list[Any] = []
        halves = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
        for half in halves:
            try:
                results += await self._dispatcher.call(half)
            except BaseException as error:
                if is_our_cancel(error):
                    raise
                results += await self._by_halves(half, Failure(error))
                if self._ends_run(results[-1]):
                    return results + results[-1:] * (len(inputs) - len(results))
        inputs[:] = halves[0] + halves[1]  # With copies in place of those that were edited.
        if not (self._has_warned or Failure in map(type, results)):
            self._has_warned = True
            logger.warning(
                "%s failed on a list of %d, but on neither half of it: %r",
                self._context.meter.name, len(inputs), failure.error,
            )  # fmt: skip
        return results
