"""A weighted mix of JSONL and Parquet from S3, packed into token batches, stopped and resumed.

    pip install ".[cloud]" "moto[server]"
    python examples/token_mix.py

It starts an S3 server on loopback (moto's) and fills it from Python's own standard library: the
help topics as gzipped JSONL, and source files as Parquet. For a real bucket, leave out `options`.
"""

import contextlib
import gzip
import json
import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import boto3
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from moto.server import ThreadedMotoServer

import asyncpipe as ap

EOS = 256
STEPS = 40


def tokenize(row: dict) -> np.ndarray:
    """A token for each byte; a real tokenizer goes here."""
    return np.frombuffer(row["text"].encode(), np.uint8).astype(np.int32)


def token_batches(storage: ap.Storage, ranks: int = 1, rank: int = 0) -> ap.Pipeline:
    prose = ap.read_jsonl("s3://corpus/prose/", storage=storage, index=True)
    code = ap.read_parquet("s3://corpus/code/", storage=storage, index=True, columns=["text"])
    sources = [
        each.shuffle(seed=0).shard(ranks, rank).repeat().map(tokenize) for each in (prose, code)
    ]
    return (
        ap.mix(sources, [0.7, 0.3], seed=0, cost=len)  # Shares of tokens, not of documents.
        .pack(1024, eos=EOS)
        .batch(8)
        .prefetch(executor="process")
    )


def main() -> None:
    with demo_bucket() as options:
        storage = ap.Storage(options=options)
        batches = token_batches(storage)
        with batches.iterate() as run:
            first = list(islice(run, STEPS))
            checkpoint = json.dumps(run.state_dict())
            following = next(run)
        documents = sum(int((batch["tokens"] == EOS).sum()) for batch in first)
        print(f"{len(first)} batches of {first[0]['tokens'].shape} hold {documents} documents")

        with batches.iterate(state=json.loads(checkpoint)) as run:
            same = np.array_equal(next(run)["tokens"], following["tokens"])
        print(f"a checkpoint of {len(checkpoint)} bytes resumes with the same next batch: {same}")

        for rank in range(2):  # Each new rank is given the states of all the old ones.
            with token_batches(storage, 2, rank).iterate(state=[json.loads(checkpoint)]) as run:
                print(f"rank {rank} of 2 goes on with a batch of {next(run)['tokens'].shape}")


@contextlib.contextmanager
def demo_bucket() -> Iterator[dict]:
    """Serves the corpus, and gives the options that reach it."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = "http://{}:{}".format(*server.get_host_and_port())
        session = boto3.Session("dummy", "dummy", region_name="us-east-1")
        client = session.client("s3", endpoint_url=endpoint)
        client.create_bucket(Bucket="corpus")
        for key, content in corpus():
            client.put_object(Bucket="corpus", Key=key, Body=content)
        keys = {"access_key_id": "dummy", "secret_access_key": "dummy"}
        yield {"endpoint": endpoint, "region": "us-east-1", **keys}
    finally:
        server.stop()


def corpus() -> Iterator[tuple[str, bytes]]:
    pages = [json.dumps({"title": title, "text": text}) for title, text in topics.items()]
    modules = sorted(Path(logging.__file__).parents[1].glob("[a-e]*.py"))
    for part in range(2):
        yield f"prose/{part}.jsonl.gz", gzip.compress("\n".join(pages[part::2]).encode())
        rows = [{"name": m.name, "text": m.read_text("utf-8")[:8000]} for m in modules[part::2]]
        sink = pa.BufferOutputStream()
        pq.write_table(pa.Table.from_pylist(rows), sink, row_group_size=8)
        yield f"code/{part}.parquet", sink.getvalue().to_pybytes()


if __name__ == "__main__":
    main()
