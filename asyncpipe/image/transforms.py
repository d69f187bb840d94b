"""The steps of a recipe for one image at a time, for `map` and `random_map`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from asyncpipe.core import checks
from asyncpipe.core.errors import ArgumentTypeError, ElementError
from asyncpipe.image import recipe
from asyncpipe.image.errors import ImageError, name_in, named
from asyncpipe.image.headers import MAX_PIXELS, Encoded, as_file, examine
from asyncpipe.image.libraries import library
from asyncpipe.image.pixels import (
    Box,
    Size,
    decode_box,
    decode_raw,
    decode_whole,
    nearest,
    resample,
)
from asyncpipe.storage.config import File

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from asyncpipe.image.pixels import Pixels

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def decode(
    data: bytes | bytearray | memoryview | File | os.PathLike[str],
    size: Size | None = None,
    *,
    mode: Literal["RGB", "L", "raw"] = "RGB",
    max_pixels: int = MAX_PIXELS,
) -> NDArray[Any]:
    """An image in any format that Pillow reads, as an upright array.

        files.fetch().map(lambda data: image.decode(data, (224, 224)), executor="thread")

    Args:
        data: its bytes, or a `File` or `Path`, which is read here and named in any error.
        size: the (height, width) to stretch it to.
        mode: "RGB" gives uint8 of (height, width, 3), and "L" grey uint8 of (height, width).
            "raw" gives the values as stored, such as a mask's palette indices or 16-bit depths,
            and resizes by the nearest pixel.
        max_pixels: a larger image is refused before it is decoded.

    Raises:
        ImageError: the image is empty, truncated, damaged, or over `max_pixels`. Unless the mode
            is "raw", also if it has floats or 32-bit integers that do not fit in 8 bits.
        StorageError: the file cannot be read.
    """
    checks.choice("mode", mode, "RGB", "L", "raw")
    size = None if size is None else recipe.check_size(size)
    try:
        return _decoded(examine(data, checks.integer("max_pixels", max_pixels)), size, mode)
    except ImageError as error:
        raise named(error, name_in(as_file(data) or data)) from None


def _decoded(image: Encoded, size: Size | None, mode: str) -> NDArray[Any]:
    whole = Box(0, 0, *image.upright_size)
    if mode == "raw":
        return decode_raw(image) if size is None else nearest(decode_raw(image), whole, size)
    pixels = decode_whole(image) if size is None else decode_box(image, whole, size)
    if mode == "L":
        pixels = library("cv2").cvtColor(pixels, library("cv2").COLOR_RGB2GRAY)
    return pixels


def resize(image: Pixels, size: Size) -> Pixels:
    """The whole image at `size` (height, width), antialiased.

    Like the other steps, it raises `ElementError` unless `image` is uint8 of (height, width, 3).

        small = image.resize(pixels, (64, 64))
    """
    return resample(image, Box(0, 0, *_sides(image)), recipe.check_size(size))


def center_crop(image: Pixels, size: Size, *, fraction: float = 1.0) -> Pixels:
    """The largest middle part in the shape of `size`, or `fraction` of its sides, at `size`.

    The errors are those of `resize`. ImageNet's "resize to 256, crop 224" is:

        image.center_crop(pixels, (224, 224), fraction=0.875)
    """
    size, fraction = recipe.check_size(size), recipe.check_share("fraction", fraction)
    return resample(image, recipe.center_box(*_sides(image), size[1] / size[0], fraction), size)


def random_resized_crop(
    image: Pixels,
    rng: np.random.Generator,
    size: Size,
    *,
    scale: recipe.Bounds = recipe.SCALE,
    ratio: recipe.Bounds = recipe.RATIO,
) -> Pixels:
    """A random part at `size`: `scale` bounds its share of the area, `ratio` its width by height.

    Raises `ArgumentTypeError` unless `rng` is a NumPy generator, and otherwise as `resize` does.

        images.random_map(lambda x, rng: image.random_resized_crop(x, rng, (224, 224)), seed=0)
    """
    draws = _draws(rng, recipe.BOX_DRAWS)
    box = recipe.random_box(*_sides(image), draws, *recipe.check_bounds(scale, ratio))
    return resample(image, box, recipe.check_size(size))


def random_flip(image: Pixels, rng: np.random.Generator, probability: float = 0.5) -> Pixels:
    """The image mirrored left to right with this `probability`, or else the image itself.

    The errors are those of `random_resized_crop`.

        images.random_map(image.random_flip, seed=0)
    """
    _sides(image)
    mirror = _draws(rng, 1)[0] < recipe.check_share("probability", probability, zero=True)
    result: Pixels = library("cv2").flip(image, 1) if mirror else image
    return result


def random_brightness(image: Pixels, rng: np.random.Generator, amount: float) -> Pixels:
    """The image times a factor between `1 - amount` and `1 + amount`, stopping at 255.

    The errors are those of `random_resized_crop`.

        images.random_map(lambda x, rng: image.random_brightness(x, rng, 0.2), seed=0)
    """
    _sides(image)
    gain = recipe.gain(_draws(rng, 1)[0], recipe.check_share("amount", amount, zero=True))
    result: Pixels = library("cv2").convertScaleAbs(image, alpha=gain)
    return result


def normalize(
    image: Pixels,
    mean: recipe.Channels = IMAGENET_MEAN,
    std: recipe.Channels = IMAGENET_STD,
    *,
    layout: Literal["HWC", "CHW"] = "HWC",
    dtype: Literal["float16", "float32"] = "float32",
) -> NDArray[Any]:
    """`(image / 255 - mean) / std`, with the channels last or, as PyTorch has them, first.

    `mean` and `std` are one number or three, by default ImageNet's. `layout` and `dtype` are the
    result's. The errors are those of `resize`.

        images.map(lambda x: image.normalize(x, layout="CHW"), executor="thread")
    """
    sides = _sides(image)
    checks.choice("layout", layout, "HWC", "CHW")
    out = np.empty(
        (3, *sides) if layout == "CHW" else (*sides, 3),
        checks.choice("dtype", dtype, "float16", "float32"),
    )
    channels = recipe.check_channels("mean", mean), recipe.check_channels("std", std)
    recipe.look_up(image, recipe.levels(*channels, dtype), layout, out)
    return out


def _sides(image: Any) -> Size:
    if not isinstance(image, np.ndarray):
        raise ElementError(f"expected an array from image.decode(), not {type(image).__name__}")
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
        raise ElementError(
            f"expected one image of uint8 (height, width, 3), not {image.dtype} {image.shape}"
        )
    return image.shape[0], image.shape[1]


def _draws(rng: Any, count: int) -> list[float]:
    if not isinstance(rng, np.random.Generator):
        raise ArgumentTypeError(
            f"the second argument must be the generator that random_map passes, not {rng!r}"
        )
    draws: list[float] = rng.random(count).tolist()
    return draws
