"""Objects to bytes and back, for another process: functions by value, arrays by shared memory."""

import mmap
import pickle
import sys
from collections.abc import Iterable
from functools import partial
from operator import getitem, is_not
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from asyncpipe.calls.processes import classes, maps
from asyncpipe.calls.processes.arena import Outbox, Row, Slot

# Stands in the pickle for each slot; the receiver supplies the real buffers.
_SLOT = pickle.PickleBuffer(bytearray(1))
_is_inline = partial(is_not, _SLOT)


class Untransferable(Exception):
    """Something could not be pickled, or not be rebuilt."""

    @classmethod
    def because(cls, error: BaseException) -> "Untransferable":
        return cls(f"{type(error).__name__}: {error}")


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Makes one pickle, in `pieces`: large bytes are among them as they are, without a copy.

    Without `share_maps`, memory maps are copied, for a receiver that cannot open their files.
    """

    is_kept = False  # Whether the pickle may be loaded long after it was made.

    def __init__(
        self,
        outbox: Outbox | None = None,
        *,
        reply: bool = False,
        whole: bool = True,
        share_maps: bool = True,
        file: Any = None,
    ) -> None:
        self._whole = whole  # Otherwise more rows of a slab will follow, so it cannot go yet.
        self.pieces: list[Any] = []
        self.slots: list[Slot] = []
        self._outbox = outbox
        self._reply = reply
        self._maps = maps.Sender(reply=reply, share=share_maps, is_kept=self.is_kept)
        super().__init__(file or SimpleNamespace(write=self.pieces.append), 5, _is_inline)

    def pack(self, value: Any) -> list[Any]:
        try:
            self.dump(value)
        except Exception as error:
            raise Untransferable.because(error) from error
        return [p.raw() if type(p) is pickle.PickleBuffer else p for p in self.pieces]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Row:
            if self._whole:
                return getitem, (value.slot, value.index)
            value, kind = value.slot.data[value.index], np.ndarray
        if kind is mmap.mmap:
            return self._maps.reduce_mmap(value)
        if issubclass(kind, np.ndarray) and (reduced := self._maps.reduce_array(value)):
            return reduced
        if kind is np.ndarray:
            if not (slot := self._outbox and self._outbox.store(value)):
                return (value if value.flags.writeable else value.copy()).__reduce_ex__(5)
            value, kind = slot, Slot
        if kind is Slot:
            self.slots.append(value)
            return np.ndarray, (value.data.shape, value.data.dtype, _SLOT)
        if kind.__name__ == "Tensor" and kind.__module__ == "torch":
            return _reduce_tensor(value)
        if issubclass(kind, type):
            reduce = classes.reduce_for_parent if self._reply else classes.reduce_for_worker
            return reduce(value, super().reducer_override)
        return super().reducer_override(value)


def _reduce_tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.requires_grad or vars(tensor):
        return NotImplemented
    try:
        plain = tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor
        return _rebuild_tensor, (plain.numpy(), tensor.dtype)
    except (TypeError, RuntimeError):  # On a GPU, sparse, or of a type that NumPy lacks.
        return NotImplemented


def _rebuild_tensor(array: Any, dtype: Any) -> Any:
    tensor = sys.modules["torch"].from_numpy(array)  # Unpickling `dtype` has imported it.
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def dumps(value: Any, *, reply: bool = False, share_maps: bool = True) -> bytes:
    return b"".join(Pickler(reply=reply, share_maps=share_maps).pack(value))


def loads(data: Any, buffers: Iterable[Any] = ()) -> Any:
    try:
        return pickle.loads(data, buffers=buffers)
    except Exception as error:
        raise Untransferable.because(error) from error
