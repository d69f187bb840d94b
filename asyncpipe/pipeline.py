"""The fluent class: signatures, documentation and argument checks. The work is done in `stages`.

A method imports its own stage if that brings a whole package, such as storage, lanes or serving.
"""

from __future__ import annotations

import math
import os
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Hashable,
    Iterable,
    Mapping,
    Sequence,
)
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeGuard, TypeVar, Unpack, overload

from numpy.typing import ArrayLike

from asyncpipe.calls.options import CallOptions, Calls, MapOptions
from asyncpipe.core import checks
from asyncpipe.core.checks import AUTOTUNE, Autotune
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError
from asyncpipe.core.faults import OnError
from asyncpipe.core.node import Node, Plan, describe, found_length
from asyncpipe.elements.columns import Column, Columns, adapt, check_arity
from asyncpipe.elements.padding import Padding
from asyncpipe.run import Run
from asyncpipe.stages import batch as batching
from asyncpipe.stages.enumerate import Enumerate
from asyncpipe.stages.filter import Filter
from asyncpipe.stages.map import Map
from asyncpipe.stages.prefetch import Prefetch
from asyncpipe.stages.progress import Progress
from asyncpipe.stages.random_map import RandomMap
from asyncpipe.stages.repeat import Repeat
from asyncpipe.stages.sample import Sample
from asyncpipe.stages.shard import Shard
from asyncpipe.stages.shuffle import Shuffle
from asyncpipe.stages.skip import Skip
from asyncpipe.stages.take import Take
from asyncpipe.stages.take_while import TakeWhile
from asyncpipe.stages.unbatch import Unbatch
from asyncpipe.stages.window import Window
from asyncpipe.tuning.controller import Tuning

if TYPE_CHECKING:
    from typing_extensions import TypeIs

    from asyncpipe.service import Service
    from asyncpipe.storage.config import File, Storage

T = TypeVar("T", covariant=True)
U = TypeVar("U")
V = TypeVar("V")
Lane = Iterable[U] | AsyncIterable[U]
LaneMaker = Callable[[V], Lane[U] | Awaitable[Lane[U]]]
Later = Coroutine[Any, Any, U]
AnyFn = Callable[..., Any]
ByField = Mapping[Any, Any] | tuple[Any, ...]  # An option that mirrors the element.
Collate = Callable[[list[U]], Any] | ByField | None
Side = Literal["right", "left"]
ImageColumns = int | str | Sequence[int | str | None] | None
WrittenFormat = Literal["jsonl", "parquet", "webdataset", "tfrecord", "arrays"]
Framework = Literal["cupy", "torch"]

_LOOKAHEAD = 1000
_TUNED_CYCLE_LENGTH = 8  # Fixed, because the order must not depend on the machine.


class Pipeline(Plan, Generic[T]):
    """A description of work. Each method gives a new one, and nothing runs until it is iterated.

    Every method raises `ArgumentError` or `ArgumentTypeError` at once for a bad argument. Errors
    about an element come while iterating, with `for` or `async for`.

        for batch in ap.range(10).map(abs).batch(4):
            print(batch)
    """

    __slots__ = ()

    @overload
    def map(
        self,
        fn: AnyFn,
        *,
        unpack: bool,
        batch_size: int | None = None,
        **options: Unpack[MapOptions],
    ) -> Pipeline[Any]: ...
    @overload
    def map(
        self,
        fn: AnyFn,
        *,
        input_col: Columns,
        output_col: Column = None,
        batch_size: int | None = None,
        **options: Unpack[MapOptions],
    ) -> Pipeline[Any]: ...
    @overload
    def map(
        self,
        fn: Callable[[list[T]], Later[Iterable[U]]],
        *,
        batch_size: int,
        **options: Unpack[CallOptions],
    ) -> Pipeline[U]: ...
    @overload
    def map(
        self,
        fn: Callable[[list[T]], Iterable[U]],
        *,
        batch_size: int,
        **options: Unpack[CallOptions],
    ) -> Pipeline[U]: ...
    @overload
    def map(self, fn: Callable[[T], Later[U]], **options: Unpack[MapOptions]) -> Pipeline[U]: ...
    @overload
    def map(self, fn: Callable[[T], U], **options: Unpack[MapOptions]) -> Pipeline[U]: ...
    def map(
        self,
        fn: AnyFn,
        *,
        unpack: bool = False,
        input_col: Columns = None,
        output_col: Column = None,
        batch_size: int | None = None,
        **options: Unpack[MapOptions],
    ) -> Pipeline[Any]:
        """Apply `fn`, plain or async, to each element.

        An async function runs on the loop and a plain one on a worker thread, one call at a time.

        - `executor`: "thread", "process", "loop" or any `concurrent.futures.Executor`.
        - `concurrency`: the most calls at once; AUTOTUNE by default with a pool.
        - `ordered=False` gives results as they finish.
        - `buffer_size`: the most elements started but not yet delivered.
        - `batch_size`: `fn` takes a list of up to this many elements, and returns as many results.
        - `seed`: with `executor="process"`, the global generators of `random`, NumPy and PyTorch
          are seeded for each element, so that existing transforms repeat.
        - `unpack` passes a tuple as arguments; `input_col` and `output_col` pick and place parts.
        - `retries`, `retry_on`, `timeout` (each attempt) and `rate` (calls a second).
        - `on_error`: "raise", "skip" or a function `(error, element)`.
        - `name` labels the stage in errors and reports.

        An error of `fn` is raised after the results before it, with a note that names the element's
        position. `WorkerError` means that a process died, or that something could not be pickled.

            urls.map(download, concurrency=64, retries=3).map(decode, executor="thread")
        """
        call = _call(fn, unpack=unpack, input_col=input_col, output_col=output_col)
        calls = Calls.checked({**options, "batch_size": batch_size})
        return Pipeline(Map(self._node, call, calls))

    @overload
    def random_map(
        self,
        fn: Callable[..., Later[U]],
        *,
        seed: int | None = None,
        unpack: bool = False,
        **options: Unpack[CallOptions],
    ) -> Pipeline[U]: ...
    @overload
    def random_map(
        self,
        fn: Callable[..., U],
        *,
        seed: int | None = None,
        unpack: bool = False,
        **options: Unpack[CallOptions],
    ) -> Pipeline[U]: ...
    @overload
    def random_map(
        self,
        fn: AnyFn,
        *,
        seed: int | None = None,
        input_col: Columns,
        output_col: Column = None,
        **options: Unpack[CallOptions],
    ) -> Pipeline[Any]: ...
    def random_map(
        self,
        fn: AnyFn,
        *,
        seed: int | None = None,
        unpack: bool = False,
        input_col: Columns = None,
        output_col: Column = None,
        **options: Unpack[CallOptions],
    ) -> Pipeline[Any]:
        """Like `map`, but calls `fn(element, rng)` with a NumPy generator of that element's own.

        The generator depends only on `seed`, the epoch and the element's position, so results
        repeat on any executor and after a resume. Unlike the `seed` of `map`, this one leaves the
        global generators alone. The other options and the errors are those of `map`, without
        `batch_size`.

            images.random_map(lambda x, rng: x[:, ::-1] if rng.random() < 0.5 else x, seed=0)
        """
        call = _call(fn, 2, unpack=unpack, input_col=input_col, output_col=output_col)
        return Pipeline(RandomMap(self._node, call, Calls.checked(options), checks.seed(seed)))

    @overload
    def filter(
        self,
        fn: AnyFn,
        *,
        unpack: bool,
        batch_size: int | None = None,
        **options: Unpack[CallOptions],
    ) -> Pipeline[T]: ...
    @overload
    def filter(
        self,
        fn: AnyFn,
        *,
        input_col: Columns,
        batch_size: int | None = None,
        **options: Unpack[CallOptions],
    ) -> Pipeline[T]: ...
    @overload
    def filter(
        self, fn: Callable[[list[T]], object], *, batch_size: int, **options: Unpack[CallOptions]
    ) -> Pipeline[T]: ...
    @overload
    def filter(
        self, fn: Callable[[T], TypeGuard[U]], **options: Unpack[CallOptions]
    ) -> Pipeline[U]: ...
    @overload
    def filter(
        self, fn: Callable[[T], TypeIs[U]], **options: Unpack[CallOptions]
    ) -> Pipeline[U]: ...
    @overload
    def filter(self, fn: Callable[[T], object], **options: Unpack[CallOptions]) -> Pipeline[T]: ...
    def filter(
        self,
        fn: AnyFn,
        *,
        unpack: bool = False,
        input_col: Columns = None,
        batch_size: int | None = None,
        **options: Unpack[CallOptions],
    ) -> Pipeline[Any]:
        """Keep the elements for which `fn`, plain or async, is true.

        The options and errors are those of `map`, without `output_col` and `seed`. With
        `batch_size`, `fn` takes a list and returns a truth value for each of its elements.

            rows.filter(lambda row: row["language"] == "en")
        """
        call = _call(fn, unpack=unpack, input_col=input_col, replace=False)
        calls = Calls.checked({**options, "batch_size": batch_size})
        return Pipeline(Filter(self._node, call, calls))

    @overload
    def flat_map(self, fn: LaneMaker[T, U], *, on_error: OnError = "raise") -> Pipeline[U]: ...
    @overload
    def flat_map(
        self,
        fn: Callable[..., Lane[U] | Awaitable[Lane[U]]],
        *,
        unpack: bool,
        on_error: OnError = "raise",
    ) -> Pipeline[U]: ...
    def flat_map(
        self,
        fn: Callable[..., Lane[U] | Awaitable[Lane[U]]],
        *,
        unpack: bool = False,
        on_error: OnError = "raise",
    ) -> Pipeline[U]:
        """Give the elements of each element's lane, one lane after another.

        - `fn`, plain or async, returns the lane: a Pipeline, an iterable or an async iterable.
        - `unpack` passes a tuple as arguments.
        - `on_error`: "raise", "skip" or a function `(error, element)`. A lane that fails, or whose
          call of `fn` does, then loses only its own rest.

        Raises `ElementError` if `fn` returns anything else.

            lines.flat_map(str.split)
        """
        from asyncpipe.stages.flat_map import FlatMap

        return Pipeline(FlatMap(self._node, _call(fn, unpack=unpack), checks.on_error(on_error)))

    @overload
    def interleave(
        self,
        fn: LaneMaker[T, U],
        cycle_length: int | Autotune = 4,
        block_length: int = 1,
        *,
        concurrency: int | Autotune = AUTOTUNE,
        ordered: bool = True,
        executor: Literal["process"] | None = None,
        on_error: OnError = "raise",
    ) -> Pipeline[U]: ...
    @overload
    def interleave(
        self,
        fn: Callable[..., Lane[U] | Awaitable[Lane[U]]],
        cycle_length: int | Autotune = 4,
        block_length: int = 1,
        *,
        concurrency: int | Autotune = AUTOTUNE,
        ordered: bool = True,
        executor: Literal["process"] | None = None,
        unpack: bool,
        on_error: OnError = "raise",
    ) -> Pipeline[U]: ...
    def interleave(
        self,
        fn: Callable[..., Lane[U] | Awaitable[Lane[U]]],
        cycle_length: int | Autotune = 4,
        block_length: int = 1,
        *,
        concurrency: int | Autotune = AUTOTUNE,
        ordered: bool = True,
        executor: Literal["process"] | None = None,
        unpack: bool = False,
        on_error: OnError = "raise",
    ) -> Pipeline[U]:
        """Like `flat_map`, but take `block_length` elements in turn from `cycle_length` lanes.

        - `concurrency`: the most lanes that are read at once, which does not change the order.
        - `ordered=False` takes from whichever lane is ready.
        - `executor="process"` runs each lane, whole, in a worker process.
        - `unpack` and `on_error` are as for `flat_map`.

        Raises `ElementError` if `fn` returns no lane, and `WorkerError` if a lane keeps killing its
        process or cannot be pickled.

            shards.interleave(ap.read_webdataset, cycle_length=8, on_error="skip")
        """
        from asyncpipe.lanes.pool import Interleaving
        from asyncpipe.stages.interleave import Interleave

        how = Interleaving(
            Tuning(),
            checks.tunable("cycle_length", cycle_length) or _TUNED_CYCLE_LENGTH,
            checks.integer("block_length", block_length),
            concurrency=checks.tunable("concurrency", concurrency),
            ordered=checks.flag("ordered", ordered),
            on_error=checks.on_error(on_error),
        )
        checks.choice("interleave's executor", executor, None, "process")
        return Pipeline(Interleave(self._node, _call(fn, unpack=unpack), how, executor))

    def fetch(
        self,
        *,
        storage: Storage | None = None,
        input_col: Columns = None,
        output_col: Column = None,
        **options: Unpack[CallOptions],
    ) -> Pipeline[Any]:
        """Replace each path or URL by its bytes, many at once.

        `storage` holds credentials, retries and a cache. The other options are those of `map`,
        without `executor`, `batch_size` and `seed`, and with `concurrency` at AUTOTUNE by default.
        Raises `StorageError` for a file that cannot be read.

            rows.fetch(input_col="url", output_col="jpg", on_error="skip")
        """
        from asyncpipe.stages.fetch import Fetch

        if options.get("concurrency") is None:
            options["concurrency"] = AUTOTUNE
        return Pipeline(Fetch(self._node, storage, Calls.checked(options), input_col, output_col))

    def shuffle(
        self,
        buffer_size: int | None = None,
        *,
        seed: int | None = None,
        reshuffle: bool = True,
        window_bytes: int | None = None,
        virtual_ranks: int | None = None,
    ) -> Pipeline[T]:
        """Permute an indexed source in full or, given `buffer_size`, shuffle through a buffer.

        The same `seed` gives the same orders. Each epoch has another one unless `reshuffle` is
        False. Files with an index are shuffled by blocks, and then within windows of blocks:

        - `window_bytes` is about how much of the files one rank holds, by default 256 MiB.
        - `virtual_ranks` makes the order the same on any number of ranks that divides it.

        Raises `ArgumentError` if there is no `buffer_size` and the input is not indexed.

            ap.range(len(dataset)).shuffle(seed=0).map(dataset.__getitem__)
        """
        size = None if buffer_size is None else checks.integer("buffer_size", buffer_size)
        reshuffle = checks.flag("reshuffle", reshuffle)
        node = Shuffle(self._node, size, checks.seed(seed), reshuffle, window_bytes, virtual_ranks)
        return Pipeline(node)

    def sample(self, weights: ArrayLike, count: int, *, seed: int | None = None) -> Pipeline[T]:
        """Draw `count` elements of an indexed source with replacement, each by its own weight.

        The same `seed` gives the same draws, and each epoch has others. Raises `ArgumentError` if
        the input is not indexed or has no end, or unless `weights` has a number from 0 up for each
        element and one above 0. Over files, their count is checked when a run starts.

            ap.from_arrays((x, y)).sample(1 / np.bincount(y)[y], len(y), seed=0)  # even classes
        """
        count = checks.integer("count", count, 0)
        return Pipeline(Sample(self._node, weights, count, checks.seed(seed)))

    @overload
    def batch(
        self,
        size: int,
        *,
        key: Callable[[T], Hashable] | None = None,
        drop_remainder: bool = False,
        collate: Callable[[list[T]], Later[U]],
        timeout: float | None = None,
    ) -> Pipeline[U]: ...
    @overload
    def batch(
        self,
        size: int,
        *,
        key: Callable[[T], Hashable] | None = None,
        drop_remainder: bool = False,
        collate: Callable[[list[T]], U],
        timeout: float | None = None,
    ) -> Pipeline[U]: ...
    @overload
    def batch(
        self,
        size: int,
        *,
        key: Callable[[T], Hashable] | None = None,
        drop_remainder: bool = False,
        collate: ByField | None = None,
        timeout: float | None = None,
    ) -> Pipeline[Any]: ...
    def batch(
        self,
        size: int,
        *,
        key: Callable[[T], Hashable] | None = None,
        drop_remainder: bool = False,
        collate: Collate[T] = None,
        timeout: float | None = None,
    ) -> Pipeline[Any]:
        """Stack `size` elements into arrays, keeping their structure.

        - `key`: only elements for which this function gives equal values share a batch.
        - `drop_remainder` leaves out the batches that are not full at the end.
        - `collate` makes a batch of a list of elements; `list` gives plain lists. A dict such as
          `{"boxes": list}` has a function for some keys, and the others are stacked.
        - `timeout` is the longest that an element waits for company; 0 takes what is ready.

        Raises `ElementError` if the elements differ in their fields or shapes, if stacking would
        change a value, or if a key is not hashable.

            ap.range(5).batch(2)  # array([0, 1]), array([2, 3]), array([4])
        """
        size = checks.integer("size", size)
        key = None if key is None else _of_element("key", key)
        collate = batching.collate_of(collate)
        node = batching.by_size("batch", self._node, size, drop_remainder, collate, timeout, key)
        return Pipeline(node)

    def padded_batch(
        self,
        size: int,
        *,
        shapes: Any = None,
        pad_value: Any = 0,
        side: Side = "right",
        lengths: bool = False,
        multiple_of: Any = None,
        axis: Any = 0,
        collate: ByField | None = None,
        drop_remainder: bool = False,
        timeout: float | None = None,
    ) -> Pipeline[Any]:
        """Like `batch`, padding each array with `pad_value` to the longest in its batch.

        - `shapes` pads to a fixed size, or to a shape in which None means the longest.
        - `multiple_of` rounds the padded length up, or has an entry for each axis.
        - `axis` is the one along which an array's length lies, for `lengths` and for a single
          number in `shapes` or `multiple_of`.
        - `side` is where the padding goes, "right" or "left".
        - `lengths=True` gives `(batch, lengths)`.
        - `collate` is a dict with a function for each key that is not to be padded.

        `shapes`, `pad_value`, `multiple_of` and `axis` are one value, or mirror the element. Raises
        `ElementError` if an array exceeds its shape, or if its dtype cannot hold `pad_value`.

            samples.padded_batch(32, pad_value={"labels": -100}, multiple_of=8)
        """
        size = checks.integer("size", size)
        if callable(collate):
            raise ArgumentError("a collate for whole elements pads nothing: use batch(collate=)")
        padding = Padding.checked(shapes, pad_value, side, lengths, multiple_of, axis)
        pad = batching.collate_of(collate, padding)
        node = batching.by_size("padded_batch", self._node, size, drop_remainder, pad, timeout)
        return Pipeline(node)

    @overload
    def bucket_by_length(
        self,
        length_fn: Callable[[T], float],
        boundaries: Sequence[float],
        batch_sizes: Sequence[int],
        *,
        drop_remainder: bool = False,
        collate: Callable[[list[T]], Later[U]],
        timeout: float | None = None,
    ) -> Pipeline[U]: ...
    @overload
    def bucket_by_length(
        self,
        length_fn: Callable[[T], float],
        boundaries: Sequence[float],
        batch_sizes: Sequence[int],
        *,
        drop_remainder: bool = False,
        collate: Callable[[list[T]], U],
        timeout: float | None = None,
    ) -> Pipeline[U]: ...
    @overload
    def bucket_by_length(
        self,
        length_fn: Callable[[T], float],
        boundaries: Sequence[float],
        batch_sizes: Sequence[int],
        *,
        drop_remainder: bool = False,
        shapes: Any = None,
        pad_value: Any = 0,
        side: Side = "right",
        lengths: bool = False,
        multiple_of: Any = None,
        axis: Any = 0,
        collate: ByField | None = None,
        timeout: float | None = None,
    ) -> Pipeline[Any]: ...
    def bucket_by_length(
        self,
        length_fn: Callable[[T], float],
        boundaries: Sequence[float],
        batch_sizes: Sequence[int],
        *,
        drop_remainder: bool = False,
        shapes: Any = None,
        pad_value: Any = 0,
        side: Side = "right",
        lengths: bool = False,
        multiple_of: Any = None,
        axis: Any = 0,
        collate: Collate[T] = None,
        timeout: float | None = None,
    ) -> Pipeline[Any]:
        """Padded batches of elements of like length.

        - `length_fn` gives an element's length, which may be fractional, as seconds are.
        - `boundaries` part the buckets. A length at a boundary goes above it.
        - `batch_sizes` has a size for each bucket, and so one more entry than `boundaries`.

        The other options and errors are those of `padded_batch`. A function as `collate` replaces
        the padding. Raises `ElementError` for a length that is not a number from 0 up.

            tokens.bucket_by_length(len, [64, 256], [128, 32, 8])
        """
        edges = checks.ascending("boundaries", boundaries)
        sizes = checks.integers("batch_sizes", batch_sizes)
        if len(sizes) != len(edges) + 1:
            raise ArgumentError("batch_sizes needs one more entry than boundaries")
        padding = Padding.checked(shapes, pad_value, side, lengths, multiple_of, axis)
        collate = batching.collate_of(collate, padding)
        length_fn = _of_element("length_fn", length_fn)
        return Pipeline(
            batching.by_length(
                self._node, length_fn, edges, sizes, drop_remainder, collate, timeout
            )
        )

    @overload
    def batch_by_cost(
        self,
        cost_fn: Callable[[T], float],
        budget: float,
        *,
        collate: Callable[[list[T]], Later[U]],
        timeout: float | None = None,
    ) -> Pipeline[U]: ...
    @overload
    def batch_by_cost(
        self,
        cost_fn: Callable[[T], float],
        budget: float,
        *,
        collate: Callable[[list[T]], U],
        timeout: float | None = None,
    ) -> Pipeline[U]: ...
    @overload
    def batch_by_cost(
        self,
        cost_fn: Callable[[T], float],
        budget: float,
        *,
        shapes: Any = None,
        pad_value: Any = 0,
        side: Side = "right",
        lengths: bool = False,
        multiple_of: Any = None,
        axis: Any = 0,
        collate: ByField | None = None,
        timeout: float | None = None,
    ) -> Pipeline[Any]: ...
    def batch_by_cost(
        self,
        cost_fn: Callable[[T], float],
        budget: float,
        *,
        shapes: Any = None,
        pad_value: Any = 0,
        side: Side = "right",
        lengths: bool = False,
        multiple_of: Any = None,
        axis: Any = 0,
        collate: Collate[T] = None,
        timeout: float | None = None,
    ) -> Pipeline[Any]:
        """Padded batches of as many consecutive elements as fit in `budget`.

        A batch costs its count times the largest `cost_fn(element)`, where an integer cost is
        rounded up to `multiple_of`. A function as `collate` replaces the padding, and a batch then
        costs the sum of its elements. The other options and errors are those of `padded_batch`.
        Raises `ElementError` for an element that alone costs more than `budget`.

            tokens.batch_by_cost(len, 8192)
        """
        padding = Padding.checked(shapes, pad_value, side, lengths, multiple_of, axis)
        cost_fn, budget = _of_element("cost_fn", cost_fn), checks.number("budget", budget)
        return Pipeline(batching.by_cost(self._node, cost_fn, budget, collate, padding, timeout))

    def pack(
        self,
        length: int,
        *,
        split: bool = True,
        lookahead: int = _LOOKAHEAD,
        eos: int | Mapping[Any, Any] | None = None,
        pad_value: float | Mapping[Any, Any] = 0,
        drop_remainder: bool = False,
    ) -> Pipeline[dict[str, Any]]:
        """Put token sequences, or dicts of equally long sequences, into rows of `length`.

        A row has `tokens` or the dicts' keys, `segment_ids` (from 1; 0 is padding) and `positions`
        within a segment.

        - `split=True` joins the sequences and cuts wherever a row ends. `split=False` keeps each
          whole, and fills gaps from among the next `lookahead` examples.
        - `eos` is added after each sequence. For dicts, it has a value for every key.
        - `pad_value` fills the rest of a row. It may be a dict, in which a missing key means 0.
        - `drop_remainder` leaves out a last row that is not full. It needs `split=True`.

        Raises `ElementError` for an element of another kind, and with `split=False` for one that is
        longer than a row.

            documents.map(tokenize).pack(2048, eos=0).batch(8)
            chats.map(tokenize).pack(2048, split=False, pad_value={"labels": -100}).batch(8)
        """
        from asyncpipe.elements.packing import Fillers
        from asyncpipe.stages.pack import Pack
        from asyncpipe.stages.pack_whole import PackWhole

        length, lookahead = checks.integer("length", length), checks.integer("lookahead", lookahead)
        drop, fillers = (
            checks.flag("drop_remainder", drop_remainder),
            Fillers.checked(eos, pad_value),
        )
        if checks.flag("split", split):
            if lookahead != _LOOKAHEAD:
                raise ArgumentError("lookahead is for fitting whole examples: add split=False")
            return Pipeline(Pack(self._node, length, fillers, drop))
        if drop:
            raise ArgumentError("with split=False any row may be padded: leave drop_remainder out")
        return Pipeline(PackWhole(self._node, length, fillers, lookahead))

    def window(
        self, size: int, shift: int | None = None, stride: int = 1, *, drop_remainder: bool = False
    ) -> Pipeline[list[T]]:
        """Lists of `size` elements, `stride` apart, that start every `shift` (by default `size`).

        `drop_remainder` leaves out the short windows at the end, at which `batch` would raise
        `ElementError`. A batch of windows of dicts is a dict with an array for each key.

            ap.range(4).window(3, 1, drop_remainder=True)  # [0, 1, 2], [1, 2, 3]
        """
        size, stride = checks.integer("size", size), checks.integer("stride", stride)
        shift = size if shift is None else checks.integer("shift", shift)
        drop = checks.flag("drop_remainder", drop_remainder)
        return Pipeline(Window(self._node, size, shift, stride, drop))

    def unbatch(self) -> Pipeline[Any]:
        """The elements of each batch, which is a list, an array, or a structure of these.

        Raises `ElementError` if the parts of a batch differ in length, or if one has none.

            ap.from_iterable([{"x": [1, 2]}]).unbatch()  # {"x": 1}, {"x": 2}
        """
        return Pipeline(Unbatch(self._node))

    def enumerate(self, start: int = 0) -> Pipeline[tuple[int, T]]:
        """Pairs of a number and an element.

        The numbers begin at `start`, and go on after a resume.

            ap.from_iterable("ab").enumerate(1)  # (1, "a"), (2, "b")
        """
        return Pipeline(Enumerate(self._node, checks.integer("start", start, None)))

    def take(self, n: int) -> Pipeline[T]:
        """The first `n` elements, or all of them if there are fewer.

        Raises `ArgumentError` if `n` is negative.

            ap.range(9).take(2)  # 0, 1
        """
        return Pipeline(Take(self._node, checks.integer("n", n, 0)))

    def skip(self, n: int) -> Pipeline[T]:
        """All but the first `n` elements.

        Those of an indexed source are not even read. Raises `ArgumentError` if `n` is negative.

            ap.range(4).skip(2)  # 2, 3
        """
        return Pipeline(Skip(self._node, checks.integer("n", n, 0)))

    def take_while(self, fn: Callable[[T], Any]) -> Pipeline[T]:
        """The elements before the first for which `fn` is false.

        `fn` is plain or async, and its errors are raised as those of `map` are.

            ap.range(9).take_while(lambda x: x * x < 4)  # 0, 1
        """
        return Pipeline(TakeWhile(self._node, _of_element("fn", fn)))

    def repeat(self, count: int | None = None) -> Pipeline[T]:
        """`count` passes, or passes without end. Each is shuffled anew.

        Raises `ArgumentError` for a live source, which has no second pass.

            ap.range(2).repeat(2)  # 0, 1, 0, 1
        """
        if count is not None:
            count = checks.integer("count (leave it out to repeat forever)", count, 0)
        return Pipeline(Repeat(self._node, count))

    def shard(
        self, num_shards: int, index: int, *, remainder: Literal["keep", "drop", "pad"] = "keep"
    ) -> Pipeline[T]:
        """Every `num_shards`-th element from `index` on.

        `remainder` is "keep", or else "drop" or "pad", which give all ranks equal counts. Raises
        `ArgumentError` if ranks could see different orders, as after a shuffle with no seed.

            files.shuffle(seed=0).shard(world_size, rank).iterate(epoch=epoch)
        """
        num_shards, index = (
            checks.integer("num_shards", num_shards),
            checks.integer("index", index, 0),
        )
        if index >= num_shards:
            raise ArgumentError(
                f"index must be below num_shards, as in shard(world_size, rank), not "
                f"shard({num_shards}, {index})"
            )
        checks.choice("remainder", remainder, "keep", "drop", "pad")
        return Pipeline(Shard(self._node, num_shards, index, remainder))

    def cache(self, path: str | os.PathLike[str] | None = None, *, key: Any = None) -> Pipeline[T]:
        """Keep the first complete pass, in memory or in the folder `path`, and serve later ones.

        On disk it is rebuilt when the files, stages or functions before it, or `key`, change.
        Without a `key`, it raises `ArgumentError` for anything whose changes it could not see, such
        as a connection.

            samples.map(decode).cache().shuffle(10_000).random_map(augment)
        """
        from asyncpipe.cache.stage import Cache

        return Pipeline(Cache(self._node, path, key))

    def prefetch(
        self,
        buffer_size: int | Autotune = AUTOTUNE,
        *,
        executor: Literal["process"] | None = None,
        concurrency: int = 1,
        device: str | None = None,
        framework: Framework = "cupy",
    ) -> Pipeline[T]:
        """Work `buffer_size` elements ahead, and copy their arrays to `device` on the way.

        - `executor="process"` runs everything before it in a worker process, away from this one's
          GIL. The output and the checkpoints stay the same.
        - `concurrency`: over an indexed source, this many workers each make whole batches.
        - `device` is None or "cpu", "cuda", "cuda:1", or "auto" for a GPU if there is one.
        - `framework` is the library of the arrays on a GPU, "cupy" or "torch".

        Raises `ArgumentError` for a stage that cannot move to a worker or be shared by several, and
        `DeviceError` if the GPU cannot be used.

            samples.batch(256).prefetch(executor="process", device="cuda", framework="torch")
        """
        size, node = checks.tunable("buffer_size", buffer_size), self._node
        workers = checks.integer("concurrency", concurrency)
        if checks.choice("prefetch's executor", executor, None, "process"):
            from asyncpipe.stages.process_prefetch import ProcessPrefetch

            node = ProcessPrefetch(node, size, workers)
        elif workers > 1:
            raise ArgumentError(
                f"prefetch(concurrency={workers}) counts worker processes: add executor='process'"
            )
        placed = node
        if device is not None or framework != "cupy":
            from asyncpipe.stages.to_device import to_device

            placed = to_device(node, device, framework)
        return Pipeline(node if executor and placed is node else Prefetch(placed, size))

    def decode_images(
        self,
        size: tuple[int, int],
        *,
        device: str | None = "auto",
        framework: Framework = "cupy",
        crop: Literal["center", "random"] | None = None,
        fraction: float = 1.0,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        flip: bool = False,
        brightness: float = 0.0,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        layout: Literal["HWC", "CHW"] = "HWC",
        dtype: Literal["uint8", "float16", "float32"] | None = None,
        seed: int | None = None,
        input_col: ImageColumns = None,
        output_col: ImageColumns = None,
        max_pixels: int = 1 << 27,
        concurrency: int | Autotune = AUTOTUNE,
        on_error: OnError = "raise",
    ) -> Pipeline[Any]:
        """Turn each batch of images into one RGB array, at `size` (height, width).

        An image is bytes or a `File`, in any format that Pillow reads but EPS.

        - `crop` is None for the whole image, "center" for `fraction` of its middle, or "random"
          for `scale` of its area in an aspect `ratio`.
        - `flip` mirrors half the images, and `brightness` scales each by 1 +- that much. `seed`
          fixes these choices and the crop's.
        - `mean` and `std` normalise pixels in 0..1 to floats. `layout` and `dtype` are the array's.
        - `device` and `framework` are as for `prefetch`, and apply to the other columns too.
        - `input_col`, `output_col` and `concurrency` are as for `map`. A tuple as `input_col` names
          the images and then their masks, which get the same crop and flip.
        - An image that `on_error` skips takes its row out of every column. After
          `batch(drop_remainder=True)`, the following rows fill a batch that lost one.

        Raises `ImageError`, a `FormatError`, for an image that is damaged or has more than
        `max_pixels`, and `StorageError` for a `File` that cannot be read.

            samples.batch(256).decode_images((224, 224), input_col="jpg", crop="random", flip=True)
        """
        from asyncpipe.stages import decode_images

        node = decode_images.decode_images(
            self._node, size,
            device=device, framework=framework, crop=crop, fraction=fraction, scale=scale,
            ratio=ratio, flip=flip, brightness=brightness, mean=mean, std=std, layout=layout,
            dtype=dtype, seed=seed, input_col=input_col, output_col=output_col,
            max_pixels=max_pixels, concurrency=concurrency, on_error=on_error,
        )  # fmt: skip
        return Pipeline(node)

    def apply(self, fn: Callable[[AsyncIterator[T]], AsyncIterable[U]]) -> Pipeline[U]:
        """A stage of your own: an async generator function over the elements, run on the loop.

        Raises `ArgumentTypeError` if `fn` is another kind of function.

            async def twice(elements):
                async for x in elements:
                    yield x
                    yield x

            ap.range(2).apply(twice)  # 0, 0, 1, 1
        """
        from asyncpipe.stages.apply import Apply

        return Pipeline(Apply(self._node, checks.function("fn", fn)))

    def progress(self, **tqdm_options: Any) -> Pipeline[T]:
        """Show a tqdm bar for the elements that pass.

        `tqdm_options` go to tqdm, which also raises the errors for them.

            rows.progress(desc="loading").batch(32)
        """
        return Pipeline(Progress(self._node, tqdm_options))

    def serve(self, *, max_pending: int = 1024) -> Service[T]:
        """Turn a pipeline that starts with `requests()` into something that handlers can await.

        A call raises `Overloaded` while the service holds `max_pending` requests. Raises
        `ArgumentError` for a stage that cannot give each caller their own result.

            service = ap.requests().batch(32).map(model).unbatch().serve()
            async with service:
                result = await service(x, timeout=1.0)
        """
        from asyncpipe.service import Service

        return Service(self._node, checks.integer("max_pending", max_pending))

    def write(
        self,
        folder: str | os.PathLike[str],
        format: WrittenFormat,
        *,
        compression: str | None = None,
        max_rows: int | None = None,
        max_bytes: int = 256 << 20,
        max_seconds: float | None = None,
        storage: Storage | None = None,
        progress: bool | None = None,
    ) -> list[File]:
        """Run the pipeline into parts in `folder`, each row exactly once, and return their files.

        After a kill, the same call goes on from the last committed part.

        - `format` is "jsonl", "parquet", "webdataset", "tfrecord" or "arrays". The reader of that
          name reads the folder back.
        - `compression` names the codec, and `storage` holds the credentials for a URL.
        - A part ends at `max_rows`, at `max_bytes`, or `max_seconds` after its first row.
        - `progress` shows a bar, by default on a terminal.

        Raises `ElementError` for a row that the format cannot hold, and `StorageError` if a part
        cannot be written. Raises `StateError` if the folder holds other files or another job's
        output, or if the pipeline could not be resumed.

            rows.map(embed, concurrency=32).write("s3://bucket/embeddings", "parquet")
        """
        from asyncpipe.writing.job import Writing

        job = Writing(
            self._node, folder, format, compression=compression, max_rows=max_rows,
            max_bytes=max_bytes, max_seconds=max_seconds, storage=storage, progress=progress,
        )  # fmt: skip
        return job.run()

    async def awrite(
        self,
        folder: str | os.PathLike[str],
        format: WrittenFormat,
        *,
        compression: str | None = None,
        max_rows: int | None = None,
        max_bytes: int = 256 << 20,
        max_seconds: float | None = None,
        storage: Storage | None = None,
        progress: bool | None = None,
    ) -> list[File]:
        """The async form of `write`, with the same arguments and errors.

        It runs the stages on your event loop.

            files = await rows.map(embed, concurrency=32).awrite("embeddings", "parquet")
        """
        from asyncpipe.writing.job import Writing

        job = Writing(
            self._node, folder, format, compression=compression, max_rows=max_rows,
            max_bytes=max_bytes, max_seconds=max_seconds, storage=storage, progress=progress,
        )  # fmt: skip
        return await job.arun()

    def iterate(
        self,
        *,
        epoch: int | None = None,
        state: dict[str, Any] | Sequence[dict[str, Any]] | None = None,
        memory_limit: int | None = None,
    ) -> Run[T]:
        """One pass: the next epoch, the given `epoch`, or the rest of the one in `state`.

        `state` may list the states of all ranks, whose number may then change. `memory_limit` caps
        read-ahead, in bytes. Raises `StateError` if the state does not fit this pipeline, or cannot
        be resumed exactly.

            with pipeline.iterate(state=saved) as run:
                for batch in run:
                    saved = run.state_dict()
        """
        if epoch is not None and state is not None:
            raise ArgumentError("give epoch or state, not both: a state holds its epoch")
        if epoch is not None:
            epoch = checks.integer("epoch", epoch, 0)
        if memory_limit is not None:
            memory_limit = math.ceil(checks.number("memory_limit (in bytes)", memory_limit))
        return Run(self._node, epoch, state, memory_limit)

    def __iter__(self) -> Run[T]:
        return self.iterate()

    def __aiter__(self) -> Run[T]:
        return self.iterate()

    async def collect(self) -> list[T]:
        """All the elements: the async `list(pipeline)`.

        An error of any stage is raised here, and the elements before it are discarded.

            assert await ap.range(3).collect() == [0, 1, 2]
        """
        async with self.iterate() as run:
            return await run._collect()

    def __len__(self) -> int:
        length = found_length(self._node)
        if length is None or length == math.inf:
            why = "is endless" if length else "has a length that only running it can tell"
            if not length and self._node.could_have_index:
                why += ". A reader with index=True knows how many records it has"
            raise ArgumentTypeError(f"this pipeline {why}")
        return int(length)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Pipeline({_chain(self._node)})"


def _call(fn: AnyFn, given: int = 1, **placing: Any) -> AnyFn:
    call = adapt(checks.function("fn", fn), **placing)
    check_arity(call, given, "pass unpack=True to spread a tuple over them")
    return call


def _of_element(name: str, fn: AnyFn) -> AnyFn:
    check_arity(fn, 1, f"{name} takes the whole element, as in lambda pair: len(pair[0])")
    return checks.function(name, fn)


def _chain(node: Node) -> str:
    if len(node.inputs) > 1:
        return f"{node.kind}({', '.join(map(_chain, node.inputs))})"
    before = [_chain(source) for source in node.inputs]
    label = node.name if node.name != node.kind else describe(node.kind, node.settings)
    return " -> ".join([*before, label])
