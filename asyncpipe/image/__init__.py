"""Decode and augment images on the CPU. Needs the `image` extra.

Images are RGB arrays of uint8, (height, width, 3). No function changes its input.
"""

from asyncpipe.image.headers import ImageError
from asyncpipe.image.transforms import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    center_crop,
    decode,
    normalize,
    random_brightness,
    random_flip,
    random_resized_crop,
    resize,
)

__all__ = [
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "ImageError",
    "center_crop",
    "decode",
    "normalize",
    "random_brightness",
    "random_flip",
    "random_resized_crop",
    "resize",
]
