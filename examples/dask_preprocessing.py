"""Preprocessing on a Dask cluster, whose workers fetch and decode whole shards themselves.

    python examples/dask_preprocessing.py
    python examples/dask_preprocessing.py "s3://bucket/train-*.tar" --scheduler tcp://10.0.0.1:8786

With no arguments it writes WebDataset shards of generated pictures and starts two workers on
loopback. Only a shard's name goes out to a worker, and only small arrays come back. It needs the
`dask` and `examples` extras, on the workers too.
"""

import argparse
import contextlib
import io
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster
from PIL import Image

import asyncpipe as ap
from asyncpipe.dask import DaskExecutor

SIDE = 32


def thumbnail(sample):
    with Image.open(io.BytesIO(sample["jpg"])) as image:
        pixels = np.asarray(image.convert("RGB").resize((SIDE, SIDE)))
    return {"image": pixels, "label": int(sample["cls"])}


def decode_shard(shard):
    """Runs on a worker, as a pipeline of its own."""
    return list(ap.read_webdataset(shard).map(thumbnail))


def thumbnails(shards, executor):
    """The same batches whether `executor` is "thread", "process" or a cluster."""
    return (
        ap.list_files(shards)
        .map(decode_shard, executor=executor)
        .flat_map(lambda samples: samples)
        .batch(64)
    )


def write_shards(folder, shards=6, samples=50):
    rng = np.random.default_rng(0)
    for shard in range(shards):
        with tarfile.open(folder / f"train-{shard}.tar", "w") as tar:
            for index in range(samples):
                picture = io.BytesIO()
                colours = Image.fromarray(rng.integers(256, size=(3, 4, 3), dtype=np.uint8))
                colours.resize((320, 240)).save(picture, "JPEG")
                for suffix, data in [("jpg", picture.getvalue()), ("cls", b"%d" % (index % 10))]:
                    member = tarfile.TarInfo(f"{shard}-{index}.{suffix}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    return f"{folder}/train-*.tar"


def local_cluster():
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    return LocalCluster(n_workers=2, threads_per_worker=1, **loopback)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shards", nargs="?", help="a pattern of shards with jpg and cls members")
    parser.add_argument("--scheduler", help="the address of a running cluster")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        shards = options.shards or write_shards(
            Path(stack.enter_context(tempfile.TemporaryDirectory()))
        )
        client = stack.enter_context(
            Client(options.scheduler or stack.enter_context(local_cluster()))
        )
        count, total = 0, np.zeros(3)
        for batch in thumbnails(shards, DaskExecutor(client)):
            count += len(batch["label"])
            total += batch["image"].mean(axis=(1, 2)).sum(axis=0)
        print(f"{count} images, mean colour {(total / count).round(1)}")


if __name__ == "__main__":
    main()
