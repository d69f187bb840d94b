"""JPEGs through nvImageCodec, and then one kernel for the rest of the recipe."""

from __future__ import annotations

import functools
import threading
from concurrent.futures import CancelledError
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncpipe.core import machine, threads
from asyncpipe.core.errors import DeviceError, MissingExtra
from asyncpipe.cuda.consumer import Consumer, load
from asyncpipe.cuda.delivery import Pending
from asyncpipe.executors.crew import Crew
from asyncpipe.image.batches import Failures, Row
from asyncpipe.image.headers import Encoded, Turn
from asyncpipe.image.pixels import decode_whole
from asyncpipe.image.recipe import Choice, Recipe

if TYPE_CHECKING:
    from numpy.typing import NDArray

CODEC = "nvidia.nvimgcodec"
_DECODER_THREADS = 4  # Enough to keep an H100's decoder busy.
_BLOCK = 256
_VIEW = np.dtype("i8,i8,i8,i4,i4,i4,f4")  # `struct View` in render.cu.


def has_codec() -> bool:
    try:
        return bool(load(CODEC))
    except MissingExtra:
        return False


class GpuRenderer:
    """Decodes on a stream that never waits for the consumer, so it overlaps the training step."""

    def __init__(self, recipe: Recipe, crew: Crew, consumer: Consumer) -> None:
        self._recipe, self._crew, self._consumer = recipe, crew, consumer
        self._lock = threading.Lock()
        self._decoder: Any = None  # Slow to make, so not here on the loop.
        self._closed = False

    def render(self, rows: list[Row], failures: Failures) -> Pending:
        recipe, consumer = self._recipe, self._consumer
        pixels, decoded = self._decode(rows)
        # The CPU takes the rest, and so has the last word on what is a bad image.
        rest = [index for index, each in enumerate(pixels) if each is None]

        def on_cpu(turn: int) -> None:
            place, image, _ = rows[rest[turn]]
            pixels[rest[turn]] = failures.attempt(place, decode_whole, image)

        self._crew.map(on_cpu, len(rest))
        kept = [(rows[index], pixels[index]) for index in failures.survivors(rows)]
        fill = partial(_fill, consumer.cupy, recipe, kept, decoded)
        return Pending((len(kept), *recipe.shape), np.dtype(recipe.dtype), fill)

    def _decode(self, rows: list[Row]) -> tuple[list[Any], Any]:
        """Each image on the device as its file stores it, or None, and the event of their end."""
        consumer, codec = self._consumer, load(CODEC)
        stream = consumer.side_stream("decode")
        sources = [row.image.data for row in rows if row.image.plain_jpeg]
        # The kernel turns images for free, and by the same reading of the tag as the CPU.
        params = codec.DecodeParams(apply_exif_orientation=False)
        with self._lock, consumer.current():
            if self._closed:
                raise CancelledError
            if self._decoder is None:
                count = max(1, min(_DECODER_THREADS, machine.cores() - 1))
                self._decoder = codec.Decoder(device_id=consumer.ordinal, max_num_cpu_threads=count)
            images = iter(self._decoder.decode(sources, params=params, cuda_stream=stream.ptr))
            decoded = stream.record()
        return [next(images) if row.image.plain_jpeg else None for row in rows], decoded

    def close(self) -> None:
        self._closed = True
        threads.start(self._release)

    def _release(self) -> None:
        with self._lock:
            self._decoder = None


def _fill(
    cupy: Any, recipe: Recipe, rows: list[tuple[Row, Any]], decoded: Any, out: Any, stream: Any
) -> object:
    uploads = []

    def upload(host: NDArray[Any]) -> Any:
        uploads.append(array := cupy.empty(host.shape, host.dtype))
        array.set(host, stream=stream)
        return array

    views = [
        _view(upload(pixels).data.ptr, *image.upright_size, Turn(), choice)
        if isinstance(pixels, np.ndarray)
        else _view(_address(pixels, image), image.height, image.width, image.turn, choice)
        for (_, image, choice), pixels in rows
    ]
    table = np.array(views, _VIEW).view(np.uint8)
    arrays = upload(table), upload(recipe.levels), out
    numbers = map(np.int32, (*recipe.size, recipe.layout == "CHW"))
    tiles = -(-recipe.size[0] * recipe.size[1] // _BLOCK)
    stream.wait_event(decoded)
    _kernel(cupy, recipe.dtype)((len(rows) * tiles,), (_BLOCK,), (*arrays, *numbers))
    return table, uploads


def _address(pixels: Any, image: Encoded) -> int:
    """The kernel trusts the header's size, so anything else would read out of bounds."""
    interface = pixels.__cuda_array_interface__
    packed = interface["strides"] in (None, (3 * image.width, 3, 1))
    if interface["shape"] != (image.height, image.width, 3) or not packed:
        raise DeviceError(
            f"nvImageCodec gave {interface['shape']} with strides {interface['strides']} for a "
            f"JPEG of {image.height} x {image.width} pixels: decode it with device='cpu'"
        )
    address: int = interface["data"][0]
    return address


def _view(address: int, height: int, width: int, turn: Turn, choice: Choice) -> tuple[Any, ...]:
    row_step, column_step = 3 * width, 3
    if turn.transpose:
        height, width, row_step, column_step = width, height, column_step, row_step
    if turn.flip_rows:
        address, row_step = address + (height - 1) * row_step, -row_step
    if turn.flip_columns:
        address, column_step = address + (width - 1) * column_step, -column_step
    box = choice.box
    corner = address + box.top * row_step + box.left * column_step
    return corner, row_step, column_step, box.height, box.width, choice.mirror, choice.gain


@functools.cache
def _kernel(cupy: Any, dtype: str) -> Any:
    return cupy.RawKernel(Path(__file__).with_name("render.cu").read_text(), f"render_{dtype}")
