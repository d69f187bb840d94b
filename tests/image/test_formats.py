"""The rarer formats, the modes of `decode`, and the names in its errors."""

import contextlib
import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageFile, features

import asyncpipe as ap
from asyncpipe import image
from asyncpipe.image import ImageError
from tests.formats.support import tar_of
from tests.image.pictures import FORMATS, encode, furthest, picture, pillow, psnr

RARE = ["BMP", "GIF", "TIFF", "PPM", "TGA", "PCX", "ICO"]
RARE += [name for name, module in (("JPEG2000", "jpg_2000"),) if features.check(module)]
RARE += ["AVIF"] * ("avif" in features.get_supported_modules())


def mask_of(values, format="PNG", **options):
    mask = Image.fromarray(values.astype(np.uint8))
    mask.putpalette(np.random.default_rng(0).bytes(768))
    mask.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def chunk(kind, body, damage=0):
    checksum = zlib.crc32(kind + body) ^ damage
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", checksum)


@pytest.mark.parametrize("format", RARE)
def test_any_format_of_pillows_is_read_alone_and_in_a_batch(format):
    data = encode(picture(32, 48), format)
    assert furthest(image.decode(data), pillow(data)) == 0
    (batch,) = ap.from_iterable([[data]]).decode_images((16, 20), device="cpu")
    assert psnr(batch[0], pillow(data, (16, 20))) > 30
    with pytest.raises(ImageError, match="max_pixels=100"):
        image.decode(data, max_pixels=100)
    with pytest.raises(ImageError):
        image.decode(data[: len(data) * 3 // 4])


@pytest.mark.parametrize("format", sorted({"TIFF", "AVIF"}.intersection(RARE)))
@pytest.mark.parametrize("orientation", [3, 6])
def test_rarer_formats_come_upright(format, orientation):
    data = encode(picture(20, 30), format, orientation=orientation)
    assert furthest(image.decode(data), pillow(data)) == 0


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("format", ["BMP", "GIF", "TIFF"])
def test_random_damage_gives_pixels_or_an_image_error(format):
    rng, data = np.random.default_rng(1), encode(picture(8, 8), format)
    for _ in range(150):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(0, 130, 2)] = rng.integers(0, 256, 2)
        with contextlib.suppress(ImageError):
            assert image.decode(damaged, (4, 4), max_pixels=10**5).shape == (4, 4, 3)


def test_postscript_is_never_run():
    with pytest.raises(ImageError, match="not an image"):
        image.decode(encode(picture(8, 8), "EPS"))


def test_an_untidy_png_is_read_unless_its_pixels_are_damaged():
    data = encode(picture(20, 30), "PNG")
    for odd in data[:-12], data[:-1] + b"?", data[:-12] + chunk(b"tEXt", b"a\0b", 1) + data[-12:]:
        assert furthest(image.decode(odd), picture(20, 30)) == 0
    for at in range(45, len(data) - 12, 7):
        damaged = data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]
        for mode in "RGB", "raw":
            with pytest.raises(ImageError, match="damaged"):
                image.decode(damaged, mode=mode)


@pytest.mark.parametrize("format", [*FORMATS, "BMP", "GIF", "TIFF"])
def test_a_cut_image_is_refused_even_if_pillow_was_told_to_pad_it(format, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = encode(picture(64, 64), format)
    for cut in data[:-100], data[:-100] + bytes(5000) * (format == "JPEG"):
        with pytest.raises(ImageError, match="truncated"):
            image.decode(cut)


@pytest.mark.parametrize("format", ["TIFF", "PPM"])
def test_sixteen_bits_are_scaled_for_colour_and_kept_raw(format):
    deep = picture(9, 9)[..., 0].astype(np.uint16) * 257
    data = encode(deep, format)
    assert furthest(image.decode(data, mode="L"), deep >> 8) == 0
    assert furthest(image.decode(data, mode="raw"), deep) == 0


@pytest.mark.parametrize("format", [*FORMATS, "BMP"])
def test_grey_follows_pillow(format):
    data = encode(picture(33, 50), format, orientation=6)
    grey = np.array(Image.fromarray(pillow(data)).convert("L"))
    assert furthest(image.decode(data, mode="L"), grey) <= 1
    assert image.decode(data, (5, 7), mode="L").shape == (5, 7)


@pytest.mark.parametrize("format", ["PNG", "GIF", "TIFF", "BMP"])
def test_raw_keeps_palette_indices_and_resizes_by_the_nearest_pixel(format):
    values = np.random.default_rng(0).choice([0, 3, 255], (21, 30)).astype(np.uint8)
    data = mask_of(values, format, optimize=False)
    np.testing.assert_array_equal(image.decode(data, mode="raw"), values, strict=True)
    for size in (7, 10), (42, 60):
        expected = Image.fromarray(values).resize(size[::-1], Image.Resampling.NEAREST)
        assert furthest(image.decode(data, size, mode="raw"), np.array(expected)) == 0


def test_raw_keeps_every_channel_and_bit_and_comes_upright():
    for orientation in range(1, 9):
        data = encode(picture(5, 7), "PNG", orientation=orientation)
        assert furthest(image.decode(data, mode="raw"), pillow(data)) == 0
    flow = np.random.default_rng(0).integers(0, 1 << 16, (5, 7, 3), np.uint16)
    bits = np.eye(4, dtype=np.uint8)
    for data, expected in [
        *((cv2.imencode(kind, flow[..., ::-1])[1], flow) for kind in (".png", ".tiff", ".ppm")),
        (encode(picture(5, 7), "TIFF"), picture(5, 7)),
        (encode(picture(5, 7), "PPM"), picture(5, 7)),
        (encode(bits.astype(bool), "PNG"), bits),
    ]:
        np.testing.assert_array_equal(image.decode(data, mode="raw"), expected, strict=True)
    with pytest.raises(ValueError, match="mode"):
        image.decode(data, mode="RGBA")


def test_errors_name_the_file_or_the_key(tmp_path):
    good = encode(picture(8, 8))
    (tmp_path / "a.jpg").write_bytes(good)
    (bad := tmp_path / "b.jpg").write_bytes(good[:-30])
    (tmp_path / "s.tar").write_bytes(tar_of([("a.jpg", good), ("b.jpg", b"")]))
    files = ap.list_files(tmp_path / "*.jpg")
    fetched = files.map(lambda file: {"path": str(file)}).fetch(input_col="path", output_col="jpg")
    assert np.array_equal(image.decode(tmp_path / "a.jpg"), image.decode(good))
    for pipe, name in [
        (files.map(image.decode), bad),
        (files.fetch().map(image.decode, executor="thread"), bad),
        (files.fetch().shuffle(2, seed=0).batch(2).decode_images((4, 4)), bad),
        (files.batch(2).decode_images((4, 4)), bad),
        (fetched.batch(2).decode_images((4, 4), input_col="jpg"), bad),
        (
            ap.read_webdataset(tmp_path / "s.tar").batch(2).decode_images((4, 4), input_col="jpg"),
            f"{tmp_path / 's.tar'}, sample 'b'",
        ),
    ]:
        with pytest.raises(ImageError) as caught:
            list(pipe)
        assert str(caught.value).startswith(f"{name}: the ")


@pytest.mark.parametrize("largest", [1, 20, 254, 255, 1023, 65535])
def test_raw_does_not_stretch_a_pgm_to_white(largest):
    values = np.linspace(0, largest, 256).astype(">u2" if largest > 255 else "u1").reshape(8, 32)
    binary = b"P5 32 8 %d\n%b" % (largest, values.tobytes())
    text = f"P2 32 8 {largest}\n{' '.join(map(str, values.ravel()))}\n".encode()
    for data in binary, text:
        assert np.array_equal(image.decode(data, mode="raw"), values)
