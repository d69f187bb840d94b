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
from asyncpipe.sources.arrays import FromArrays, is_pandas
from asyncpipe.sources.iterable import FromIterable
from asyncpipe.sources.on_done import OnDone
from asyncpipe.sources.queue import FromQueue
from asyncpipe.sources.range import Range
from asyncpipe.sources.sequence import FromSequence
from asyncpipe.stages.concatenate import Concatenate
from asyncpipe.stages.merge import Merge
from asyncpipe.stages.mix import Mix
from asyncpipe.stages.zip import Zip

if TYPE_CHECKING:
    from anyio.abc import ObjectReceiveStream

    from asyncpipe.storage.config import File, Storage

T = TypeVar("T")
U = TypeVar("U")


def range(*bounds: int) -> Pipeline[int]:
    """Integers, with the arguments of the built-in `range`: `stop`, or `start, stop[, step]`.

    It is indexed, so `shuffle()` needs no buffer. A step of 0 raises `ArgumentError`.

        ap.range(len(dataset)).shuffle(seed=0).map(dataset.__getitem__)
    """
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
    on_done: Callable[[T], object] | None = None,
) -> Pipeline[T]:
    """The elements of a sequence or iterable, or of what a function returns on each pass.

    A one-shot iterator has one pass and no state, and a second pass raises `PipelineError`.

    - `read_ahead`: any iterable but a container may be live, so it is read only as the stages after
      it ask. True or False overrides that either way.
    - `on_done`: as for `from_queue`.

    Anything else, and a data frame, whose iteration gives columns, raises `ArgumentTypeError`.

        ap.from_iterable(rows)            # a list: indexed, so shuffle() needs no buffer
        ap.from_iterable(generate_rows)   # a generator function: called again each epoch
    """
    if read_ahead is not None:
        checks.flag("read_ahead", read_ahead)
    if isinstance(x, Pipeline) and on_done is None:
        return x
    return _with_on_done(_source_of(x, read_ahead), on_done)


def _source_of(x: Any, read_ahead: bool | None) -> Node:
    if isinstance(x, Pipeline):
        return x._node
    if isinstance(x, asyncio.Queue) or (isinstance(x, AsyncIterator) and _is_anyio_stream(x)):
        return FromQueue(x, bool(read_ahead))
    if problem := table_problem(x):
        raise ArgumentTypeError(problem)
    if is_pandas(x, "Series"):  # Its own indexing goes by label.
        return FromSequence(list(x), read_ahead)
    if _is_sequence(x):
        return FromSequence(x, read_ahead)
    if not (isinstance(x, Iterable | AsyncIterable) or callable(x)):
        raise ArgumentTypeError(
            "from_iterable takes a sequence, an iterable, an async iterable or a function that "
            f"returns one, not {type(x).__name__}"
        )
    return FromIterable(x, read_ahead, live=isinstance(x, Iterator | AsyncIterator))


def _with_on_done(source: Node, fn: Callable[[T], object] | None) -> Pipeline[T]:
    return Pipeline(source if fn is None else OnDone(source, checks.function("on_done", fn)))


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


def from_queue(
    queue: asyncio.Queue[T] | ObjectReceiveStream[T],
    *,
    on_done: Callable[[T], object] | None = None,
) -> Pipeline[T]:
    """The messages of an asyncio queue or an anyio stream. `run.stop()` ends it without loss.

    `on_done(message)`, plain or async, is called on the loop once all that came of the message has
    been consumed, filtered out or skipped, and never if any of it was discarded. An element counts
    as consumed when your loop asks for the next. Iterating raises `ArgumentError` if a stage, such
    as `apply`, hides what became of a message.

    Any other kind of queue raises `ArgumentTypeError`.

        ap.from_queue(jobs, on_done=lambda job: jobs.task_done()).map(handle, concurrency=8)
    """
    return _with_on_done(FromQueue(queue, read_ahead=False), on_done)


def from_arrays(tree: Any) -> Pipeline[Any]:
    """Slices along the first axis of an array, or of a tuple, dict or DataFrame of arrays.

    It is indexed, and each element has the structure of `tree`. HDF5 data sets and Zarr arrays are
    read as rows are wanted. Arrays of different lengths raise `ArgumentError`.

        ap.from_arrays((images, labels)).shuffle(seed=0).batch(256)
    """
    return Pipeline(FromArrays(tree))


def list_files(files: Any, *, storage: Storage | None = None) -> Pipeline[File]:
    """The files of a path, URL, folder, glob or brace range, or of a list of these.

    A name may go on inside a zip, or begin with hf://. `storage` says how the files are reached.
    Globs and folders are listed, in order of name, when a run starts. That raises `StorageError`
    if one of them gives no file.

        ap.list_files("s3://bucket/train-{000..127}.tar")
    """
    from asyncpipe.sources.files import ListFiles

    return Pipeline(ListFiles(files, storage))


@overload
def zip(first: Pipeline[T], second: Pipeline[U], /) -> Pipeline[tuple[T, U]]: ...
@overload
def zip(*pipes: Pipeline[Any]) -> Pipeline[tuple[Any, ...]]: ...
def zip(*pipes: Pipeline[Any]) -> Pipeline[tuple[Any, ...]]:
    """Tuples of one element from each pipeline, until the shortest ends.

    Anything but one or more Pipelines raises `ArgumentTypeError`.

        ap.zip(ap.read_lines("train.en"), ap.read_lines("train.de"))
    """
    return Pipeline(Zip(*_nodes("zip(a, b)", pipes)))


def concatenate(*pipes: Pipeline[T]) -> Pipeline[T]:
    """One pipeline after another. Each is opened only when the one before it has ended.

    Anything but one or more Pipelines raises `ArgumentTypeError`.

        ap.concatenate(ap.range(2), ap.range(3))  # 0, 1, 0, 1, 2
    """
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

    With `cost`, a function of an element, the weights are shares of the total cost and not of the
    number of elements. `seed` fixes the draws, and a state may be resumed with other weights.

    Raises `ArgumentError` unless `weights` has a number from 0 up for each pipeline and one above
    0, and `ElementError` for a cost that is not a number from 0 up.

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
    """The elements of all the pipelines as they arrive, until all have ended.

    Each input keeps its own order, and those that are ready take turns. `run.stop()` loses no
    message. Since the order depends on timing, `state_dict()` raises `StateError`. Anything but one
    or more Pipelines raises `ArgumentTypeError`.

        ap.merge(ap.from_queue(orders), ap.from_queue(refunds)).map(book)
    """
    return Pipeline(Merge(*_nodes("merge(a, b)", pipes)))


def requests() -> Pipeline[Any]:
    """The inputs of a service.

    End the pipeline in `Pipeline.serve`. Iterating it raises `ArgumentError`.

        ap.requests().batch(32).map(model).unbatch().serve()
    """
    from asyncpipe.serving.requests import Requests

    return Pipeline(Requests())


def _nodes(usage: str, pipes: Sequence[Any]) -> list[Node]:
    if not pipes or not all(isinstance(pipe, Pipeline) for pipe in pipes):
        raise ArgumentTypeError(
            f"call it as {usage}, with one or more Pipelines; from_iterable makes one of a list"
        )
    return [pipe._node for pipe in pipes]
