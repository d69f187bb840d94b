"""Messages between a worker and its parent: a socket for what is small, the arena for the rest."""

import contextlib
import enum
import socket
import struct
import threading
from itertools import chain
from typing import Any

import numpy as np

from asyncpipe.calls.processes.arena import LARGE, Inbox, Memory, Outbox
from asyncpipe.calls.processes.pickling import Pickler, loads

# The kind, the slots filled, the slots handed back, and the length of the pickle. That follows the
# extents, unless its length is negative: then it lies in the last slot.
_HEADER = struct.Struct("<BIIq")
_EXTENT = struct.Struct("<qq")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Kind(enum.IntEnum):
    FINAL = 0
    PARTIAL = 1  # More of this answer will follow.
    FAILED = 2  # The answer is an exception.
    UNREADABLE = 3  # The request could not be unpickled; the answer is the reason.


class Disconnected(Exception):
    """The other process has gone."""


class Channel:
    """Any thread may send, and one at a time may receive."""

    def __init__(self, link: socket.socket, memory: Memory | None, *, in_worker: bool) -> None:
        link.setblocking(True)
        self.socket = link
        self.outbox = None if memory is None else Outbox(memory, in_worker)
        self.kind: int = Kind.FINAL  # Of the last message received, even if it was unreadable.
        self.sent_arrays = False  # Whether the last message sent held any large ones.
        self._inbox = None if memory is None else Inbox(memory, not in_worker)
        self._in_worker = in_worker
        self._received = bytearray()
        self._sending = threading.Lock()

    def send(self, value: Any, kind: Kind = Kind.FINAL) -> None:
        """Raises `Untransferable`, having sent nothing, if the value does not pickle."""
        pickler = Pickler(self.outbox, reply=self._in_worker, whole=kind != Kind.PARTIAL)
        pieces, slots = pickler.pack(value), pickler.slots
        self.sent_arrays = bool(slots)
        length = sum(map(len, pieces))
        if length >= LARGE and self.outbox and (slot := self.outbox.take(length, (length,), "u1")):
            end = 0
            for piece in pieces:
                start, end = end, end + len(piece)
                slot.data[start:end] = np.frombuffer(piece, np.uint8)
            slots.append(slot)
            pieces, length = [], -length
        for slot in slots:
            slot.sent = True
        with self._sending:
            extents = [slot.extent for slot in slots]
            while self._inbox and self._inbox.freed:
                extents.append(self._inbox.freed.popleft())
            head = _HEADER.pack(kind, len(slots), len(extents) - len(slots), length)
            head += struct.pack(f"<{2 * len(extents)}q", *chain.from_iterable(extents))
            try:
                for part in [head, *pieces] if length >= LARGE else [b"".join([head, *pieces])]:
                    self.socket.sendall(part, _NO_SIGPIPE)
            except OSError as error:
                raise Disconnected from error

    def receive(self) -> Any:
        """Raises `Untransferable`, having used up the message, if it cannot be unpickled."""
        self.kind, filled, freed, length = _HEADER.unpack(self._read(_HEADER.size))
        extents = list(_EXTENT.iter_unpack(self._read((filled + freed) * _EXTENT.size)))
        if not (self._inbox and self.outbox):
            return loads(self._read(length))
        self.outbox.returned.extend(extents[filled:])
        del extents[filled:]
        data = self._read(length) if length >= 0 else self._inbox.lend(*extents.pop())[:-length]
        return loads(data, [self._inbox.keep(*extent) for extent in extents])

    def _read(self, size: int) -> bytearray:
        received = self._received
        while len(received) < size:
            try:
                data = self.socket.recv(1 << 16 if size < 1 << 20 else 1 << 20)
            except OSError as error:
                raise Disconnected from error
            if not data:
                raise Disconnected
            received += data
        taken = received[:size]
        del received[:size]
        return taken

    def hang_up(self) -> None:
        """Tell the other process to leave, and wake a thread that waits for it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Once the other process has ended."""
        self.socket.close()
        if self._inbox:
            self._inbox.close()
        self._inbox = self.outbox = None
