"""What should hold for any pipeline: a responsive loop, linear cost, and a quick start."""

import asyncio
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.harness import ASYNC_FOR, Row
from benchmarks.measure import Passes, WrongOutput, warmed_up
from benchmarks.rows import big, chain, clicks, jpeg, tables, tar, textbatch, tiny
from benchmarks.targets import at_most

_TICK_SECONDS = 0.001
_TIMES = 10
_JOBS = [clicks.parquet, clicks.commas, textbatch.row, tiny.row]
_IMPORT_SCRIPT = """
import asyncio, numpy, time
began = time.perf_counter()
{statement}
print(time.perf_counter() - began)
"""


def across(name, about, workloads, probe, targets):
    """A row that puts the pipelines of other rows, at their own sizes, to another test."""
    of = {f"asyncpipe, {workload.name}": workload for workload in workloads}
    # Each workload has its own size. This one only tells a quick run from a full one.
    row = Row(name, about, size=32, targets=targets, http=True)
    row.data = [part for workload in workloads for part in workload.data]
    for label, workload in of.items():
        row.contenders[label] = replace(workload.contenders[ASYNC_FOR], name=label)

    def measure(row, contender, n, repeat):
        workload = of[contender.name]
        return probe(workload, contender, workload.items(contender, quick=n < row.size), repeat)

    row.measure = measure
    return row


def lateness(workload, contender, n, repeat):
    """How late a task on the consumer's loop wakes from sleeps of 1 ms, over all the passes."""
    late = []

    async def tick():
        while True:
            due = perf_counter() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)
            late.append(1000 * (perf_counter() - due))

    with warmed_up(workload, contender, n) as (passes, runner):
        timer = runner.get_loop().create_task(tick())
        for _ in range(repeat):
            passes.seconds()
        timer.cancel()
    return {"ms late (p99)": [np.percentile(late, 99)], "ms at worst": [max(late)]}


def peak_megabytes():
    """The sum of the peak resident sizes of this process and its workers."""
    import psutil

    pids = ["self", *(child.pid for child in psutil.Process().children(recursive=True))]
    reports = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(int(size) for text in reports for size in re.findall(r"VmHWM:\s*(\d+)", text)) / 1e3


def growth(workload, contender, n, repeat):
    """The usual passes, then one over ten times the data.

    Outputs are only counted, because the marks of a checked pass would grow with the data.
    """
    with asyncio.Runner() as runner:
        small = Passes(workload, contender, n, runner)
        small.seconds()
        seconds = np.median([small.seconds() for _ in range(repeat)])
        before = peak_megabytes()
        large = Passes(workload, contender, _TIMES * n, runner)
        longer, after = large.seconds(), peak_megabytes()
    if not _TIMES * (small.outputs - 1) < large.outputs <= _TIMES * small.outputs:
        raise WrongOutput(f"{small.outputs} outputs, but {large.outputs} from ten times the data")
    return {"x time": [longer / seconds], "x memory": [after / before], "MB at peak": [after]}


timer = across(
    "timer",
    "a 1 ms timer on the loop of a running pipeline",
    [jpeg.row, tar.remote, big.row, *_JOBS],
    lateness,
    [at_most(10, "ms late (p99)")],
)
scale = across(
    "scale",
    "ten times the data",
    [chain.row, tables.jsonl, tar.remote, big.row, *_JOBS],
    growth,
    [at_most(11, "x time"), at_most(1.1, "x memory")],
)


def import_time(row, contender, n, repeat):
    """Each sample is a fresh interpreter; the first, which may compile bytecode, is left out."""
    script = _IMPORT_SCRIPT.format(statement=contender.build(n))
    run = partial(subprocess.check_output, [sys.executable, "-c", script])
    return {"ms": [1000 * float(run()) for _ in range(1 + n * repeat)][1:]}


imports = Row(
    "import",
    "import asyncpipe, after numpy and asyncio",
    size=3,
    measure=import_time,
    targets=[at_most(50, "ms")],
)
imports.add("ours", "asyncpipe")(lambda n: "import asyncpipe")
# The package loads each name when it is first used, so the bare import shows little of the cost.
imports.add("ours", "asyncpipe, with range")(lambda n: "from asyncpipe import range")
imports.add("aside", "asyncpipe, with every name")(lambda n: "from asyncpipe import *")


def whole_run(row, contender, n, repeat):
    """The first run in a process also starts threads and loads modules, so it is shown apart."""
    with asyncio.Runner() as runner:
        passes = Passes(row, contender, 10, runner)
        first, *samples = [1000 * passes.seconds() for _ in range(1 + n * repeat)]
        passes.check()
    return {"ms": samples, "ms the first time": [first]}


startup = Row(
    "startup",
    "build and run range(10), map, filter, batch",
    size=50,
    expected=chain.expected,
    measure=whole_run,
    targets=[at_most(3, "ms")],
)
startup.ours(lambda n: partial(chain.pipeline, n))
