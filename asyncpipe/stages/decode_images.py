"""`decode_images`: batches of encoded images to one array each, on the CPU or a GPU."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.calls.function import Function
from asyncpipe.calls.options import Calls
from asyncpipe.calls.parallel import ParallelLoop
from asyncpipe.calls.stream import call_each
from asyncpipe.core import checks, faults, machine, tree
from asyncpipe.core.arrays import ArrayPool
from asyncpipe.core.checks import AUTOTUNE
from asyncpipe.core.chunk import Chunk, State, Stream, tagged
from asyncpipe.core.context import Context, Shared
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError, ElementError
from asyncpipe.core.node import Node
from asyncpipe.core.randomness import derive
from asyncpipe.cuda.codec import has_codec, load_codec
from asyncpipe.cuda.consumer import Target, choose
from asyncpipe.cuda.images import GpuRenderer
from asyncpipe.cuda.leaves import as_tensors
from asyncpipe.elements.columns import OnColumns
from asyncpipe.image.batches import CpuRenderer, Failures, Renderer, plan
from asyncpipe.image.headers import MAX_PIXELS
from asyncpipe.image.pixels import library
from asyncpipe.image.recipe import Recipe
from asyncpipe.stages.to_device import bind_device, delivery_to, to_device

_CPU_BATCHES = 2  # The threads go on to the next batch while the last images of one finish.
_GPU_BATCHES = 3  # One is examined, one decoded, and one waits for the consumer's stream.


def decode_images(
    source: Node,
    size: Any,
    *,
    device: Any = "auto",
    framework: str = "cupy",
    seed: int | None = None,
    input_col: Any = None,
    output_col: Any = None,
    max_pixels: int = MAX_PIXELS,
    concurrency: Any = AUTOTUNE,
    on_error: faults.OnError = "raise",
    **steps: Any,
) -> Node:
    recipe = Recipe.checked(size, **steps)
    if not all(isinstance(column, int | str | None) for column in (input_col, output_col)):
        raise ArgumentTypeError("input_col and output_col must each be one index or key")
    if input_col is None and output_col is not None:
        raise ArgumentError("output_col needs input_col, to say which column has the images")
    options = Options(
        framework,
        None if input_col is None else OnColumns(list, [input_col], output_col),
        checks.integer("max_pixels", max_pixels),
        checks.tunable("concurrency", concurrency),
        checks.on_error(on_error),
    )
    for name in "cv2", "simplejpeg":  # A GPU leaves some images to the CPU too.
        library(name)
    stage = partial(DecodeImages, source, recipe, checks.seed(seed))
    target = choose(device, framework)
    if target is not None and device == "auto" and not has_codec():
        return to_device(stage(options._replace(framework="cupy"), None), device, framework)
    return stage(options, target)


class Options(NamedTuple):
    framework: str
    columns: OnColumns | None
    max_pixels: int
    concurrency: int | None
    on_error: faults.OnError


class Decoded(NamedTuple):
    position: int
    size: int
    batch: Any
    skipped: list[tuple[int, Exception, Any]]  # The index, the error and the row of each.


class _State(NamedTuple):
    skipped: int = 0  # A hash of the rows that were.
    calls: State = None


class _Failures:
    in_a_row = 0


class DecodeImages(Node):
    """Its state is the same on every device."""

    kind = "decode_images"
    servable = True

    def __init__(
        self,
        source: Node,
        recipe: Recipe,
        seed: int | None,
        options: Options,
        target: Target | None,
    ) -> None:
        super().__init__(source)
        self.calls = Calls(concurrency=_GPU_BATCHES if target else _CPU_BATCHES)
        self._recipe, self._options, self._target = recipe, options, target
        columns = options.columns and (options.columns.inputs, options.columns.output)
        self.content = (dataclasses.astuple(recipe), columns, options.framework, options.max_pixels)
        self.length = source.length if options.on_error == "raise" else None
        self.declare_buffer()
        self.declare(makes_calls=True, device=target or self.traits.device)
        self.declare_on_error(options.on_error)
        if recipe.is_random:
            self.declare_random(seed)

    def bind(self, shared: Shared) -> None:
        if self._target is not None:
            bind_device(shared, self._target)
            load_codec()

    def _decoder(self, context: Context) -> Callable[[Any], Any]:
        recipe, options, keep = self._recipe, self._options, context.run_scope.keep
        threads = options.concurrency or machine.cores()
        parallel = keep((self, ParallelLoop), partial(ParallelLoop, threads))
        renderer: Renderer
        finish: Callable[[Any], Any] | None
        if self._target is None:
            allocator = self.needs.allocator
            allocate = allocator(context) if allocator else keep(self, ArrayPool).empty
            renderer = CpuRenderer(recipe, parallel, allocate)
            finish = as_tensors if options.framework == "torch" else None
        else:
            delivery = delivery_to(context, self._target, self.calls)
            renderer = keep(self, partial(GpuRenderer, recipe, parallel, delivery.consumer))
            finish = delivery.send
        # A service's batch must keep a row for each caller; failing it has each tried alone.
        strict = options.on_error == "raise" or self.calls.served
        return partial(self._decode, renderer, finish, strict)

    def _decode(
        self,
        renderer: Renderer,
        finish: Callable[[Any], Any] | None,
        strict: bool,
        numbered: tuple[Any, int, int],
    ) -> Decoded:
        (batch, key, position), columns = numbered, self._options.columns
        encoded = batch if columns is None else columns.arguments(batch)[0]
        _check_column(encoded, columns is not None)
        size, failures = len(encoded), Failures(strict)
        rows = plan(
            encoded, self._recipe, derive(key, position), self._options.max_pixels, failures
        )
        images = renderer.render(rows, failures)
        skipped = [
            (index, error, tree.map_leaves(partial(_take, size, index), batch))
            for index, error in sorted(failures.errors.items())
        ]
        if skipped:
            kept = [index for index in range(size) if index not in failures.errors]
            batch = tree.map_leaves(partial(_take, size, kept), batch)
        batch = images if columns is None else columns.place(batch, images)
        return Decoded(position, size, batch if finish is None else finish(batch), skipped)

    async def run(self, context: Context, state: State) -> Stream:
        digest, inner = _State(*state or ())
        key = context.random_key(self) if self._recipe.is_random else 0
        device = self.source.traits.device
        function = Function(self._decoder(context), key=key, is_ours=True, device=device)
        stream = call_each(context, self.source.open_ahead, inner, function, self.calls)
        async with aclosing(stream):
            async for chunk in stream:
                for index, decoded in enumerate(chunk.items):
                    await self._report(context, decoded)
                    for row, _, _ in decoded.skipped:
                        digest = derive(digest, decoded.position, row) % (1 << 32)
                    if len(decoded.skipped) < max(decoded.size, 1):
                        _, after, tickets = chunk.cut(index, index + 1)
                        yield Chunk([decoded.batch], partial(tagged, digest, after), tickets)
                del chunk, decoded

    async def _report(self, context: Context, decoded: Decoded) -> None:
        """The meter's own count of failures in a row will not do: the calls reset it."""
        meter, failures, following = context.meter, context.learned(_Failures), 0
        for index, error, row in decoded.skipped:
            meter.failures_in_a_row = failures.in_a_row if index == following else 0
            where = f"at image {index} of element {decoded.position}"
            await faults.report(context, self._options.on_error, error, row, where)
            failures.in_a_row, following = meter.failures_in_a_row, index + 1
        if following < decoded.size:
            failures.in_a_row = 0


def _check_column(encoded: Any, chosen: bool) -> None:
    if isinstance(encoded, list) or getattr(encoded, "dtype", None) == np.dtype(object):
        return
    if tree.branches(encoded) is not None and not chosen:
        problem = "say which column has them with input_col="
    elif tree.branches(encoded) is not None:
        problem = "that column has fields of its own, so map it to its bytes before batch()"
    else:
        problem = "put batch() before it, or use asyncpipe.image.decode in a map"
    raise ElementError(
        f"decode_images needs a list of encoded images, not a {type(encoded).__name__}: {problem}"
    )


def _take(size: int, rows: int | Sequence[int], column: Any) -> Any:
    """One row, or several, of a column. What has no rows belongs to the whole batch."""
    if not isinstance(column, list) and not getattr(column, "shape", ()):
        return column
    if len(column) != size:
        raise ElementError(
            f"cannot skip an image's row: there are {size} images, but a column has {len(column)}"
        )
    if isinstance(column, list) and not isinstance(rows, int):
        return [column[index] for index in rows]
    return column[rows]
