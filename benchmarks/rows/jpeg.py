"""Local photographs to uint8 batches of 224x224.

Each image must be within 36 dB of Pillow's antialiased bilinear resize, which a resize without
antialiasing is not. The limit is the fastest such recipe known to us, in a bare loop on every
core, with nothing batched or sent back. SPDL runs the same two recipes as DataLoader, since its
own decoder needs FFmpeg's libraries.
"""

from functools import partial

import numpy as np

import asyncpipe as ap
from benchmarks import corpus, peers
from benchmarks.corpus import IMAGE_SIZE, decode_with_pillow
from benchmarks.harness import CORES, Row
from benchmarks.targets import of_limit, times_best

BATCH = 64
_LEAST_DECIBELS = 36
_FAST = "simplejpeg cv2"

photos = partial(corpus.files, "photos")


def decode_fast(path):
    """simplejpeg, then a small blur that makes OpenCV's linear resize antialiased."""
    import cv2
    import simplejpeg

    with open(path, "rb", buffering=0) as file:
        image = simplejpeg.decode_jpeg(file.read())
    return cv2.resize(cv2.GaussianBlur(image, (3, 3), sigmaX=0.85, sigmaY=0.55), IMAGE_SIZE)


def one_opencv_thread():
    import cv2

    cv2.setNumThreads(0)


def like_pillow(got, expected):
    errors = np.square(got.astype(float) - expected).mean(axis=(1, 2, 3))
    return errors.max() <= 255**2 / 10 ** (_LEAST_DECIBELS / 10)


row = Row(
    "jpeg",
    "read, decode, antialiased resize to 224, batch(64)",
    size=768,
    step=2 * BATCH,
    data=["photos"],
    marks=corpus.pixel_marks,
    expected=partial(corpus.marks, "photos", kind="pixels"),
    agree=like_pillow,
    targets=[of_limit(0.9), times_best(1)],
)


@row.ours(needs=_FAST)
def pipeline(n):
    from asyncpipe.image import decode

    encoded = ap.from_iterable(photos(n)).fetch()
    return encoded.map(partial(decode, size=IMAGE_SIZE), executor="thread").batch(BATCH)


@row.peer("DataLoader, Pillow", needs="torch", share=2 / 3)
def loader_usual(n):
    return peers.data_loader(decode_with_pillow, photos(n))


@row.peer("DataLoader, persistent, simplejpeg and OpenCV", needs=f"torch {_FAST}")
def loader_tuned(n):
    one_opencv_thread()
    return peers.data_loader(decode_fast, photos(n), tuned=True)


@row.peer("SPDL, Pillow", needs="spdl", share=1 / 2)
def spdl_usual(n):
    def stages(builder):
        images = builder.pipe(decode_with_pillow, concurrency=CORES, output_order="input")
        return images.aggregate(BATCH).pipe(np.stack)

    return peers.spdl_passes(stages, photos(n))


@row.peer("SPDL, a batch a call, simplejpeg and OpenCV", needs=f"spdl {_FAST}")
def spdl_tuned(n):
    def load(paths):
        return np.stack([decode_fast(path) for path in paths])

    def stages(builder):
        return builder.aggregate(BATCH).pipe(load, concurrency=2 * CORES, output_order="input")

    one_opencv_thread()
    return peers.spdl_passes(stages, photos(n))


@row.peer("tf.data", needs="tensorflow", share=1 / 2)
def tf_usual(n, calls=None):
    import tensorflow as tf

    def load(path):
        image = tf.io.decode_jpeg(tf.io.read_file(path), channels=3)
        return tf.cast(tf.image.resize(image, IMAGE_SIZE, antialias=True) + 0.5, tf.uint8)

    paths = tf.data.Dataset.from_tensor_slices(photos(n))
    images = paths.map(load, num_parallel_calls=calls or tf.data.AUTOTUNE)
    return images.batch(BATCH).prefetch(tf.data.AUTOTUNE).as_numpy_iterator


@row.peer("tf.data, one thread an operation", needs="tensorflow", share=1 / 2)
def tf_tuned(n):
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    return tf_usual(n, calls=2 * CORES)


def decode_and_sample(path):
    return corpus.pixel_marks(decode_fast(path)[None])[0].copy()


@row.limit("a bare loop on every core", needs=_FAST, marks=np.asarray)
def bare_loops(n):
    one_opencv_thread()
    return peers.on_every_core(decode_and_sample, photos(n))
