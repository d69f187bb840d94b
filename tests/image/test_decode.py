import contextlib
import re
import struct
import zlib

import numpy as np
import pytest

from asyncpipe import image
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError
from asyncpipe.image import ImageError
from tests.image.pictures import FORMATS, encode, furthest, picture, pillow, psnr


def test_conformance_files_equal_pillow(conformance):
    files = sorted((conformance / "jpeg").glob("*.jpg"))
    assert len(files) == 7
    for file in files:
        data = file.read_bytes()
        assert furthest(image.decode(data), pillow(data)) <= 1, file.name
        for size in (224, 224), (300, 400), (100, 150):
            assert psnr(image.decode(data, size), pillow(data, size)) >= 38, (file.name, size)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("orientation", [None, *range(10)])
def test_every_orientation_comes_upright(format, orientation):
    data = encode(picture(33, 50), format, orientation=orientation)
    decoded = image.decode(data)
    assert decoded.dtype == np.uint8 and decoded.flags.writeable and decoded.flags.c_contiguous
    assert furthest(decoded, pillow(data)) <= 1


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("JPEG", {"mode": "L"}),
        ("JPEG", {"mode": "CMYK"}),
        ("JPEG", {"progressive": True}),
        ("JPEG", {"subsampling": 0}),
        ("JPEG", {"subsampling": 1}),
        ("JPEG", {"keep_rgb": True}),
        ("JPEG", {"restart_marker_rows": 1}),
        *(("PNG", {"mode": mode}) for mode in ["1", "L", "LA", "P", "RGBA"]),
        ("WEBP", {"lossless": True}),
        ("WEBP", {"mode": "RGBA"}),
    ],
)
def test_every_kind_of_file_becomes_rgb(format, options):
    data = encode(picture(40, 31), format, **options)
    assert furthest(image.decode(data), pillow(data)) <= 1


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_transparency_is_dropped_and_an_animation_gives_its_first_frame(format):
    from PIL import Image

    pixels = np.dstack([picture(20, 30), picture(20, 30, 1)[..., 0]])
    data = encode(pixels, format, lossless=True)
    assert furthest(image.decode(data), pillow(data)) <= 1
    later = [Image.fromarray(picture(20, 30, 2))]
    data = encode(picture(20, 30), format, lossless=True, save_all=True, append_images=later)
    assert furthest(image.decode(data), picture(20, 30)) == 0


def test_sixteen_bits_are_scaled_rather_than_clipped():
    grey = picture(9, 9)[..., 0]
    assert furthest(image.decode(encode(grey.astype(np.uint16) * 257, "PNG"))[..., 1], grey) == 0


@pytest.mark.parametrize(
    ("dtype", "odd"), [("f4", 0.5), ("f4", 256), ("f4", np.nan), ("i4", -1), ("i4", 70_000)]
)
def test_wide_values_are_kept_or_refused_and_never_clipped(dtype, odd):
    values = picture(9, 9)[..., 0].astype(dtype)
    assert np.array_equal(image.decode(encode(values, "TIFF"), mode="L"), values)
    values[3, 3] = odd
    data = encode(values, "TIFF")
    with pytest.raises(ImageError, match=r"^the image has .*32 values from .*mode='raw'"):
        image.decode(data, (4, 4))
    assert np.array_equal(image.decode(data, mode="raw"), values, equal_nan=True)


def test_resizing_follows_pillow_for_any_size_and_orientation():
    rng = np.random.default_rng(0)
    for seed in range(120):
        sides, size = rng.integers(100, 700, 2), tuple(rng.integers(24, 160, 2).tolist())
        data = encode(picture(*sides, seed), orientation=seed % 8 + 1, quality=95, subsampling=0)
        assert psnr(image.decode(data, size), pillow(data, size)) >= 44, (seed, sides, size)


@pytest.mark.parametrize("sides", [(1, 1), (1, 900), (900, 3), (17, 17), (63, 64)])
@pytest.mark.parametrize("size", [(1, 1), (2, 7), (300, 1)])
def test_slivers_resize(sides, size):
    data = encode(np.full((*sides, 3), 90, np.uint8))
    assert furthest(image.decode(data, size), np.full((*size, 3), 90)) <= 1


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("side", [30, 70, 130, 200])
def test_fine_stripes_turn_grey_instead_of_aliasing(format, side):
    stripes = np.zeros((500, 500, 3), np.uint8)
    stripes[:, ::2] = 255
    decoded = image.decode(encode(stripes, format, quality=100), (side, side))
    assert np.abs(decoded[:, 1:-1] - 127.5).max() < 10


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((format, {}) for format in FORMATS),
        ("JPEG", {"progressive": True}),
        ("JPEG", {"mode": "CMYK"}),
    ],
)
def test_a_cut_that_loses_any_pixel_is_refused(format, options):
    data = encode(picture(24, 24), format, orientation=6, **options)
    whole, read = image.decode(data), []
    for length in range(len(data)):
        try:
            assert furthest(image.decode(data[:length]), whole) <= 1
            read.append(len(data) - length)
        except ImageError as error:
            assert re.search("truncated|empty|not an image", str(error))
    end_marker = {"JPEG": 0 if options.get("progressive") else 2, "PNG": 12, "WEBP": 0}[format]
    # A PNG's checksums and the end of its compressed stream come after its last pixel too.
    assert end_marker <= len(read) <= end_marker + 12 * (format == "PNG")


def test_a_thumbnail_does_not_hide_a_cut():
    data, thumbnail = encode(picture(64, 64)), encode(picture(8, 8))
    data = data[:2] + b"\xff\xe2" + struct.pack(">H", len(thumbnail) + 2) + thumbnail + data[2:]
    assert image.decode(data).shape == (64, 64, 3)
    with pytest.raises(ImageError, match="truncated"):
        image.decode(data[:-40])


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_with_a_hole_is_refused(mode):
    data = encode(picture(200, 200), mode=mode)
    with pytest.raises(ImageError, match="damaged"):
        image.decode(data[: len(data) // 2] + b"\xff\xd9")


def test_harmless_oddities_are_read_quietly(capfd):
    data = encode(picture(40, 40))
    tables = data.index(b"\xff\xdb")
    broken_exif = b"\xff\xe1\x00\x10Exif\0\0II*\0\xff\xff\0\0"
    for odd in [
        data + b"\0trailer",
        data[:tables] + b"stray" + data[tables:],
        data[:tables] + b"\xff\xff" + data[tables:],
        data[:2] + broken_exif + data[2:],
        bytearray(data),
        memoryview(data),
        np.frombuffer(data, np.uint8),
    ]:
        assert furthest(image.decode(odd), pillow(data)) <= 1
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("format", FORMATS)
def test_random_damage_gives_pixels_or_an_image_error(format):
    rng = np.random.default_rng(1)
    data = encode(picture(40, 40), format, orientation=3)
    for _ in range(400):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(0, len(data), 2)] = rng.integers(0, 256, 2)
        with contextlib.suppress(ImageError):
            assert image.decode(damaged, (8, 8), max_pixels=10**6).shape == (8, 8, 3)


def claims_to_be_huge(format):
    data = bytearray(encode(picture(8, 8), format))
    if format == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 60000, 60000)
    elif format == "PNG":
        struct.pack_into(">II", data, 16, 10**6, 10**6)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    else:
        struct.pack_into("<HH", data, 26, 16000, 16000)
    return bytes(data)


@pytest.mark.parametrize("format", FORMATS)
def test_oversized_images_are_refused_from_the_header(format):
    with pytest.raises(ImageError, match="max_pixels=134,217,728"):
        image.decode(claims_to_be_huge(format))
    for options in {}, {"lossless": True}, {"orientation": 1}:
        data = encode(picture(10, 21), format, **options)
        assert image.decode(data, max_pixels=210).shape == (10, 21, 3)
        with pytest.raises(ImageError, match="10 x 21 pixels"):
            image.decode(data, max_pixels=209)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "starts with b'<html>"),
        ("cat.jpg", r"fetch\(\)"),
        (None, "must be bytes"),
        (7, "must be bytes"),
    ],
)
def test_what_is_no_image_is_named(data, message):
    with pytest.raises(ImageError, match=message):
        image.decode(data)


def test_a_bad_size_says_what_is_right():
    data = encode(picture(8, 8))
    with pytest.raises(ArgumentTypeError, match=r"\(height, width\)"):
        image.decode(data, 224)
    with pytest.raises(ArgumentError, match="at least 1"):
        image.decode(data, (0, 5))
