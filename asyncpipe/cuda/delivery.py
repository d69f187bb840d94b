"""The hand-over: how arrays reach the device without overwriting any that a kernel still reads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from asyncpipe.core.errors import DeviceError, ElementError
from asyncpipe.cuda.consumer import Consumer
from asyncpipe.cuda.leaves import is_numeric, is_tensor, map_arrays
from asyncpipe.cuda.pinned import Ring

Fill = Callable[[Any, Any], object]
_Work = list[tuple[Any, Any]]  # Each host array or `Pending`, with its place on the device.


class Pending:
    """A leaf that is made on the device.

    `fill(out, stream)` queues the work, and returns whatever must live until that is done.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], fill: Fill) -> None:
        self.shape, self.dtype, self.fill = shape, dtype, fill


class Delivery:
    """`send` blocks, and may be called from several threads."""

    def __init__(self, consumer: Consumer, pinned_limit: int) -> None:
        self.consumer = consumer
        self.ring = Ring(partial(_pin, consumer), pinned_limit)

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
        return partial(_copy, self.ring.stage(source))

    def _check_here(self, ordinal: int) -> None:
        if ordinal != self.consumer.ordinal:
            raise DeviceError(
                f"an array is on cuda:{ordinal} already, and this stage delivers to "
                f"cuda:{self.consumer.ordinal}: give every stage the same device"
            )

    def close(self) -> None:
        self.ring.close()


def _copy(host: Any, out: Any, stream: Any) -> None:
    out.set(host, stream=stream)


def _pin(consumer: Consumer, size: int) -> Any:
    """Not from CuPy's pinned pool, which has no limit and never gives memory back."""
    cuda = consumer.cupy.cuda
    with consumer.current():
        return cuda.PinnedMemoryPointer(cuda.PinnedMemory(size, cuda.runtime.hostAllocPortable), 0)
