"""What the block shuffle fetches, how well it mixes, and how it starts at a billion records.

python -m benchmarks.shuffling
"""

import io
import json
import os
import re
import tarfile
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter

import numpy as np

import asyncpipe as ap
from asyncpipe.index import store
from asyncpipe.storage import local

WINDOW = 32 << 20


class CountingServer(ThreadingHTTPServer):
    """Gives one content under every name, and counts the bytes that it sends."""

    request_queue_size = 128

    def __init__(self, content):
        super().__init__(("127.0.0.1", 0), _Ranges)
        self.content, self.sizes = memoryview(content), []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        pass  # A run that is closed leaves in the midst of an answer.

    def sent(self):
        """Since the last call."""
        sizes, self.sizes = self.sizes, []
        return sum(sizes)


class _Ranges(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        content = self.server.content
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-"))
        body = content[int(asked[1]) : int(asked[2] or len(content)) + 1]
        self.send_response(206)
        last = int(asked[1]) + len(body) - 1
        self.send_header("Content-Range", f"bytes {asked[1]}-{last}/{len(content)}")
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", '"1"')
        self.end_headers()
        self.server.sizes.append(len(body))
        self.wfile.write(body)


def tar_of(samples):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for key, sample in enumerate(samples):
            for suffix, content in sample.items():
                member = tarfile.TarInfo(f"{key}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def fetching():
    sizes = np.random.default_rng(0).integers(10_000, 50_000, 256)
    shard = tar_of({"jpg": bytes(size), "cls": b"1"} for size in sizes)
    with CountingServer(shard) as server:
        urls = f"http://127.0.0.1:{server.server_port}/{{000..127}}.tar"
        total, records = 128 * len(shard), ap.read_webdataset(urls, index=True)
        shuffled = records.shuffle(seed=0, window_bytes=WINDOW)
        print(f"{len(records):,} samples, {total >> 20} MiB, window_bytes={WINDOW >> 20} MiB")
        for ranks in 1, 8, 64:
            server.sent()
            for rank in range(ranks):
                sum(1 for _ in shuffled.shard(ranks, rank).iterate(epoch=0))
            print(f"  an epoch on {ranks} ranks fetches {server.sent() / total:.3f} of the data")
        lanes = ap.list_files(urls).shuffle(seed=0).interleave(ap.read_webdataset, cycle_length=8)
        for name, pipe in ("index", shuffled), ("shuffle(1000)", lanes.shuffle(1000, seed=0)):
            with pipe.iterate() as run:
                files = [sample["__url__"] for sample in islice(run, 20_000)]
            server.sent()
            with pipe.iterate(state=run.state_dict()) as run:
                next(run)
            spread = np.mean([len(set(files[n : n + 256])) for n in range(0, 19_000, 256)])
            print(
                f"  {name}: a resume fetches {server.sent() / (1 << 20):.0f} MiB, "
                f"and a batch of 256 draws on {spread:.0f} files"
            )
        server.shutdown()


def accuracy(batches, test, epochs=2):
    """Of a softmax regression after plain SGD, whose last steps decide much."""
    weights = np.zeros((test[0].shape[1], 10))
    for epoch in range(epochs):
        for images, labels in batches.iterate(epoch=epoch):
            error = np.exp((scores := images @ weights) - scores.max(1, keepdims=True))
            error /= error.sum(1, keepdims=True)
            error[np.arange(len(labels)), labels] -= 1
            weights -= 0.5 * images.T @ error / len(labels)
    return np.mean((test[0] @ weights).argmax(1) == test[1])


def learning(folder):
    """The UCI handwritten digits (Alpaydin and Kaynak), in 40 noisy copies, sorted by class."""
    from sklearn.datasets import load_digits

    digits, rng = load_digits(), np.random.default_rng(0)
    order = rng.permutation(len(digits.target))
    test = digits.data[order[:500]] / 16, digits.target[order[:500]]
    chosen = np.tile(order[500:], 40)
    chosen = chosen[np.argsort(digits.target[chosen], kind="stable")]
    labels = digits.target[chosen]
    images = (digits.data[chosen] / 16 + rng.normal(0, 0.1, (len(chosen), 64))).astype(np.float32)
    paths = [folder / f"{n:02}.tar" for n in range(40)]
    for path, part in zip(paths, np.array_split(np.arange(len(chosen)), 40), strict=True):
        path.write_bytes(tar_of({"x": images[i].tobytes(), "cls": b"%d" % labels[i]} for i in part))

    def decode(sample):
        return np.frombuffer(sample["x"], np.float32), int(sample["cls"])

    def buffered(seed):
        lanes = ap.list_files(paths).shuffle(seed=seed).interleave(ap.read_webdataset, 8)
        return lanes.shuffle(1000, seed=seed).map(decode)

    window = sum(path.stat().st_size for path in paths) // 10
    records = ap.read_webdataset(paths, index=True)
    print(f"{len(chosen):,} digits in 40 shards sorted by class; test accuracy over 5 seeds")
    for name, make in {
        "a perfect shuffle": lambda seed: ap.from_arrays((images, labels)).shuffle(seed=seed),
        "index, a tenth in the window": lambda seed: records.shuffle(
            seed=seed, window_bytes=window
        ).map(decode),
        "8 lanes and shuffle(1000)": buffered,
    }.items():
        found = [100 * accuracy(make(seed).batch(64), test) for seed in range(5)]
        print(f"  {name}: {np.mean(found):.1f}% ({min(found):.1f} to {max(found):.1f})")


def scale(folder, files=100_000, records=10_000):
    """Links to one file, and an index that is made up from that file's."""
    model, place = folder / "model", folder / "all.index"
    model.write_text(
        "".join(json.dumps({"n": n, "text": "x" * 1000}) + "\n" for n in range(records))
    )
    len(ap.read_jsonl(model, index=place))
    ((key, layout),) = store.decoded(place.read_bytes(), "").items()
    prefix, layouts = key.removesuffix(store.identity(str(model))), {}
    for number in range(files):
        os.symlink(model, path := folder / f"{number:06}.jsonl")
        version = local.version_of(path.stat())
        layouts[prefix + store.identity(str(path))] = layout._replace(version=version)
    place.write_bytes(store.encoded(layouts))
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        seconds, megabytes = fresh.submit(first_batches, folder, place).result()
    terabytes = files * model.stat().st_size / 1e12
    print(f"{files:,} files, {files * records:,} records, {terabytes:.1f} TB")
    print(f"  first batch after {seconds:.1f} s; peak memory over 1,000 batches {megabytes} MB")


def first_batches(folder, place):
    began = perf_counter()
    records = ap.read_jsonl(folder / "*.jsonl", index=place)
    with records.shuffle(seed=0).shard(64, 7).batch(512).iterate(epoch=0) as run:
        next(run)
        seconds = perf_counter() - began
        sum(1 for _ in islice(run, 1000))
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return seconds, int(peak[1]) // 1000


def main():
    with tempfile.TemporaryDirectory() as home:
        os.environ["XDG_CACHE_HOME"] = home
        fetching()
        for measure in learning, scale:
            (folder := Path(home, measure.__name__)).mkdir()
            measure(folder)


if __name__ == "__main__":
    main()
