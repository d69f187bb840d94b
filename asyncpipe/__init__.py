"""Fast, exactly resumable data loading on asyncio.

`AUTOTUNE`, as a concurrency or a buffer's size, lets the run find the value. `END`, as a row of a
batched stream in a service, ends that caller's stream.
"""

import importlib as _importlib
import typing as _typing

# Not late like the rest: its import fails if two threads begin it at once.
import numpy as _numpy  # noqa: F401

__version__ = "0.2.0"

# A name's module is imported when the name is first used, so a program, and each of its worker
# processes, loads only what it needs. Editors and type checkers read the imports below instead.
_NAMES_BY_MODULE = {
    "calls.attempts": "RateLimit",
    "calls.per_worker": "per_worker",
    "constructors": (
        "concatenate from_arrays from_iterable from_queue list_files merge mix range requests zip"
    ),
    "core.checks": "AUTOTUNE",
    "core.errors": (
        "ArgumentError ArgumentTypeError DeviceError Dropped ElementError FormatError "
        "MissingExtra Overloaded PipelineError StateError StorageError WorkerError"
    ),
    "formats.example": "parse_example",
    "formats.features": "Feature",
    "pipeline": "Pipeline",
    "readers.streams": "read_csv read_json read_jsonl read_lines read_tfrecord read_webdataset",
    "readers.tables": "read_arrays read_arrow read_parquet",
    "run": "Run",
    "service": "Service ServiceStats",
    "serving.streams": "END",
    "storage.config": "File Storage",
    "tuning.report": "StageStats Stats",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

if _typing.TYPE_CHECKING:
    from asyncpipe.calls.attempts import RateLimit
    from asyncpipe.calls.per_worker import per_worker
    from asyncpipe.constructors import (
        concatenate,
        from_arrays,
        from_iterable,
        from_queue,
        list_files,
        merge,
        mix,
        range,
        requests,
        zip,
    )
    from asyncpipe.core.checks import AUTOTUNE
    from asyncpipe.core.errors import (
        ArgumentError,
        ArgumentTypeError,
        DeviceError,
        Dropped,
        ElementError,
        FormatError,
        MissingExtra,
        Overloaded,
        PipelineError,
        StateError,
        StorageError,
        WorkerError,
    )
    from asyncpipe.formats.example import parse_example
    from asyncpipe.formats.features import Feature
    from asyncpipe.pipeline import Pipeline
    from asyncpipe.readers.streams import (
        read_csv,
        read_json,
        read_jsonl,
        read_lines,
        read_tfrecord,
        read_webdataset,
    )
    from asyncpipe.readers.tables import read_arrays, read_arrow, read_parquet
    from asyncpipe.run import Run
    from asyncpipe.service import Service, ServiceStats
    from asyncpipe.serving.streams import END
    from asyncpipe.storage.config import File, Storage
    from asyncpipe.tuning.report import StageStats, Stats

    __all__ = [
        "AUTOTUNE", "END", "ArgumentError", "ArgumentTypeError", "DeviceError", "Dropped",
        "ElementError", "Feature", "File", "FormatError", "MissingExtra", "Overloaded", "Pipeline",
        "PipelineError", "RateLimit", "Run", "Service", "ServiceStats", "StageStats", "StateError",
        "Stats", "Storage", "StorageError", "WorkerError", "concatenate", "from_arrays",
        "from_iterable", "from_queue", "list_files", "merge", "mix", "parse_example", "per_worker",
        "range", "read_arrays", "read_arrow", "read_csv", "read_json", "read_jsonl", "read_lines",
        "read_parquet", "read_tfrecord", "read_webdataset", "requests", "zip",
    ]  # fmt: skip
else:

    def __getattr__(name: str) -> object:
        if name == "__all__":  # Tools such as pdoc go on to look for these names in `__dict__`.
            for public in _MODULE_OF:
                __getattr__(public)
            return sorted(_MODULE_OF)
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _importlib.import_module(f"{__name__}.{_MODULE_OF[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULE_OF})
