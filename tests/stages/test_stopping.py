"""stop() is prompt where the input can be read again, and loses nothing where it may be live."""

import asyncio
import itertools
import time

import pytest

import asyncpipe as ap
from asyncpipe.core.scope import Scope
from tests.support import until


@pytest.fixture
def numbers(tmp_path):
    for name in "ab":
        start = 10_000 * (name == "b")
        (tmp_path / f"{name}.jsonl").write_text("".join(f"{start + n}\n" for n in range(10_000)))
    return tmp_path / "*.jsonl"


BEFORE = {
    "bare": lambda p: p,
    "map": lambda p: p.map(abs),
    "shuffle": lambda p: p.shuffle(5000, seed=0),
    "rebatch": lambda p: p.batch(7000, collate=list).prefetch().unbatch(),
    "lanes": lambda p: p.flat_map(lambda x: [x]),
    "cache": lambda p: p.cache(),
}


@pytest.mark.parametrize("after", ["bare", "map"])
@pytest.mark.parametrize("before", BEFORE)
async def test_calls_that_have_started_are_delivered_and_no_others_made(numbers, before, after):
    started, gate = [], asyncio.Event()

    async def paid(x):
        started.append(x)
        await (gate.wait() if len(started) > 100 else asyncio.sleep(0.02))
        return x

    def make(fn):
        source = BEFORE[before](ap.read_jsonl(numbers))
        return BEFORE[after](source.map(fn, concurrency=8)).batch(50, collate=list)

    async with make(paid).iterate() as run:
        got = await anext(run) + await anext(run)
        await until(lambda: len(started) == 108)
        run.stop()
        await asyncio.sleep(0.01)
        gate.set()
        got += [x async for batch in run for x in batch]
    assert got == started and len(got) == 108
    rest = [x for batch in make(abs).iterate(state=run.state_dict()) for x in batch]
    assert sorted(got + rest) == list(range(20_000))


def test_a_slow_loop_over_a_file_ends_soon(numbers):
    with ap.read_jsonl(numbers).iterate() as run:
        for x in run:
            time.sleep(0.005)
            if x == 10:
                run.stop()
    assert x < 20
    assert next(ap.read_jsonl(numbers).iterate(state=run.state_dict())) == x + 1


def test_lanes_in_processes_stop_with_an_exact_state(numbers):
    pipe = ap.list_files(numbers).interleave(ap.read_jsonl, 2, executor="process").repeat(9)
    with pipe.iterate() as run:
        got = [next(run)]
        run.stop()
        got += run
    assert len(got) < 180_000
    assert got + list(pipe.iterate(state=run.state_dict())) == list(pipe)


class Broker:
    def __init__(self):
        self.taken = 0

    def __iter__(self):
        while True:
            self.taken += 1
            yield self.taken

    async def listen(self):
        for message in self:
            yield message


SPELLINGS = {
    "iterator": lambda broker: ap.from_iterable(iter(broker)),
    "iterable": ap.from_iterable,
    "function": lambda broker: ap.from_iterable(broker.__iter__),
    "async iterator": lambda broker: ap.from_iterable(broker.listen()),
    "async function": lambda broker: ap.from_iterable(broker.listen),
    "lane": lambda broker: ap.range(1).flat_map(lambda _: broker),
    "async lane": lambda broker: ap.range(1).flat_map(lambda _: broker.listen()),
    "pipeline lane": lambda broker: ap.range(1).flat_map(lambda _: ap.from_iterable(broker)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
async def test_a_loop_that_breaks_early_or_is_slow_takes_nothing_ahead(spelling):
    for count, seconds in (50, 0), (80, 0.003):
        broker = Broker()
        async with SPELLINGS[spelling](broker).map(abs).enumerate(1).iterate() as run:
            async for number, _ in run:
                await asyncio.sleep(seconds)
                assert broker.taken == number
                if number == count:
                    break


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_bounded_buffer_bounds_what_is_taken(spelling):
    broker = Broker()
    with SPELLINGS[spelling](broker).map(abs, concurrency=4, buffer_size=8).iterate() as run:
        assert max(broker.taken - x for x in itertools.islice(run, 3000)) <= 20


def test_take_leaves_the_rest_of_an_iterator():
    numbers = itertools.count()
    assert len(list(ap.from_iterable(numbers).map(abs).batch(10).take(500))) == 500
    assert next(numbers) == 5000


async def one_later(x):
    await asyncio.sleep(0)
    yield x


AFTER = {
    "threads": lambda p: p.map(abs, executor="thread").batch(7).prefetch().unbatch(),
    "shuffle": lambda p: p.shuffle(50).window(3).unbatch(),
    "lanes": lambda p: p.flat_map(one_later).interleave(one_later),
    "buckets": lambda p: p.bucket_by_length(lambda x: x % 2, [1], [5, 9]).unbatch(),
    "mix": lambda p: ap.mix([p, ap.range(-(10**9), 0)]).filter(lambda x: x > 0),
}


@pytest.mark.parametrize("after", AFTER)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_nothing_taken_is_lost_however_the_source_is_spelled(spelling, after):
    broker = Broker()
    with AFTER[after](SPELLINGS[spelling](broker)).iterate() as run:
        got = list(itertools.islice(run, 200))
        run.stop()
        got += run
    assert sorted(got) == list(range(1, broker.taken + 1))


async def test_a_zip_loses_no_message_of_a_live_lane():
    queue = asyncio.Queue()
    for message in range(500):
        queue.put_nowait(message)
    messages = ap.from_iterable([queue]).interleave(ap.from_queue)
    handled = 0
    async with ap.zip(messages, ap.range(10**6).map(soon)).iterate() as run:
        async for _ in run:
            handled += 1
            run.stop()
    assert handled + queue.qsize() == 500


async def soon(x):
    await asyncio.sleep(0.001)
    return x


async def all_soon(elements):
    async for x in elements:
        yield await soon(x)


async def listed_soon(x):
    return [await soon(x)]


def served_from_a_cache(pipe):
    cached = ap.from_iterable(lambda: iter(pipe)).cache()
    assert len(list(cached)) == 20_000
    return cached


ENDLESS = ap.from_iterable(itertools.count)
SLOW = {
    "apply": lambda p: p.apply(all_soon),
    "async lists": lambda p: p.flat_map(listed_soon),
    "an iterable to come": lambda p: ap.concatenate(p, ap.from_iterable(Broker())).map(
        soon, concurrency=1
    ),
    "a cached iterable": lambda p: served_from_a_cache(p).map(soon, concurrency=1),
}


@pytest.mark.parametrize("slow", SLOW)
def test_slow_stages_end_soon_with_an_exact_state(numbers, slow):
    pipe = SLOW[slow](ap.read_jsonl(numbers))
    with pipe.iterate() as run:
        got = [next(run)]
        run.stop()
        got += run
    assert got == list(range(len(got))) and len(got) < 1000
    with pipe.iterate(state=run.state_dict()) as resumed:
        assert next(resumed) == len(got)


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("options", [{"rate": 0.001}, {"retries": 1000, "on_error": "skip"}])
def test_a_call_that_waits_is_left_to_the_resumed_run(options, ordered):
    def only_first(x):
        return x if x == 0 else 1 // 0

    with ap.range(50).map(only_first, concurrency=4, ordered=ordered, **options).iterate() as run:
        assert next(run) == 0
        run.stop()
        assert list(run) == []
    rest = ap.range(50).map(abs, ordered=ordered).iterate(state=run.state_dict())
    assert sorted(rest) == list(range(1, 50))


def test_a_generator_stops_skipping():
    runs, taken = [], []

    def counting():
        for n in itertools.count():
            taken[:] = [n]
            if runs and n == 10:
                runs[0].stop()
            yield n

    with ap.from_iterable(counting).iterate() as run:
        assert len(list(itertools.islice(run, 500))) == 500
    runs.append(ap.from_iterable(counting).iterate(state=run.state_dict()))
    assert list(runs[0]) == [] and taken == [10]


def test_under_trio_the_error_says_that_asyncio_is_needed():
    trio = pytest.importorskip("trio")

    async def iterate():
        async with ap.range(3).iterate() as run:
            return [x async for x in run]

    for main in iterate, ap.range(3).collect:
        with pytest.raises(ap.PipelineError, match="needs asyncio"):
            trio.run(main)
    assert trio.run(trio.to_thread.run_sync, list, ap.range(3)) == [0, 1, 2]


def test_a_scope_that_is_collected_without_its_loop_does_not_wait_for_its_tasks():
    scope, loop = Scope(), asyncio.new_event_loop()

    async def start():
        return scope.spawn(asyncio.sleep(0.01))

    task = loop.run_until_complete(start())
    with pytest.raises(StopIteration):
        scope.close().send(None)
    loop.run_until_complete(task)
    loop.close()


async def test_an_unordered_call_that_waits_for_a_retry_costs_no_result_in_progress():
    paid, started, may_finish = [], asyncio.Semaphore(0), asyncio.Event()

    async def call(n):
        started.release()
        if n == 0:
            raise ConnectionError
        await may_finish.wait()
        paid.append(n)
        return n

    async def stop_then_finish():
        for _ in range(4):
            await started.acquire()
        run.stop()
        await asyncio.sleep(0.02)
        may_finish.set()

    async with ap.range(4).map(call, concurrency=4, ordered=False, retries=99).iterate() as run:
        stopping = asyncio.create_task(stop_then_finish())
        given = [n async for n in run]
        await stopping
    assert sorted(given) == sorted(paid) == [1, 2, 3]
    assert list(ap.range(4).map(abs, ordered=False).iterate(state=run.state_dict())) == [0]
