"""nvImageCodec, which decodes JPEGs of every usual kind on any GPU."""

import contextlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from asyncpipe.core import machine
from asyncpipe.core.errors import DeviceError, MissingExtra
from asyncpipe.cuda.consumer import load
from asyncpipe.image.headers import Encoded

_MODULE = "nvidia.nvimgcodec"
_THREADS = 4
_UNUSED_CODECS = re.compile(rb"nvjpeg2k|nvjpeg2000|nvtiff", re.IGNORECASE)

_importing = threading.Lock()


def load_codec() -> Any:
    with _importing, contextlib.nullcontext() if _MODULE in sys.modules else _filtered_stderr():
        return load(_MODULE)


def has_codec() -> bool:
    try:
        return bool(load_codec())
    except MissingExtra:
        return False


@contextlib.contextmanager
def _filtered_stderr() -> Iterator[None]:
    """Its import reports JPEG 2000 and TIFF as missing, from C++, and no setting stops all that."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # There is no standard error, or nowhere to write.
            stack.callback(os.close, original := os.dup(2))
            captured = stack.enter_context(tempfile.TemporaryFile())
            stack.callback(_pass_on, captured, original)
            os.dup2(captured.fileno(), 2)
        yield


def _pass_on(captured: Any, original: int) -> None:
    os.dup2(original, 2)
    captured.seek(0)
    with contextlib.suppress(OSError):
        os.write(2, b"".join(line for line in captured if not _UNUSED_CODECS.search(line)))


class CodecDecoder:
    """For one thread at a time."""

    def __init__(self, ordinal: int) -> None:
        codec = load_codec()
        threads = max(1, min(_THREADS, machine.cores() - 1))
        self._decoder = codec.Decoder(device_id=ordinal, max_num_cpu_threads=threads)
        # The kernel turns images for free, and by the same reading of the tag as the CPU.
        self._params = codec.DecodeParams(apply_exif_orientation=False)

    def decode(self, images: Sequence[Encoded], stream: Any) -> tuple[list[int], object]:
        """The address of each image's pixels, or 0 if it was declined, and their owner."""
        files = [image.data for image in images]
        decoded = self._decoder.decode(files, params=self._params, cuda_stream=stream.ptr)
        return list(map(_address, decoded, images)), decoded

    def close(self) -> None:
        self._decoder = None


def _address(pixels: Any, image: Encoded) -> int:
    """The kernel trusts the header's size, so anything else would read out of bounds."""
    if pixels is None:
        return 0
    interface = pixels.__cuda_array_interface__
    packed = interface["strides"] in (None, (3 * image.width, 3, 1))
    if interface["shape"] != (image.height, image.width, 3) or not packed:
        raise DeviceError(
            f"nvImageCodec gave {interface['shape']} with strides {interface['strides']} for a "
            f"JPEG of {image.height} x {image.width} pixels: decode it with device='cpu'"
        )
    address: int = interface["data"][0]
    return address
