"""The main job: stream WebDataset shards over HTTP into a training loop.

    python examples/train_digits.py                         # scikit-learn's digits, on loopback
    python examples/train_digits.py "https://host/train-{000..127}.tar" --classes 1000

Your own shards need an image (png, jpg, jpeg or webp) and a `cls` member in each sample. The
model is a small NumPy network, which runs on CuPy where there is a GPU.
"""

import argparse
import contextlib
import functools
import io
import tarfile
import tempfile
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from PIL import Image

import asyncpipe as ap

SIDE = 8
HIDDEN = 128
SHARDS = 8


def decode(sample):
    suffix = next((key for key in ("png", "jpg", "jpeg", "webp") if key in sample), None)
    if suffix is None or "cls" not in sample:
        raise ValueError(f"a sample needs an image and a cls member, and this has {list(sample)}")
    with Image.open(io.BytesIO(sample[suffix])) as image:
        pixels = np.asarray(image.convert("L").resize((SIDE, SIDE)), np.float32)
    return pixels.ravel() / 255, int(sample["cls"])


def training_batches(shards, executor):
    return (
        ap.read_webdataset(shards, index=True)
        .shuffle(seed=0)  # Over all samples of all shards.
        .map(decode, executor=executor)
        .batch(32)
        .prefetch(executor="process", device="auto")  # The stages above run in a worker.
    )


class Network:
    """One hidden layer. NumPy's functions pass CuPy arrays on to CuPy."""

    def __init__(self, classes, like):
        rng = np.random.default_rng(0)
        shapes = [(SIDE * SIDE, HIDDEN), (HIDDEN, classes)]
        weights = [rng.normal(0, (2 / shape[0]) ** 0.5, shape) for shape in shapes]
        self.first, self.second = (np.asarray(w, np.float32, like=like) for w in weights)

    def forward(self, images):
        hidden = np.maximum(images @ self.first, 0)
        return hidden, hidden @ self.second

    def step(self, images, labels, rate=0.2):
        """Learn from one batch, and say how many of it were right beforehand."""
        hidden, scores = self.forward(images)
        error = np.exp(scores - scores.max(1, keepdims=True))
        error /= error.sum(1, keepdims=True)
        error[np.arange(len(labels), like=labels), labels] -= 1
        error *= rate / len(labels)
        self.first -= images.T @ (error @ self.second.T * (hidden > 0))
        self.second -= hidden.T @ error
        return int((scores.argmax(1) == labels).sum())


def train(shards, held_out, classes, epochs, executor):
    batches, network = training_batches(shards, executor), None
    samples, began = 0, time.perf_counter()
    for epoch in range(epochs):
        seen = right = 0
        with batches.progress(desc=f"epoch {epoch}", unit=" batches", leave=False).iterate() as run:
            for images, labels in run:
                if int(labels.max()) >= classes:
                    raise SystemExit(f"there is a label {int(labels.max())}: raise --classes")
                network = network or Network(classes, like=images)
                right += network.step(images, labels)
                seen += len(labels)
        samples += seen
        print(f"epoch {epoch}: training accuracy {right / seen:.1%}")
    print(f"\n{samples / (time.perf_counter() - began):,.0f} samples a second")
    if held_out:
        tests = ap.read_webdataset(held_out).map(decode).batch(256).prefetch(device="auto")
        hits = np.concatenate([network.forward(x)[1].argmax(1) == y for x, y in tests])
        print(f"test accuracy {float(hits.mean()):.1%} on {len(hits)} held-out images")
    print(f"\nThe last epoch:\n{run.stats()}")


def write_digits(folder):
    """The UCI handwritten digits (Alpaydin and Kaynak), as scikit-learn ships them."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    for shard, indices in enumerate(np.array_split(order, SHARDS + 1)):
        with tarfile.open(folder / f"digits-{shard}.tar", "w") as tar:
            for index in indices:
                png = io.BytesIO()
                Image.fromarray((digits.images[index] * 255 / 16).astype(np.uint8)).save(png, "png")
                for suffix, data in [
                    ("png", png.getvalue()),
                    ("cls", b"%d" % digits.target[index]),
                ]:
                    member = tarfile.TarInfo(f"{index:04}.{suffix}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64  # The default of 5 would make some of the connections wait a second.


@contextlib.contextmanager
def digits_on_loopback():
    with tempfile.TemporaryDirectory() as folder:
        write_digits(Path(folder))
        with Server(("127.0.0.1", 0), functools.partial(QuietHandler, directory=folder)) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield f"http://127.0.0.1:{server.server_port}"
            server.shutdown()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("shards", nargs="?", help="a URL or path, with a glob or a brace range")
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--executor", choices=["thread", "process"], default="thread")
    options = parser.parse_args()
    settings = options.classes, max(1, options.epochs), options.executor
    if options.shards:
        train(options.shards, None, *settings)
        return
    with digits_on_loopback() as url:
        train(f"{url}/digits-{{0..{SHARDS - 1}}}.tar", f"{url}/digits-{SHARDS}.tar", *settings)


if __name__ == "__main__":
    main()
