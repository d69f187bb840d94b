"""Fast, exactly resumable data loading on asyncio.

`AUTOTUNE`, as a concurrency or a buffer's size, lets the run find the value. `END`, as a row of a
batched stream in a service, ends that caller's stream.
"""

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

__version__ = "0.1.0"

__all__ = [
    "AUTOTUNE", "END", "ArgumentError", "ArgumentTypeError", "DeviceError", "Dropped",
    "ElementError", "Feature", "File", "FormatError", "MissingExtra", "Overloaded", "Pipeline",
    "PipelineError", "RateLimit", "Run", "Service", "ServiceStats", "StageStats", "StateError",
    "Stats", "Storage", "StorageError", "WorkerError", "concatenate", "from_arrays",
    "from_iterable", "from_queue", "list_files", "merge", "mix", "parse_example", "per_worker",
    "range", "read_arrays", "read_arrow", "read_csv", "read_json", "read_jsonl", "read_lines",
    "read_parquet", "read_tfrecord", "read_webdataset", "requests", "zip",
]  # fmt: skip
