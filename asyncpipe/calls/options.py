"""`map`'s options, checked, and what they mean: where the calls run and how many at once."""

import dataclasses
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any, Literal, TypedDict

from asyncpipe.calls.attempts import RateLimit, Retryable
from asyncpipe.calls.job import is_async
from asyncpipe.core import checks
from asyncpipe.core.checks import AUTOTUNE, Autotune
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError
from asyncpipe.core.faults import OnError
from asyncpipe.tuning.controller import Tuning

Placement = Literal["thread", "process", "loop"] | Executor | None

_NAMED = (None, "thread", "process", "loop")


class CallOptions(TypedDict, total=False):
    """The keywords that `map`, `random_map`, `filter` and `fetch` have in common."""

    executor: Placement
    concurrency: int | Autotune | None
    ordered: bool
    buffer_size: int | Autotune
    retries: int
    retry_on: Retryable
    timeout: float | None
    rate: float | RateLimit | None
    on_error: OnError
    name: str | None


class MapOptions(CallOptions, total=False):
    """The keywords of `map`."""

    seed: int | None


# `batch_size` changes what the function takes, so the overloads of `map` and `filter` name it.
_KNOWN = (*MapOptions.__annotations__, "batch_size")


@dataclasses.dataclass(frozen=True)
class Calls:
    """After `checked`, None means AUTOTUNE for `concurrency` and `buffer_size`."""

    executor: Placement = None
    concurrency: int | None = 1
    ordered: bool = True
    buffer_size: int | None = None
    retries: int = 0
    retry_on: Retryable = Exception
    timeout: float | None = None
    rate: RateLimit | None = None
    on_error: OnError = "raise"
    name: str | None = None
    batch_size: int = 0  # If set, each call takes a list of up to this many elements.
    seed: int | None = None  # If set, the worker's generators are seeded for each element.
    served: bool = False  # Set by the planner: each element has a ticket.
    tuning: Tuning = dataclasses.field(default_factory=Tuning, compare=False)

    @classmethod
    def checked(cls, options: Mapping[str, Any]) -> "Calls":
        if unknown := sorted(options.keys() - _KNOWN):
            known = ", ".join(_KNOWN)
            raise ArgumentTypeError(f"there is no option {unknown[0]!r}; there are: {known}")
        executor = options.get("executor")
        if not isinstance(executor, Executor) and executor not in _NAMED:
            raise ArgumentError(
                "executor must be None, 'thread', 'process', 'loop' or a "
                f"concurrent.futures.Executor, not {executor!r}"
            )
        concurrency = options.get("concurrency")
        if concurrency is None:
            concurrency = 1 if executor in (None, "loop") else AUTOTUNE
        retry_on = options.get("retry_on", Exception)
        kinds = retry_on if isinstance(retry_on, tuple) else (retry_on,)
        classes = all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds)
        if not classes and (
            isinstance(retry_on, type) or not callable(retry_on) or is_async(retry_on)
        ):
            raise ArgumentTypeError(
                "retry_on must be an exception class, a tuple of them, or a plain function that "
                f"says whether to retry an exception, not {retry_on!r}"
            )
        timeout, rate, name = options.get("timeout"), options.get("rate"), options.get("name")
        if name is not None and not isinstance(name, str):
            raise ArgumentTypeError(f"name must be a string, not {name!r}")
        buffer_size = checks.tunable("buffer_size", options.get("buffer_size", AUTOTUNE))
        size = options.get("batch_size")
        batch_size = 0 if size is None else checks.integer("batch_size", size)
        if buffer_size is not None and buffer_size < batch_size:
            raise ArgumentError("buffer_size counts elements, so it must be at least batch_size")
        seed = checks.seed(options.get("seed"))
        if seed is not None and executor != "process":
            raise ArgumentError(
                "seed= sets the global random generators for each element, and only "
                "executor='process' gives a call those to itself. Elsewhere, use "
                "random_map(fn, seed=...), which hands fn a generator"
            )
        if seed is not None and batch_size:
            raise ArgumentError(
                "seed= is for each element, so it cannot go with batch_size: to seed each list, "
                "use batch(size, collate=list).map(fn, executor='process', seed=...).unbatch()"
            )
        return cls(
            seed=seed,
            executor=executor,
            concurrency=checks.tunable("concurrency", concurrency),
            ordered=checks.flag("ordered", options.get("ordered", True)),
            buffer_size=buffer_size,
            batch_size=batch_size,
            retries=checks.integer("retries", options.get("retries", 0), 0),
            retry_on=retry_on,
            timeout=None if timeout is None else checks.number("timeout", timeout),
            rate=rate if rate is None or isinstance(rate, RateLimit) else RateLimit(rate),
            on_error=checks.on_error(options.get("on_error", "raise")),
            name=name,
        )

    @property
    def one_by_one(self) -> bool:
        """Whether each call needs attention of its own."""
        return bool(self.retries or self.timeout or self.rate)

    @property
    def works_ahead(self) -> bool:
        """Whether the user has asked for more than one element to be in hand."""
        return self.concurrency != 1 or self.buffer_size is not None or bool(self.batch_size)

    @property
    def isolates(self) -> bool:
        """Whether each call is for one request, and sees its caller's context variables."""
        return self.served and not self.batch_size

    @property
    def is_plain(self) -> bool:
        """Whether any one thread may make the calls, in order."""
        special = self.works_ahead or self.one_by_one or self.served
        return self.executor is None and self.ordered and not special

    @property
    def stacks(self) -> bool:
        """Whether a batch that follows may use the memory in which the results arrive."""
        special = self.one_by_one or self.served or self.buffer_size is not None
        return self.executor == "process" and not (special or self.batch_size)

    def check_fits(self, *, is_async: bool, on_device: bool) -> None:
        if is_async and self.executor not in (None, "loop"):
            raise ArgumentError(
                "an async function runs on the event loop: leave executor out, "
                "and use concurrency= to overlap its calls"
            )
        if not is_async and self.executor == "loop" and self.timeout:
            raise ArgumentError(
                "a plain function on the loop cannot be timed out: use executor='thread'"
            )
        if on_device and self.executor == "process":
            raise ArgumentError(
                "GPU arrays cannot go to another process: move this stage before the one that "
                "puts them on the device, or use executor='thread'"
            )
