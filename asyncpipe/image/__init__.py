"""Decode and augment images on the CPU. Needs the `image` extra.

Images are RGB arrays of uint8, (height, width, 3), unless `decode` is given another mode. No
function changes its input.
"""

from asyncpipe.image.class_folders import ImageFolder, folder
from asyncpipe.image.errors import ImageError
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
    "ImageFolder",
    "center_crop",
    "decode",
    "folder",
    "normalize",
    "random_brightness",
    "random_flip",
    "random_resized_crop",
    "resize",
]
