"""What positions and statistics cost.

Neither can be switched off, so their cost is bounded from above on the chain row: all the time
spent in the code that keeps them, as a share of a pass. cProfile adds to each call's time, which
can only raise the share; the pass is timed without it.
"""

import asyncio
import cProfile
import pstats
import statistics
from time import perf_counter

import asyncpipe as ap
from benchmarks.harness import Row
from benchmarks.rows import chain
from benchmarks.targets import at_most

# Whole functions, although some do other work too.
POSITIONS = {"spans", "admit", "since", "_state_of", "_take_full", "after", "_chained"}
STATISTICS = {"_supervise", "_measure", "_enter", "_leave"}


def shares(row, contender, n, repeat):
    pipe = contender.build(n)

    async def one_pass():
        began = perf_counter()
        async for _ in pipe:
            pass
        return perf_counter() - began

    seconds = statistics.median(asyncio.run(one_pass()) for _ in range(repeat + 1))
    with cProfile.Profile() as profile:
        asyncio.run(one_pass())
    timings = [
        (name, path, own)
        for (path, _, name), (_, _, own, *_) in pstats.Stats(profile).stats.items()
        if "asyncpipe" in path
    ]
    positions = sum(own for name, path, own in timings if name in POSITIONS or "ledgers" in path)
    meters = sum(own for name, _, own in timings if name in STATISTICS)
    return {"% on positions": [100 * positions / seconds], "% on meters": [100 * meters / seconds]}


keeping = Row(
    "keeping",
    "positions and statistics on the chain row",
    size=chain.row.size,
    measure=shares,
    targets=[at_most(2, "% on positions"), at_most(3, "% on meters")],
)
keeping.add("ours", "asyncpipe")(chain.pipeline)


def saving_time(row, contender, n, repeat):
    samples = []
    with contender.build(n).iterate() as run:
        for _ in run:
            began = perf_counter()
            run.state_dict()
            samples.append(1000 * (perf_counter() - began))
    return {
        "ms": [statistics.median(samples)],
        "ms (p99)": [sorted(samples)[len(samples) * 99 // 100]],
    }


saving = Row(
    "saving", "state_dict()", size=400_000, measure=saving_time, targets=[at_most(1, "ms")]
)
saving.add("ours", "asyncpipe, chain")(chain.pipeline)


@saving.add("ours", "asyncpipe, 16 lanes and a buffer of 100,000")
def training(n):
    lanes = ap.range(100).shuffle(seed=0).interleave(lambda _: ap.range(n // 100), 16)
    return lanes.shuffle(100_000, seed=0).map(abs).batch(256).prefetch()
