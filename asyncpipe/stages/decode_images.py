"""`decode_images`: batches of encoded images to one array each, on the CPU or a GPU."""

import dataclasses
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.calls.function import Function
from asyncpipe.calls.ledgers import hand_over_calls
from asyncpipe.calls.options import Calls
from asyncpipe.calls.parallel import ParallelLoop
from asyncpipe.calls.stream import call_each
from asyncpipe.core import checks, faults, handover, machine, tree
from asyncpipe.core.arrays import ArrayPool
from asyncpipe.core.checks import AUTOTUNE
from asyncpipe.core.chunk import Chunk, State, Stream, tagged
from asyncpipe.core.context import Context, Shared
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError, ElementError
from asyncpipe.core.handover import Change
from asyncpipe.core.node import Node
from asyncpipe.core.randomness import derive
from asyncpipe.cuda.codec import has_codec, load_codec
from asyncpipe.cuda.consumer import Target, choose
from asyncpipe.cuda.images import GpuRenderer
from asyncpipe.cuda.leaves import as_tensors
from asyncpipe.elements.batch_rows import take_rows
from asyncpipe.elements.columns import OnColumns
from asyncpipe.image.batches import CpuRenderer, Failures, Renderer, cut_masks, plan, stack_masks
from asyncpipe.image.errors import name_in
from asyncpipe.image.headers import MAX_PIXELS, as_file
from asyncpipe.image.libraries import library
from asyncpipe.image.recipe import Recipe
from asyncpipe.sources.files import file_versions
from asyncpipe.stages.refill import Refill, Shortened
from asyncpipe.stages.to_device import bind_device, delivery_to, to_device
from asyncpipe.storage.config import File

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
    columns, *masks = _checked_columns(input_col, output_col) or [None]
    options = Options(
        framework,
        columns,
        tuple(filter(None, masks)),
        checks.integer("max_pixels", max_pixels),
        checks.tunable("concurrency", concurrency),
        checks.on_error(on_error),
    )
    for name in "cv2", "simplejpeg":  # A GPU leaves some images to the CPU too.
        library(name)
    stage = partial(DecodeImages, source, recipe, checks.seed(seed))
    target = choose(device, framework)
    lacks_codec = target is not None and device == "auto" and not has_codec()
    undelivered = options._replace(framework="cupy")
    # Filling up resumes by reading a batch again, which must not cost a pipeline its checkpoints.
    may_read_again = source.traits.unresumable or not source.traits.unordered
    if options.on_error != "raise" and may_read_again and _has_full_batches(source):
        decoded = stage(undelivered._replace(is_refilled=True), None if lacks_codec else target)
        return to_device(Refill(decoded), device, framework)
    if lacks_codec:
        return to_device(stage(undelivered, None), device, framework)
    return stage(options, target)


def _checked_columns(input_col: Any, output_col: Any) -> list[OnColumns | None]:
    """The column of the images, and then those of their masks."""
    if input_col is None:
        if output_col is not None:
            raise ArgumentError("output_col needs input_col, to say which column has the images")
        return []
    inputs = list(input_col) if isinstance(input_col, list | tuple) else [input_col]
    if output_col is None:
        outputs = [None] * len(inputs)
    else:
        outputs = list(output_col) if isinstance(output_col, list | tuple) else [output_col]
    if (
        not inputs
        or None in inputs
        or not all(isinstance(c, int | str | None) for c in inputs + outputs)
    ):
        raise ArgumentTypeError(
            "input_col and output_col must each be an index or a key, or a tuple of them for an "
            "image and its masks"
        )
    if len(outputs) != len(inputs):
        raise ArgumentError(f"output_col must have {len(inputs)} columns, as input_col has")
    return [OnColumns(list, [old], new) for old, new in zip(inputs, outputs, strict=True)]


def _has_full_batches(node: Node) -> bool:
    """Whether the nearest stage that makes batches promises one size, and may mix any rows."""
    while "drop_remainder" not in node.settings and len(node.inputs) == 1:
        node = node.source
    settings = node.settings
    return node.kind == "batch" and settings["drop_remainder"] and not settings.get("keyed")


class Options(NamedTuple):
    framework: str
    columns: OnColumns | None
    masks: tuple[OnColumns, ...]
    max_pixels: int
    concurrency: int | None
    on_error: faults.OnError
    is_refilled: bool = False  # The stages after it make full batches, and deliver them.


class Decoded(NamedTuple):
    position: int
    size: int
    batch: Any
    skipped: list[tuple[int, Exception, Any]]  # The index, the error and the row of each.
    files: list[File]  # That were read.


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
        self.content += tuple((mask.inputs, mask.output) for mask in options.masks)
        self.length = self.measure()
        self.declare_buffer()
        self.declare(
            makes_calls=True, device=(not options.is_refilled and target) or self.traits.device
        )
        self.declare_on_error(options.on_error)
        if recipe.is_random:
            self.declare_random(seed)

    def measure(self) -> float | None:
        return self.source.length if self._options.on_error == "raise" else None

    def hand_over(self, states: list[State], change: Change) -> State:
        calls = handover.parts_of(states, lambda state: _State(*state).calls)
        return _State(calls=hand_over_calls(self.source, calls, change))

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
        elif options.is_refilled:
            consumer = context.shared.devices[self._target]
            renderer, finish = keep(self, partial(GpuRenderer, recipe, parallel, consumer)), None
        else:
            delivery = delivery_to(context, self._target, self.calls)
            renderer = keep(self, partial(GpuRenderer, recipe, parallel, delivery.consumer))
            finish = delivery.send
        # A service's batch must keep a row for each caller; failing it has each tried alone.
        strict = options.on_error == "raise" or self.calls.served
        return partial(self._decode, renderer, parallel, finish, strict)

    def _decode(
        self,
        renderer: Renderer,
        parallel: ParallelLoop,
        finish: Callable[[Any], Any] | None,
        strict: bool,
        numbered: tuple[Any, int, int],
    ) -> Decoded:
        (batch, key, position), columns = numbered, self._options.columns
        encoded = batch if columns is None else columns.arguments(batch)[0]
        _check_column(encoded, columns is not None)
        size, recipe, max_pixels = len(encoded), self._recipe, self._options.max_pixels
        masks = [column.arguments(batch)[0] for column in self._options.masks]
        for column in masks:
            _check_column(column, True)
            if len(column) != size:
                raise ElementError(f"a batch has {size} images, but {len(column)} masks")
        failures = Failures(strict, partial(_name, batch, encoded))
        rows = plan(encoded, recipe, derive(key, position), max_pixels, failures, parallel)
        cuts = [
            cut_masks(each, rows, recipe.size, max_pixels, failures, parallel) for each in masks
        ]
        images = renderer.render(rows, failures)
        skipped = [
            (index, error, take_rows(batch, size, index))
            for index, error in sorted(failures.errors.items())
        ]
        kept = [index for index in range(size) if index not in failures.errors]
        if skipped:
            batch = take_rows(batch, size, kept)
        batch = images if columns is None else columns.place(batch, images)
        for place, cut in zip(self._options.masks, cuts, strict=True):
            batch = place.place(batch, stack_masks([cut[index] for index in kept], recipe))
        if self._options.is_refilled:
            batch = Shortened(batch, len(kept), size)
        files = [as_file(x) for each in (encoded, *masks) for x in each if type(x) is not bytes]
        batch = batch if finish is None else finish(batch)
        return Decoded(position, size, batch, skipped, list(filter(None, files)))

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
                    if decoded.files and (log := context.files_read) is not None:
                        versions = await file_versions(context, decoded.files)
                        for file, version in zip(decoded.files, versions, strict=True):
                            log[file] = version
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


def _name(batch: Any, encoded: Any, index: int) -> str:
    """The file or key of one image, from wherever the batch has it."""

    def text(column: Any) -> Any:
        is_listed = isinstance(column, list) or getattr(column, "dtype", None) == np.dtype(object)
        return column[index] if is_listed and len(column) == len(encoded) else None

    return name_in(as_file(encoded[index]) or tree.map_leaves(text, batch))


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
