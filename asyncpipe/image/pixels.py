"""Decoding and resampling on the CPU. The heavy calls all release the GIL."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from asyncpipe.image.errors import ImageError
from asyncpipe.image.headers import Encoded, check_png_pixels
from asyncpipe.image.libraries import library, opened_by_pillow

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Pixels = NDArray[np.uint8]

Size = tuple[int, int]

# libjpeg's words for pixels that it had to make up. Its other complaints are about form alone.
_LOST_PIXELS = re.compile("premature end|bad huffman|bad arithmetic|instead of rst", re.IGNORECASE)
_BITS_PER_SAMPLE = 258  # A TIFF tag.


class Box(NamedTuple):
    """A part of an upright image. Only a reduced decode makes its numbers fractional."""

    top: float
    left: float
    height: float
    width: float


def decode_box(image: Encoded, box: Box, size: Size, out: Pixels | None = None) -> Pixels:
    """One part of the image at `size`. A large JPEG is decoded at 1/2, 1/4 or 1/8 to begin with."""
    shrink = min(box.height / size[0], box.width / size[1]) if image.plain_jpeg else 1
    factor = 8 if shrink >= 8 else 4 if shrink >= 4 else 1 + (shrink >= 2)
    # The resize averages away what smooth upsampling of the colours would add. A crop does without
    # this, so that it equals decoding first and cropping afterwards.
    rough = shrink >= 1.5 and box == (0, 0, *image.upright_size)
    pixels, factor = _stored(image, factor, rough=rough)
    pixels = _upright(pixels, image)
    if factor > 1:
        # The last stored row and column stand for fewer pixels, and a flip brings them first.
        height, width = image.upright_size
        top = box.top + (-height % factor) * image.turn.flip_rows
        left = box.left + (-width % factor) * image.turn.flip_columns
        box = Box(top / factor, left / factor, box.height / factor, box.width / factor)
    return resample(pixels, box, size, out, averaged=factor > 1)


def decode_whole(image: Encoded) -> Pixels:
    return _upright(_stored(image, 1)[0], image)


def _stored(image: Encoded, factor: int, *, rough: bool = False) -> tuple[Pixels, int]:
    """The pixels as the file orders them, and the factor by which they really were reduced."""
    if image.format == "JPEG":
        height, width = -(-image.height // factor), -(-image.width // factor)
        # libjpeg picks the smallest scale that reaches the size, which is ambiguous for slivers.
        if factor == 1 or min(height, width) < 8:
            height, width, factor = 0, 0, 1
        try:
            decoded = library("simplejpeg").decode_jpeg(
                image.data,
                min_height=height,
                min_width=width,
                min_factor=factor,
                fastupsample=rough,
            )
        except ValueError as error:
            if image.lacks_end:
                raise ImageError(f"the JPEG image is truncated: {error}") from None
            if _LOST_PIXELS.search(str(error)):
                raise ImageError(f"the JPEG image is damaged: {error}") from None
        else:
            if image.plain_jpeg:  # Any other was decoded only to find damage, which Pillow hides.
                return decoded, factor
    pixels = (
        _png_or_webp(image) if image.format in ("PNG", "WebP") and not image.lacks_end else None
    )
    if pixels is None or pixels.shape != (image.height, image.width, 3):
        pixels = _by_pillow(image, _as_rgb)
    return pixels, 1


def _by_pillow(image: Encoded, convert: Callable[[Any], NDArray[Any]]) -> NDArray[Any]:
    """Every rarer format, and the files of the common ones that the quick decoders refuse."""
    if image.format == "PNG":
        check_png_pixels(image.data)
    with opened_by_pillow(image.data, image.format) as opened:
        # Its size is checked before and after, since only that of the header is known to be safe.
        pixels = convert(opened) if opened.size == (image.width, image.height) else None
    if pixels is None or pixels.shape[:2] != (image.height, image.width):
        raise ImageError(f"the {image.format} image is damaged: its pixels cannot be decoded")
    return pixels


def _as_rgb(opened: Any) -> Pixels:
    if opened.mode.startswith("I;16") or (opened.mode, opened.format) == ("I", "PPM"):
        grey: Pixels = (np.array(opened) >> 8).astype(np.uint8)  # Pillow would clip it at 255.
        return grey[..., None].repeat(3, axis=2)
    if opened.mode in ("F", "I"):
        return _as_bytes(np.array(opened))[..., None].repeat(3, axis=2)
    opened.load()
    opened.info.pop("transparency", None)  # It is dropped anyway, and Pillow would warn of that.
    return np.array(opened.convert("RGB"))


def _as_bytes(values: NDArray[Any]) -> Pixels:
    """No file says what range floats or wide integers have, and Pillow would clip them."""
    with np.errstate(invalid="ignore"):
        grey = values.astype(np.uint8)
    if not np.array_equal(grey, values):
        raise ImageError(
            f"the image has {values.dtype.name} values from {values.min():g} to {values.max():g}, "
            "which do not fit in 8 bits. Read them with image.decode(mode='raw'), and scale them "
            "as your data needs"
        )
    return grey


def decode_raw(image: Encoded) -> NDArray[Any]:
    """The upright values that the file stores, such as palette indices, in their own type."""
    if image.format == "JPEG":
        _stored(image, 8)  # Only to find damage.
    pixels = _deep_colour(image) if _has_deep_colour(image) else _by_pillow(image, _as_stored)
    transpose, rows, columns = image.turn
    pixels = pixels.swapaxes(0, 1) if transpose else pixels
    dtype = np.dtype(np.uint8) if pixels.dtype == bool else pixels.dtype.newbyteorder("=")
    return np.ascontiguousarray(pixels[:: -1 if rows else 1, :: -1 if columns else 1], dtype)


def _as_stored(opened: Any) -> NDArray[Any]:
    largest, values = _stretched_from(opened), np.array(opened)
    if largest:
        values[...] = np.rint(values * (largest / (255 if values.dtype == np.uint8 else 65535)))
    return values


def _stretched_from(opened: Any) -> int:
    """The largest value that a PGM or PPM declares, if Pillow will stretch it to white; else 0."""
    if opened.format != "PPM" or opened.mode == "1":
        return 0
    decoder, _, _, arguments = opened.tile[0]
    return 0 if decoder == "raw" else int(arguments[-1])


def _has_deep_colour(image: Encoded) -> bool:
    """Whether it has several channels of 16 bits, as an optical flow does."""
    if image.format == "PNG":
        return image.data[24:26] in (b"\x10\2", b"\x10\4", b"\x10\6")
    if image.format not in ("TIFF", "PPM"):
        return False
    with opened_by_pillow(image.data, image.format) as opened:
        if len(opened.getbands()) == 1:
            return False
        if image.format == "TIFF":
            return 16 in opened.tag_v2.get(_BITS_PER_SAMPLE, ())
        return _stretched_from(opened) > 255


def _deep_colour(image: Encoded) -> NDArray[Any]:
    """By OpenCV, since Pillow would cut the values to 8 bits."""
    cv2, pixels = library("cv2"), None
    with suppress(cv2.error):
        pixels = cv2.imdecode(np.frombuffer(image.data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None or pixels.shape[:-1] != (image.height, image.width):
        raise ImageError(f"the {image.format} image is damaged: its pixels cannot be decoded")
    is_grey = image.format == "PNG" and image.data[25] == 4  # With alpha.
    values = np.take(pixels, [0, 3] if is_grey else [2, 1, 0, 3][: pixels.shape[2]], axis=2)
    # OpenCV misreads some of the ways in which a TIFF can lay out its channels.
    if image.format == "TIFF" and not np.array_equal(values >> 8, _by_pillow(image, np.array)):
        raise ImageError("the 16-bit channels of this TIFF cannot be read: use tifffile for it")
    return values


def nearest(pixels: NDArray[Any], box: Box, size: Size) -> NDArray[Any]:
    """Crop and resize without blending, so that a mask gains no value that it did not have."""
    rows, columns = (
        (start + (np.arange(count) + 0.5) * (length / count)).astype(np.intp)
        for start, length, count in zip(box[:2], box[2:], size, strict=True)
    )
    return pixels.take(rows, axis=0).take(columns, axis=1)


def _png_or_webp(image: Encoded) -> Pixels | None:
    cv2 = library("cv2")
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
    try:
        pixels: Pixels | None = cv2.imdecode(np.frombuffer(image.data, np.uint8), flags)
    except cv2.error:
        return None
    if pixels is not None:
        cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels)
    return pixels


def _upright(pixels: Pixels, image: Encoded) -> Pixels:
    transpose, rows, columns = image.turn
    if transpose:
        pixels = library("cv2").transpose(pixels)
    if rows or columns:
        library("cv2").flip(pixels, -1 if rows and columns else int(columns), dst=pixels)
    return pixels


def resample(
    pixels: Pixels, box: Box, size: Size, out: Pixels | None = None, *, averaged: bool = False
) -> Pixels:
    """Crop and resize, into `out` or a new array.

    A blur and a plain linear resize, which together spread as far as Pillow's antialiased
    bilinear filter does, take a fraction of its time. `averaged` pixels are blurred a bit already.
    """
    cv2 = library("cv2")
    top, left = int(box.top), int(box.left)
    pixels = pixels[top : math.ceil(box.top + box.height), left : math.ceil(box.left + box.width)]
    box = Box(box.top - top, box.left - left, box.height, box.width)
    y, x = (1 / max(1, box[2 + axis] // (2 * size[axis])) for axis in (0, 1))
    if min(y, x) < 1:
        # Blurring costs more the wider it is, so average most of the pixels away first.
        pixels = cv2.resize(pixels, None, fx=x, fy=y, interpolation=cv2.INTER_AREA)
        box, averaged = Box(box.top * y, box.left * x, box.height * y, box.width * x), True
    down, across = box.height / size[0], box.width / size[1]
    (rows, sigma_y), (columns, sigma_x) = _gaussian(down, averaged), _gaussian(across, averaged)
    if rows > 1 or columns > 1:
        pixels = cv2.GaussianBlur(
            pixels, (columns, rows), sigma_x, sigmaY=sigma_y, borderType=cv2.BORDER_REFLECT
        )
    if out is None:
        out = np.empty((*size, 3), np.uint8)
    if box == (0, 0, *pixels.shape[:2]):
        cv2.resize(pixels, size[::-1], dst=out, interpolation=cv2.INTER_LINEAR)
    else:
        matrix = np.array(
            [[across, 0, box.left + (across - 1) / 2], [0, down, box.top + (down - 1) / 2]]
        )
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        cv2.warpAffine(
            pixels, matrix, size[::-1], dst=out, flags=flags, borderMode=cv2.BORDER_REPLICATE
        )
    return out


def _gaussian(shrink: float, averaged: bool) -> tuple[int, float]:
    """The taps and sigma that bring a linear resize's variance, 1/6, up to `shrink`² / 6."""
    variance = (shrink * shrink - 1) / 6 - averaged / 12
    if variance < 0.02:
        return 1, 1.0
    if variance <= 2 / 3:
        variance = min(variance, 0.5)  # That is 1-2-1. Any flatter, and the finest detail leaks.
        # Three taps have less variance than their sigma says, so solve for it.
        return 3, math.sqrt(-0.5 / math.log(variance / (2 - 2 * variance)))
    sigma = math.sqrt(variance)
    return 2 * math.ceil(2 * sigma) + 1, sigma
