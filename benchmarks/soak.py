"""Whole jobs for a long time under faults: `python -m benchmarks.soak [minutes] [job ...]`.

Three jobs read shards from a loopback server that resets a fifth of its responses: one streams them
into a training loop, one does so through an index, and one writes them to new shards. Each job's
workers are killed every few seconds, and it is itself killed now and then and started again. Every
epoch must hold every sample once, and memory and descriptors must stay flat.
"""

import argparse
import contextlib
import glob
import json
import random
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import psutil

import asyncpipe as ap
from benchmarks import corpus

SHARDS = 8
FILES = SHARDS * corpus.per_file("photo-shards")
WINDOW_BYTES = 64 << 20  # Less than the shards hold, so that an epoch has several windows.
faults = Counter()


class Resetting(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        path = Path(corpus.files("photo-shards", FILES)[int(self.path[1:-4])])
        size = path.stat().st_size
        first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
        start, stop = int(first), min(size, int(last or size) + 1)
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.send_header("Content-Length", stop - start)
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("ETag", '"1"')
        self.end_headers()
        reset = random.random() < 0.2
        with path.open("rb") as file:
            self.connection.sendfile(
                file, start, random.randint(1, stop - start) if reset else stop - start
            )
        if reset:
            faults["resets"] += 1
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


def decode(sample):
    from asyncpipe import image

    return image.decode(sample["jpg"], (128, 128)), int(sample["__key__"])


def thumbnail(sample):
    pixels, key = decode(sample)
    return {"__key__": str(key), "npy": pixels[::4, ::4]}


def streamed(shards, folder):
    files = ap.list_files(shards).shuffle(seed=0)
    return files.interleave(ap.read_webdataset).shuffle(200, seed=0)


def indexed(shards, folder):
    samples = ap.read_webdataset(shards, index=folder / "index")
    return samples.shuffle(seed=0, window_bytes=WINDOW_BYTES)


def load(folder):
    return json.loads((folder / "checkpoint.json").read_text())


def save(folder, *, epochs, state=None, seen=()):
    part = folder / "checkpoint.part"
    part.write_text(json.dumps({"epochs": epochs, "state": state, "seen": seen}))
    part.replace(folder / "checkpoint.json")


def check(keys, epoch):
    if sorted(keys) != list(range(FILES)):
        sys.exit(f"epoch {epoch} did not hold every sample once")


def train(read, shards, folder):
    """Runs until it is killed, or until an epoch is wrong."""
    samples = read(shards, folder)
    pipe = samples.map(decode, executor="process", concurrency=2).batch(32).prefetch()
    while True:
        saved = load(folder)
        epoch, state, seen = saved["epochs"], saved["state"], saved["seen"]
        with pipe.iterate(state=state) if state else pipe.iterate(epoch=epoch) as run:
            for _, keys in run:
                seen += keys.tolist()
                save(folder, epochs=epoch, state=run.state_dict(), seen=seen)
                time.sleep(0.1)  # The training step.
        check(seen, epoch)
        save(folder, epochs=epoch + 1)


def write(shards, folder):
    """Fills one folder after another, and reads each back through the index that came with it."""
    pipe = indexed(shards, folder).map(thumbnail, executor="process", concurrency=2, rate=300)
    while True:
        epoch = load(folder)["epochs"]
        parts = folder / f"parts-{epoch}"
        pipe.write(parts, "webdataset", max_rows=100, progress=False)
        written = ap.read_webdataset(parts, index=parts / "_soak.index").shuffle(seed=epoch)
        check([int(sample["__key__"]) for sample in written], epoch)
        save(folder, epochs=epoch + 1)
        shutil.rmtree(parts)


JOBS = {"stream": partial(train, streamed), "index": partial(train, indexed), "write": write}


def measure(process):
    """The job's resident and shared megabytes, its workers' own megabytes, and its descriptors."""
    workers = 0
    for worker in process.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            workers += worker.memory_full_info().uss
    memory = process.memory_info()
    return memory.rss / 1e6, memory.shared / 1e6, workers / 1e6, process.num_fds()


def progress(folder):
    """A value that changes with each training step, and with each part that is written."""
    return load(folder), glob.glob("parts-*/part-*", root_dir=folder)


def torment(name, job, folder, seconds):
    """Kills a job's workers for a while, and gives what was measured meanwhile."""
    process, ends, readings = psutil.Process(job.pid), time.monotonic() + seconds, []
    at_last_kill = None
    while time.monotonic() < ends:
        time.sleep(random.uniform(2, 5))
        if job.poll() is not None:
            sys.exit(f"the {name} job failed")
        readings.append(measure(process))
        # A run rightly gives up after three deaths in a row, so let it recover in between.
        if (workers := process.children()) and progress(folder) != at_last_kill:
            at_last_kill = progress(folder)
            with contextlib.suppress(psutil.NoSuchProcess):
                min(workers, key=psutil.Process.create_time).kill()
                faults["workers killed"] += 1
    return readings


def soak(name, shards, minutes):
    """Puts one job through all its lives, and gives its report."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        save(folder, epochs=0)
        command = [sys.executable, "-m", "benchmarks.soak", "--as-job", name, shards, folder]
        # Many short lives try the restarts, and one long one shows any leak.
        for share in [1 / 60] * 20 + [2 / 3]:
            with subprocess.Popen(command) as job:
                try:
                    readings = torment(name, job, folder, 60 * minutes * share)
                finally:
                    job.kill()
            faults["jobs killed"] += 1
        lines = [f"{name}: {load(folder)['epochs']} whole epochs. The quarters of its last life:"]
    for quarter in np.array_split(np.array(readings), min(4, len(readings))):
        resident, shared, workers, descriptors = np.median(quarter, axis=0)
        lines.append(
            f"  {resident:.0f} MB, of which {shared:.0f} are libraries and shared memory;"
            f" {workers:.0f} MB in workers; {descriptors:.0f} descriptors"
        )
    return "\n".join(lines)


def main(minutes, names):
    corpus.build("photo-shards")
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Resetting) as server,
        ThreadPoolExecutor(len(names)) as pool,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        shards = f"http://127.0.0.1:{server.server_port}/{{0..{SHARDS - 1}}}.tar"
        reports = list(pool.map(partial(soak, shards=shards, minutes=minutes), names))
        server.shutdown()
    print(*reports, f"All under {dict(faults)}", sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", nargs="?", type=float, default=20)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=f"some of {', '.join(JOBS)}")
    parser.add_argument("--as-job", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_job:
        name, shards, folder = arguments.as_job
        JOBS[name](shards, Path(folder))
    elif unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    else:
        main(arguments.minutes, arguments.jobs)
