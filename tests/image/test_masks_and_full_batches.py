import json
import random

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.core.errors import ElementError, StateError
from asyncpipe.image import ImageError
from tests.image.pictures import encode, picture
from tests.image.test_formats import mask_of
from tests.image.test_stage import AUGMENT, FILES, SIZE
from tests.support import assert_resumes_everywhere


def segmented(seed):
    """An image whose red is 60 times the class that its mask gives."""
    classes = np.random.default_rng(seed).integers(0, 5, (3, 4)).repeat(30, 0).repeat(30, 1)
    pixels = np.dstack([classes * 60] * 3).astype(np.uint8)
    return {"image": encode(pixels, "PNG"), "mask": mask_of(classes), "id": seed}


@pytest.mark.parametrize("crop", [None, "center", "random"])
def test_a_mask_is_cropped_and_mirrored_with_its_image(crop):
    batches = ap.from_iterable(list(map(segmented, range(8)))).batch(8)
    options = {"crop": crop, "flip": True, "seed": 0, "device": "cpu"}
    (batch,) = batches.decode_images((64, 80), input_col=("image", "mask"), **options)
    (alone,) = batches.decode_images((64, 80), input_col="image", **options)
    assert np.array_equal(batch["image"], alone["image"])
    assert (batch["mask"].shape, batch["mask"].dtype) == ((8, 64, 80), np.uint8)
    assert set(np.unique(batch["mask"])) == set(range(5))
    # They differ only where the image is blended at an edge.
    assert (batch["image"][..., 0] == batch["mask"] * 60).mean(axis=(1, 2)).min() > 0.8


def test_masks_are_never_brightened_or_normalised_and_may_go_elsewhere():
    row = segmented(0)
    colours = encode(picture(90, 120), "PNG")
    batches = ap.from_iterable([(row["image"], row["mask"], colours)]).batch(1)
    ((_, encoded, planes, mask),) = batches.decode_images(
        (90, 120), input_col=(0, 1, 2), output_col=(None, -1, None),
        brightness=0.5, mean=0.5, layout="CHW", device="cpu",
    )  # fmt: skip
    assert encoded == [row["mask"]] and (mask.max(), mask.shape) == (4, (1, 90, 120))
    assert np.array_equal(planes[0], picture(90, 120).transpose(2, 0, 1))


def test_a_bad_mask_takes_its_row():
    rows = [segmented(i) | {"__key__": f"k{i}"} for i in range(4)]
    rows[1]["mask"], rows[2]["image"], rows[3]["mask"] = mask_of(np.zeros((9, 9))), b"", b""
    batches, columns = ap.from_iterable(rows).batch(2), ("image", "mask")
    with pytest.raises(ImageError, match="'k1': the mask: it has 9 x 9 pixels, and the image 90"):
        list(batches.decode_images(SIZE, input_col=columns, device="cpu"))
    (batch,) = batches.decode_images(SIZE, input_col=columns, device="cpu", on_error="skip")
    assert (batch["id"].tolist(), len(batch["image"]), len(batch["mask"])) == ([0], 1, 1)


def decoded(bad, size=3, *, drop=True, between=lambda batch: batch, **options):
    rows = [
        {"jpg": b"" if i in bad else FILES[i % 12], "id": i, "more": (f"k{i}", np.full(2, i))}
        for i in range(18)
    ]
    batches = ap.from_iterable(rows).batch(size, drop_remainder=drop).map(between)
    options = {"device": "cpu", "on_error": "skip"} | AUGMENT | options
    return batches.decode_images(SIZE, input_col="jpg", **options)


def plain(batches):
    return [
        (b["id"].tolist(), b["more"][0], b["more"][1].tolist(), b["jpg"].tolist()) for b in batches
    ]


@pytest.mark.parametrize("seed", range(5))
def test_batches_stay_full_and_resume_exactly(seed):
    rng = random.Random(seed)
    bad, size = rng.sample(range(18), 2 * seed), rng.choice([2, 3])
    short = plain(decoded(bad, size, drop=False))
    columns = [[value for batch in short for value in batch[column]] for column in range(4)]
    starts = range(0, len(columns[0]) - size + 1, size)
    expected = [tuple(column[at : at + size] for column in columns) for at in starts]
    with decoded(bad, size).iterate() as run:
        batches, states = [], []
        for batch in run:
            batches.append(batch)
            states.append(json.dumps(run.state_dict()))
    assert plain(batches) == expected
    for given, state in enumerate(states, 1):
        with decoded(bad, size).iterate(state=json.loads(state)) as run:
            rest = [(batch, json.dumps(run.state_dict())) for batch in run]
        assert plain(batch for batch, _ in rest) == expected[given:]
        assert [state for _, state in rest] == states[given:]


def test_a_resume_inside_a_batch_notices_other_skips():
    with decoded([1, 4]).iterate() as run:
        assert next(run)["id"].tolist() == [0, 2, 3]
        state = run.state_dict()
    with pytest.raises(StateError):
        list(decoded([1, 3]).iterate(state=state))


@pytest.mark.slow
def test_full_batches_as_tensors():
    torch = pytest.importorskip("torch")
    pipe = decoded([1], framework="torch", between=lambda b: b | {"id": torch.tensor(b["id"])})
    batch = next(iter(pipe))
    assert batch["id"].tolist() == [0, 2, 3] and isinstance(batch["jpg"], torch.Tensor)


@pytest.mark.parametrize("make", [lambda ids: np.zeros((3, ids[0] + 1)), lambda ids: int(ids[0])])
def test_rows_that_cannot_share_a_batch_are_an_error(make):
    with pytest.raises(ElementError, match="drop_remainder=False"):
        list(decoded([1], between=lambda batch: batch | {"own": make(batch["id"])}))


def test_full_batches_resume_under_stages_that_replay_them():
    def make():
        return decoded([1, 4, 5]).map(lambda b: b["id"].tolist()).shuffle(3, seed=0).repeat(2)

    assert_resumes_everywhere(make)


@pytest.mark.slow
def test_full_batches_from_a_worker_and_a_cache(tmp_path):
    expected = plain(decoded([1, 4]).iterate(epoch=0))
    assert plain(decoded([1, 4]).prefetch(executor="process").iterate(epoch=0)) == expected
    fixed = decoded([1, 4], crop=None, flip=False, brightness=0)
    assert plain(fixed.cache(tmp_path)) == plain(fixed.cache(tmp_path)) == plain(fixed)
