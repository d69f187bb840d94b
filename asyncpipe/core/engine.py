"""Drives the root of a pipeline in a task of its own, and hands its chunks to the consumer.

The consumer never runs a stage, so cancelling or interrupting it cannot tear one. Where
nothing is read ahead, it steps that task itself, and so need not wait for the loop to do it.
"""

import asyncio
import atexit
import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Awaitable, Callable
from threading import get_ident
from time import perf_counter
from typing import Any

from asyncpipe.core import exiting, memory, threads
from asyncpipe.core.chunk import Chunk, State, Stream
from asyncpipe.core.contention import GilWatch
from asyncpipe.core.context import Context, Lineage, Planner, Shared
from asyncpipe.core.errors import PipelineError
from asyncpipe.core.meter import Meter
from asyncpipe.core.modes import Modes
from asyncpipe.core.node import Node
from asyncpipe.core.pace import in_small_steps
from asyncpipe.core.relay import PAUSE, Relay
from asyncpipe.core.scope import Signal, end, is_our_cancel, running_loop
from asyncpipe.core.stopping import Stop, Stopped

_EXIT_SECONDS = 1.0
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # These leave the loop from a task of the user's, but also reach whoever awaits that task.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


class _Bridge:
    """The one loop thread behind every `for`, so that a user's async client outlives an epoch."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.pid = os.getpid()
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self.thread: threading.Thread | None = None
        self.engines: set[Engine] = set()

    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self.thread = threading.Thread(
                    target=_run_forever, args=(self._loop,), name="asyncpipe-loop", daemon=True
                )
                self.thread.start()
                exiting.park_at_exit(self._loop)
            return self._loop

    def close_all(self) -> None:
        """At exit, so that the `finally` blocks of runs held in globals still run."""
        engines = list(self.engines)
        for engine in engines:
            engine.cancel()
        deadline = perf_counter() + _EXIT_SECONDS
        for engine in engines:
            engine.wait_closed(max(0.0, deadline - perf_counter()))


_bridge = _Bridge()
atexit.register(_bridge.close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_bridge.forget)


def _without_our_frames(error: BaseException) -> BaseException:
    """Each stage adds three frames that say nothing, and that would keep its buffers alive."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        frames = frames.tb_next
    return error.with_traceback(frames)


class Engine:
    """Starts at the first pull: `pull` uses the running loop, `pull_blocking` the bridge."""

    def __init__(
        self,
        node: Node,
        state: State,
        lineage: Lineage,
        plan: Planner,
        memory_limit: int | None = None,
    ) -> None:
        self.node = node
        self.shared = Shared(memory_limit or memory.default_limit(), plan)
        self.meter = Meter("consumer", "consumer")  # Its pull clock is the consumer's waiting.
        self.context = Context(self.shared, lineage, self.meter, Stop())
        self._status = self.context.status
        self._status.on_demand = node.traits.on_demand or node.bounded
        self.stopped = False  # It ended because of `stop()`.
        self.started_at = self.ended_at = 0.0
        self.blocking = False
        self.gil = GilWatch()
        self._state = state
        self.find_state: Callable[[Context], Awaitable[State]] | None = None  # If it is not known.
        self._pid = os.getpid()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._relay: Relay | None = None
        self._consumer = 0
        self._stepper: int | None = None  # The thread on which the consumer may step the task.
        self._ready: queue.SimpleQueue[Chunk | None] = queue.SimpleQueue()
        self._error: BaseException | None = None
        # Counts that only the consumer writes: a flag that both threads wrote could be set late.
        self._received = self._wanted = 0
        self._cancelled = False
        self._supply = Signal()
        self._closed = threading.Event()

    async def pull(self) -> Chunk | None:
        """The next chunk, or None once the run has ended and all that it held is released."""
        await self.until_ready()
        return self.take()

    async def until_ready(self) -> None:
        self._enter(running_loop())
        if self._status.on_demand and not self._cancelled:
            self._stepper = get_ident()
        try:
            while self._ready.empty():
                self._wanted = self._received + 1
                self._wake()
                await self._supply.wait()
        finally:
            self._leave()

    def take(self) -> Chunk | None:
        if not self._status.on_demand:
            self._wake()
        return self._receive(self._ready.get())

    def poll(self) -> Chunk | list[Any] | None:
        """For `async for` on demand: the next chunk, if the stages can make it without waiting.

        From a `Shortcut`, it is a list of one element that has no position.
        """
        relay, ready = self._relay, self._ready
        # Asking asyncio for the running loop would cost a system call.
        if relay is None or get_ident() != self._stepper or self._pid != _bridge.pid:
            return None
        if not ready.empty():
            return None
        self._wanted = self._received + 1
        began = perf_counter()
        # Only a pull gives the loop its turn.
        box = relay.step(self._status.shortcut if began < self.shared.slice_ends else None, began)
        self.meter.pull_clock += perf_counter() - began
        if box is not None or ready.empty() or self._cancelled:
            return box
        self._received += 1
        return ready.get()

    def _wake(self) -> None:
        if self._relay is not None:
            self._relay.wake()

    def pull_blocking(self) -> Chunk | None:
        if threading.current_thread() is _bridge.thread:
            raise PipelineError(
                "`for` over a pipeline would block the loop that has to run it: "
                "use `async for` in async functions and under executor='loop'"
            )
        loop = _bridge.loop()
        self.gil.steps_end()
        self._enter(loop, blocking=True)
        try:
            self._wanted = self._received + 1
            if self._ready.empty():
                threads.notify(loop, self._wake)
            chunk = self._ready.get()
        finally:
            self._leave()
        if chunk is not None:
            self.gil.steps_begin(len(chunk.items))
            if not self._status.on_demand:
                threads.notify(loop, self._wake)
        return self._receive(chunk)

    def _enter(self, loop: asyncio.AbstractEventLoop, *, blocking: bool = False) -> None:
        if self._loop is None and not self._cancelled:
            self.start(loop, blocking=blocking)
        elif self._pid != os.getpid():
            raise PipelineError(
                "this run was started before a fork, and its threads did not come along: "
                "iterate the pipeline anew in the child"
            )
        elif loop is not self._loop and not self._cancelled:
            how = "`for`" if self.blocking else "`async for` on one event loop"
            raise PipelineError(
                f"this run was started by {how} and has to go on that way; "
                "pipeline.iterate(state=run.state_dict()) continues it elsewhere"
            )
        self.meter.pull_clock -= perf_counter()
        self.meter.pulls_open += 1

    def _leave(self) -> None:
        self.meter.pull_clock += perf_counter()
        self.meter.pulls_open -= 1

    def _receive(self, chunk: Chunk | None) -> Chunk | None:
        if chunk is not None and not self._cancelled:
            self._received += 1
            return chunk
        self._ready.put(None)  # For whoever asks next.
        if self._error is not None and not self._cancelled:
            try:
                raise self._error
            finally:
                self._error = None
        return None

    def start(self, loop: asyncio.AbstractEventLoop, *, blocking: bool = False) -> None:
        for node in self.node.walk():
            node.bind(self.shared)
        self.shared.modes = self.shared.modes or Modes.current()
        self._loop, self.blocking = loop, blocking
        self._pid, self._consumer = os.getpid(), get_ident()
        self.started_at = perf_counter()
        if blocking:
            _bridge.engines.add(self)
            loop.call_soon_threadsafe(self._launch, context=contextvars.copy_context())
        else:
            self._launch()

    def _launch(self) -> None:
        self._relay = Relay(self._drive())
        self._relay.task.add_done_callback(self._finish)

    async def _drive(self) -> None:
        given, status = 0, self._status
        try:
            try:
                if self.find_state is not None:
                    self._state = await self.find_state(self.context)
                async for chunk in self._open():
                    given += 1
                    self._ready.put(chunk)
                    if self.meter.pulls_open:
                        self._supply.wake()
                    del chunk
                    while not (self._wanted > given if status.on_demand else self._ready.empty()):
                        await PAUSE
            finally:
                await self.shared.run_scope.close()
        except Stopped:
            self.stopped = True
        except BaseException as error:
            if is_our_cancel(error):
                raise
            self._error = _without_our_frames(threads.raisable(error))

    def _open(self) -> Stream:
        context, traits = self.context, self.node.traits
        stream = context.open_ahead(self.node, self._state)
        if not (traits.makes_calls or traits.may_be_live):
            stream = context.scope.streams[self] = in_small_steps(context, stream)
        return stream

    def _finish(self, task: asyncio.Task[None]) -> None:
        if task.cancelled() and not self._cancelled:
            self._error = PipelineError("the run's task was cancelled before the data ended")
        if self._cancelled:
            self._ready, stale = queue.SimpleQueue(), self._ready
            stale.put(None)
            del stale  # What was read ahead is freed before anyone hears that the run has closed.
        self._relay = None
        self.ended_at = perf_counter()
        self.shared.devices.clear()
        self.shared.learned.clear()
        _bridge.engines.discard(self)
        self._ready.put(None)
        self._closed.set()
        self._supply.wake()

    def stop(self) -> None:
        """Have the sources end. Safe from any thread and from a signal handler."""
        self.context.stop.request()
        if self._loop is not None and self._pid == os.getpid():
            threads.notify(self._loop, self.context.stop.announce)

    def cancel(self) -> None:
        """Begin to close, from any thread, discarding what was read ahead."""
        if self._cancelled:
            return
        self._cancelled, self._stepper = True, None
        if self._loop is None or self._closed.is_set():
            self._finish_idle()
        elif self._pid == os.getpid():
            threads.notify(self._loop, self._interrupt)

    def _finish_idle(self) -> None:
        self._ready = queue.SimpleQueue()
        self._ready.put(None)
        self._error = None
        self._closed.set()

    def _interrupt(self) -> None:
        if self._relay is not None:
            end(self._relay.task, patient=True)

    @property
    def on_consumer_thread(self) -> bool:
        return get_ident() == self._consumer

    def wait_closed(self, timeout: float | None = None) -> None:
        """Block until a cancelled run has closed, if it is one that `for` drives."""
        elsewhere = threading.current_thread() is not _bridge.thread
        if self.blocking and elsewhere and self._pid == os.getpid():
            self._closed.wait(timeout)

    async def aclose(self) -> None:
        """Cancel the run and wait for it, even if the waiting task is cancelled meanwhile."""
        self.cancel()
        if self._closed.is_set():
            return
        if self._loop is not asyncio.get_running_loop():
            await threads.off_loop(self.wait_closed)
            return
        try:
            await self._until_closed()
        except asyncio.CancelledError:
            import anyio  # Loaded late, since only a cancel needs it.

            # An anyio scope would cancel each further await, so shield against that as well.
            with anyio.CancelScope(shield=True):
                while not self._closed.is_set():
                    try:  # noqa: SIM105
                        await self._until_closed()
                    except asyncio.CancelledError:
                        pass
            raise

    async def _until_closed(self) -> None:
        while not self._closed.is_set():
            await self._supply.wait()
