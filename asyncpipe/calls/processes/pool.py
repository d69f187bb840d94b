"""The workers of this process: leased to one thread at a time, and kept warm in between."""

import atexit
import os
import threading
from time import monotonic
from typing import Any

from asyncpipe.calls.processes.channel import Disconnected
from asyncpipe.calls.processes.child import Child, surroundings
from asyncpipe.calls.processes.shipment import Shipper
from asyncpipe.calls.processes.worker import Session
from asyncpipe.core import threads
from asyncpipe.core.errors import WorkerError

IDLE_SECONDS = 60.0
MOST_DEATHS = 3
CALL_GRACE_SECONDS = 0.25  # For a call that nobody waits for to end before its worker is killed.
_LOAD_GRACE_SECONDS = 10.0
_EXIT_SECONDS = 0.5
_COSTLY_BYTES = 32 << 20


class Revoked(Exception):
    """The lease is over, because its run was closed or its call timed out."""


class _Pool:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.children: set[Child] = set()
        # Each with the time at which it is to be ended.
        self.idle: dict[Child, float] = {}
        self.recalled: dict[Child, float] = {}
        self._is_kept = False
        self._is_closed = False

    def check_open(self) -> None:
        if self._is_closed:
            raise WorkerError("the workers have been ended, because the interpreter is exiting")

    def _is_worth_waiting(self, key: str) -> bool:
        """Whether a worker on its way back would spare starting one, or loading the function."""
        if not self.idle:
            return bool(self.recalled)
        coming = any(child.key == key for child in self.recalled)
        return coming and not any(child.key == key for child in self.idle)

    def take(self, key: str, owner: object, *, roomy: bool) -> Child:
        with self.changed:
            # The last epoch's workers may be a moment from coming back.
            self.changed.wait_for(lambda: not self._is_worth_waiting(key), CALL_GRACE_SECONDS)
            self.check_open()
            if fitting := [child for child in self.idle if _fits(child, owner, roomy=roomy)]:
                child = max(fitting, key=lambda child: (child.key == key, self.idle[child]))
                del self.idle[child]
                return child
        child = Child(surroundings(), roomy=roomy)
        with self.changed:
            self.children.add(child)
            if not self._is_kept:
                self._is_kept = True
                threads.start(self._keep)
        return child

    def reap(self, child: Child) -> str:
        with self.changed:
            self.children.discard(child)
            self.recalled.pop(child, None)
            self.changed.notify_all()
        return child.reap()

    def dismiss(self, children: list[Child]) -> None:
        deadline = monotonic() + _EXIT_SECONDS
        for child in children:
            child.channel.hang_up()
        for child in children:
            child.wait(deadline - monotonic())
            self.reap(child)

    def _keep(self) -> None:
        """Ends the workers whose time is up, for as long as there are any workers."""
        while True:
            with self.changed:
                if not self.children:
                    self._is_kept = False
                    return
                now = monotonic()
                for child in _pop_due(self.recalled, now):
                    child.kill()
                if not (expired := _pop_due(self.idle, now)):
                    times = [*self.idle.values(), *self.recalled.values()]
                    self.changed.wait(min(times) - now if times else None)
            self.dismiss(expired)

    def close(self) -> None:
        with self.changed:
            self._is_closed = True
            idle = _pop_due(self.idle, float("inf"))
            busy = self.children.difference(idle)
            for child in busy:
                child.kill()
        self.dismiss(idle)
        for child in busy:
            child.wait(_EXIT_SECONDS)

    def forget(self) -> None:
        for child in self.children:
            child.disown()
        _Pool.__init__(self)


def _fits(child: Child, owner: object, *, roomy: bool) -> bool:
    keeper = child.kept_for and child.kept_for()
    return (keeper is None or keeper is owner) and (child.roomy or not roomy)


def _pop_due(deadlines: dict[Child, float], now: float) -> list[Child]:
    due = [child for child, deadline in deadlines.items() if deadline <= now]
    for child in due:
        del deadlines[child]
    return due


_pool = _Pool()
atexit.register(_pool.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.forget)


class Lease:
    """The use of one worker that holds the function, and of another if that one dies.

    Only `revoke` may be called while another thread is using the lease.
    A `roomy` one is for a whole pipeline: it shares enough memory for several large batches, and
    if it has been sent much data, it waits for the next epoch rather than serve a validation pass.
    `worker` is the index to give `per_worker`, if the function is one.
    """

    def __init__(self, shipper: Shipper, *, roomy: bool = False, worker: int | None = None) -> None:
        self._roomy, self._worker = roomy, worker
        self.is_ready = False
        self.is_revoked = False
        self._shipper = shipper
        self._fn: Any = None
        self._child: Child | None = None

    def child(self, fn: Any) -> Child:
        """The worker. Unless the lease `is_ready`, this waits for one to start and load `fn`."""
        deaths = 0
        if fn is not self._fn:
            self._fn, self.is_ready = fn, False
        while not self.is_revoked:
            if self.is_ready and self._child:
                return self._child
            key, data = self._shipper.pack(fn)
            if self._worker is not None:
                key += f"/{self._worker}"
            owner = self._shipper.owner()
            child = self._child = self._child or _pool.take(key, owner, roomy=self._roomy)
            is_new = child.run is None
            try:
                self._prepare(child, key, data)
            except Disconnected:
                ending = self.discard()
                deaths += is_new
                if deaths == MOST_DEATHS:
                    raise WorkerError(
                        f"{deaths} worker processes died while starting or loading the function "
                        f"({ending}); anything they printed is on standard error"
                    ) from None
        raise Revoked

    def _prepare(self, child: Child, key: str, data: bytes) -> None:
        if child.run is not self._shipper.run:
            if not child.ask(Session.enter, surroundings()) and child.run is not None:
                self.discard()
                return
            child.run = self._shipper.run
        if child.key != key and not self.is_revoked:
            child.key = None
            child.ask(Session.load, data, self._worker)
            child.key = key
            is_costly = self._roomy and len(data) >= _COSTLY_BYTES
            child.kept_for = self._shipper.owner if is_costly else None
        self.is_ready = True

    def discard(self) -> str:
        """Give up a worker that has died or is of no more use. Says how it ended."""
        with _pool.changed:
            child, self._child, self.is_ready = self._child, None, False
        return _pool.reap(child) if child else ""

    def reap(self) -> str:
        """After `Disconnected`: how the worker died. Raises if that was our own doing."""
        ending = self.discard()
        if self.is_revoked:
            raise Revoked
        _pool.check_open()
        return ending

    def revoke(self, *, at_once: bool = False) -> None:
        """Kill the worker, unless the lease ends within a moment."""
        with _pool.changed:
            self.is_revoked = True
            if self._child:
                grace = CALL_GRACE_SECONDS if self.is_ready else _LOAD_GRACE_SECONDS
                _pool.recalled[self._child] = 0 if at_once else monotonic() + grace
                _pool.changed.notify_all()

    def end(self) -> None:
        """Hand back the worker, which must have answered all that it was asked."""
        with _pool.changed:
            if (child := self._child) and not child.killed:
                self._child, self.is_ready = None, False
                _pool.recalled.pop(child, None)
                _pool.idle[child] = monotonic() + IDLE_SECONDS
                _pool.changed.notify_all()
        self.discard()
