"""What is done to each image. The CPU, the GPU and the single functions all choose through this."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from asyncpipe.core import checks
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError
from asyncpipe.image.headers import Encoded
from asyncpipe.image.libraries import library
from asyncpipe.image.pixels import Box, Size, decode_box

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from asyncpipe.image.pixels import Pixels

SCALE = (0.08, 1.0)
RATIO = (3 / 4, 4 / 3)
BOX_DRAWS = 22  # A corner, and ten tries at an area and a shape.
DRAWS = BOX_DRAWS + 2

Channels = float | Sequence[float]
Bounds = tuple[float, float]


class Choice(NamedTuple):
    box: Box
    mirror: bool
    gain: float


@dataclass(frozen=True)
class Recipe:
    """The steps of `decode_images`. Floats are pixels in 0..1, less `mean`, over `std`."""

    size: Size
    crop: str | None
    fraction: float
    scale: Bounds
    ratio: Bounds
    flip: bool
    brightness: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    layout: str
    dtype: str

    @classmethod
    def checked(
        cls,
        size: Any,
        *,
        crop: str | None = None,
        fraction: float = 1.0,
        scale: Bounds = SCALE,
        ratio: Bounds = RATIO,
        flip: bool = False,
        brightness: float = 0.0,
        mean: Channels | None = None,
        std: Channels | None = None,
        layout: str = "HWC",
        dtype: Any = None,
    ) -> Recipe:
        normalizes = mean is not None or std is not None
        recipe = cls(
            check_size(size),
            checks.choice("crop", crop, None, "center", "random"),
            check_share("fraction", fraction),
            *check_bounds(scale, ratio),
            checks.flag("flip", flip),
            check_share("brightness", brightness, zero=True),
            check_channels("mean", 0 if mean is None else mean),
            check_channels("std", 1 if std is None else std),
            checks.choice("layout", layout, "HWC", "CHW"),
            checks.choice("dtype", dtype, None, "uint8", "float16", "float32")
            or ("float32" if normalizes else "uint8"),
        )
        if normalizes and recipe.dtype == "uint8":
            raise ArgumentError("mean and std give floats: use dtype='float32' or 'float16'")
        if crop != "center" and recipe.fraction != 1:
            raise ArgumentError("fraction needs crop='center'")
        if crop != "random" and (recipe.scale, recipe.ratio) != (SCALE, RATIO):
            raise ArgumentError("scale and ratio need crop='random'")
        return recipe

    @property
    def is_random(self) -> bool:
        return self.crop == "random" or self.flip or self.brightness > 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (3, *self.size) if self.layout == "CHW" else (*self.size, 3)

    @property
    def levels(self) -> NDArray[Any]:
        return levels(self.mean, self.std, self.dtype)

    def choose(self, image: Encoded, draws: Sequence[float]) -> Choice:
        """Decide from `DRAWS` numbers between 0 and 1."""
        height, width = image.upright_size
        if self.crop == "random":
            box = random_box(height, width, draws, self.scale, self.ratio)
        elif self.crop == "center":
            box = center_box(height, width, self.size[1] / self.size[0], self.fraction)
        else:
            box = Box(0, 0, height, width)
        return Choice(box, self.flip and draws[-2] < 0.5, gain(draws[-1], self.brightness))

    def render(self, image: Encoded, choice: Choice, out: NDArray[Any]) -> None:
        """Carry out a choice on the CPU. The kernel in `cuda` is this function's counterpart."""
        cv2 = library("cv2")
        direct = self.dtype == "uint8" and self.layout == "HWC"
        pixels = decode_box(image, choice.box, self.size, out if direct else None)
        if choice.mirror:
            cv2.flip(pixels, 1, dst=pixels)
        if choice.gain != 1:
            cv2.convertScaleAbs(pixels, dst=pixels, alpha=choice.gain)
        if not direct:
            look_up(pixels, self.levels, self.layout, out)


def center_box(height: int, width: int, ratio: float, fraction: float = 1.0) -> Box:
    """`fraction` of the sides of the largest box whose width is `ratio` times its height."""
    fitting = fraction * min(height, width / ratio)
    rows, columns = max(1, round(fitting)), max(1, round(fitting * ratio))
    return Box((height - rows) // 2, (width - columns) // 2, rows, columns)


def random_box(
    height: int, width: int, draws: Sequence[float], scale: Bounds, ratio: Bounds
) -> Box:
    """Inception's crop: a uniform share of the area, in a log-uniform shape, anywhere it fits."""
    for i in range(2, BOX_DRAWS, 2):
        area = height * width * (scale[0] + draws[i] * (scale[1] - scale[0]))
        shape = ratio[0] * (ratio[1] / ratio[0]) ** draws[i + 1]
        rows, columns = round(math.sqrt(area / shape)), round(math.sqrt(area * shape))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = draws[0] * (height - rows + 1), draws[1] * (width - columns + 1)
            return Box(int(top), int(left), rows, columns)
    return center_box(height, width, min(max(width / height, ratio[0]), ratio[1]))


def gain(draw: float, brightness: float) -> float:
    return 1 + brightness * (2 * draw - 1)


@functools.lru_cache(maxsize=32)
def levels(mean: tuple[float, ...], std: tuple[float, ...], dtype: str) -> NDArray[Any]:
    """What each of the 256 values becomes in each of the 3 channels, as unsigned bit patterns."""
    values = np.arange(256.0)[:, None].repeat(3, axis=1)
    table = (values if dtype == "uint8" else (values / 255 - mean) / std).astype(dtype)
    return table.view(f"u{table.itemsize}")


def look_up(pixels: Pixels, table: NDArray[Any], layout: str, out: NDArray[Any]) -> None:
    """Convert, normalise and lay out in one pass over the wide array."""
    cv2 = library("cv2")
    bits = {1: np.uint8, 2: np.int16, 4: np.int32}[table.itemsize]  # The types OpenCV knows.
    table, out = table.view(bits), out.view(bits)
    if layout == "HWC":
        cv2.LUT(pixels, table[None], dst=out)
    else:
        for channel, plane in enumerate(cv2.split(pixels)):
            cv2.LUT(plane, table[:, channel].copy(), dst=out[channel])


def check_size(size: Any) -> Size:
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise ArgumentTypeError(f"size must be (height, width), such as (224, 224), not {size!r}")
    return checks.integer("the height", size[0]), checks.integer("the width", size[1])


def check_share(name: str, value: Any, *, zero: bool = False) -> float:
    if (share := checks.number(name, value, zero=zero)) > 1:
        raise ArgumentError(f"{name} must be at most 1, not {value!r}")
    return share


def check_bounds(scale: Any, ratio: Any) -> tuple[Bounds, Bounds]:
    scale, ratio = _bounds("scale", scale), _bounds("ratio", ratio)
    check_share("scale", scale[1])
    return scale, ratio


def _bounds(name: str, value: Any) -> Bounds:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ArgumentTypeError(f"{name} must be a pair (least, most), not {value!r}")
    least, most = checks.number(name, value[0]), checks.number(name, value[1])
    if least > most:
        raise ArgumentError(f"{name} must be (least, most), in that order, not {value!r}")
    return least, most


def check_channels(name: str, value: Any) -> tuple[float, ...]:
    values = [value] * 3 if isinstance(value, numbers.Real) else value
    if not isinstance(values, tuple | list | np.ndarray) or len(values) != 3:
        raise ArgumentTypeError(f"{name} must be a number, or three for R, G and B, not {value!r}")
    channels = tuple(checks.number(name, each, zero=name == "mean") for each in values)
    if max(channels) > 1:
        raise ArgumentError(f"{name} applies to pixels in 0..1, so divide {value!r} by 255")
    return channels
