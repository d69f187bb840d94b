"""The pipelines whose checkpoints and caches lie in this folder. They read `files/`.

A stored cache holds a hash of its functions' code, so the functions here must stay as they are.
"""

import datetime
import io
import os
import shutil
from pathlib import Path

import httpx
import numpy as np

import asyncpipe as ap

STORED = Path(__file__).parent
URL = "http://127.0.0.1/words.txt"
_TIMES = (1_700_000_000, 1_700_000_000)


def lay_out_files(folder):
    """A file's version is its size and time, and git keeps no times."""
    shutil.copytree(STORED / "files", folder, dirs_exist_ok=True)
    for path in folder.iterdir():
        os.utime(path, _TIMES)


def write_long_files():
    """Into the working folder. Each has several blocks, so that an index has something to order."""
    for number in range(3):
        path = Path(f"{number}.long")
        path.write_text("".join(f"{number}-{line} {'x' * 1000}\n" for line in range(400)))
        os.utime(path, _TIMES)


def cached_storage(folder, answer):
    client = httpx.AsyncClient(transport=httpx.MockTransport(answer))
    return ap.Storage(client=client, cache_dir=folder, revalidate=False)


def letters(line):
    yield from line[:3]


async def doubled(elements):
    async for x in elements:
        yield x
        yield x


def keyed(sample):
    return sample["__key__"], sample["txt"].decode()


def not_three(x):
    return x + 0 // (x % 10 != 3)


def readers():
    """Each reader over one file, over several, and as the lanes of an interleave."""
    day = {"n": int, "day": datetime.date}
    reads = {
        "txt": ap.read_lines,
        "txt.gz": ap.read_lines,
        "jsonl": lambda files: ap.read_jsonl(files, on_error="skip"),
        "jsonl.zst": ap.read_jsonl,
        "csv": lambda files: ap.read_csv(files, types=day).map(str, input_col="day"),
        "tfrecord": lambda files: ap.read_tfrecord(files, features={"n": int}),
        "tar": lambda files: ap.read_webdataset(files).map(keyed),
        "parquet": lambda files: ap.read_parquet(files, columns=["n"]),
    }
    for suffix, read in reads.items():
        yield f"one {suffix}", read(f"0.{suffix}")
        yield f"many {suffix}", read(f"*.{suffix}")
        lanes = ap.list_files(f"*.{suffix}").shuffle(seed=0).interleave(read, 2, 2)
        yield f"lanes of {suffix}", lanes.shuffle(9, seed=1).batch(3, collate=list)


def stages():
    """Every other stage, most of them behind one that resumes by reading its input again."""
    lines, numbers = ap.read_lines("*.txt"), ap.range(40).map(not_three, on_error="skip")
    images = ap.list_files("*.png").repeat(5).fetch().batch(2)
    pipes = {
        "parquet batches": ap.read_parquet("*.parquet", batch_size=3, shard=(2, 1)),
        "fetch": ap.list_files("*.txt").fetch().map(bytes.decode).flat_map(str.split),
        "flat_map": ap.list_files("*.txt").flat_map(ap.read_lines).flat_map(letters),
        "fused": ap.from_iterable(lambda: iter(range(40))).map(abs).filter(lambda x: x % 3),
        "apply": lines.apply(doubled),
        "repeat": ap.concatenate(ap.read_lines("0.txt"), ap.read_lines("1.txt")).repeat(2),
        "cache": numbers.cache(),
        "take_while": numbers.take_while(lambda x: x < 35).random_map(max_of, seed=0),
        "cost": lines.batch_by_cost(len, 20, collate=list),
        "buckets": numbers.bucket_by_length(lambda x: x % 5, [2], [2, 3]),
        "padded": numbers.map(lambda x: [x] * (x % 3 + 1)).padded_batch(2),
        "gather": ap.from_arrays({"x": np.arange(40)}).shuffle(seed=0).shard(2, 1).batch(3),
        "stream shard": lines.shard(4, 1, remainder="pad").skip(1).take(9),
        "images": images.decode_images((2, 2), device="cpu", flip=True, seed=0),
        "process lanes": ap.list_files("*.txt").interleave(ap.read_lines, 2, executor="process"),
    }
    for name, pipe in pipes.items():
        yield name, pipe
        yield f"{name}, shuffled", pipe.shuffle(4, seed=2)
    yield "unordered", lines.map(str.upper, ordered=False)


def max_of(x, rng):
    return max(x, int(rng.integers(40)))


def checkpointed():
    return dict([*readers(), *stages()])


def first_word(line):
    return line.split()[0]


def long_lines(index=True):
    lines = ap.read_lines("*.long", index=index)
    return lines.shuffle(seed=0, window_bytes=1 << 19)


def checkpointed_in_format_2():
    """With the sources and stages that format 1 did not have."""
    pipes, numbers = checkpointed(), ap.range(30)
    del pipes["unordered"]
    lists = numbers.map(lambda n: [n] * (n % 4 + 1))
    long = long_lines().shard(8, 3).map(first_word)
    return pipes | {
        "indexed lines": long.batch(16, collate=list),
        "indexed parquet": ap.read_parquet("*.parquet", columns=["n"], index=True).shuffle(seed=0),
        "indexed tar": ap.read_webdataset("*.tar", index=True).shuffle(seed=0).map(keyed),
        "mix by cost": ap.mix([lists, lists.skip(9)], cost=len, seed=0),
        "whole examples": lists.pack(6, split=False),
        "keys": numbers.batch(3, key=lambda n: n % 2),
        "process prefetch": numbers.shuffle(4, seed=0).prefetch(executor="process"),
    }


def cached():
    pipes = checkpointed()
    del pipes["unordered"], pipes["cache"], pipes["cache, shuffled"]
    return {name: pipe for name, pipe in pipes.items() if not name.endswith("shuffled")}


def sharded(ranks, rank):
    return ap.list_files("*.*").shuffle(seed=0).shard(ranks, rank).map(str).batch(2)


def joined(ranks, rank):
    """Stages that are now arithmetic on positions, but were streams in format 1."""
    first, second = ap.range(40).shuffle(seed=0), ap.range(40, 70)
    return {
        "concatenate": ap.concatenate(first, second).take(60).shard(ranks, rank),
        "zip": ap.zip(second, first).shard(ranks, rank).map(sum),
        "enumerate": second.enumerate().skip(3).shard(ranks, rank).map(sum),
        "repeat": first.repeat(2).shard(ranks, rank),
        "rounds": first.shard(ranks, rank).repeat(2).map(abs),
        "plain": first.shard(ranks, rank).map(abs),
    }


def unordered_images():
    """Twenty numbered pictures, of which the second is damaged."""
    from PIL import Image

    sound = io.BytesIO()
    Image.new("RGB", (8, 8)).save(sound, "JPEG")
    rows = ap.range(20).map(lambda n: {"n": n, "jpg": b"?" if n == 1 else sound.getvalue()})
    batches = rows.map(dict, concurrency=2, ordered=False).batch(4, drop_remainder=True)
    return batches.decode_images((4, 4), input_col="jpg", device="cpu", on_error="skip")
