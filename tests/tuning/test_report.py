import asyncio
import json
import time
import tracemalloc

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.core import machine
from tests.support import until

pytestmark = pytest.mark.slow

PLACES = [
    "from_iterable",
    "first",
    "in lane",
    "threads",
    "tasks",
    "filter",
    "batch",
    "last",
    "consumer",
]


@pytest.mark.parametrize("slow", PLACES)
def test_the_report_names_a_planted_slow_stage(slow):
    # A stall of the machine counts towards whichever stage it hits, so plant more: 1.5 s in all.
    pause = 0.1 if slow == "threads" else 0.05

    def at(place):
        return lambda x: (place == slow and time.sleep(pause)) or x

    async def on_tasks(x):
        return await asyncio.sleep(pause if slow == "tasks" else 0, x)

    pipe = (
        ap.from_iterable(lambda: map(at("from_iterable"), range(1, 31)))
        .map(at("first"), name="first")
        .interleave(
            lambda x: ap.from_iterable([x]).map(at("in lane"), name="in lane"), 1, concurrency=1
        )
        .map(at("threads"), concurrency=2, name="threads")
        .prefetch()
        .map(on_tasks, name="tasks")
        .filter(at("filter"), name="filter")
        .batch(1, collate=at("batch"))
        .map(at("last"), name="last")
    )
    run = pipe.iterate()
    for element in run:
        at("consumer")(element)
    stats = run.stats()
    assert stats.bottleneck == slow, stats
    assert slow in str(stats).splitlines()[-1]


@pytest.mark.skipif(machine.cores() < 2, reason="one core hides the GIL")
def test_threads_that_hold_the_gil_are_told_to_use_processes():
    def spin(x):
        return sum(i * i for i in range(100_000))

    run = ap.range(60).map(spin, concurrency=4).iterate()
    list(run)
    # On a machine too busy to give it one core, the advice is rightly another.
    stage = run._engine.meter.children[0, "map(spin)"]
    if stage.cpu_seconds > 0.7 * run.stats().seconds:
        assert "map(spin), which holds the GIL: try executor='process'." in run.stats().advice
    assert run.stats().bottleneck == "map(spin)"


def test_forms_of_the_report():
    run = ap.range(10).shuffle().map(abs, name="<script>x</script>").batch(4).iterate()
    assert run.stats().stages == []
    list(run)
    stats = run.stats()
    report = json.loads(json.dumps(stats.as_dict()))
    assert [(stage["name"], stage["elements"]) for stage in report["stages"]] == [
        ("range", 10), ("shuffle", 10), ("<script>x</script>", 10), ("batch", 3),
    ]  # fmt: skip
    assert len(str(stats).splitlines()) == 6
    assert "<script>" not in stats._repr_html_()
    assert "&lt;script&gt;" in stats._repr_html_()


async def test_autotune_climbs_keeps_the_order_and_remembers():
    running, most = set(), []

    async def wait(x):
        running.add(x)
        most.append(len(running))
        await asyncio.sleep(0.1)
        running.remove(x)
        return x

    pipe = ap.range(1500).map(wait, concurrency=ap.AUTOTUNE)
    assert await pipe.collect() == list(range(1500))
    assert max(most) >= 64
    async with pipe.iterate() as run:
        await anext(run)
        assert run.stats().stages[-1].concurrency >= 64


MB = 1 << 20


def big(_):
    return np.ones(50 * MB, np.uint8)


async def bigs():
    while True:
        yield big(0)


@pytest.mark.parametrize(
    ("pipe", "in_progress"),
    [
        (ap.range(999).map(big, concurrency=2).map(np.copy).prefetch(99), 5),
        (ap.from_iterable(lambda: map(big, range(999))).prefetch(), 3),
        (ap.from_iterable(bigs).prefetch(99), 3),
        (ap.range(10**6).map(lambda i: big(i) if i > 10**5 else i).skip(10**5 + 1), 3),
    ],
)
async def test_memory_stays_within_the_limit_when_the_consumer_stalls(pipe, in_progress):
    tracemalloc.start()
    try:
        async with pipe.iterate(memory_limit=200 * MB) as run:
            await anext(run)
            await until(
                lambda: sum(stage.buffered_bytes for stage in run.stats().stages) >= 50 * MB
            )
            await asyncio.sleep(0.5)
            peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (200 + 50 * in_progress + 10) * MB


def test_an_element_larger_than_the_limit_still_passes():
    pipe = ap.range(20).interleave(lambda n: iter([bytes(5000)] * 2)).map(bytes, concurrency=2)
    assert len(list(pipe.batch(2).prefetch().iterate(memory_limit=100))) == 20


def test_container_limits_are_read(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    (tmp_path / "cgroup").write_text("0::/job\n")
    (tmp_path / "job" / "memory.max").write_text("max\n")
    (tmp_path / "memory.max").write_text(f"{512 * MB}\n")
    (tmp_path / "job" / "cpu.max").write_text("50000 100000\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "cgroup")
    assert machine.memory.__wrapped__() == 512 * MB
    assert machine._cpu_quota.__wrapped__() == 0.5
