"""The hand-over: how arrays reach the device without overwriting any that a kernel still reads."""

import contextlib
import ctypes
import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from asyncpipe.core.errors import DeviceError, ElementError
from asyncpipe.cuda import idle, shared
from asyncpipe.cuda.consumer import Consumer
from asyncpipe.cuda.leaves import holds_numbers, is_numeric, is_tensor, map_arrays
from asyncpipe.cuda.pinned import Ring

Fill = Callable[[Any, Any], object]
_Work = list[tuple[Any, Any]]  # Each host array or `Pending`, with its place on the device.

_LEAST_GATHERED = 1 << 18


class Pending:
    """A leaf that is made on the device.

    `fill(out, stream)` queues the work, and returns whatever must live until that is done.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], fill: Fill) -> None:
        self.shape, self.dtype, self.fill = shape, dtype, fill

    @property
    def nbytes(self) -> int:
        """What it counts for in the memory budget."""
        return math.prod(self.shape) * self.dtype.itemsize


class Allocator:
    """For the stage just before the copy. Called, it makes a host array as `np.empty` does."""

    def __init__(self, consumer: Consumer, ring: Ring) -> None:
        self._consumer, self._ring = consumer, ring

    def __call__(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self._ring.empty(shape, dtype)

    def stack(self, arrays: list[Any], dtype: Any) -> Any:
        """Rows from worker processes are not stacked on the host at all, but by the copy."""
        dtype = np.dtype(dtype)
        # A lighter batch is collated on the loop, which must not wait for memory to be registered.
        if len(arrays) * arrays[0].nbytes >= _LEAST_GATHERED and (
            fill := _from_shared_memory(self._consumer, arrays, dtype)
        ):
            return Pending((len(arrays), *arrays[0].shape), dtype, fill)
        return self._ring.stack(arrays, dtype)


class Delivery:
    """`send` blocks, and may be called from several threads."""

    def __init__(self, consumer: Consumer, pinned_limit: int) -> None:
        self.consumer = consumer
        self._key = Ring, consumer.cupy, consumer.ordinal
        pin = partial(_pin, consumer)
        # Pinning is so slow that a short epoch would spend most of its time on it.
        self.ring: Ring = idle.take(self._key) or Ring(pin, pinned_limit)
        if self.ring.size > pinned_limit:
            self.ring.close()
            self.ring = Ring(pin, pinned_limit)
        self.ring.pin, self.ring.limit = pin, pinned_limit
        self.allocator = Allocator(consumer, self.ring)

    def send(self, element: Any) -> Any:
        """The element with its arrays on the device, complete, and so safe on any stream."""
        consumer, cuda = self.consumer, self.consumer.cupy.cuda
        work: _Work = []
        stream = consumer.side_stream("copy")
        with consumer.current():
            # CuPy gives a freed block straight back to the pool of the stream that allocated it,
            # so these may be blocks that the consumer dropped with kernels still queued on them...
            element = map_arrays(partial(self._place, work), element)
            if not work:
                return element
            # ...and nothing may be written before those kernels have run.
            released = consumer.stream.record(cuda.Event(disable_timing=True))
            # Staged only now, so that the copy does not also wait for steps queued meanwhile.
            fills = [(self._filler(source), out) for source, out in work]
            stream.wait_event(released)
            in_use = []
            try:
                with stream:
                    for fill, out in fills:
                        in_use.append(fill(out, stream))
            finally:
                # `set` keeps no reference to its source, which the ring would hand out again.
                stream.record(cuda.Event(block=True, disable_timing=True)).synchronize()
        return element

    def _place(self, work: _Work, leaf: Any) -> Any:
        cupy, torch = self.consumer.cupy, self.consumer.torch
        wants_tensors = self.consumer.framework == "torch"
        if isinstance(leaf, cupy.ndarray):
            self._check_here(leaf.device.id)
            return torch.from_dlpack(leaf) if wants_tensors else leaf
        if is_tensor(leaf):
            return self._place_tensor(work, leaf.detach(), wants_tensors)
        if not (is_numeric(leaf) or isinstance(leaf, Pending)):
            return leaf
        out = cupy.empty(leaf.shape, leaf.dtype.newbyteorder("="))
        if out.size:
            work.append((leaf, out))
        return torch.from_dlpack(out) if wants_tensors else out

    def _place_tensor(self, work: _Work, tensor: Any, as_tensor: bool) -> Any:
        if tensor.is_cuda:
            self._check_here(tensor.device.index)
            return tensor if as_tensor else self.consumer.cupy.from_dlpack(tensor)
        torch = self.consumer.torch
        if as_tensor and tensor.dtype == torch.bfloat16:  # NumPy has no such type.
            return self._place(work, tensor.view(torch.int16).numpy()).view(torch.bfloat16)
        try:
            host = tensor.numpy(force=True)
        except TypeError as error:
            raise ElementError(
                f"a tensor of {tensor.dtype} in layout {tensor.layout} cannot be copied as a "
                f"{self.consumer.framework} array: convert it in a map after the copy"
            ) from error
        return self._place(work, host)

    def _filler(self, source: Any) -> Fill:
        if isinstance(source, Pending):
            return source.fill
        fill = _from_shared_memory(self.consumer, [source], source.dtype)
        return fill or partial(_copy, self.ring.stage(source))

    def _check_here(self, ordinal: int) -> None:
        if ordinal != self.consumer.ordinal:
            raise DeviceError(
                f"an array is on cuda:{ordinal} already, and this stage delivers to "
                f"cuda:{self.consumer.ordinal}: give every stage the same device"
            )

    def close(self) -> None:
        self.ring.rest()
        idle.keep(self._key, self.ring)


def _from_shared_memory(consumer: Consumer, arrays: list[Any], dtype: np.dtype[Any]) -> Fill | None:
    if not (holds_numbers(dtype) and dtype.isnative and all(a.dtype == dtype for a in arrays)):
        return None
    pieces = shared.registered(consumer, arrays)
    return partial(_gather, consumer.cupy.cuda.runtime, pieces, arrays) if pieces else None


def _gather(
    runtime: Any, pieces: list[shared.Piece], arrays: list[Any], out: Any, stream: Any
) -> object:
    target = out.data.ptr
    for source, size in pieces:
        runtime.memcpyAsync(target, source, size, runtime.memcpyHostToDevice, stream.ptr)
        target += size
    return arrays  # Their workers write to the same memory again once they have been dropped.


def _copy(host: Any, out: Any, stream: Any) -> None:
    out.set(host, stream=stream)


def _pin(consumer: Consumer, size: int) -> Any:
    """Not from CuPy's pinned pool, which has no limit and never gives memory back."""
    runtime = consumer.cupy.cuda.runtime
    with consumer.current():
        address = runtime.hostAlloc(size, runtime.hostAllocPortable)
    memory = (ctypes.c_byte * size).from_address(address)
    weakref.finalize(memory, _unpin, runtime, consumer.ordinal, address).atexit = False
    return memory


def _unpin(runtime: Any, ordinal: int, address: int) -> None:
    with contextlib.suppress(RuntimeError):  # CUDA has failed, or this is a forked child.
        runtime.setDevice(ordinal)  # Or this thread would make a context on the first GPU.
        runtime.freeHost(address)
