"""The JPEG engines that data-centre GPUs have, through nvJPEG's C interface.

nvImageCodec can use them too, but gives up the GIL several times for each image, and waiting to
get it back takes longer than the decoding. Here a whole batch is one call.
"""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

import numpy as np

from asyncpipe.image.headers import Encoded

_HARDWARE = 3  # NVJPEG_BACKEND_HARDWARE
_SMOOTH_COLOURS = 1 << 5  # NVJPEG_FLAGS_UPSAMPLING_WITH_INTERPOLATION, which is libjpeg's way.
_INTERLEAVED_RGB = 5  # NVJPEG_OUTPUT_RGBI
_ALIGNMENT = 256
_SIGNATURES: dict[str, list[Any]] = {
    "CreateEx": [c_int, c_void_p, c_void_p, c_uint, c_void_p],
    "Destroy": [c_void_p],
    "JpegStateCreate": [c_void_p, c_void_p],
    "JpegStateDestroy": [c_void_p],
    "JpegStreamCreate": [c_void_p, c_void_p],
    "JpegStreamDestroy": [c_void_p],
    "JpegStreamParseHeader": [c_void_p, c_char_p, c_size_t, c_void_p],
    "DecodeBatchedSupported": [c_void_p, c_void_p, c_void_p],
    "DecodeBatchedInitialize": [c_void_p, c_void_p, c_int, c_int, c_int],
    "DecodeBatched": [c_void_p] * 6,
}


@functools.cache
def libraries() -> tuple[Any, Any] | None:
    """nvJPEG twice: calls to the first give up the GIL, and calls to the second keep it."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib  # It comes with CuPy.

        path = load_nvidia_dynamic_lib("nvjpeg").abs_path
        both = ctypes.CDLL(path), ctypes.PyDLL(path)
        for library in both:
            for name, arguments in _SIGNATURES.items():
                getattr(library, f"nvjpeg{name}").argtypes = arguments
    except (AttributeError, ImportError, OSError, RuntimeError):
        return None
    return both


class HardwareDecoder:
    """For one thread at a time. On a GPU without the engines it declines every image."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._handle, self._state, self._header = c_void_p(), c_void_p(), c_void_p()
        both: tuple[Any, Any] = libraries() or (None, None)
        self._slow, self._quick = slow, _ = both
        self._works = slow is not None and not (
            slow.nvjpegCreateEx(_HARDWARE, None, None, _SMOOTH_COLOURS, byref(self._handle))
            or slow.nvjpegJpegStateCreate(self._handle, byref(self._state))
            or slow.nvjpegJpegStreamCreate(self._handle, byref(self._header))
        )

    def decode(self, images: Sequence[Encoded], stream: Any) -> tuple[list[int], object]:
        """The address of each image's pixels, or 0 if it was declined, and their owner."""
        addresses = np.zeros(len(images), np.int64)
        places = self._supported(images) if self._works else []
        if not places:
            return addresses.tolist(), None
        taken = [images[place] for place in places]
        pitches = 3 * np.array([image.width for image in taken])
        sizes = pitches * [image.height for image in taken]
        sizes += -sizes % _ALIGNMENT
        # Rounded up, so that batches of slightly different sizes can use the same block in turn.
        total = int(sizes.sum())
        pixels = self._cupy.empty((total + -total % (1 << total.bit_length() - 3),), np.uint8)
        outputs = np.zeros((len(taken), 2, 4), np.int64)  # nvjpegImage_t: 4 planes and 4 pitches.
        outputs[:, 0, 0], outputs[:, 1, 0] = pixels.data.ptr + sizes.cumsum() - sizes, pitches
        if self._decode([image.data for image in taken], outputs, stream):
            addresses[places] = outputs[:, 0, 0]
        return addresses.tolist(), pixels

    def _supported(self, images: Sequence[Encoded]) -> list[int]:
        """One image that the engines cannot take, such as a progressive one, would fail all."""
        parse = self._quick.nvjpegJpegStreamParseHeader
        ask = self._quick.nvjpegDecodeBatchedSupported
        handle, header, refused = self._handle, self._header, c_int()
        answer = byref(refused)
        return [
            place
            for place, image in enumerate(images)
            if not parse(handle, image.data, len(image.data), header)
            and not ask(handle, header, answer)
            and not refused.value
        ]

    def _decode(self, files: list[bytes], outputs: Any, stream: Any) -> bool:
        library, handle, state, count = self._slow, self._handle, self._state, len(files)
        data, lengths = (c_char_p * count)(*files), (c_size_t * count)(*map(len, files))
        return not (
            library.nvjpegDecodeBatchedInitialize(handle, state, count, 1, _INTERLEAVED_RGB)
            or library.nvjpegDecodeBatched(
                handle, state, data, lengths, outputs.ctypes.data, stream.ptr
            )
        )

    def close(self) -> None:
        if self._header:
            self._slow.nvjpegJpegStreamDestroy(self._header)
        if self._state:
            self._slow.nvjpegJpegStateDestroy(self._state)
        if self._handle:
            self._slow.nvjpegDestroy(self._handle)
