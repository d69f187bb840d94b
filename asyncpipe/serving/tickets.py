"""What every ticket of a service has, and the ticket of a caller who awaits one result."""

import asyncio
import contextvars
import math
from time import perf_counter
from typing import Any, NamedTuple

from asyncpipe.calls.tickets import Skipped
from asyncpipe.core.errors import Dropped


class Terms(NamedTuple):
    """When a request came, and how urgent it is."""

    arrived: float
    priority: float = 0
    late_at: float = math.inf


class ServedTicket:
    """A `Ticket`, with what the service's own stages need to know."""

    __slots__ = (
        "arrived",
        "late_at",
        "priority",
        "started",
        "variables",
        "was_batched",
        "worked_on",
    )

    nbytes = 0  # So that weighing a call does not walk through its ticket to all the others.

    def __init__(self, terms: Terms, variables: contextvars.Context) -> None:
        self.arrived, self.priority, self.late_at = terms
        self.variables = variables
        self.started = 0.0
        self.worked_on = self.was_batched = False

    @property
    def late(self) -> bool:
        return perf_counter() > self.late_at

    @property
    def abandoned(self) -> bool:
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        raise NotImplementedError

    def deliver(self, result: Any) -> None:
        """The element has passed the last stage."""
        raise NotImplementedError


class Request(ServedTicket):
    __slots__ = ("reply",)

    def __init__(self, terms: Terms, reply: asyncio.Future[Any]) -> None:
        ServedTicket.__init__(self, terms, contextvars.copy_context())
        self.reply = reply

    @property
    def abandoned(self) -> bool:
        return self.reply.done()

    def fail(self, error: BaseException) -> None:
        if not self.reply.done():
            self.reply.set_exception(for_caller(error))

    def deliver(self, result: Any) -> None:
        if not self.reply.done():
            self.reply.set_result(result)


def for_caller(error: BaseException) -> BaseException:
    """A stream skips what is `Skipped`, and must not skip an error of a service that it calls."""
    return Dropped(*error.args) if type(error) is Skipped else error
