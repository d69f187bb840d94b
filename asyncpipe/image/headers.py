"""What an encoded image says about itself, and whether all of it is there.

This runs before any decoder, because decoders differ: nvJPEG paints the missing part of a
truncated file grey, and all of them allocate whatever size the header claims.
"""

import os
import struct
import zlib
from typing import Any, NamedTuple

from asyncpipe.core.locations import is_local
from asyncpipe.image.errors import ImageError
from asyncpipe.image.libraries import opened_by_pillow
from asyncpipe.storage import local
from asyncpipe.storage.config import File
from asyncpipe.storage.reply import too_large

MAX_PIXELS = 1 << 27

_PNG = b"\x89PNG\r\n\x1a\n"
_EXIF = b"Exif\0\0"
_ORIENTATION = 0x0112
_JPEG_END = b"\xff\xd9"
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_BARE_MARKERS = frozenset({0x00, 0x01, 0xFF, *range(0xD0, 0xD9)})


class Turn(NamedTuple):
    """The steps, in this order, that bring stored pixels upright."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False


_UPRIGHT = Turn()
_EXIF_TURNS = {
    2: Turn(False, False, True),
    3: Turn(False, True, True),
    4: Turn(False, True, False),
    5: Turn(True, False, False),
    6: Turn(True, False, True),
    7: Turn(True, True, True),
    8: Turn(True, True, False),
}


class Encoded(NamedTuple):
    data: bytes
    format: str
    height: int  # As stored, like the width.
    width: int
    turn: Turn
    # Grey or colour, 8 bits, Huffman-coded: what every decoder reads alike.
    plain_jpeg: bool = False
    lacks_end: bool = False  # Only decoding it will show whether all its pixels are there.

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.turn.transpose else (self.height, self.width)


def as_file(source: Any) -> File | None:
    """The file that stands for an image. A plain string may be anything, so it is not taken."""
    return File(source) if isinstance(source, File | os.PathLike) else None


def examine(data: Any, max_pixels: int = MAX_PIXELS) -> Encoded:
    """`data` is bytes or a file, which is then read."""
    if not isinstance(data, bytes) and (file := as_file(data)) is not None:
        data = _read(file)
    elif not isinstance(data, bytes):
        try:
            data = memoryview(data).tobytes()
        except TypeError:
            hint = "; fetch() turns paths and URLs into bytes" if isinstance(data, str) else ""
            raise ImageError(
                f"an image must be bytes or a File, not {type(data).__name__}{hint}"
            ) from None
    try:
        if data.startswith(b"\xff\xd8"):
            image = _jpeg(data)
        elif data.startswith(_PNG):
            image = _png(data)
        elif data.startswith(b"RIFF") and data.startswith(b"WEBP", 8):
            image = _webp(data)
        elif data:
            image = _other(data)
        else:
            raise ImageError("the image is empty: it has 0 bytes")
    except (EOFError, IndexError, struct.error):
        raise ImageError(f"the image is truncated after {len(data):,} bytes") from None
    if not image.height or not image.width:
        raise ImageError(f"the {image.format} image is damaged: its header gives no size")
    if image.height * image.width > max_pixels:
        raise ImageError(
            f"the image has {image.height:,} x {image.width:,} pixels, more than "
            f"max_pixels={max_pixels:,}: raise that if such images are expected"
        )
    return image


def _read(file: File) -> bytes:
    if is_local(file):
        return local.read_any(file, file.storage)[0]
    limit = file.storage.max_object_size
    with file.open() as stream:
        if stream.seek(0, os.SEEK_END) > limit:
            raise too_large(file)
        stream.seek(0)
        return stream.read()


def _jpeg(data: bytes) -> Encoded:
    height = width = marker = 0
    turn, plain, has_one_scan, channels, at = None, False, False, 0, 2
    while marker != 0xDA:  # The first scan.
        if data[at] != 0xFF and (at := data.find(b"\xff", at)) < 0:
            raise EOFError
        marker = data[at + 1]
        if marker in _JPEG_BARE_MARKERS:
            at += 1
            continue
        end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker in _JPEG_FRAMES and not height:
            bits, height, width, channels = struct.unpack_from(">BHHB", data, at + 4)
            plain = marker <= 0xC2 and bits == 8 and channels in (1, 3)
            has_one_scan = marker <= 0xC1
        elif marker == 0xDA:
            has_one_scan = has_one_scan and data[at + 4] == channels
        elif marker == 0xE1 and turn is None and data.startswith(_EXIF, at + 4):
            turn = _turn(data[at + 4 : end])
        at = end
    # Scans escape the end marker, and a thumbnail's own lies before them.
    if data.rfind(_JPEG_END, at) >= 0:
        return Encoded(data, "JPEG", height, width, turn or _UPRIGHT, plain)
    if not has_one_scan or at >= len(data):  # No decoder notices that whole scans are missing.
        raise EOFError
    return Encoded(data + _JPEG_END, "JPEG", height, width, turn or _UPRIGHT, lacks_end=True)


def _png(data: bytes) -> Encoded:
    height = width = 0
    turn, kind, at = _UPRIGHT, b"", len(_PNG)
    while kind != b"IEND" and at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"IHDR" and at == len(_PNG):
            width, height = struct.unpack_from(">II", data, at + 8)
        elif kind == b"eXIf":
            turn = _turn(data[at + 8 : at + 8 + length])
        at += 12 + length
    lacks_end = kind != b"IEND" or at > len(data)
    if lacks_end and (not height or b"IDAT" not in data):
        raise EOFError
    return Encoded(data, "PNG", height, width, turn, lacks_end=lacks_end)


def check_png_pixels(data: bytes) -> None:
    """Pillow passes over the checksums of the pixels, and so reads some damage as colours."""
    at = len(_PNG)
    while at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"IEND":
            return
        body, at = memoryview(data)[at + 4 : at + 8 + length], at + 12 + length
        stated = data[at - 4 : at]
        if kind == b"IDAT" and len(stated) == 4 and int.from_bytes(stated) != zlib.crc32(body):
            raise ImageError("the PNG image is damaged: the checksum of its pixels is wrong")


def _webp(data: bytes) -> Encoded:
    height = width = 0
    turn, at = _UPRIGHT, 12
    end = 8 + struct.unpack_from("<I", data, 4)[0]
    if end > len(data):
        raise EOFError
    first = data[12:16]
    if first == b"VP8 ":
        width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))
    elif first == b"VP8L":
        (sides,) = struct.unpack_from("<I", data, 21)
        width, height = (sides & 0x3FFF) + 1, (sides >> 14 & 0x3FFF) + 1
    elif first == b"VP8X":
        width, height = (int.from_bytes(data[i : i + 3], "little") + 1 for i in (24, 27))
        while at + 8 <= end:
            kind, length = struct.unpack_from("<4sI", data, at)
            if kind == b"EXIF":
                turn = _turn(data[at + 8 : at + 8 + length])
            at += 8 + length + length % 2
    return Encoded(data, "WebP", height, width, turn)


def _other(data: bytes) -> Encoded:
    with opened_by_pillow(data) as image:
        # Pillow turns a TIFF upright by itself.
        orientation = None if image.format == "TIFF" else image.getexif().get(_ORIENTATION)
        turn = _EXIF_TURNS.get(orientation or 0, _UPRIGHT)
        return Encoded(data, image.format, image.height, image.width, turn)


def _turn(exif: bytes) -> Turn:
    """The orientation tag of the first directory. Damaged metadata does not spoil an image."""
    exif = exif.removeprefix(_EXIF)
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (start,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, start)
        for at in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, at)
            if tag == _ORIENTATION:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), exif, at + 8)
                return _EXIF_TURNS.get(value, _UPRIGHT)
    except struct.error:
        pass
    return _UPRIGHT
