"""The workloads, in the order in which they run."""

_NAMES = (
    "chain", "threads", "tasks", "gil", "big", "arrays", "jpeg", "files", "get", "tar", "indexed",
    "tfrecord", "tables", "lanes", "serve",
    "clicks", "textbatch", "tokens", "step", "epochs", "tiny", "everywhere", "queue",
)  # fmt: skip
MODULES = [f"{__name__}.{name}" for name in _NAMES]
