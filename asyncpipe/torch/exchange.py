"""One small message from every rank to every rank, in the background."""

import struct
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

_HEADER = struct.Struct("=4q")  # The three numbers of a message, and the size of its text.
_FIRST_CAPACITY = 1024
_PARTING = timedelta(seconds=1)
# Held weakly, so that destroy_process_group() joins the group's threads. One that is still letting
# go of a tensor when the interpreter exits aborts the process.
_own_groups: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def rank_and_count() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


class Messages(NamedTuple):
    """What the ranks sent, in the order of `Exchange.ranks`."""

    status: list[int]
    epoch: list[int]
    count: list[int]
    text: Callable[[int], bytes]


Receive = Callable[[], Messages]


class Exchange:
    """Uses a CPU group of its own unless it is given one, so that it waits for no GPU."""

    def __init__(self, group: Any) -> None:
        if group is None and dist.group.WORLD not in _own_groups:
            _own_groups[dist.group.WORLD] = weakref.ref(dist.new_group(backend="gloo"))
        self._get_group = _own_groups[dist.group.WORLD] if group is None else lambda: group
        self.ranks: list[int] = dist.get_process_group_ranks(self._get_group())
        self.own = self.ranks.index(dist.get_rank())
        self._capacity = _FIRST_CAPACITY
        self._latest: Any = None

    @property
    def is_open(self) -> bool:
        """False once the process group has been destroyed."""
        return self._get_group() is not None

    def send(self, status: int, epoch: int, count: int, text: bytes = b"") -> Receive:
        """Returns at once, with a function that waits for the messages of all ranks."""
        capacity = self._capacity
        message = _HEADER.pack(status, epoch, count, len(text)) + text[:capacity]
        received = np.empty((len(self.ranks), _HEADER.size + capacity), np.uint8)
        # Gloo's thread may not write to a tensor that was made in inference mode.
        with torch.inference_mode(False):
            own = torch.frombuffer(bytearray(message.ljust(received.shape[1])), dtype=torch.uint8)
            rows = list(map(torch.from_numpy, received))
            work = self._latest = dist.all_gather(rows, own, self._get_group(), async_op=True)

        def receive() -> Messages:
            work.wait()
            statuses, epochs, counts, sizes = received[:, : _HEADER.size].view(np.int64).T.tolist()
            if max(sizes) > capacity:  # Every rank sees that, and sends again.
                self._capacity = max(self._capacity, 8 * (max(sizes) // 4))
                return self.send(status, epoch, count, text)()
            texts = received[:, _HEADER.size :]
            return Messages(statuses, epochs, counts, lambda at: texts[at, : sizes[at]].tobytes())

        return receive

    def finish(self) -> None:
        """Let the last message arrive, since gloo must not be at work when Python exits."""
        if self._latest is not None:
            with suppress(RuntimeError):  # Another rank has died, or has not come as far.
                self._latest.wait(_PARTING)
            self._latest = None

    def share(self, value: Any, sender: int) -> Any:
        """The value of the rank at `sender` in `ranks`."""
        box = [value]
        with torch.inference_mode(False):
            dist.broadcast_object_list(
                box, self.ranks[sender], self._get_group(), torch.device("cpu")
            )
        return box[0]
