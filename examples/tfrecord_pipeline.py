"""TFRecord files through interleave, parse, shuffle, batch and prefetch, with no TensorFlow.

    pip install ".[examples]"
    python examples/tfrecord_pipeline.py

It writes scikit-learn's digits as four gzipped TFRecord files, and trains a linear model on them.
"""

import gzip
import struct
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from google_crc32c import value as crc32c
from sklearn.datasets import load_digits

import asyncpipe as ap

FEATURES = {"pixels": ap.Feature(np.float32, shape=(64,)), "label": int}


def training_batches(pattern: str) -> ap.Pipeline:
    return (
        ap.list_files(pattern)
        .shuffle(seed=0)
        .interleave(partial(ap.read_tfrecord, features=FEATURES), cycle_length=4)
        .shuffle(1000, seed=0)
        .batch(32)
        .prefetch()
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_digits(Path(folder))
        batches = training_batches(f"{folder}/train-*.tfrecord.gz")
        held_out = ap.read_tfrecord(f"{folder}/test.tfrecord.gz", features=FEATURES).batch(512)
        weights = np.zeros((64, 10), np.float32)
        for epoch in range(5):
            seen = 0
            for batch in batches:  # Each pass is shuffled anew.
                pixels, labels = batch["pixels"], batch["label"]
                odds = np.exp(pixels @ weights)
                errors = odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels]
                weights -= 0.5 * pixels.T @ errors / len(labels)
                seen += len(labels)
            hits = [(b["pixels"] @ weights).argmax(axis=1) == b["label"] for b in held_out]
            print(f"epoch {epoch}: {seen} samples, accuracy {np.concatenate(hits).mean():.3f}")


# The rest stands in for tf.io.TFRecordWriter and tf.train.Example.


def write_digits(folder: Path) -> None:
    images, labels = load_digits(return_X_y=True)
    records = [framed(example(i / 16, label)) for i, label in zip(images, labels, strict=True)]
    for part, name in enumerate(["train-0", "train-1", "train-2", "train-3", "test"]):
        (folder / f"{name}.tfrecord.gz").write_bytes(gzip.compress(b"".join(records[part::5])))


def example(pixels: np.ndarray, label: int) -> bytes:
    features = {
        b"pixels": field(2, field(1, pixels.astype("<f4").tobytes())),
        b"label": field(3, field(1, varint(int(label)))),
    }
    return field(1, b"".join(field(1, field(1, k) + field(2, v)) for k, v in features.items()))


def field(number: int, content: bytes) -> bytes:
    return varint(8 * number + 2) + varint(len(content)) + content


def varint(number: int) -> bytes:
    rest, low = divmod(number, 128)
    return bytes([low + 128]) + varint(rest) if rest else bytes([low])


def framed(record: bytes) -> bytes:
    def with_checksum(data: bytes) -> bytes:
        crc = crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return with_checksum(struct.pack("<Q", len(record))) + with_checksum(record)


if __name__ == "__main__":
    main()
