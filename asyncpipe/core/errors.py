"""The errors that asyncpipe raises itself. The user's own exceptions pass through unchanged."""

import importlib
from types import ModuleType


class PipelineError(Exception):
    """The base of every error that asyncpipe raises.

    An exception of your own function is not wrapped. It keeps its type, and gains a note with the
    stage and the element's position.

        try:
            rows = list(ap.read_csv("sales.csv"))
        except ap.PipelineError as error:
            print(error)
    """


class ArgumentError(PipelineError, ValueError):
    """An argument, or an arrangement of stages, that cannot work.

    Most are raised as the pipeline is built, and the rest when it runs.

        ap.range(9).batch(0)
    """


class ArgumentTypeError(PipelineError, TypeError):
    """An argument of the wrong type.

    `len` raises it too, for a pipeline that does not know its length.

        ap.range(9).batch("two")
    """


class ElementError(PipelineError, ValueError):
    """An element does not fit the stage that received it.

    It is raised while iterating. These two lists, for instance, cannot be stacked:

        list(ap.from_iterable([[1], [2, 3]]).batch(2))
    """


class StateError(PipelineError):
    """A run cannot be saved or resumed exactly, or `write` cannot go on in its folder.

    Reading a folder whose `write` has not finished raises it too. The message says why. This state,
    for instance, is from another seed:

        state = ap.range(9).shuffle(seed=0).iterate().state_dict()
        ap.range(9).shuffle(seed=1).iterate(state=state)
    """


class StorageError(PipelineError, OSError):
    """A file could not be listed, read or written, even after any retries.

    For a missing file it is also a `FileNotFoundError`, and for a forbidden one a
    `PermissionError`.

        list(ap.read_lines("missing.txt"))
    """


class FormatError(PipelineError, ValueError):
    """A file or record is damaged, or is not in the format that was asked for.

    The message names the file, the line or offset, and the cause. A reader's `on_error` can skip
    nearly all of them.

        list(ap.read_jsonl("sales.csv"))
    """


class WorkerError(PipelineError):
    """A worker process died, or something could not be sent to or from it.

    A lock, for instance, cannot be pickled:

        list(ap.from_iterable([threading.Lock()]).map(str, executor="process"))
    """


class DeviceError(PipelineError, RuntimeError):
    """The GPU that was asked for cannot be used.

    Without CuPy, the error is `MissingExtra`. `device="auto"` falls back on the CPU instead.

        list(batches.prefetch(device="cuda:99"))
    """


class Overloaded(PipelineError):
    """The service already holds `max_pending` requests, or a stream's reader fell too far behind.

    A full service raises it at once, so that the caller can try elsewhere.

        try:
            return await service(x)
        except ap.Overloaded:
            return Response(status_code=503)
    """


class Dropped(PipelineError):
    """A stage of the service dropped this request.

    This caller, for instance, is left out by the filter:

        async with ap.requests().filter(bool).serve() as service:
            await service(0)
    """


class MissingExtra(PipelineError, ImportError):
    """A feature needs a package that is not installed.

    The message names the extra that brings it. This line needs the `torch` extra:

        from asyncpipe.torch import Loader
    """


def require(module: str, extra: str) -> ModuleType:
    """Import a module that belongs to an extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"this needs {module}, which could not be imported ({error}). "
            f'In the asyncpipe checkout, run: pip install ".[{extra}]"'
        ) from error
