"""`unbatch` in a service: each caller of a batch gets their own row."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncpipe.calls.around import around_calls
from asyncpipe.core import faults
from asyncpipe.core.chunk import NO_STATE, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.node import Node
from asyncpipe.core.threads import off_loop
from asyncpipe.elements.splitting import split
from asyncpipe.serving.isolation import Ambiguous, TupleCheck, check_rows, detached
from asyncpipe.serving.line import Line
from asyncpipe.stages.batch import LIGHT_BYTES


class ServedUnbatch(Node):
    kind = "unbatch"
    line: Line
    is_last = False  # It answers the callers itself, which spares them two hops.

    async def run(self, context: Context, state: State) -> Stream:
        check_tuples, around = TupleCheck(), around_calls(context, self.traits.device)
        self.line.unbatch = context.meter

        def own_rows(rows: list[Any]) -> list[Any]:
            with around():
                return detached(rows)

        async for chunk in context.open(self.source, None):
            for batch, ticket in zip(chunk.items, chunk.tickets or (), strict=True):
                try:
                    rows = await _rows_of(batch, len(ticket), check_tuples, own_rows)
                    rows, tickets = ticket.deal(rows)
                except Exception as error:
                    # Halving would go on until some field happened to be as long as the batch.
                    error_here = faults.locate(error, context, "at a batch")
                    ticket.fail(error_here, singly=True, is_fault=type(error) is not Ambiguous)
                    del error_here
                    continue
                if self.is_last:
                    context.meter.elements += len(rows)
                    answer(rows, tickets)
                elif rows:
                    yield Chunk(rows, NO_STATE, tickets)
                del rows, tickets
            del chunk, batch, ticket


async def _rows_of(
    batch: Any, callers: int, check_tuples: TupleCheck, own_rows: Callable[[list[Any]], list[Any]]
) -> list[Any]:
    is_numbers = type(batch) is np.ndarray and batch.ndim and batch.dtype.kind in "biufc"
    if is_numbers and batch.nbytes < LIGHT_BYTES:
        return list(batch) if batch.ndim == 1 else [row.copy() for row in batch]
    check_rows(batch)
    rows = split(batch)
    check_tuples(batch, callers)
    return own_rows(rows) if weigh_all(rows) < LIGHT_BYTES else await off_loop(own_rows, rows)


def answer(results: list[Any], tickets: list[Any]) -> None:
    for result, ticket in zip(results, tickets, strict=True):
        ticket.deliver(result)
