"""The life of a worker process. A request is a function to call with the session."""

import contextlib
import gc
import importlib
import io
import os
import signal
import socket
import sys
import threading
import time
from collections import deque
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.calls.job import Job
from asyncpipe.calls.processes import arena, maps, shipment
from asyncpipe.calls.processes.channel import Channel, Disconnected, Kind
from asyncpipe.calls.processes.failures import RemoteError
from asyncpipe.calls.processes.pickling import Pickler, Untransferable
from asyncpipe.calls.processes.reports import report_of, stand_in, transmit
from asyncpipe.elements.reuse import Guard

_WATCH_SECONDS = 0.025
_ORPHAN_SECONDS = 0.5


class Surroundings(NamedTuple):
    """What a worker takes over from its parent again for each run."""

    path: list[str]
    argv: list[str]
    directory: str
    environment: dict[str, str]
    cpus: set[int] | None


class Session:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.fn: Any = None
        self._guard = Guard()
        self._born = time.time()
        self._environment = dict(os.environ)
        self._job: Job | None = None
        self._reported = 0
        self._reporting = threading.Lock()
        self._active = threading.Event()

    def serve(self) -> None:
        """Answer one request."""
        channel = self.channel
        try:
            handler, *arguments = channel.receive()
        except Untransferable as fault:
            channel.send(RemoteError(fault.__cause__ or fault), Kind.UNREADABLE)
            return
        try:
            handler(self, *arguments)
        except Disconnected:
            raise
        except BaseException as error:
            channel.send(RemoteError(error), Kind.FAILED)

    def enter(self, surroundings: Surroundings) -> None:
        """Answers whether the code that this process has imported is still what is on disk."""
        sys.path[:], sys.argv[:], directory, environment, cpus = surroundings
        os.chdir(directory)
        for name in self._environment.keys() - environment.keys():
            os.environ.pop(name, None)
        os.environ.update(environment.items() - self._environment.items())
        self._environment = environment
        if cpus:
            os.sched_setaffinity(0, cpus)
        self.channel.send(not self._is_stale())

    def _is_stale(self) -> bool:
        installed = (sys.prefix + os.sep, sys.base_prefix + os.sep)
        for module in list(sys.modules.values()):
            # Not getattr, which would set off lazy modules.
            with contextlib.suppress(AttributeError, OSError):
                path = object.__getattribute__(module, "__file__") or installed[0]
                if not path.startswith(installed) and os.stat(path).st_ctime > self._born:
                    return True
        return False

    def load(self, data: bytes, worker: int | None = None) -> None:
        self.fn, self._guard = None, Guard()
        importlib.invalidate_caches()
        self.fn = shipment.unpack(data)
        # A module that seeds a generator as it is imported has done so in every worker alike.
        shipment.reseed(gc.get_objects())
        if torch := sys.modules.get("torch"):
            shipment.reseed([torch.default_generator])
        if cv2 := sys.modules.get("cv2"):
            cv2.setRNGSeed(int.from_bytes(os.urandom(3)))
        if worker is not None:  # Last, so that it may seed them in its own way.
            self.fn, replicas = self.fn
            replicas.set_up(worker)
        self.channel.send(None)

    def run(self, items: list[Any], budget: float, tolerant: bool, stack: bool) -> None:
        fn, outbox = self.fn, self.channel.outbox
        if outbox and self.channel.sent_arrays:
            fn = _Storing(fn, outbox, len(items) if stack else 0)
        self._reported = 0
        job = self._job = stand_in(fn, items, budget, tolerant, self._guard)
        if not self._active.is_set():
            self._active.set()
        job.run()
        with self._reporting:
            self._job = None
            self._report(job, Kind.FINAL)

    def _report(self, job: Job, kind: Kind) -> None:
        report = report_of(job, self._reported)
        self._reported += len(report.results)
        send = partial(self.channel.send, kind=kind)
        transmit(report, send, lambda result: Pickler(reply=True).pack(result))

    def watch(self, parent: int) -> None:
        """On its own thread: cuts short a job that has turned slow, and leaves with the parent."""
        with contextlib.suppress(Disconnected):
            while os.getppid() == parent:
                self._active.wait(_ORPHAN_SECONDS)
                self._active.clear()
                time.sleep(_WATCH_SECONDS)
                self._hurry()
        os._exit(1)

    def _hurry(self) -> None:
        with self._reporting:
            if not (job := self._job) or job.size == 1:
                return
            self._active.set()
            if job.began and time.perf_counter() - job.began > max(_WATCH_SECONDS, 4 * job.budget):
                deque(job.rest, maxlen=0)
                if len(job.results) > self._reported:
                    self._report(job, Kind.PARTIAL)


class _Storing:
    """Copies arrays out while the CPU cache has them, and the next call reuses their block.

    Given a number of `rows`, the arrays in the same place of each result go side by side.
    """

    def __init__(self, fn: Any, outbox: arena.Outbox, rows: int) -> None:
        self._fn, self._outbox, self._rows = fn, outbox, rows
        self._slabs: dict[Any, arena.Slab | None] = {}

    def __call__(self, item: Any) -> Any:
        result = self._fn(item)
        if type(result) is tuple:
            return tuple(starmap(self._store, enumerate(result)))
        if type(result) is dict:
            return {key: self._store(key, value) for key, value in result.items()}
        return self._store(None, result)

    def _store(self, place: Any, value: Any) -> Any:
        if type(value) is not np.ndarray or value.nbytes < arena.LARGE or value.dtype.hasobject:
            return value
        if maps.mmap_under(value) is not None:
            return value
        if self._rows and place not in self._slabs:
            shape = (self._rows, *value.shape)
            slot = self._outbox.take(self._rows * value.nbytes, shape, value.dtype)
            self._slabs[place] = arena.Slab(slot) if slot else None
        slab = self._slabs.get(place)
        return (slab and slab.store(value)) or self._outbox.store(value) or value


def _die_with(lifeline: int) -> None:
    """Have the kernel kill us when the parent's end closes, even in a call that holds the GIL."""
    import fcntl  # Windows has none, and imports this module for its requests.

    os.set_inheritable(lifeline, False)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux; elsewhere `watch` does it.
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def main(parent: int, link: int, lifeline: int, shared: int | None = None) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass to programs that we start.
    _die_with(lifeline)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    memory = None
    if shared is not None:
        memory = arena.attach(shared)
        os.close(shared)
    with socket.socket(fileno=link) as connection, contextlib.suppress(Disconnected):
        # A child that held the socket would hide our death from the parent.
        connection.set_inheritable(False)
        os.register_at_fork(after_in_child=connection.close)
        session = Session(Channel(connection, memory, in_worker=True))
        threading.Thread(target=session.watch, args=(parent,), daemon=True).start()
        while True:
            session.serve()
