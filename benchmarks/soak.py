"""The main job for a long time under faults: `python -m benchmarks.soak [minutes]`.

A trainer process streams shards from a loopback server that resets a fifth of its responses. Its
workers are killed every few seconds, and it is itself killed now and then and restarted from its
checkpoint. Every epoch must hold every sample once, and memory and descriptors must stay flat.
"""

import contextlib
import json
import os
import random
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import psutil

import asyncpipe as ap
from benchmarks import corpus

SHARDS = 8
FILES = SHARDS * corpus.per_file("photo-shards")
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


def train(url, checkpoint):
    """Runs until it is killed, or until an epoch is wrong."""
    saved = json.loads(checkpoint.read_text())
    shards = ap.list_files(f"{url}/{{0..{SHARDS - 1}}}.tar").shuffle(seed=0)
    samples = shards.interleave(ap.read_webdataset).shuffle(200, seed=0)
    pipe = samples.map(decode, executor="process", concurrency=2).batch(32).prefetch()
    while True:
        with (
            pipe.iterate(state=saved["state"])
            if saved["state"]
            else pipe.iterate(epoch=saved["epochs"]) as run
        ):
            for _, keys in run:
                saved |= {"state": run.state_dict(), "seen": saved["seen"] + keys.tolist()}
                checkpoint.with_suffix(".part").write_text(json.dumps(saved))
                checkpoint.with_suffix(".part").replace(checkpoint)
                time.sleep(0.1)  # The training step.
        if sorted(saved["seen"]) != list(range(FILES)):
            sys.exit(f"epoch {run.epoch} did not hold every sample once")
        saved = {"state": None, "seen": [], "epochs": run.epoch + 1}


def torment(trainer, seconds):
    """Kills workers for a while, then the trainer. Gives its megabytes and descriptors."""
    process, ends, readings = psutil.Process(trainer.pid), time.monotonic() + seconds, []
    while time.monotonic() < ends:
        time.sleep(random.uniform(2, 5))
        if trainer.poll() is not None:
            sys.exit("the trainer failed")
        readings.append((process.memory_info().rss / 1e6, process.num_fds()))
        for worker in random.sample(process.children(), min(1, len(process.children()))):
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.pid, signal.SIGKILL)
                faults["workers killed"] += 1
    faults["trainers killed"] += 1
    return readings


def main(minutes):
    corpus.build("photo-shards")
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadingHTTPServer(("127.0.0.1", 0), Resetting) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        checkpoint = Path(folder, "checkpoint.json")
        checkpoint.write_text(json.dumps({"state": None, "seen": [], "epochs": 0}))
        url = f"http://127.0.0.1:{server.server_port}"
        # Many short lives try the restarts, and one long one shows any leak.
        for share in [1 / 60] * 20 + [2 / 3]:
            command = [sys.executable, "-m", "benchmarks.soak", url, checkpoint]
            with subprocess.Popen(command) as trainer:
                try:
                    readings = torment(trainer, 60 * minutes * share)
                finally:
                    trainer.kill()
        server.shutdown()
        print(f"{json.loads(checkpoint.read_text())['epochs']} whole epochs under {dict(faults)}")
    for number, part in enumerate(np.array_split(np.array(readings), 4), 1):
        megabytes, descriptors = np.median(part, axis=0)
        print(f"last trainer, quarter {number}: {megabytes:.0f} MB, {descriptors:.0f} descriptors")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        train(sys.argv[1], Path(sys.argv[2]))
    else:
        main(float(sys.argv[1]) if len(sys.argv) > 1 else 20)
