"""JPEGs decoded on the device, and then one kernel for the rest of the recipe."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncpipe.calls.parallel import ParallelLoop
from asyncpipe.cuda import idle
from asyncpipe.cuda.codec import CodecDecoder
from asyncpipe.cuda.consumer import Consumer
from asyncpipe.cuda.delivery import Pending
from asyncpipe.image.batches import Failures, Row
from asyncpipe.image.headers import Encoded, Turn
from asyncpipe.image.pixels import decode_whole
from asyncpipe.image.recipe import Choice, Recipe

if TYPE_CHECKING:
    from numpy.typing import NDArray

_DECODERS = 2  # One parses and uploads its batch while the other's is in the engines.
_BLOCK = 256
_VIEW = np.dtype("i8,i8,i8,i4,i4,i4,f4")  # `struct View` in render.cu.

_compiling = threading.Lock()
_kernels: dict[tuple[Any, int, str], Any] = {}


class PendingImages(Pending):
    """Decoded images that await the kernel. Cutting and joining their batches moves no pixel."""

    def __init__(
        self, recipe: Recipe, fill: Callable[..., object], rows: list[Any], owners: list[object]
    ) -> None:
        shape = (len(rows), *recipe.shape)
        super().__init__(shape, np.dtype(recipe.dtype), partial(fill, rows, owners))
        self._like, self._rows, self._owners = partial(PendingImages, recipe, fill), rows, owners

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, part: slice) -> PendingImages:
        return self._like(self._rows[part], self._owners)

    def __add__(self, other: PendingImages) -> PendingImages:
        return self._like(self._rows + other._rows, self._owners + other._owners)


class GpuRenderer:
    """Decodes on streams that never wait for the consumer, so it overlaps the training step."""

    def __init__(self, recipe: Recipe, parallel: ParallelLoop, consumer: Consumer) -> None:
        self._recipe, self._parallel, self._consumer = recipe, parallel, consumer
        self._free_streams: queue.LifoQueue[str] = queue.LifoQueue()
        for number in range(_DECODERS):
            self._free_streams.put(f"decode {number}")
        self._closed = False

    def render(self, rows: list[Row], failures: Failures) -> Pending:
        recipe, consumer = self._recipe, self._consumer
        addresses, owners = self._decode([row.image for row in rows])
        pixels: list[Any] = addresses  # An array on the host takes the place of each 0.
        # The CPU takes the rest, and so has the last word on what is a bad image.
        rest = [index for index, address in enumerate(pixels) if not address]

        def on_cpu(turn: int) -> None:
            place, image, _ = rows[rest[turn]]
            pixels[rest[turn]] = failures.attempt(place, decode_whole, image)

        self._parallel.map(on_cpu, len(rest))
        kept = [(rows[index], pixels[index]) for index in failures.survivors(rows)]
        fill = partial(_fill, consumer.cupy, _kernel(consumer, recipe.dtype), recipe)
        return PendingImages(recipe, fill, kept, [owners])

    def _decode(self, images: list[Encoded]) -> tuple[list[int], object]:
        consumer = self._consumer
        key = _Decoder, consumer.cupy, consumer.ordinal
        name = self._free_streams.get()
        try:
            if self._closed:
                raise CancelledError
            stream = consumer.side_stream(name)
            decoder: _Decoder = idle.take(key) or _Decoder(consumer.cupy, consumer.ordinal)
            try:
                with consumer.current(), stream:
                    return decoder.decode(images, stream)
            finally:
                idle.keep(key, decoder, close_at_exit=True)  # Before its library goes.
        finally:
            self._free_streams.put(name)

    def close(self) -> None:
        self._closed = True


class _Decoder:
    """nvImageCodec for the images that it can take. It is made when the first of those comes."""

    def __init__(self, cupy: Any, ordinal: int) -> None:
        self._cupy, self._ordinal = cupy, ordinal
        self._codec: CodecDecoder | None = None

    def decode(self, images: list[Encoded], stream: Any) -> tuple[list[int], object]:
        """The address of each finished image, as its file stores it, or 0, and their owner."""
        if not (jpegs := [image for image in images if image.plain_jpeg]):
            return [0] * len(images), None
        self._codec = self._codec or CodecDecoder(self._ordinal)
        try:
            found, owner = self._codec.decode(jpegs, stream)
        finally:
            # A decoder's own buffers are in use until then.
            stream.record(self._cupy.cuda.Event(block=True, disable_timing=True)).synchronize()
        addresses = iter(found)
        return [next(addresses) if image.plain_jpeg else 0 for image in images], owner

    def close(self) -> None:
        self._cupy.cuda.runtime.setDevice(self._ordinal)
        if self._codec is not None:
            self._codec.close()


def _fill(
    cupy: Any,
    kernel: Any,
    recipe: Recipe,
    rows: list[tuple[Row, Any]],
    owners: object,
    out: Any,
    stream: Any,
) -> object:
    uploads = []

    def upload(host: NDArray[Any]) -> Any:
        uploads.append(array := cupy.empty(host.shape, host.dtype))
        array.set(host, stream=stream)
        return array

    views = [
        _view(pixels, image.height, image.width, image.turn, choice)
        if type(pixels) is int
        else _view(upload(pixels).data.ptr, *image.upright_size, Turn(), choice)
        for (_, image, choice), pixels in rows
    ]
    table = np.array(views, _VIEW).view(np.uint8)
    arrays = upload(table), upload(recipe.levels), out
    numbers = map(np.int32, (*recipe.size, recipe.layout == "CHW"))
    tiles = -(-recipe.size[0] * recipe.size[1] // _BLOCK)
    kernel((len(rows) * tiles,), (_BLOCK,), (*arrays, *numbers))
    return table, uploads, owners


def _view(address: int, height: int, width: int, turn: Turn, choice: Choice) -> tuple[Any, ...]:
    row_step, column_step = 3 * width, 3
    transpose, flip_rows, flip_columns = turn
    if transpose:
        height, width, row_step, column_step = width, height, column_step, row_step
    if flip_rows:
        address, row_step = address + (height - 1) * row_step, -row_step
    if flip_columns:
        address, column_step = address + (width - 1) * column_step, -column_step
    (top, left, rows, columns), mirror, gain = choice
    corner = address + top * row_step + left * column_step
    return corner, row_step, column_step, rows, columns, mirror, gain


def _kernel(consumer: Consumer, dtype: str) -> Any:
    """Compiled by one thread, since NVRTC can fail if several make its first call together."""
    key = consumer.cupy, consumer.ordinal, dtype
    with _compiling:
        if key not in _kernels:
            source = Path(__file__).with_name("render.cu").read_text()
            kernel = consumer.cupy.RawKernel(source, f"render_{dtype}")
            with consumer.current():
                kernel.compile()
            _kernels[key] = kernel
        return _kernels[key]
