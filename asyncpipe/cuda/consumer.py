"""Which GPU a stage targets, and the device and stream on which its consumer works."""

import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from asyncpipe.core import checks
from asyncpipe.core.errors import ArgumentError, DeviceError, MissingExtra, require

_PER_THREAD_STREAM = 2

_local = threading.local()
# Kept for good: nvImageCodec crashes if an image outlives its stream, and CuPy's pool keeps the
# blocks of a dead stream from all others.
_side_streams: dict[tuple[Any, int, str], Any] = {}


class Target(NamedTuple):
    ordinal: int | None  # None is the consumer's current device.
    framework: str


def choose(device: Any, framework: str) -> Target | None:
    """Check the arguments of a stage. None is the CPU."""
    if checks.choice("framework", framework, "cupy", "torch") == "torch":
        require("torch", "torch")
    name = "cpu" if device is None else str(device)  # A torch.device reads like ours.
    if not (match := re.fullmatch("cpu|auto|cuda(?::([0-9]+))?", name)):
        raise ArgumentError(
            f"device must be None, 'cpu', 'auto', 'cuda' or 'cuda:<number>', not {device!r}"
        )
    if name == "cpu" or (name == "auto" and not _has_gpu()):
        return None
    return Target(int(match[1]) if match[1] else None, framework)


def load(module: str) -> Any:
    try:
        return require(module, "cuda12")
    except MissingExtra as error:
        raise MissingExtra(
            f"{error}, or [cuda13] for CUDA 13. device='auto' falls back to the CPU"
        ) from error.__cause__


def _has_gpu() -> bool:
    try:
        return bool(load("cupy").cuda.is_available())
    except MissingExtra:
        return False


class Consumer:
    """Made on the consumer's thread, since CUDA keeps the device and the stream for each thread."""

    def __init__(self, target: Target) -> None:
        self.cupy = cupy = load("cupy")
        self.framework = target.framework
        self._thread = threading.current_thread()
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except RuntimeError as error:
            raise DeviceError(
                f"CuPy finds no GPU ({error}). device='auto' falls back to the CPU"
            ) from error
        if (target.ordinal or 0) >= count:
            raise DeviceError(f"there is no cuda:{target.ordinal or 0} among {count} visible GPUs")
        torch: Any = sys.modules.get("torch")
        self.torch: Any = torch if torch and torch.cuda.is_available() else None
        self._torch_stream = None
        if self.framework == "torch":
            self._follow_torch(target.ordinal)
        else:
            self._follow_cupy(target.ordinal)

    def _follow_torch(self, ordinal: int | None) -> None:
        if self.torch is None:
            raise DeviceError("framework='torch' on a GPU needs a build of PyTorch with CUDA")
        cuda = self.cupy.cuda
        self.ordinal: int = self.torch.cuda.current_device() if ordinal is None else ordinal
        self._torch_stream = theirs = self.torch.cuda.current_stream(self.ordinal)
        if not theirs.cuda_stream:
            self.stream = cuda.Stream.null
        elif hasattr(cuda.Stream, "from_external") and hasattr(theirs, "__cuda_stream__"):
            self.stream = cuda.Stream.from_external(theirs)
        else:
            self.stream = cuda.ExternalStream(theirs.cuda_stream, self.ordinal)

    def _follow_cupy(self, ordinal: int | None) -> None:
        self.ordinal = self.cupy.cuda.runtime.getDevice() if ordinal is None else ordinal
        self.stream = self.cupy.cuda.get_current_stream(self.ordinal)
        if self.stream.ptr == _PER_THREAD_STREAM:
            raise DeviceError(
                "the per-thread default stream cannot be reached from the thread that copies: "
                "iterate inside `with cupy.cuda.Stream():`"
            )
        if self.torch and self.stream.ptr:
            self._torch_stream = self.torch.cuda.ExternalStream(self.stream.ptr, self.ordinal)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the consumer's device and stream those of this thread, in CuPy and PyTorch."""
        cuda = self.cupy.cuda
        device, nested = cuda.runtime.getDevice(), getattr(_local, "switched", False)
        cuda.runtime.setDevice(self.ordinal)
        stream = cuda.get_current_stream()
        in_torch = self.torch.cuda.stream(self._torch_stream) if self.torch else nullcontext()
        _local.switched = True
        try:
            with self.stream, in_torch:
                yield
        finally:
            _local.switched = nested
            cuda.runtime.setDevice(self.ordinal)
            stream.use()  # Leaving a `with` forgets a stream that was chosen by use().
            # Putting an idle worker back on device 0 would give every rank a context on that GPU.
            if nested or threading.current_thread() is self._thread:
                cuda.runtime.setDevice(device)

    def side_stream(self, purpose: str) -> Any:
        key = self.cupy, self.ordinal, purpose
        if key not in _side_streams:
            with self.current():
                _side_streams.setdefault(key, self.cupy.cuda.Stream(non_blocking=True))
        return _side_streams[key]
