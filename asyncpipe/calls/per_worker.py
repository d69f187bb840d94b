"""`per_worker`: a function of which each worker makes its own."""

import asyncio
import copy
import heapq
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar, cast, overload

from asyncpipe.calls.job import is_async, never_skipped
from asyncpipe.core import checks, threads
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError
from asyncpipe.elements.columns import Adapter

F = TypeVar("F", bound=Callable[..., Any])
Make = Callable[[int], Any]


@overload
def per_worker(make: Callable[[int], Awaitable[F]]) -> F: ...
@overload
def per_worker(make: Callable[[int], F]) -> F: ...
def per_worker(make: Make) -> Any:
    """Stands for the function of `map`, `random_map` or `filter`, where each worker needs its own.

    `make(index)` runs once in each thread or process, and returns the function that this worker
    alone calls. The workers are numbered from 0 to `concurrency - 1`. Of an async function, each
    concurrent call has its own, and `make` may be async too.

    An error in `make` is neither retried nor skipped. With an Executor of your own, the stage
    raises `ArgumentError`, since it cannot number those workers.

        def load(index):
            return Model().to(f"cuda:{index}")

        batches.map(ap.per_worker(load), concurrency=2)
    """
    checks.function("make", make)
    with suppress(ValueError):  # A built-in function may have no signature.
        try:
            inspect.signature(make).bind(0)
        except TypeError:
            raise ArgumentTypeError(
                "per_worker calls make(index) with the worker's index, as in "
                "per_worker(lambda index: Model())"
            ) from None
    return PerWorker(make)


class PerWorker:
    """What the user passes. The stage calls `Replicas` in its place."""

    def __init__(self, make: Make) -> None:
        self.make = make

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise never_skipped(
            ArgumentError(
                "per_worker(make) must be the whole function of map, random_map or filter. Do "
                "what surrounds it inside the function that make returns"
            )
        )


class Replicas:
    """The functions that the workers of one open stage have made. Calling it calls the caller's.

    Where several processes run copies of the stage, this is number `copy` of `copies`.
    """

    def __init__(self, make: Make, on_loop: bool, copy: int = 0, copies: int = 1) -> None:
        self._make, self._on_loop, self._copy, self._copies = make, on_loop, copy, copies
        self._thread = threading.local()
        self._made: dict[int, Future[Any]] = {}  # By worker, for the calls that tasks make.
        self._free: list[int] = []  # A heap of the workers that no task is using.
        self._lent = 0
        self._is_async = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Replicas, (self._make, self._on_loop, self._copy, self._copies)

    def within(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """The stage's function, with this in place of the `PerWorker`."""
        if not isinstance(fn, Adapter):
            return self
        adapter = copy.copy(fn)
        adapter.__wrapped__ = self
        return adapter

    def set_up(self, worker: int) -> None:
        """Make the function of this thread."""
        self._thread.worker = worker
        if not self._is_async:
            made = self._made[worker] = Future()
            self._make_into(made, worker)
            self._thread.fn = made.result()
            self._is_async |= is_async(self._thread.fn)

    @contextmanager
    def as_worker(self, worker: int) -> Iterator[None]:
        """For the life of a thread, which lets go of its function at the end."""
        with suppress(BaseException):  # It recurs in the first call, which can report it.
            self.set_up(worker)
        made = self._made.get(worker)
        try:
            yield
        finally:
            if self._made.get(worker) is made:
                self._made.pop(worker, None)
            vars(self._thread).clear()

    def __call__(self, *arguments: Any) -> Any:
        own = vars(self._thread)
        if "worker" in own and "fn" not in own:
            self.set_up(own["worker"])
        if self._is_async or "fn" not in own:
            return self._call_on_task(arguments)
        return own["fn"](*arguments)

    async def _call_on_task(self, arguments: tuple[Any, ...]) -> Any:
        """Tasks share a thread, so each call borrows a function that no other is using."""
        self._is_async = True
        worker = heapq.heappop(self._free) if self._free else self._lent
        self._lent += 1
        try:
            result = (await self._function_of(worker))(*arguments)
            return await result if inspect.iscoroutine(result) else result
        finally:
            self._lent -= 1
            heapq.heappush(self._free, worker)

    async def _function_of(self, worker: int) -> Any:
        made = self._made.get(worker)
        if made is None or (made.done() and made.exception()):
            made = Future()
            if is_async(self._make):
                with _noting(index := self._index(worker)):
                    made.set_result(_checked(await self._make(index)))
            elif self._on_loop:
                self._make_into(made, worker)
            else:
                threads.POOL.submit(self._make_into, made, worker)
            self._made[worker] = made
        if not made.done():
            await asyncio.shield(asyncio.wrap_future(made))  # It outlasts a call that times out.
        return made.result()

    def _make_into(self, made: Future[Any], worker: int) -> None:
        try:
            with _noting(index := self._index(worker)):
                made.set_result(_checked(self._make(index)))
        except BaseException as error:
            made.set_exception(threads.raisable(error))

    def _index(self, worker: int) -> int:
        return worker * self._copies + self._copy

    def close(self) -> None:
        self._made.clear()


class WithReplicas(NamedTuple):
    """Goes to a worker process, which sets the replicas up before it calls `fn`."""

    fn: Callable[[Any], Any]
    replicas: Replicas


@contextmanager
def _noting(index: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"asyncpipe: in per_worker's make({index})")
        raise never_skipped(error)  # noqa: B904


def _checked(made: Any) -> Callable[..., Any]:
    if not callable(made):
        raise ArgumentTypeError(
            f"make must return the function that the worker calls, not {type(made).__name__}"
        )
    return cast("Callable[..., Any]", made)
