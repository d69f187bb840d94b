import asyncio
import json

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe import image
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError, ElementError, StateError
from asyncpipe.image import ImageError
from tests.image.pictures import FORMATS, encode, furthest, picture, pillow, psnr

SIZE = (24, 32)
AUGMENT = {"crop": "random", "flip": True, "brightness": 0.3, "seed": 0}
FILES = [encode(picture(40 + i, 60 - i, i), FORMATS[i % 3], orientation=i % 9) for i in range(12)]
BAD = {1: b"", 4: FILES[0][:-9], 5: None, 6: b"junk", 7: FILES[0][:700] + b"\xff\xd9"}


def decoded(source, batch=4, **options):
    return ap.from_iterable(source).batch(batch).decode_images(SIZE, **{"device": "cpu"} | options)


def samples(bad=BAD):
    return [
        {"jpg": bad.get(i, data), "label": i, "more": (f"key{i}", np.full(2, i))}
        for i, data in enumerate(FILES)
    ]


def test_a_batch_equals_its_images_decoded_one_by_one():
    pipe = decoded(FILES, 5)
    batches = list(pipe)
    assert len(pipe) == 3 and [len(batch) for batch in batches] == [5, 5, 2]
    assert np.array_equal(np.concatenate(batches), [image.decode(data, SIZE) for data in FILES])


def test_conformance_files_follow_pillow(conformance):
    files = [file.read_bytes() for file in sorted((conformance / "jpeg").glob("*.jpg"))]
    (batch,) = ap.from_iterable([files]).decode_images((224, 224), device="cpu")
    assert (
        min(psnr(a, pillow(data, (224, 224))) for a, data in zip(batch, files, strict=True)) >= 38
    )


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_the_validation_recipe_equals_the_single_functions(layout, dtype):
    options = {"mean": image.IMAGENET_MEAN, "std": image.IMAGENET_STD, "layout": layout}
    (batch,) = decoded(FILES, 12, crop="center", fraction=0.875, dtype=dtype, **options)
    crops = [image.center_crop(image.decode(data), SIZE, fraction=0.875) for data in FILES]
    expected = [image.normalize(crop, dtype=dtype or "float32", **options) for crop in crops]
    np.testing.assert_array_equal(batch, np.array(expected), strict=True)


def test_layout_and_floats_need_no_normalising():
    (plain,), (planes,) = decoded(FILES, 12), decoded(FILES, 12, layout="CHW")
    (floats,) = decoded(FILES, 12, dtype="float32")
    np.testing.assert_array_equal(planes, plain.transpose(0, 3, 1, 2), strict=True)
    assert furthest(floats, plain / 255) < 1e-7


def test_augmentation_follows_the_seed_and_the_epoch_alone():
    def epoch(number, **options):
        return np.concatenate(
            list(decoded(FILES[:1] * 12, **AUGMENT | options).iterate(epoch=number))
        )

    first = epoch(0)
    assert len({each.tobytes() for each in first}) == 12
    assert all(np.array_equal(first, epoch(0, concurrency=count)) for count in (1, 5))
    assert not np.array_equal(first, epoch(1)) and not np.array_equal(first, epoch(0, seed=1))


def test_flip_and_brightness_do_what_they_say():
    plain = image.decode(FILES[0], SIZE)
    (batch,) = decoded(FILES[:1] * 200, 200, flip=True, seed=0)
    flipped = sum(np.array_equal(each, plain[:, ::-1]) for each in batch)
    assert (
        70 < flipped < 130 and sum(np.array_equal(each, plain) for each in batch) == 200 - flipped
    )
    grey = encode(np.full((8, 8, 3), 100, np.uint8), "PNG")
    (batch,) = decoded([grey] * 400, 400, brightness=0.2, seed=0)
    assert (batch.min(), batch.max()) == (80, 120)


def test_columns_of_dicts_and_tuples():
    expected = next(iter(decoded(FILES)))
    batch = next(iter(decoded(samples({}), input_col="jpg")))
    assert np.array_equal(batch["jpg"], expected) and batch["label"].tolist() == [0, 1, 2, 3]
    batch = next(iter(decoded(samples({}), input_col="jpg", output_col="image")))
    assert np.array_equal(batch["image"], expected) and batch["jpg"] == FILES[:4]
    labels, images = next(iter(decoded(list(enumerate(FILES)), input_col=1)))
    assert np.array_equal(images, expected) and labels.tolist() == [0, 1, 2, 3]
    (images,) = ap.from_iterable([np.array(FILES[:4], object)]).decode_images(SIZE, device="cpu")
    assert np.array_equal(images, expected)


def test_torch_gets_every_column_as_a_tensor():
    torch = pytest.importorskip("torch")
    batch = next(iter(decoded(samples({}), input_col="jpg", framework="torch")))
    assert isinstance(batch["jpg"], torch.Tensor) and isinstance(batch["label"], torch.Tensor)


def test_a_bad_image_raises_after_the_batches_before_it_and_is_named():
    seen = []
    with pytest.raises(ImageError, match="damaged") as caught:
        seen.extend(decoded(samples({9: BAD[7], 10: b""}), input_col="jpg"))
    notes = " ".join(caught.value.__notes__)
    assert len(seen) == 2 and "image 1 of" in notes and "decode_images, at element 2" in notes


def test_skipping_takes_the_whole_row_and_changes_no_other(caplog):
    clean = np.concatenate([b["jpg"] for b in decoded(samples({}), input_col="jpg", **AUGMENT)])
    pipe = decoded(samples(), input_col="jpg", on_error="skip", **AUGMENT)
    batches = list(pipe)
    assert [batch["label"].tolist() for batch in batches] == [[0, 2, 3], [8, 9, 10, 11]]
    for batch in batches:
        assert np.array_equal(batch["jpg"], clean[batch["label"]])
        assert batch["more"][0] == [f"key{i}" for i in batch["label"]]
        assert np.array_equal(batch["more"][1][:, 0], batch["label"])
    assert caplog.text.count("skipped an error") == len(BAD)
    with pytest.raises(TypeError):
        len(pipe)


def test_a_handler_gets_each_bad_row_and_may_raise():
    rows = []

    def handle(error, row):
        rows.append((row["label"], row["more"][0], row["jpg"]))
        if row["label"] == 5:
            raise error

    with pytest.raises(ImageError, match="must be bytes"):
        list(decoded(samples(), input_col="jpg", on_error=handle))
    assert rows == [(i, f"key{i}", BAD[i]) for i in (1, 4, 5)]


def test_oversized_images_can_be_skipped():
    files = [encode(picture(50, 50)), encode(picture(50, 51))]
    assert [len(b) for b in decoded(files, max_pixels=2500, on_error="skip")] == [1]


def test_only_an_unbroken_run_of_bad_images_ends_the_skipping():
    assert len(list(decoded(([b""] * 700 + FILES[:1]) * 3, 64, on_error="skip"))) == 3
    with pytest.raises(ImageError, match="gave up"):
        list(decoded([b""] * 1100, 64, on_error="skip"))


def test_a_column_that_cannot_lose_a_row_is_an_error():
    batches = ap.from_iterable([{"jpg": [FILES[0], b""], "boxes": np.zeros(5)}])
    with pytest.raises(ElementError, match="2 images, but a column has 5"):
        list(batches.decode_images(SIZE, device="cpu", input_col="jpg", on_error="skip"))


def test_resume_is_exact_at_every_batch():
    def pipe():
        return decoded(samples(), 2, input_col="jpg", on_error="skip", **AUGMENT)

    with pipe().iterate(epoch=3) as run:
        states, batches = [run.state_dict()], []
        for batch in run:
            batches.append(batch["jpg"].tolist())
            states.append(run.state_dict())
    for cut, state in enumerate(states):
        rest = pipe().iterate(state=json.loads(json.dumps(state)))
        assert [batch["jpg"].tolist() for batch in rest] == batches[cut:]


def test_a_replay_notices_an_image_that_no_longer_fails():
    def pipe(bad):
        batches = decoded(samples(bad), 2, input_col="jpg", on_error="skip")
        return batches.shuffle(4, seed=0)

    with pipe({1: b""}).iterate() as run:
        next(run)
        state = run.state_dict()
    assert len(list(pipe({1: b""}).iterate(state=state))) == 5
    with pytest.raises(StateError):
        list(pipe({}).iterate(state=state))


@pytest.mark.parametrize("on_error", ["raise", "skip"])
async def test_in_a_service_a_bad_image_fails_its_caller_alone(on_error):
    pipe = ap.requests().batch(8).decode_images(SIZE, device="cpu", on_error=on_error).unbatch()
    inputs = [BAD.get(i, data) for i, data in enumerate(FILES)]
    async with pipe.serve() as service:
        replies = await asyncio.gather(*map(service, inputs), return_exceptions=True)
    for i, reply in enumerate(replies):
        if i in BAD:
            assert isinstance(reply, ImageError)
        else:
            assert np.array_equal(reply, image.decode(FILES[i], SIZE))


def test_delivered_batches_are_never_overwritten():
    pipe = ap.from_iterable(FILES * 4).batch(2).decode_images((224, 224), device="cpu")
    kept = [batch[1] for batch in pipe]
    assert all(
        np.array_equal(a, image.decode(data, (224, 224)))
        for a, data in zip(kept, FILES[1::2] * 4, strict=True)
    )


def test_the_wrong_kind_of_element_is_explained():
    with pytest.raises(ElementError, match=r"batch\(\) before it"):
        list(ap.from_iterable(FILES).decode_images(SIZE, device="cpu", on_error="skip"))
    with pytest.raises(ElementError, match="input_col="):
        list(decoded(samples({})))


@pytest.mark.parametrize(
    "options",
    [
        {"crop": "middle"},
        {"fraction": 0.5},
        {"scale": (0.5, 1)},
        {"crop": "random", "scale": (1, 0.5)},
        {"crop": "random", "ratio": 1},
        {"flip": 0.5},
        {"brightness": 2},
        {"mean": (0.5, 0.5)},
        {"mean": 0.5, "dtype": "uint8"},
        {"layout": "NCHW"},
        {"dtype": "float64"},
        {"device": "gpu"},
        {"output_col": "image"},
        {"input_col": ["a", 1.5]},
        {"input_col": ("a", "b"), "output_col": "c"},
        {"max_pixels": 0},
        {"concurrency": 0},
        {"on_error": "ignore"},
    ],
    ids=str,
)
def test_bad_arguments_fail_when_the_pipeline_is_built(options):
    with pytest.raises((ArgumentError, ArgumentTypeError), match=list(options)[-1]):
        decoded(FILES, **options)


def test_the_stage_runs_in_a_process_lane_and_before_a_disk_cache(tmp_path):
    lanes = ap.range(2).interleave(lambda _: decoded(FILES, 12, **AUGMENT), executor="process")
    threads = ap.range(2).interleave(lambda _: decoded(FILES, 12, **AUGMENT))
    assert np.array_equal(list(lanes), list(threads))
    for layout, shape in ("HWC", (*SIZE, 3)), ("CHW", (3, *SIZE)):
        (batch,) = decoded(FILES, 12, layout=layout).cache(tmp_path / "cache")
        assert batch.shape == (12, *shape)
