"""`unbatch` in a service: each caller of a batch gets their own row."""

from typing import Any

from asyncpipe.calls.around import around_calls
from asyncpipe.core import faults
from asyncpipe.core.chunk import NO_STATE, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.memory import weigh
from asyncpipe.core.node import Node
from asyncpipe.core.threads import off_loop_if
from asyncpipe.elements.splitting import split
from asyncpipe.serving.isolation import (
    Ambiguous,
    ConstantCheck,
    TupleCheck,
    Unproven,
    check_rows,
    is_numbers,
    own_rows,
)
from asyncpipe.serving.line import Line
from asyncpipe.stages.batch import LIGHT_BYTES


class ServedUnbatch(Node):
    kind = "unbatch"
    line: Line
    is_last = False  # It answers the callers itself, which spares them two hops.

    async def run(self, context: Context, state: State) -> Stream:
        check_tuples, around = TupleCheck(), around_calls(context, self.traits.device)
        check_constants = ConstantCheck()
        self.line.unbatch = context.meter

        def rows_of(batch: Any) -> list[Any]:
            if is_numbers(batch):
                return own_rows(batch)
            check_rows(batch)
            with around():
                return split(batch, own_rows)

        async for chunk in context.open(self.source, None):
            for batch, ticket in zip(chunk.items, chunk.tickets or (), strict=True):
                try:
                    is_light = weigh(batch) < LIGHT_BYTES
                    rows = await off_loop_if(not is_light, rows_of, batch)
                    check_tuples(batch, len(ticket))
                    if len(rows) == len(ticket) and not is_numbers(batch):
                        check_constants(batch, len(ticket))
                    rows, tickets = ticket.deal(rows)
                except Exception as error:
                    # Halving would go on until some field happened to be as long as the batch.
                    singly, is_fault = type(error) is not Unproven, not isinstance(error, Ambiguous)
                    error_here = faults.locate(error, context, "at a batch")
                    ticket.fail(error_here, singly=singly, is_fault=is_fault)
                    del error_here
                    continue
                if self.is_last:
                    context.meter.elements += len(rows)
                    answer(rows, tickets)
                elif rows:
                    yield Chunk(rows, NO_STATE, tickets)
                del rows, tickets
            del chunk, batch, ticket


def answer(results: list[Any], tickets: list[Any]) -> None:
    for result, ticket in zip(results, tickets, strict=True):
        ticket.deliver(result)
