import zipfile

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe import image
from asyncpipe.core.errors import ArgumentError
from tests.image.pictures import encode, picture

IMAGES = ["_other/_DSC1.JPG", "cat/1.png", "cat/young/2.jpeg", "dog [big]/3.jpg"]
OTHERS = ["cat/notes.txt", "cat/._1.png", ".cache/a.jpg", "__MACOSX/cat/1.png", "README.md"]
CLASSES = ["_other", "cat", "dog [big]"]


@pytest.fixture
def root(tmp_path):
    for seed, name in enumerate(IMAGES + OTHERS):
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(picture(8, 8, seed)))
    return tmp_path / "photos"


def test_files_and_labels_are_in_order_of_name(root):
    photos = image.folder(root)
    expected = list(zip((str(root / name) for name in IMAGES), [0, 1, 1, 2], strict=True))
    assert (list(photos), photos.classes, photos.labels) == (expected, CLASSES, [0, 1, 1, 2])
    assert (photos[-1], list(photos[1:3]), len(photos)) == (expected[-1], expected[1:3], 4)
    assert isinstance(photos[0][0], ap.File)


def test_a_zip_reads_like_its_folder(root, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "photos.zip", "w") as archive:
        for name in IMAGES + OTHERS:
            archive.write(root / name, f"photos/{name}")
    zipped = image.folder(path / "photos")
    assert (zipped.classes, zipped.labels) == (CLASSES, [0, 1, 1, 2])
    assert np.array_equal(image.decode(zipped[3][0]), image.decode(root / IMAGES[3]))
    with pytest.raises(ArgumentError, match=r"give '.*photos\.zip/photos' as the root"):
        image.folder(path)


def test_labels_can_be_kept_the_same_across_splits(root):
    (root / "ant").mkdir()
    assert image.folder(root).labels == [0, 2, 2, 3]
    assert image.folder(root, classes=["yak", *CLASSES[::-1]]).labels == [1, 2, 2, 3]
    with pytest.raises(ArgumentError, match="leaves out the folders"):
        image.folder(root, classes=["cat"])


def test_a_root_that_has_no_classes_is_explained(root, caplog):
    with pytest.raises(ArgumentError, match=r"no folders with images.*list_files"):
        image.folder(root / "dog [big]")
    for name in "missing", "none.zip", "none.zip/train":
        with pytest.raises(FileNotFoundError, match=f"{name} is no folder or zip"):
            image.folder(root / name)
    assert image.folder(root / "cat").classes == ["young"]
    assert "1.png" in caplog.text


def test_it_shuffles_decodes_resumes_and_skips_a_file_that_has_gone(root):
    pairs = ap.from_iterable(image.folder(root)).shuffle(seed=0)
    pipe = pairs.batch(2).decode_images((8, 8), input_col=0, device="cpu", on_error="skip")
    order = list(pairs.iterate(epoch=0))
    with pipe.iterate(epoch=0) as run:
        batches = [next(run)]
        batches += pipe.iterate(state=run.state_dict())
    images, labels = map(np.concatenate, zip(*batches, strict=True))
    assert np.array_equal(images, [image.decode(file) for file, _ in order])
    assert labels.tolist() == [label for _, label in order]
    (root / IMAGES[0]).unlink()
    assert sorted(label for _, labels in pipe for label in labels) == [1, 1, 2]


def test_a_disk_cache_notices_a_changed_image(root, tmp_path):
    def first_image():
        batches = ap.from_iterable(image.folder(root)).batch(4)
        pipe = batches.decode_images((8, 8), input_col=0, device="cpu").cache(tmp_path / "cache")
        return list(pipe)[0][0][0]  # noqa: RUF015, since only a whole pass fills the cache.

    first_image()
    (root / IMAGES[0]).write_bytes(data := encode(picture(8, 8, 99), "PNG"))
    assert np.array_equal(first_image(), image.decode(data))


@pytest.mark.parametrize(
    "splits", [("train", "val"), ("Training", "Test"), ("seg_train", "seg_test")]
)
def test_splits_are_not_taken_for_classes(tmp_path, splits):
    for name in f"{splits[0]}/cat/1.jpg", f"{splits[0]}/dog/1.jpg", f"{splits[1]}/1.jpg":
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    with pytest.raises(ap.ArgumentError, match=f"look like splits.*/{splits[0]}'"):
        image.folder(tmp_path)
    assert image.folder(tmp_path, classes=splits).labels == [0, 0, 1]
    assert image.folder(tmp_path / splits[0]).classes == ["cat", "dog"]


def test_a_train_may_be_a_vehicle(tmp_path):
    for name in "bus", "contest", "train":
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.jpg").touch()
    assert image.folder(tmp_path).classes == ["bus", "contest", "train"]
