"""Each operator beside the few lines of plain Python that would do the same, and odd shapes.

Plain Python has no state, threads or statistics, so it is shown as the limit and sets no target.
The rate counts the elements of the source.
"""

import asyncio
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce

import numpy as np
from tqdm import tqdm

import asyncpipe as ap
from benchmarks.harness import Row, in_any_order
from benchmarks.plain import batched, bucketed, buffer_shuffled, pad, round_robin
from benchmarks.targets import of_limit


def compare(name, size, pipeline, plain, marks=lambda x: [x], expected=None):
    def plainly(n):
        return [mark for output in plain(n) for mark in marks(output)]

    row = Row(
        f"op-{name}",
        name,
        size,
        expected or plainly,
        marks,
        in_any_order,
        step=100,
        targets=[of_limit()],
    )
    row.ours(pipeline)
    row.limit("plain Python")(lambda n: partial(plain, n))
    globals()[row.name] = row


def counted(n):
    yield from range(n)


async def counted_async(n):
    for x in range(n):
        yield x


def stream(n):
    return ap.from_iterable(partial(counted, n))


async def passing(elements):
    async for x in elements:
        yield x


def successor(x):
    return x + 1


def triple(x):
    return [x, x, x]


def thrice(x):
    yield from (x, x, x)


def tokens(x):
    return [1] * (x % 50 + 1)


def budgeted(rows):
    batch, spent = [], 0
    for row in rows:
        if spent + len(row) > 1000:
            yield pad(batch)
            batch, spent = [], 0
        batch.append(row)
        spent += len(row)
    yield pad(batch)


def packed(rows):
    triples = (
        (token, number, at) for number, row in enumerate(rows) for at, token in enumerate(row)
    )
    for group in batched(triples, 512):
        yield dict(zip(("tokens", "segment_ids", "positions"), np.array(group).T, strict=True))


def mixed(n):
    sources = [iter(range(n // 2)), iter(range(n // 2))]
    while sources:
        source = random.choice(sources)
        if (item := next(source, None)) is None:
            sources.remove(source)
        else:
            yield item


def record(x):
    return {"id": x, "score": 0.5, "name": "a"}


def stacked(rows):
    return {"id": np.array([r["id"] for r in rows]), "score": np.array([r["score"] for r in rows]),
            "name": [r["name"] for r in rows]}  # fmt: skip


def filled(n):
    queue = asyncio.Queue()
    for x in range(n):
        queue.put_nowait(x)
    return queue


async def drained(n):
    queue = filled(n)
    for _ in range(n):
        yield await queue.get()


def jitter(x, rng):
    return x + 0 * int(rng.random())


def fails_at_times(x):
    return x + 0 // (x % 100)


def tolerant(n):
    for x in range(n):
        try:
            yield fails_at_times(x)
        except ZeroDivisionError:
            continue


def uneven(x):
    time.sleep(0.05 if x % 100 == 0 else 0.001)
    return x


def pooled(n):
    with ThreadPoolExecutor(16) as pool:
        yield from pool.map(uneven, range(n))


def block(size, x):
    return np.full(size, x % 200, np.uint8)


def total(batch):
    return [int(batch.sum())]


def ids(batch):
    return np.atleast_1d(batch["id"])


M, K = 1_000_000, 100_000
R = ap.range

compare("range", 2 * M, R, counted)
compare("list", M, lambda n: ap.from_iterable(list(range(n))), counted)
compare("generator", M, stream, counted)
compare("rows", 3 * K, lambda n: ap.from_arrays(np.arange(n)), lambda n: iter(np.arange(n)))
compare("map", M, lambda n: R(n).map(successor), lambda n: map(successor, range(n)))
compare(
    "loop", M, lambda n: R(n).map(successor, executor="loop"), lambda n: map(successor, range(n))
)
compare("retries", K, lambda n: R(n).map(successor, retries=2), lambda n: map(successor, range(n)))
compare("skip-errors", 3 * K, lambda n: R(n).map(fails_at_times, on_error="skip"), tolerant)
compare(
    "unordered", M,
    lambda n: R(n).map(successor, executor="thread", ordered=False),
    lambda n: map(successor, range(n)),
)  # fmt: skip
compare(
    "columns", 3 * K,
    lambda n: R(n).map(record).map(successor, input_col="id"),
    lambda n: ({**row, "id": successor(row["id"])} for row in map(record, range(n))),
    ids,
)  # fmt: skip
compare(
    "random_map", K // 2,
    lambda n: R(n).random_map(jitter, seed=0),
    lambda n: (jitter(x, np.random.default_rng([0, x])) for x in range(n)),
)  # fmt: skip
compare("filter", M, lambda n: R(n).filter(successor), lambda n: filter(successor, range(n)))
compare(
    "take_while",
    M,
    lambda n: R(n).take_while(successor),
    lambda n: itertools.takewhile(successor, range(n)),
)
for name, lane in [("lists", triple), ("generators", thrice)]:
    compare(
        f"flat_map-{name}",
        2 * K,
        lambda n, f=lane: R(n).flat_map(f),
        lambda n, f=lane: (y for x in range(n) for y in f(x)),
    )
compare(
    "interleave-lists",
    K // 2,
    lambda n: R(n).interleave(triple),
    lambda n: round_robin(map(triple, range(n)), 4),
)
compare(
    "interleave-pipelines", M,
    lambda n: R(20).interleave(lambda _: R(n // 20)),
    lambda n: round_robin((range(n // 20) for _ in range(20)), 4),
)  # fmt: skip
compare("shuffle", M, lambda n: R(n).shuffle(seed=0), lambda n: iter(random.sample(range(n), n)))
compare(
    "shuffle-buffer",
    M,
    lambda n: R(n).shuffle(1000, seed=0),
    lambda n: buffer_shuffled(range(n), 1000),
)
compare("batch", M, lambda n: R(n).batch(32), lambda n: map(np.array, batched(range(n), 32)), total)
compare(
    "batch-timeout",
    3 * K,
    lambda n: R(n).batch(32, timeout=1),
    lambda n: map(np.array, batched(range(n), 32)),
    list,
)
compare(
    "batch-dicts",
    3 * K,
    lambda n: R(n).map(record).batch(32),
    lambda n: map(stacked, batched(map(record, range(n)), 32)),
    ids,
)
compare(
    "padded_batch",
    K,
    lambda n: R(n).map(tokens).padded_batch(32),
    lambda n: map(pad, batched(map(tokens, range(n)), 32)),
    total,
)
compare(
    "bucket_by_length",
    K,
    lambda n: R(n).map(tokens).bucket_by_length(len, [25], [32, 32]),
    lambda n: bucketed(map(tokens, range(n)), [25], 32),
    total,
)
compare(
    "batch_by_cost",
    K,
    lambda n: R(n).map(tokens).batch_by_cost(len, 1000),
    lambda n: budgeted(map(tokens, range(n))),
    total,
)
compare(
    "pack",
    K // 2,
    lambda n: R(n).map(tokens).pack(512),
    lambda n: packed(map(tokens, range(n))),
    lambda row: total(row["tokens"]),
)
compare(
    "window",
    3 * K,
    lambda n: R(n).window(2, 1, drop_remainder=True),
    lambda n: map(list, itertools.pairwise(range(n))),
    list,
)
compare(
    "unbatch",
    M,
    lambda n: R(n).batch(32).unbatch(),
    lambda n: (x for batch in batched(range(n), 32) for x in np.array(batch)),
)
compare("enumerate", M, lambda n: R(n).enumerate(), lambda n: enumerate(counted(n)), list)
compare(
    "slices",
    M,
    lambda n: stream(n).skip(10).shard(2, 0).take(n),
    lambda n: itertools.islice(counted(n), 10, None, 2),
)
compare(
    "repeat",
    M,
    lambda n: R(100).repeat(n // 100),
    lambda n: (x for _ in range(n // 100) for x in range(100)),
)
compare(
    "zip", M, lambda n: ap.zip(R(n), R(n)), lambda n: zip(counted(n), counted(n), strict=True), list
)
compare(
    "concatenate",
    M,
    lambda n: ap.concatenate(R(n // 2), R(n // 2)),
    lambda n: itertools.chain(counted(n // 2), counted(n // 2)),
)
compare("mix", M, lambda n: ap.mix([R(n // 2)] * 2, seed=0, stop="all"), mixed)
compare("cache", M, lambda n: R(n).cache(), counted)
compare("prefetch", M, lambda n: R(n).prefetch(), counted)
compare("progress", M, lambda n: R(n).progress(), lambda n: iter(tqdm(range(n))))
compare(
    "30-stages", K,
    lambda n: reduce(lambda pipe, _: pipe.map(successor), range(30), R(n)),
    lambda n: reduce(lambda items, _: map(successor, items), range(30), range(n)),
)  # fmt: skip
compare("uneven-latency", 3000, lambda n: R(n).map(uneven, concurrency=16), pooled)
for name, size, count in [("4KB", 4 << 10, K), ("4MB", 4 << 20, 400)]:
    make = partial(block, size)
    compare(
        name,
        count,
        lambda n, f=make: R(n).map(f).batch(10).prefetch(),
        lambda n, f=make: map(np.stack, batched(map(f, range(n)), 10)),
        lambda batch: batch[:, 0],
    )


compare(
    "async-generator",
    3 * K,
    lambda n: ap.from_iterable(partial(counted_async, n)),
    counted_async,
    expected=np.arange,
)
compare(
    "apply",
    3 * K,
    lambda n: R(n).apply(passing),
    lambda n: passing(counted_async(n)),
    expected=np.arange,
)
compare(
    "queue",
    K // 10,
    lambda n: lambda: ap.from_queue(filled(n)).take(n),
    drained,
    expected=np.arange,
)
