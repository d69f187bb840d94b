"""Finding this rank's state in the list of all, where the ranks differ only inside their lanes."""

from contextlib import aclosing

from asyncpipe.core.chunk import State
from asyncpipe.core.context import Context
from asyncpipe.core.errors import StateError
from asyncpipe.core.meter import Meter
from asyncpipe.core.node import Node
from asyncpipe.core.stopping import Stop
from asyncpipe.plan.checkpoints import Pass, several_fit


async def own_pass(context: Context, node: Node, passes: list[Pass]) -> Pass:
    """Tries each up to its first element, before which another rank's state is refused."""
    trial = context.replace(meter=Meter("trial", "trial"), stop=Stop())
    fitting, refusal = [], None
    for start in passes:
        context.shared.seeds = start.seeds
        try:
            async with aclosing(trial.open_ahead(node, start.position)) as stream:
                await anext(stream, None)
        except StateError as error:
            refusal = error
        else:
            fitting.append(start)
    if not fitting and refusal is not None:
        raise refusal
    if any(start != fitting[0] for start in fitting):
        raise several_fit()
    context.shared.seeds = fitting[0].seeds
    fitting[0].adopt_seeds()
    return fitting[0]


async def settle(node: Node, passes: list[Pass], context: Context) -> State:
    """Leaves only this rank's pass in the list, and gives its position."""
    passes[:] = [await own_pass(context, node, passes)]
    return passes[0].position
