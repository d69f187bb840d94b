"""One small message from every rank to every rank, in the background."""

from __future__ import annotations

import struct
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from asyncpipe.core import threads
from asyncpipe.core.errors import PipelineError

_HEADER = struct.Struct("=5q")  # The four numbers of a message, and the size of its text.
_FIRST_CAPACITY = 1024
# Groups are held weakly, so that destroy_process_group() joins their threads. One that is still
# letting go of a tensor when the interpreter exits aborts the process.
_own_groups: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
_latest: weakref.WeakKeyDictionary[Any, Delivery] = weakref.WeakKeyDictionary()


def rank_and_count() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


class Message(NamedTuple):
    status: int = 0
    epoch: int = 0
    rows: int = 0  # Of the element that is offered.
    length: int = -1  # Of the sender's own pass, or -1 for unknown.
    text: bytes = b""


class Messages(NamedTuple):
    """What the ranks sent, in the order of `Exchange.ranks`."""

    statuses: list[int]
    epochs: list[int]
    rows: list[int]
    lengths: list[int]
    text: Callable[[int], bytes]


class Exchange:
    """Uses a CPU group of its own unless it is given one, so that it waits for no GPU."""

    def __init__(self, group: Any) -> None:
        self._is_users = group is not None
        if group is None and dist.group.WORLD not in _own_groups:
            _own_groups[dist.group.WORLD] = weakref.ref(dist.new_group(backend="gloo"))
        # It gives None once the process group has been destroyed.
        self.get_group = _own_groups[dist.group.WORLD] if group is None else lambda: group
        self.ranks: list[int] = dist.get_process_group_ranks(self.get_group())
        self.own = self.ranks.index(dist.get_rank())
        self._allocate(_FIRST_CAPACITY)

    def _allocate(self, capacity: int) -> None:
        """Buffers for texts of that size. All ranks enlarge theirs at the same message."""
        self._capacity = capacity
        self._sent = bytearray(_HEADER.size + capacity)
        self._received = np.empty((len(self.ranks), len(self._sent)), np.uint8)
        # Gloo's thread may not write to a tensor that was made in inference mode.
        with torch.inference_mode(False):
            self._inputs = [torch.frombuffer(self._sent, dtype=torch.uint8)]
            self._outputs = [list(map(torch.from_numpy, self._received))]

    def send(self, write: Callable[[], Message]) -> Delivery:
        """Returns at once. A thread calls `write`, and exchanges the messages."""
        group, delivery = self.get_group(), Delivery()
        earlier, _latest[group] = _latest.get(group), delivery

        def work() -> None:
            if earlier is not None:  # Every rank must make a group's collectives in one order.
                earlier.wait()
            delivery.settle(lambda: self._gather(write()))

        if self._is_users:  # Its owner may make collectives in it too, on this thread.
            work()
        else:
            threads.start(work)
        return delivery

    def _gather(self, message: Message) -> Messages:
        if (group := self.get_group()) is None:
            raise PipelineError("the process group was destroyed in the middle of a pass")
        packed = _HEADER.pack(*message[:-1], len(message.text)) + message.text[: self._capacity]
        self._sent[: len(packed)] = packed
        # The checks in `dist.all_gather` would hold the GIL against the step.
        group.allgather(self._outputs, self._inputs).wait()
        received = self._received.copy()
        statuses, epochs, rows, lengths, sizes = (
            received[:, : _HEADER.size].view(np.int64).T.tolist()
        )
        if max(sizes) > self._capacity:  # Every rank sees that, and sends again.
            self._allocate(8 * (max(sizes) // 4))
            return self._gather(message)
        texts = received[:, _HEADER.size :]
        return Messages(
            statuses, epochs, rows, lengths, lambda at: texts[at, : sizes[at]].tobytes()
        )

    def share(self, value: Any, sender: int) -> Any:
        """The value of the rank at `sender` in `ranks`. No message may be on its way."""
        box, group = [value], self.get_group()
        with torch.inference_mode(False):
            dist.broadcast_object_list(box, self.ranks[sender], group, torch.device("cpu"))
        return box[0]


class Delivery:
    """The messages of one exchange. It is a future, at a fraction of the cost of `Future`."""

    def __init__(self) -> None:
        self._outcome: Messages | BaseException | None = None
        self._unsettled = threading.Lock()
        self._unsettled.acquire()

    def settle(self, make: Callable[[], Messages]) -> None:
        try:
            self._outcome = make()
        except BaseException as error:
            self._outcome = error.with_traceback(None)  # Its frames would keep the group alive.
        self._unsettled.release()

    def wait(self, seconds: float = -1) -> None:
        if self._outcome is None and self._unsettled.acquire(timeout=seconds):
            self._unsettled.release()

    def receive(self) -> Messages:
        self.wait()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome
