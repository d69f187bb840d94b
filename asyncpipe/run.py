"""The handle on one pass. The engine does not refer to it, so dropping it closes the run."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Iterator
from functools import partial
from operator import length_hint
from threading import Lock, Thread, current_thread
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from asyncpipe.core.chunk import After, Chunk
from asyncpipe.core.engine import Engine
from asyncpipe.core.errors import PipelineError, StateError
from asyncpipe.core.node import Node
from asyncpipe.core.scope import running_loop
from asyncpipe.plan import checkpoints, choosing, epochs, following
from asyncpipe.plan.planner import plan
from asyncpipe.stages.movable import would_move
from asyncpipe.tuning.report import Stats, measure

T = TypeVar("T", covariant=True)

_DROP_SECONDS = 1.0
_PEEK = 1  # A pass that gives no more elements than this was only a look at the data.


class Run(Generic[T]):
    """One pass over a pipeline: an iterator and a context manager, sync or async.

    `Pipeline.iterate` makes it, and the work starts when the first element is asked for. An error
    of a stage is raised by the loop, after the elements before it, and ends the run. Leaving a
    `with` or `async with` block closes the run and waits for its cleanup.

        with pipeline.iterate(epoch=3) as run:
            for batch in run:
                train(batch)
                saved = run.state_dict()
    """

    __slots__ = (
        "__weakref__",
        "_after",
        "_before",
        "_consumer",
        "_count",
        "_engine",
        "_is_followed",
        "_items",
        "_lock",
        "_passes",
    )

    def __init__(self, node: Node, epoch: int | None, state: Any, memory_limit: int | None) -> None:
        self._passes = checkpoints.begin(node, epoch, state)
        self._items: Iterator[T] = iter(())
        self._count = self._before = 0  # In this chunk, and in the earlier ones.
        self._after: After | None = None
        self._lock = Lock()
        start, root = self._passes[0], plan(node)
        self._is_followed = following.is_followed(root)
        self._consumer: Thread | asyncio.Task[Any] | None = None
        if self._is_followed:
            root = following.follow(root)
        self._engine = Engine(root, start.position, start.lineage, plan, memory_limit)
        if len(self._passes) > 1:
            self._engine.find_state = partial(choosing.settle, root, self._passes)
        self._engine.shared.seeds = start.seeds

    @property
    def epoch(self) -> int:
        """The number of this pass, from 0.

        Its random stages draw from it, so this gives the same pass again:

            again = pipeline.iterate(epoch=run.epoch)
        """
        return self._passes[0].lineage.epoch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        for item in self._items:
            return item
        with self._lock:  # Several threads may share a run.
            while True:
                for item in self._items:
                    return item
                try:
                    if self._is_followed:
                        self._check_only_consumer(current_thread())
                    chunk = self._engine.pull_blocking()
                except BaseException:
                    del self  # A traceback must not keep the run open.
                    raise
                if chunk is None:
                    self._note_use()
                    raise StopIteration
                self._load(chunk)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while True:
            for item in self._items:
                return item
            if self._is_followed:
                self._check_only_consumer(asyncio.current_task(running_loop()))
            if (ready := self._engine.poll()) is not None:
                if isinstance(ready, list):
                    return ready[0]  # type: ignore[no-any-return]
                self._load(ready)
                continue
            try:
                await self._engine.until_ready()
            except BaseException:
                del self
                raise
            if not length_hint(self._items):  # Another task may have been quicker.
                if (chunk := self._engine.take()) is None:
                    self._note_use()
                    raise StopAsyncIteration
                self._load(chunk)

    def _check_only_consumer(self, asking: Thread | asyncio.Task[Any] | None) -> None:
        last = self._consumer or asking
        if (
            last is not asking
            and last
            and (last.is_alive() if isinstance(last, Thread) else not last.done())
        ):
            raise PipelineError(
                "with on_done, asking for an element says that the one before is finished with, so "
                "only one task or thread can iterate the run. To work on several messages at "
                "once, do that work in map(fn, concurrency=n)"
            )
        self._consumer = asking

    def _load(self, chunk: Chunk) -> None:
        if self._before <= _PEEK:
            self._note_use()
        self._before += self._count
        self._items, self._count, self._after = iter(chunk.rows), len(chunk.items), chunk.after

    def _note_use(self) -> None:
        if self._before + self._count - length_hint(self._items) > _PEEK:
            own = self._passes[0]
            epochs.note_use(own.node, own.lineage, self._engine.context.status)

    async def _collect(self) -> list[T]:
        items: list[T] = []
        while (chunk := self._engine.poll() or await self._engine.pull()) is not None:
            if isinstance(chunk, list):
                items += chunk
            else:
                self._load(chunk)
                items += self._items
        return items

    def state_dict(self) -> dict[str, Any]:
        """Small JSON from which `iterate(state=...)` gives exactly what has not been received.

        It also works after the run has ended. Raises `StateError` if the run could not be resumed
        exactly, as over a queue, and the message says why.

            path.write_text(json.dumps(run.state_dict()))
        """
        if len(self._passes) > 1:
            raise StateError("which of the states is this rank's shows only with its first element")
        return self._lazy_state()()

    def _lazy_state(self) -> Callable[[], dict[str, Any]]:
        """The state as it is now, worked out only if it is asked for. For the Loader."""
        received = self._count - length_hint(self._items)
        return partial(self._passes[0].save, self._after and (self._after, received - 1))

    def stats(self) -> Stats:
        """Where the time has gone so far, and which stage holds the others back.

        It works during the run and after it. Print the result, or show it in a notebook.

            print(run.stats())
        """
        return measure(self._engine, may_move=would_move(self._engine.node))

    def stop(self) -> None:
        """End soon: after the calls in progress, and all that was taken from a live source.

        It returns at once, and the loop ends after the last of those elements. It is safe to call
        from any thread and from a signal handler.

            signal.signal(signal.SIGTERM, lambda *_: run.stop())
        """
        self._engine.stop()

    def close(self) -> None:
        """End the run now, discarding what was read ahead.

        `state_dict()` and `stats()` still work. Closing it again does nothing.

            first = next(run)
            run.close()
        """
        self._discard()
        self._engine.cancel()
        self._engine.wait_closed()

    async def aclose(self) -> None:
        """The async form of `close`.

        Unlike that one, it can wait for the cleanup of a run that `async for` drives.

            first = await anext(run)
            await run.aclose()
        """
        self._discard()
        await self._engine.aclose()

    def _discard(self) -> None:
        self._note_use()
        self._count -= length_hint(self._items)
        self._items = iter(())

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await self.aclose()

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        engine = getattr(self, "_engine", None)
        if engine is not None and not finalizing():
            self._note_use()
            engine.cancel()
            # As with a generator, `finally` blocks have run by the time `break` has left the loop.
            if engine.on_consumer_thread:
                engine.wait_closed(_DROP_SECONDS)
