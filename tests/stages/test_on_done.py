"""`on_done` comes once all that came of a message is finished with, and never sooner."""

import asyncio
import itertools
import random
import threading
from collections import Counter

import numpy as np
import pytest

import asyncpipe as ap
from tests.stages.test_live_sources import filled, passed, passing
from tests.support import notes, until


def ids(element):
    """The messages that an element came of."""
    return [element] if isinstance(element, int) else [x for part in element for x in ids(part)]


async def uneven(element):
    for _ in range(sum(ids(element)) % 4):
        await asyncio.sleep(0)
    return element


def unless_seventh(element):
    if sum(ids(element)) % 7 == 3:
        raise KeyError
    return element


def each(element):
    return (element for _ in range(sum(ids(element)) % 3))


def quietly(error, element):
    pass


STAGES = {
    "map": lambda p: p.map(lambda x: x),
    "async map": lambda p: p.map(uneven),
    "unordered": lambda p: p.map(uneven, concurrency=5, ordered=False),
    "lists": lambda p: p.map(
        lambda xs: list(map(unless_seventh, xs)), batch_size=3, on_error=quietly
    ),
    "skipping": lambda p: p.map(unless_seventh, concurrency=2, on_error=quietly),
    "filter": lambda p: p.filter(lambda x: sum(ids(x)) % 5, executor="loop"),
    "flat_map": lambda p: p.flat_map(lambda x: list(each(x))),
    "generator lanes": lambda p: p.flat_map(each).map(lambda x: x),
    "pipeline lanes": lambda p: p.flat_map(lambda x: ap.from_iterable([x, x]).map(passed)),
    "batch": lambda p: p.batch(3, collate=list),
    "timeout": lambda p: p.batch(4, collate=list, timeout=0),
    "keyed": lambda p: p.batch(2, key=lambda x: sum(ids(x)) % 3, collate=list),
    "buckets": lambda p: p.bucket_by_length(lambda x: sum(ids(x)) % 4, [2], [2, 3], collate=list),
    "unbatch": lambda p: p.batch(3, collate=list).unbatch(),
    "shuffle": lambda p: p.shuffle(4, seed=0, reshuffle=False),
    "window": lambda p: p.window(3, 2),
    "prefetch": lambda p: p.prefetch(4),
    "skip": lambda p: p.skip(2),
    "take": lambda p: p.take(10**6).take_while(lambda x: True),
    "zip": lambda p: ap.zip(p, ap.from_iterable([()] * 9999)),
    "merge": lambda p: ap.merge(p, ap.from_iterable([(), ()])),
    "concatenate": lambda p: ap.concatenate(ap.from_iterable([()]), p),
    "mix": lambda p: ap.mix([p, ap.from_iterable([(), ()])], seed=0, stop="all"),
}
COUNT = 24


def chains():
    rng = random.Random(0)
    return [[name] for name in STAGES] + [rng.sample(sorted(STAGES), 3) for _ in range(25)]


@pytest.mark.parametrize("names", chains(), ids="-".join)
@pytest.mark.parametrize("ending", ["end", "stop", "break"])
async def test_each_message_is_acknowledged_once_and_after_all_that_came_of_it(names, ending):
    done, queue, received = [], filled(COUNT), 0
    source = queue if ending != "end" else iter(range(COUNT)) if len(names) > 1 else range(COUNT)
    pipe = ap.from_iterable(source, on_done=done.append)
    for name in names:
        pipe = STAGES[name](pipe)

    async def stop_when_empty():
        await until(queue.empty)
        run.stop()

    async with pipe.iterate() as run:
        watcher = asyncio.create_task(stop_when_empty())
        async for element in run:
            await asyncio.sleep(0)
            assert not set(ids(element)) & set(done)
            received += 1
            if received == 3 and ending == "break":
                break
            if received == 5 and ending == "stop":
                run.stop()
        watcher.cancel()
    assert max(Counter(done).values(), default=1) == 1
    if ending == "break" and received == 3:
        assert not set(ids(element)) & set(done)
    else:
        assert sorted(done) == list(range(COUNT if ending == "end" else COUNT - queue.qsize()))


@pytest.mark.parametrize(
    "name", sorted(STAGES.keys() - {"batch", "keyed", "buckets", "unbatch", "shuffle", "window"})
)
async def test_an_idle_source_leaves_nothing_unacknowledged(name):
    queue = filled(11)
    async with STAGES[name](
        ap.from_queue(queue, on_done=lambda _: queue.task_done())
    ).iterate() as run:
        consumer = asyncio.create_task(run._collect())
        await asyncio.wait_for(queue.join(), 20)
        run.stop()
        await consumer


async def test_a_slow_message_holds_back_no_other():
    done, released = [], asyncio.Event()

    async def fn(x):
        return x or await released.wait()

    pipe = ap.from_iterable(range(6), on_done=done.append).map(fn, concurrency=3, ordered=False)
    consumer = asyncio.create_task(pipe.collect())
    await until(lambda: sorted(done) == [1, 2, 3, 4, 5])
    released.set()
    await consumer
    assert done[-1] == 0


def test_what_is_discarded_is_never_acknowledged():
    def acknowledged(stages):
        done = []
        try:
            list(stages(ap.from_iterable(range(10), on_done=done.append)))
        except ZeroDivisionError:
            done.append("error")
        return done

    assert acknowledged(lambda p: p.map(lambda x: 1 / (x - 3), concurrency=4)) == [0, 1, 2, "error"]
    assert acknowledged(lambda p: p.prefetch().take(3)) == [0, 1, 2]
    assert acknowledged(lambda p: p.take_while(lambda x: x < 3)) == [0, 1, 2]
    assert acknowledged(lambda p: p.batch(4, drop_remainder=True)) == list(range(8))
    assert acknowledged(lambda p: p.flat_map(lambda x: [x, x]).take(5)) == [0, 1]
    assert acknowledged(lambda p: p.flat_map(lambda x: (1 / y for y in (1, x - 2)))) == [
        0,
        1,
        "error",
    ]
    assert acknowledged(lambda p: ap.zip(p, ap.range(2))) == [0, 1]
    assert acknowledged(lambda p: p.window(4, drop_remainder=True)) == list(range(8))


def test_a_packed_message_waits_for_its_last_row():
    done = []
    documents = ap.from_iterable(range(1, 13), on_done=done.append).map(lambda x: np.full(x, x))
    for row in documents.pack(8):
        assert not set(row["tokens"].tolist()) & set(done)
        before_last = len(done)
    assert (done, before_last >= 10) == (list(range(1, 13)), True)


async def test_async_calls_are_made_in_turn_and_finish_before_the_run_does():
    done, running = [], []

    async def acknowledge(message):
        running.append(message)
        await asyncio.sleep(0.001)
        done.append(running.pop())
        assert not running

    pipe = ap.from_iterable(range(20), on_done=acknowledge)
    assert await pipe.collect() == done == list(range(20))
    done.clear()
    async with pipe.iterate() as run:
        async for x in run:
            if x == 10:
                break
    assert (done, len(asyncio.all_tasks())) == (list(range(10)), 1)


async def test_a_source_waits_for_acknowledgements_that_fall_behind(monkeypatch):
    monkeypatch.setattr("asyncpipe.calls.receipts._CLOSING_SECONDS", 0.01)
    queue = filled(3000)
    pipe = ap.from_queue(queue, on_done=lambda _: asyncio.Event().wait())
    async with pipe.iterate() as run:
        consumer = asyncio.create_task(run._collect())
        await until(lambda: queue.qsize() < 2000)
        await asyncio.sleep(0.05)
        assert queue.qsize() > 1900
    await consumer


@pytest.mark.parametrize("is_async", [False, True])
async def test_an_error_in_on_done_ends_a_run_whose_source_is_idle(is_async):
    async def later(message):
        await asyncio.sleep(0.01)
        raise KeyError

    pipe = ap.from_queue(filled(1), on_done=later if is_async else {}.pop).filter(bool)
    with pytest.raises(KeyError) as caught:
        await asyncio.wait_for(pipe.collect(), 20)
    assert "on_done" in notes(caught.value)


async def test_each_source_has_its_own_function():
    left, right = [], []
    a = ap.from_iterable("ab", on_done=left.append)
    await ap.merge(a, ap.from_iterable("xyz", on_done=right.append)).batch(2).collect()
    assert (left, right) == (list("ab"), list("xyz"))


async def test_a_second_consumer_is_refused():
    pipe = ap.from_iterable(itertools.count(), on_done=print)
    async with pipe.iterate() as run:
        await anext(run)
        with pytest.raises(ap.PipelineError, match="only one task"):
            await asyncio.ensure_future(anext(run))
    with ap.from_iterable(range(9), on_done=print).iterate() as run:
        next(run)
        with pytest.raises(ap.PipelineError, match="only one task"):
            await asyncio.to_thread(next, run)


def test_on_done_runs_on_the_loop():
    threads = set()
    list(ap.from_iterable(range(3), on_done=lambda _: threads.add(threading.current_thread().name)))
    assert threads == {"asyncpipe-loop"}


def test_what_cannot_be_followed_is_refused():
    pipe = ap.from_iterable(range(3), on_done=pytest.fail)
    for attempt in (
        pipe.apply(passing).iterate,
        pipe.interleave(range).iterate,
        pipe.cache().iterate,
        pipe.shard(2, 0).iterate,
        lambda: list(ap.mix([pipe], cost=abs)),
        lambda: list(ap.range(1).flat_map(lambda _: pipe)),
        lambda: pipe.prefetch(executor="process"),
    ):
        with pytest.raises(ap.PipelineError, match="on_done"):
            attempt()
    with pytest.raises(ap.StateError, match="acknowledged"):
        pipe.iterate().state_dict()
