"""Fast, exactly resumable data loading on asyncio."""

from asyncpipe.calls.attempts import RateLimit
from asyncpipe.constructors import (
    concatenate,
    from_arrays,
    from_iterable,
    from_queue,
    list_files,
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
from asyncpipe.pipeline import Pipeline
from asyncpipe.readers import (
    Feature,
    parse_example,
    read_csv,
    read_jsonl,
    read_lines,
    read_parquet,
    read_tfrecord,
    read_webdataset,
)
from asyncpipe.run import Run
from asyncpipe.service import Service, ServiceStats
from asyncpipe.storage.config import File, Storage
from asyncpipe.tuning.report import StageStats, Stats

__version__ = "0.1.0"

__all__ = [
    "AUTOTUNE", "ArgumentError", "ArgumentTypeError", "DeviceError", "Dropped", "ElementError",
    "Feature", "File", "FormatError", "MissingExtra", "Overloaded", "Pipeline", "PipelineError",
    "RateLimit", "Run", "Service", "ServiceStats", "StageStats", "StateError", "Stats", "Storage",
    "StorageError", "WorkerError", "concatenate", "from_arrays", "from_iterable", "from_queue",
    "list_files", "mix", "parse_example", "range", "read_csv", "read_jsonl", "read_lines",
    "read_parquet", "read_tfrecord", "read_webdataset", "requests", "zip",
]  # fmt: skip
