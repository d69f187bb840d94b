"""stop() is prompt where the input can be read again, and loses nothing where it may be live."""

import asyncio
import itertools
import time

import pytest

import asyncpipe as ap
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
