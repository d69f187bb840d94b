"""The ways to start a Pipeline. The file readers are in `readers`."""

from __future__ import annotations

import asyncio
import builtins
from collections import deque
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import numpy as np

from asyncpipe.core import checks
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError
from asyncpipe.core.node import Node
from asyncpipe.core.tree import table_problem
from asyncpipe.pipeline import Pipeline
from asyncpipe.serving.requests import Requests
from asyncpipe.sources.arrays import FromArrays, is_pandas
from asyncpipe.sources.files import ListFiles
from asyncpipe.sources.iterable import FromIterable
from asyncpipe.sources.queue import FromQueue
from asyncpipe.sources.range import Range
from asyncpipe.sources.sequence import FromSequence
from asyncpipe.stages.concatenate import Concatenate
from asyncpipe.stages.mix import Mix
from asyncpipe.stages.zip import Zip
from asyncpipe.storage.config import File, Storage

if TYPE_CHECKING:
    from anyio.abc import ObjectReceiveStream

T = TypeVar("T")
U = TypeVar("U")


def range(*bounds: int) -> Pipeline[int]:
    """Integers, with the arguments of the built-in `range`."""
    numbers = [checks.integer("each argument of range", bound, None) for bound in bounds]
    if not 1 <= len(numbers) <= 3 or numbers[2:] == [0]:
        raise ArgumentError(
            "call range(stop) or range(start, stop[, step]), with a step other than 0"
        )
    return Pipeline(Range(builtins.range(*numbers)))


def from_iterable(
    x: Iterable[T] | AsyncIterable[T] | Callable[[], Iterable[T] | AsyncIterable[T]],
    *,
    read_ahead: bool | None = None,
) -> Pipeline[T]:
    """The elements of a sequence or iterable, or of what a function returns on each pass.

    A one-shot iterator has one pass and no state. Any iterable but a container may be live, so it
    is read only as the stages after it ask; `read_ahead` overrides that either way.

        ap.from_iterable(rows)            # a list: indexed, so shuffle() needs no buffer
        ap.from_iterable(generate_rows)   # a generator function: called again each epoch
    """
    if read_ahead is not None:
        checks.flag("read_ahead", read_ahead)
    if isinstance(x, Pipeline):
        return x
    if isinstance(x, asyncio.Queue) or (isinstance(x, AsyncIterator) and _is_anyio_stream(x)):
        return Pipeline(FromQueue(x, bool(read_ahead)))
    if problem := table_problem(x):
        raise ArgumentTypeError(problem)
    if is_pandas(x, "Series"):  # Its own indexing goes by label.
        return Pipeline(FromSequence(list(x), read_ahead))  # type: ignore[arg-type]
    if _is_sequence(x):
        return Pipeline(FromSequence(x, read_ahead))  # type: ignore[arg-type]
    if not (isinstance(x, Iterable | AsyncIterable) or callable(x)):
        raise ArgumentTypeError(
            "from_iterable takes a sequence, an iterable, an async iterable or a function that "
            f"returns one, not {type(x).__name__}"
        )
    return Pipeline(FromIterable(x, read_ahead, live=isinstance(x, Iterator | AsyncIterator)))


def _is_anyio_stream(x: object) -> bool:
    return any(kind.__module__.startswith("anyio.") for kind in type(x).__mro__)


def _is_sequence(x: object) -> bool:
    if isinstance(x, Sequence | np.ndarray):
        return not isinstance(x, deque)  # Indexing one walks it.
    kind = type(x)
    if not (hasattr(kind, "__getitem__") and hasattr(kind, "__len__")):
        return False
    if isinstance(x, Mapping | Iterator | AsyncIterable):
        return False
    # An iterable's __getitem__ may take labels, or only raise, unless it is a dataset or an array.
    return not isinstance(x, Iterable) or any(
        hasattr(kind, mark) for mark in ("__getitems__", "__dlpack__")
    )


def from_queue(queue: asyncio.Queue[T] | ObjectReceiveStream[T]) -> Pipeline[T]:
    """The messages of an asyncio queue or an anyio stream. `run.stop()` ends it without loss."""
    return Pipeline(FromQueue(queue, read_ahead=False))


def from_arrays(tree: Any) -> Pipeline[Any]:
    """Slices along the first axis of an array, or of a tuple, dict or DataFrame of arrays.

    ap.from_arrays((images, labels)).shuffle(seed=0).batch(256)
    """
    return Pipeline(FromArrays(tree))


def list_files(files: Any, *, storage: Storage | None = None) -> Pipeline[File]:
    """The files of a path, URL, glob or brace range, or of a list of these. Globs are sorted.

    ap.list_files("s3://bucket/train-{000..127}.tar")
    """
    return Pipeline(ListFiles(files, storage))


@overload
def zip(first: Pipeline[T], second: Pipeline[U], /) -> Pipeline[tuple[T, U]]: ...
@overload
def zip(*pipes: Pipeline[Any]) -> Pipeline[tuple[Any, ...]]: ...
def zip(*pipes: Pipeline[Any]) -> Pipeline[tuple[Any, ...]]:
    """Tuples of one element from each pipeline, until the shortest ends."""
    return Pipeline(Zip(*_nodes("zip(a, b)", pipes)))


def concatenate(*pipes: Pipeline[T]) -> Pipeline[T]:
    """One pipeline after another."""
    return Pipeline(Concatenate(*_nodes("concatenate(a, b)", pipes)))


def mix(
    pipes: Iterable[Pipeline[T]],
    weights: Iterable[float] | None = None,
    *,
    seed: int | None = None,
    stop: Literal["first", "all"] = "first",
    cost: Callable[[T], float] | None = None,
) -> Pipeline[T]:
    """Draw each element from a pipeline chosen by weight, until the "first" or "all" have ended.

    With `cost`, the weights are shares of the total cost, and not of the number of elements.

        ap.mix([web.repeat(), code.repeat()], [0.8, 0.2], seed=0, cost=len)
    """
    listed = isinstance(pipes, Iterable) and not isinstance(pipes, Pipeline)
    nodes = _nodes("mix([a, b])", list(pipes) if listed else [])
    shares = [1.0] * len(nodes)
    if weights is not None:
        given = weights if isinstance(weights, Iterable) else ()
        shares = [checks.number("each weight", weight, zero=True) for weight in given]
    if len(shares) != len(nodes) or not any(shares):
        raise ArgumentError(f"weights must be a list of {len(nodes)} numbers, not all of them 0")
    checks.choice("stop", stop, "first", "all")
    if cost is not None:
        checks.function("cost", cost)
    return Pipeline(Mix(nodes, shares, checks.seed(seed), stop, cost))


def merge(*pipes: Pipeline[T]) -> Pipeline[T]:
    raise NotImplementedError


def requests() -> Pipeline[Any]:
    """The inputs of a service; see `Pipeline.serve`."""
    return Pipeline(Requests())


def _nodes(usage: str, pipes: Sequence[Any]) -> list[Node]:
    if not pipes or not all(isinstance(pipe, Pipeline) for pipe in pipes):
        raise ArgumentTypeError(
            f"call it as {usage}, with one or more Pipelines; from_iterable makes one of a list"
        )
    return [pipe._node for pipe in pipes]
