"""Calls in a service, where each element has a ticket in place of a position."""

import contextvars
from collections.abc import Callable, Sequence
from time import perf_counter
from types import CoroutineType
from typing import Any, NamedTuple

from asyncpipe.calls.ledgers import Runs
from asyncpipe.core.chunk import NO_STATE, After
from asyncpipe.core.context import Context, Input
from asyncpipe.core.errors import Dropped
from asyncpipe.core.scope import stepping
from asyncpipe.core.spans import Span, spans
from asyncpipe.core.split import Places


class Skipped(Dropped):
    """A stage has left the element out on purpose."""


class Tickets:
    """The ledger of a service's calls."""

    place: Places | None = None
    checked_at = 0
    full = False

    def __init__(self, context: Context, source: Input) -> None:
        self.spans = spans(source(context, None), 0, None)
        self.waiting: dict[int, Any] = {}  # By position.
        self._name = context.meter.name

    def admit(self, span: Span) -> Runs:
        self.waiting.update(enumerate(span.tickets or (), span.start))
        return [(span.start, span.stop)]

    def are_wanted(self, start: int, count: int) -> bool:
        tickets = map(self.waiting.get, range(start, start + count))
        return not any(ticket is not None and ticket.abandoned for ticket in tickets)

    def deliver(self, runs: Runs, kept: Sequence[int]) -> After:
        """Those that are neither handed on nor failed by now were dropped."""
        for start, stop in runs:
            for position in range(start, stop):
                if (ticket := self.waiting.pop(position, None)) is not None:
                    ticket.fail(Skipped(f"{self._name} dropped this request"))
        return NO_STATE

    def hand_on(self, kept: Sequence[int], *, worked_on: bool) -> list[Any]:
        tickets = [self.waiting.pop(position) for position in kept]
        for ticket in tickets if worked_on else ():
            ticket.worked_on = True
        return tickets


class Call(NamedTuple):
    """An argument, with the context variables of the request that it belongs to."""

    argument: Any
    ticket: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.argument,)  # Context variables cannot go to another process.


def call_isolated(fn: Callable[[Any], Any], call: Call) -> Any:
    """What the function sets is seen by this request's later stages, and by nobody else."""
    if call.ticket is None:
        variables = contextvars.copy_context()
    else:
        # A copy, because an attempt that timed out may still be running in the last one.
        variables = call.ticket.variables = call.ticket.variables.copy()
        call.ticket.started = call.ticket.started or perf_counter()
    result = variables.run(fn, call.argument)
    return _Isolated(variables, result).run() if type(result) is CoroutineType else result


class _Isolated:
    """Owns a coroutine, so that one which is never started is still closed."""

    def __init__(
        self, variables: contextvars.Context, call: "CoroutineType[Any, Any, Any]"
    ) -> None:
        self._variables, self._call = variables, call

    async def run(self) -> Any:
        return await stepping(self._variables.run, self._call)

    def __del__(self) -> None:
        self._call.close()
