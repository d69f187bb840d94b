"""Whole epochs in the order of the block shuffle. The index is built before the timing starts."""

import asyncpipe as ap
from benchmarks import corpus, nginx
from benchmarks.harness import Row, in_any_order
from benchmarks.rows import tar
from benchmarks.targets import of_limit

epoch = Row(
    "tarindexed",
    "JPEG shards as in tarhttp, index=True, shuffle(), batch(64)",
    size=16 * corpus.per_file("photo-shards"),
    step=corpus.per_file("photo-shards"),
    data=["photo-shards"],
    http=True,
    marks=tar.batch_marks,
    expected=tar.remote.expected,
    agree=in_any_order,
    targets=[of_limit(0.9)],
)
epoch.limit("asyncpipe, in order from 8 shards")(tar.remote_pipeline)


@epoch.ours
def shuffled(n):
    urls = [nginx.url(path, capped=True) for path in corpus.files("photo-shards", n)]
    return corpus.indexed(ap.read_webdataset, urls).shuffle(seed=0).batch(tar.BATCH)
