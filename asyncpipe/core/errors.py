"""The errors that asyncpipe raises itself. The user's own exceptions pass through unchanged."""

import importlib
from types import ModuleType


class PipelineError(Exception):
    """Base of every error that asyncpipe raises."""


class ArgumentError(PipelineError, ValueError):
    """An argument, or an arrangement of stages, that cannot work."""


class ArgumentTypeError(PipelineError, TypeError):
    """An argument of the wrong type."""


class ElementError(PipelineError, ValueError):
    """An element does not fit the stage that received it."""


class StateError(PipelineError):
    """A run cannot be saved or resumed exactly."""


class StorageError(PipelineError, OSError):
    """A file could not be listed or read."""


class FormatError(PipelineError, ValueError):
    """A file or record is damaged, or is not in the format that was asked for."""


class WorkerError(PipelineError):
    """A worker process died, or something could not be sent to or from it."""


class DeviceError(PipelineError, RuntimeError):
    """The GPU that was asked for cannot be used."""


class Overloaded(PipelineError):
    """The service already holds `max_pending` requests."""


class Dropped(PipelineError):
    """A stage of the service dropped this request."""


class MissingExtra(PipelineError, ImportError):
    """A feature needs a package that is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Import a module that belongs to an extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"this needs {module}, which could not be imported ({error}). "
            f'In the asyncpipe checkout, run: pip install ".[{extra}]"'
        ) from error
