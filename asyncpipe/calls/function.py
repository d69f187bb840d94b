"""What a stage tells the stream of calls about its function."""

from collections.abc import Callable
from typing import Any, NamedTuple

from asyncpipe.calls.per_worker import Replicas
from asyncpipe.calls.runners import Runner


class Function(NamedTuple):
    """What to call for each element, and what to make of its result."""

    fn: Callable[[Any], Any]
    is_async: bool = False
    is_filter: bool = False  # The element itself is given, if the result is true.
    key: int | None = None  # If set, `fn` receives `(element, key, position)`.
    is_ours: bool = False  # It gives new values, and uses no context variables.
    is_guarded: bool = True  # Unless it is ours or a filter, it may reuse what it gives.
    is_cheap: bool = False  # Making it again costs little, so stop() need not prevent it.
    held: bool = True  # A result may be in use when a later stage asks for the next.
    is_stage: bool = False  # The stage does nothing else, before or after.
    bare: bool = False  # The state is upstream's alone.
    runner: Callable[[], Runner] | None = None  # In place of the one that the options ask for.
    device: Any = None  # Where the elements are.
    ahead: Callable[[], int] | None = None  # Gives a new `buffer_size` after each delivery.
    batch_size: int = 0  # Of the next stage, if that can use results that lie side by side.
    replicas: Replicas | None = None  # Those that `fn` calls, if it is a `per_worker`.
    fusion: tuple[object, int] | None = None
