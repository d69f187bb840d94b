"""Pictures to test with, and Pillow's answers for them."""

import io

import numpy as np
from PIL import Image, ImageOps

FORMATS = ["JPEG", "PNG", "WEBP"]


def picture(height, width, seed=0):
    """Smooth colours with no symmetry, so that a turn, a flip or a shift shows."""
    knots = np.random.default_rng(seed).integers(0, 256, (6, 7, 3), np.uint8)
    return np.array(Image.fromarray(knots).resize((width, height), Image.Resampling.BICUBIC))


def encode(pixels, format="JPEG", *, mode=None, orientation=None, **options):
    image = Image.fromarray(pixels)
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    (image.convert(mode) if mode else image).save(file, format, **options)
    return file.getvalue()


def pillow(data, size=None, box=None):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    if box is not None:
        top, left, height, width = box
        image = image.crop((left, top, left + width, top + height))
    return np.array(image.resize(size[::-1], Image.Resampling.BILINEAR) if size else image)


def psnr(ours, theirs):
    assert ours.shape == theirs.shape
    error = np.mean((ours.astype(float) - theirs) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-9))


def furthest(ours, theirs):
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(float) - theirs).max()
