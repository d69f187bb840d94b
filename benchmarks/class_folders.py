"""`image.folder`: listing class folders, and turning them into batches of pixels and labels.

The peers list the folders as torchvision's ImageFolder does, with a sorted `os.walk` for each
class, so that torchvision need not be installed. They decode as in the `jpeg` row.
"""

import os
import shutil
from functools import partial

import numpy as np

import asyncpipe as ap
from benchmarks import corpus, peers
from benchmarks.corpus import IMAGE_SIZE, PHOTOS, decode_with_pillow
from benchmarks.harness import Row
from benchmarks.rows.jpeg import BATCH, decode_fast, like_pillow, one_opencv_thread
from benchmarks.targets import times_best

_FAST = "simplejpeg cv2 PIL"
_CLASSES, _NAMES = 16, 4096


def _write_photos(stem, ids):
    corpus.build("photos")
    paths = corpus.files("photos", PHOTOS)
    stem.mkdir()
    for index in ids:
        shutil.copy(paths[index], stem / f"{index:06}.jpg")
    return ids


def _write_names(stem, ids):
    stem.mkdir()
    for index in ids:
        (stem / f"{index:06}.jpg").touch()
    return [index // _NAMES for index in ids]


corpus._PARTS["class-photos"] = (_CLASSES, PHOTOS // _CLASSES, _write_photos)
corpus._PARTS["class-names"] = (_CLASSES, _NAMES, _write_names)


def walked(root):
    samples = []
    classes = sorted(entry.name for entry in os.scandir(root) if entry.is_dir())
    for label, name in enumerate(classes):
        for folder, _, names in sorted(os.walk(os.path.join(root, name), followlinks=True)):
            paths = (os.path.join(folder, each) for each in sorted(names))
            samples += [(path, label) for path in paths if path.lower().endswith((".jpg", ".png"))]
    return samples


listing = Row(
    "folder-list",
    f"list {_CLASSES} class folders of {_NAMES:,} images, and give each file and label",
    size=_CLASSES * _NAMES,
    step=_CLASSES * _NAMES,
    data=["class-names"],
    marks=lambda sample: [sample[1]],
    expected=partial(corpus.marks, "class-names"),
    targets=[times_best(1)],
)


@listing.add("ours", "asyncpipe")
def listed(n):
    from asyncpipe import image

    return partial(image.folder, corpus.ROOT / "class-names")


@listing.peer("os.walk, as in ImageFolder")
def listed_by_walk(n):
    return partial(walked, corpus.ROOT / "class-names")


photos = Row(
    "folder",
    f"class folders to batches of {BATCH} images of 224x224, with labels",
    size=PHOTOS,
    step=PHOTOS,
    data=["photos", "class-photos"],
    marks=lambda batch: corpus.pixel_marks(batch[0]),
    expected=partial(corpus.marks, "photos", kind="pixels"),
    agree=like_pillow,
    targets=[times_best(1)],
)


@photos.ours(needs=_FAST)
def pipeline(n):
    from asyncpipe import image

    samples = ap.from_iterable(image.folder(corpus.ROOT / "class-photos"))
    return samples.batch(BATCH).decode_images(IMAGE_SIZE, input_col=0, device="cpu")


def load(decode, sample):
    return decode(sample[0]), np.int64(sample[1])


@photos.peer("DataLoader, Pillow", needs="torch PIL")
def loader_usual(n):
    samples = walked(corpus.ROOT / "class-photos")
    return peers.data_loader(partial(load, decode_with_pillow), samples)


@photos.peer("DataLoader, persistent, simplejpeg and OpenCV", needs=f"torch {_FAST}")
def loader_tuned(n):
    one_opencv_thread()
    samples = walked(corpus.ROOT / "class-photos")
    return peers.data_loader(partial(load, decode_fast), samples, tuned=True)
