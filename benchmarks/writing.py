"""Writing each format beside its peer, with our memory at ten times the output and loop lateness.

    python -m benchmarks.writing [--only jsonl ...] [--scale 0.1] [--folder /mnt/disk]

Both sides start from the same data in memory, and end with files that are synced to the disk. They
take turns after a warm-up, whose output is read back and checked, and the median pass counts.
Memory is the peak of a fresh process that writes as many rows, and of one that writes ten times as
many. Lateness is that of a 1 ms timer on the loop that runs `awrite`.
"""

import argparse
import asyncio
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter, process_time
from typing import NamedTuple

import msgspec
import numpy as np

import asyncpipe as ap
from benchmarks import columns

MOST_LATE_MS = 10
MOST_GROWTH = 1.1


def documents(n):
    words = [
        "the",
        "quick",
        "brown",
        "fox",
        "jumps",
        "over",
        "a",
        "lazy",
        "dog",
        "and",
        "runs",
        "far",
        "away",
    ]
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(words, rng.integers(5, 60))) for _ in range(1000)]
    scores = rng.random(n).tolist()
    return [{"id": i, "text": f"{i} {texts[i % 1000]}", "score": scores[i]} for i in range(n)]


def with_gaps(n):
    return [row | {"note": None if row["id"] % 3 else "seen"} for row in documents(n)]


def table(n):
    return columns.table("clicks", range(n))


def samples(size):
    def make(n):
        images = [np.random.default_rng(seed).bytes(size + seed) for seed in range(100)]
        return [{"__key__": f"{i:09}", "jpg": images[i % 100], "cls": i} for i in range(n)]

    return make


def tokens(n):
    rows = np.random.default_rng(0).integers(50_000, size=(n, 1024), dtype=np.int32)
    rows[:, 0] = np.arange(n)
    return rows


def msgspec_loop(rows, folder):
    encode = msgspec.json.Encoder().encode
    with open(folder / "0.jsonl", "wb") as file:
        for row in rows:
            file.write(encode(row) + b"\n")


def pyarrow_table(data, folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    whole = pa.table(data) if isinstance(data, dict) else pa.Table.from_pylist(data)
    pq.write_table(whole, folder / "0.parquet")


def shard_writer(rows, folder):
    import webdataset

    with webdataset.ShardWriter(f"{folder}/%05d.tar", maxsize=256 << 20, verbose=0) as writer:
        for row in rows:
            writer.write(row)


def tensorflow_writer(rows, folder):
    import tensorflow as tf

    with tf.io.TFRecordWriter(f"{folder}/0.tfrecord") as writer:
        for row in rows:
            example = tf.train.Example()
            features = example.features.feature
            features["id"].int64_list.value.append(row["id"])
            features["text"].bytes_list.value.append(row["text"].encode())
            features["score"].float_list.value.append(row["score"])
            writer.write(example.SerializeToString())


def numpy_save(rows, folder):
    np.save(folder / "0.npy", rows)


class Case(NamedTuple):
    format: str
    rows: int
    make: Callable
    peer: Callable
    needs: str  # The peer's package.
    target: float | None = None  # Our rate over the peer's.


CASES = {
    "jsonl": Case("jsonl", 300_000, documents, msgspec_loop, "msgspec", 0.9),
    "jsonl-gaps": Case("jsonl", 300_000, with_gaps, msgspec_loop, "msgspec", 0.9),
    "parquet-rows": Case("parquet", 300_000, documents, pyarrow_table, "pyarrow", 0.9),
    "parquet-columns": Case("parquet", 300_000, table, pyarrow_table, "pyarrow", 0.9),
    "tar-1KB": Case("webdataset", 10_000, samples(1000), shard_writer, "webdataset", 3),
    "tar-20KB": Case("webdataset", 4_000, samples(20_000), shard_writer, "webdataset", 3),
    "tfrecord": Case("tfrecord", 30_000, documents, tensorflow_writer, "tensorflow"),
    "arrays": Case("arrays", 16_000, tokens, numpy_save, "numpy"),
}


def source(data):
    return ap.from_iterable(data) if isinstance(data, list) else ap.from_arrays(data)


def ids_in(format, folder):
    files = sorted(path for path in folder.iterdir() if path.is_file())
    if format == "arrays":
        return [number for file in files for number in np.load(file)[:, 0].tolist()]
    if format == "webdataset":
        return [int(sample["cls"]) for sample in ap.read_webdataset(files)]
    options = {"tfrecord": {"features": {"id": int}}, "parquet": {"columns": ["id"]}}
    return [row["id"] for row in getattr(ap, f"read_{format}")(files, **options.get(format, {}))]


def rates(case, data, n, scratch, repeat):
    """For us and the peer, if it is installed: rows a second, and CPU seconds for one pass."""

    def ours(folder):
        source(data).write(folder, case.format, progress=False)

    def peer(folder):
        case.peer(data, folder)
        for path in folder.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())

    passes = {write: [] for write in ([ours, peer] if find_spec(case.needs) else [ours])}
    for turn in range(repeat + 1):
        for write, timed in passes.items():
            with tempfile.TemporaryDirectory(dir=scratch) as name:
                began, cpu = perf_counter(), process_time()
                write(Path(name))
                if turn:
                    timed.append((n / (perf_counter() - began), process_time() - cpu))
                elif ids_in(case.format, Path(name)) != list(range(n)):
                    raise SystemExit(f"{write.__name__} wrote other rows than it was given")
    return [list(map(statistics.median, zip(*each, strict=True))) for each in passes.values()]


async def lateness(case, data, scratch):
    """The 99th percentile, in milliseconds."""
    late = []
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        writing = asyncio.create_task(source(data).awrite(folder, case.format, progress=False))
        while not writing.done():
            due = perf_counter() + 0.001
            await asyncio.sleep(0.001)
            late.append(perf_counter() - due)
        await writing
    return 1000 * float(np.percentile(late, 99))


def peak_memory(name, n, rounds, scratch):
    """In MB. The data is a tenth of the timed pass's, so that it does not hide the writer."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        task = json.dumps([name, max(2, n // 10), rounds, folder])
        command = [sys.executable, "-m", __spec__.name, "--memory-of", task]
        return float(subprocess.check_output(command, cwd=Path(__file__).parent.parent))


def print_own_peak(name, n, rounds, folder):
    case = CASES[name]
    source(case.make(n)).repeat(10 * rounds).write(folder, case.format, progress=False)
    # Not getrusage, whose peak a process inherits from its parent.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    print(int(status["VmHWM"].split()[0]) / 1000)


def report(name, options):
    case, scratch = CASES[name], options.folder
    n = max(2, int(case.rows * options.scale))
    data = case.make(n)
    gc.collect()
    gc.freeze()  # Or each full collection would walk the data, and hold the loop for that long.
    (rate, cpu), *peer = rates(case, data, n, scratch, options.repeat)
    late = asyncio.run(lateness(case, data, scratch))
    small, large = (peak_memory(name, n, rounds, scratch) for rounds in (1, 10))
    misses = ["lateness"] * (late > MOST_LATE_MS) + ["memory"] * (large > MOST_GROWTH * small)
    beside = f"{case.needs} is not installed"
    if peer:
        ratio = rate / peer[0][0]
        beside = f"{case.peer.__name__} {peer[0][0]:,.0f} ({peer[0][1]:.2f} s) | {ratio:.2f}"
        misses += ["speed"] * (ratio < (case.target or 0))
    cells = [name, f"{rate:,.0f} ({cpu:.2f} s)", beside if peer else f"{beside} |"]
    cells += [str(case.target or ""), f"{small:.0f}, {large:.0f}", f"{late:.1f}", ", ".join(misses)]
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--scale", type=float, default=1.0, help="a factor for the numbers of rows")
    parser.add_argument("--repeat", type=int, default=3, help="timed passes")
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    parser.add_argument("--memory-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.memory_of:
        print_own_peak(*json.loads(options.memory_of))
        return
    print("| Case | Rows a second (CPU) | Peer | Ratio | Target | MB, 1x, 10x | Late ms | Missed |")
    print("|---" * 8 + "|")
    for name in options.only:
        report(name, options)


if __name__ == "__main__":
    main()
