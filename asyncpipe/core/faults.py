"""What a failed element means. A stage reports it here and never decides for itself."""

import contextvars
import inspect
import logging
import re
from collections.abc import Callable
from typing import Any, Literal

from asyncpipe.core.chunk import Ticket
from asyncpipe.core.context import Context
from asyncpipe.core.descriptors import is_out_of_descriptors
from asyncpipe.core.origins import origin_of
from asyncpipe.core.scope import cancellable, stepping
from asyncpipe.core.threads import off_loop, raisable

OnError = Literal["raise", "skip"] | Callable[[Exception, Any], Any]

MOST_SKIPS_IN_A_ROW = 1000
_OTHER_LOOP = re.compile("different (event )?loop|should be used inside a task")

logger = logging.getLogger("asyncpipe")


def locate(error: BaseException, context: Context, where: str) -> BaseException:
    """The error, ready to raise, with a note that names the stage and `where`."""
    error = raisable(error)
    note = f"asyncpipe: in stage {context.meter.name}, {where}"
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)
        if isinstance(error, RuntimeError) and _OTHER_LOOP.search(str(error)):
            error.add_note(
                "asyncpipe: `for` runs the stages on an event loop of their own. To use a client "
                "that was made on your loop, iterate with `async for`"
            )
    return error


async def report(
    context: Context,
    on_error: OnError,
    error: BaseException,
    element: Any,
    where: str,
    ticket: Ticket | None = None,
) -> None:
    """Returns if the stage should go on without the element, and raises otherwise.

    A stage that calls this sets `context.meter.failures_in_a_row` to 0 after a success.
    """
    if type(element) is dict and isinstance(key := element.get("__key__"), str):
        where += f", sample {key!r}"
    elif origin := origin_of(element):
        where += f", fetched from {origin}"
    error = locate(error, context, where)
    try:
        await _consult(context, on_error, error, element, where, ticket)
    except Exception as verdict:
        if ticket is None:
            raise
        error = verdict
    if ticket is not None:
        ticket.fail(error)


async def _consult(
    context: Context,
    on_error: OnError,
    error: BaseException,
    element: Any,
    where: str,
    ticket: Ticket | None,
) -> None:
    # Running out of descriptors says nothing about the element, which must not be lost to it.
    if on_error == "raise" or not isinstance(error, Exception) or is_out_of_descriptors(error):
        raise error
    meter = context.meter
    if callable(on_error):
        run = (ticket.variables.copy() if ticket else contextvars.copy_context()).run
        if inspect.isawaitable(handled := await off_loop(run, on_error, error, element)):
            await cancellable(stepping(run, handled))
    else:
        meter.failures_in_a_row += 1
        if meter.failures_in_a_row > MOST_SKIPS_IN_A_ROW and ticket is None:
            error.add_note(
                f"asyncpipe: on_error='skip' gave up after {MOST_SKIPS_IN_A_ROW} failures in a "
                "row; a function (error, element) as on_error has no such limit"
            )
            raise error
        count = meter.skipped + 1
        if count <= 10 or count.bit_count() == 1:
            logger.warning(
                "%s skipped an error %s (%d so far): %r", meter.name, where, count, error
            )
        if ticket is None:  # Nobody will see its frames, which may hold elements in a cycle.
            error.__traceback__ = None
    meter.skipped += 1
