import numpy as np
import pytest

from asyncpipe import image
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError, ElementError
from asyncpipe.image import recipe
from tests.image.pictures import encode, furthest, picture, pillow, psnr


def rng(seed=0):
    return np.random.default_rng(seed)


def test_center_crop_is_resize_then_crop():
    pixels = picture(256, 320)
    assert (
        furthest(image.center_crop(pixels, (224, 224), fraction=0.875), pixels[16:240, 48:272]) == 0
    )
    expected = pillow(encode(pixels, "PNG"), (50, 100), box=(48, 0, 160, 320))
    assert psnr(image.center_crop(pixels, (50, 100)), expected) > 48


def test_random_boxes_fit_and_cover_their_ranges():
    draws = rng().random((4000, recipe.BOX_DRAWS)).tolist()
    boxes = np.array([recipe.random_box(375, 500, d, recipe.SCALE, recipe.RATIO) for d in draws])
    top, left, height, width = boxes.T
    assert (top.min(), left.min(), (top + height).max(), (left + width).max()) == (0, 0, 375, 500)
    share, shape = height * width / (375 * 500), width / height
    assert 0.079 < share.min() < 0.09 and 0.95 < share.max() <= 1
    assert 0.74 < shape.min() < 0.76 and 1.32 < shape.max() < 1.35


def test_a_shape_that_no_try_fits_gets_its_middle():
    draws = rng().random(recipe.BOX_DRAWS).tolist()
    assert recipe.random_box(30, 3000, draws, recipe.SCALE, recipe.RATIO) == (0, 1480, 30, 40)
    assert image.random_resized_crop(picture(1, 1), rng(), (4, 5)).shape == (4, 5, 3)


def test_random_resized_crop_shows_the_box_that_was_drawn():
    pixels = picture(300, 400)
    for seed in range(10):
        draws = rng(seed).random(recipe.BOX_DRAWS).tolist()
        box = recipe.random_box(300, 400, draws, recipe.SCALE, recipe.RATIO)
        cropped = image.random_resized_crop(pixels, rng(seed), (64, 80))
        assert psnr(cropped, pillow(encode(pixels, "PNG"), (64, 80), box)) > 46


def test_half_the_images_are_flipped():
    pixels, generator = picture(4, 6), rng()
    results = [image.random_flip(pixels, generator) for _ in range(400)]
    flipped = [result for result in results if result is not pixels]
    assert 160 < len(flipped) < 240
    assert all(np.array_equal(result, pixels[:, ::-1]) for result in flipped)


def test_brightness_scales_and_saturates():
    pixels, generator = np.array([[[0, 100, 250]]], np.uint8), rng()
    results = np.array([image.random_brightness(pixels, generator, 0.4)[0, 0] for _ in range(900)])
    assert results.min(axis=0)[:2].tolist() == [0, 60]
    assert results.max(axis=0).tolist() == [0, 140, 255]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_normalize_is_the_formula_in_either_layout(dtype):
    pixels = picture(9, 14)[:, ::-2]
    expected = ((pixels / 255 - image.IMAGENET_MEAN) / image.IMAGENET_STD).astype(dtype)
    np.testing.assert_array_equal(image.normalize(pixels, dtype=dtype), expected, strict=True)
    planes = image.normalize(pixels, layout="CHW", dtype=dtype)
    np.testing.assert_array_equal(planes, expected.transpose(2, 0, 1), strict=True)
    assert planes.flags.c_contiguous


def test_no_step_changes_or_shares_its_input():
    pixels = picture(20, 20)
    pixels.flags.writeable = False
    for result in [
        image.resize(pixels, (20, 20)),
        image.center_crop(pixels, (20, 20)),
        image.random_resized_crop(pixels, rng(), (20, 20), scale=(1, 1), ratio=(1, 1)),
        image.random_flip(pixels, rng(), 1)[:, ::-1],
        image.random_brightness(pixels, rng(), 0),
    ]:
        assert furthest(result, picture(20, 20)) == 0
        assert result.flags.writeable and not np.shares_memory(result, pixels)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: image.resize(encode(x), (4, 4)), ElementError, r"image.decode\(\)"),
        (lambda x: image.resize(x[None], (4, 4)), ElementError, "one image"),
        (lambda x: image.random_flip(x / 255, rng()), ElementError, "uint8"),
        (lambda x: image.random_resized_crop(x, (4, 4), rng()), ArgumentTypeError, "random_map"),
        (lambda x: image.center_crop(x, (4, 4), fraction=2), ArgumentError, "at most 1"),
        (lambda x: image.normalize(x, (124, 116, 104)), ArgumentError, "by 255"),
        (lambda x: image.normalize(x, 0.5, 0), ArgumentError, "above 0"),
    ],
)
def test_likely_mistakes_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(picture(8, 8))
