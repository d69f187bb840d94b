"""What every stage gets from the engine without asking."""

import asyncio
import functools
import itertools
import subprocess
import sys

import pytest

import asyncpipe as ap
from asyncpipe.calls.node import keyed
from asyncpipe.core.chunk import Chunk
from asyncpipe.core.node import MOST_DEPTH, Node
from asyncpipe.core.replay import Replay, around
from tests.support import through_json


def state_after(pipe, count, **options):
    with pipe.iterate(**options) as run:
        return list(itertools.islice(run, count)), through_json(run.state_dict())


@pytest.mark.parametrize(
    "stage",
    [
        lambda p: p.map(abs),
        lambda p: p.enumerate().map(max),
        lambda p: p.repeat(1),
        lambda p: p.window(1).unbatch(),
        lambda p: p.shard(1, 0, remainder="drop"),
        lambda p: p.batch(1, collate=list).unbatch(),
        lambda p: p.shuffle(2).flat_map(lambda x: [x]),
        lambda p: p.take_while(lambda x: True).cache(),
        lambda p: ap.zip(p).map(max),
    ],
)
def test_the_longest_chain_runs_and_resumes_and_a_longer_one_is_refused(stage):
    pipe = ap.range(9).map(abs)
    with pytest.raises(ap.ArgumentError, match=f"at most {MOST_DEPTH} stages"):
        while True:
            pipe = stage(pipe)
    first, state = state_after(pipe, 4)
    assert sorted(first + list(pipe.iterate(state=state))) == list(range(9))


def test_a_tree_that_doubles_or_lanes_without_end_are_refused():
    with pytest.raises(ap.ArgumentError, match="100,000"):
        functools.reduce(lambda pipe, _: ap.zip(pipe, pipe), range(40), ap.range(3))

    def deeper(_):
        return ap.range(1).interleave(deeper)

    with pytest.raises(ap.ArgumentError, match="nested"):
        list(deeper(0))


@pytest.mark.parametrize(
    "before",
    [
        lambda: ap.range(99).shuffle(seed=0),
        lambda: ap.range(2).flat_map(lambda _: ap.range(99).shuffle(seed=0)),
    ],
)
def test_a_second_pass_that_would_repeat_the_first_is_refused(before):
    source = before()
    first = list(itertools.islice(source.shard(2, 0).repeat(), 5))
    pipe = source.shard(2, 0).repeat().take(5)
    with pytest.raises(ap.ArgumentError, match=r"repeat the last one.*epoch=n"):
        list(pipe)
    assert list(pipe.iterate(epoch=0)) == first != list(pipe.iterate(epoch=1))


def test_lanes_count_epochs_only_if_they_are_random():
    fixed = ap.range(5).interleave(lambda n: range(n * 9))
    assert list(fixed.shuffle(20, seed=0)) == list(fixed.shuffle(20, seed=0))
    varying = ap.range(5).interleave(lambda n: ap.range(20).shuffle(seed=0))
    assert list(varying.map(abs)) != list(varying.map(abs))


@pytest.mark.parametrize("stage", ["flat_map", "interleave"])
def test_each_rank_finds_its_state_where_only_the_lanes_are_sharded(stage):
    def share(rank):
        return getattr(ap.range(4), stage)(lambda n: ap.range(n * 9, n * 9 + 9).shard(3, rank))

    seen, states = zip(*[state_after(share(rank).shuffle(2), 5) for rank in range(3)], strict=True)
    rests = [list(share(rank).shuffle(2).iterate(state=list(states))) for rank in range(3)]
    assert sorted(itertools.chain(*seen, *rests)) == list(range(36))
    alike = [state_after(ap.range(9), count, epoch=0)[1] for count in (1, 2)]
    with pytest.raises(ap.StateError, match="several of the states"):
        list(ap.range(9).iterate(state=alike))


@pytest.mark.parametrize("text", ["9\n8\n7\n", "7\n", "1\n" * 40], ids=len)
@pytest.mark.parametrize("holder", [lambda p: p.shuffle(200, seed=0), lambda p: p.cache()])
def test_a_refusal_names_the_one_changed_file_among_many(tmp_path, holder, text):
    for number in range(300):
        (tmp_path / f"{number:03}.txt").write_text("1\n2\n3\n")
    _, state = state_after(holder(ap.read_lines(tmp_path / "*.txt")), 100)
    (tmp_path / "022.txt").write_text(text + " ")
    with pytest.raises(ap.StateError, match=r"022\.txt"):
        next(holder(ap.read_lines(tmp_path / "*.txt")).iterate(state=state))


def test_an_unordered_lane_that_has_ended_still_spoils_a_replay():
    def lane(n):
        return ap.range(9).map(abs, ordered=n > 0)

    with ap.range(9).flat_map(lane).shuffle(30).iterate() as run:
        next(run)
        with pytest.raises(ap.StateError, match="ordered=False"):
            run.state_dict()


async def test_a_cancel_that_the_users_code_leaves_behind_kills_no_worker():
    async def fail():
        await asyncio.sleep(0.001)
        raise ValueError

    async def call(x):
        if x % 3 == 0:
            async with asyncio.TaskGroup() as group:
                group.create_task(fail())
        if x % 3 == 1:
            raise asyncio.CancelledError
        return x

    async with asyncio.timeout(20):
        assert await ap.range(9).map(call, on_error="skip").collect() == [2, 5, 8]


async def later(fn, x):
    await asyncio.sleep(0)
    return fn(x)


@pytest.mark.parametrize(
    "run",
    [
        lambda fn: ap.range(1).map(fn),
        lambda fn: ap.range(1).map(fn, executor="loop"),
        lambda fn: ap.range(1).map(fn, executor="process", concurrency=1),
        lambda fn: ap.range(1).map(lambda x: later(fn, x)),
        lambda fn: ap.from_iterable(lambda: map(fn, [0])),
        lambda fn: ap.range(1).flat_map(lambda x: [fn(x)]),
        lambda fn: ap.range(1).interleave(lambda _: ap.range(1).map(fn), 1, executor="process"),
        lambda fn: ap.range(1).batch(1, collate=fn),
    ],
)
def test_pytorchs_modes_around_the_loop_reach_the_users_code(run):
    torch = pytest.importorskip("torch")

    def modes(_):
        result = torch.nn.Linear(2, 2)(torch.ones(2))
        return result.requires_grad, result.is_inference(), str(result.dtype)

    for outer, inner in (
        (torch.no_grad, True),
        (torch.inference_mode, False),
        (torch.enable_grad, False),
    ):
        with outer(), torch.autocast("cpu", enabled=inner):
            assert list(run(modes)) == [modes(0)]


def test_a_disk_cache_follows_listings_in_lanes_and_files_that_were_missing(tmp_path):
    def read():
        listed = ap.range(1).flat_map(lambda _: ap.read_lines(tmp_path / "*.txt"))
        fetched = ap.from_iterable([str(tmp_path / "c.bin")]).fetch(on_error="skip")
        run = ap.concatenate(listed, fetched.map(bytes.decode)).cache(tmp_path / "cache").iterate()
        return list(run), "served" if len(run.stats().stages) == 1 else "built"

    (tmp_path / "a.txt").write_text("a")
    assert [read(), read()] == [(["a"], "built"), (["a"], "served")]
    (tmp_path / "b.txt").write_text("b")
    assert read() == (["a", "b"], "built")
    (tmp_path / "c.bin").write_text("c")
    assert [read(), read()] == [(["a", "b", "c"], "built"), (["a", "b", "c"], "served")]


PEAK = """
import asyncio, gzip, itertools, os, sys, time, tracemalloc
import numpy as np
import asyncpipe as ap

def grows(n):
    return n if n < 100_000 else np.ones(20 << 20, np.uint8)

async def grown():
    for n in itertools.count():
        yield grows(n)

def compressed_lanes():
    with gzip.open("lines.gz", "wt", 1) as file:
        file.writelines(os.urandom(99).hex() + "\\n" for _ in range(20_000))
    return ap.range(300).interleave(lambda _: ap.read_lines("lines.gz"), 300)

async def main(pipe):
    tracemalloc.start()
    async with pipe.iterate(memory_limit=64 << 20) as run:
        for n in range(100_005):
            await anext(run)
            if n > 90_000 and n % 2500 == 0:
                time.sleep(0.1)
    print(tracemalloc.get_traced_memory()[1] >> 20)

asyncio.run(main(eval(sys.argv[1])))
"""


@pytest.mark.parametrize(
    "pipe",
    [
        "ap.range(10**6).map(grows)",
        "ap.from_iterable(map(grows, itertools.count())).prefetch()",
        "ap.from_iterable(grown).prefetch()",
        "compressed_lanes()",
    ],
)
@pytest.mark.slow
def test_the_memory_limit_holds(pipe, tmp_path):
    peak = subprocess.check_output([sys.executable, "-c", PEAK, pipe], cwd=tmp_path)
    assert int(peak) < 250


def test_a_new_stage_that_replays_refuses_an_unordered_input_without_asking():
    class Holds(Node):
        kind = "holds"

        async def run(self, context, state):
            def pairs(context, state):
                return keyed(context, state, self.source, abs)

            async for span in Replay(context, pairs, state).spans:
                yield Chunk(span.rows, lambda i, span=span: around(span.at, span.start + i))

    with ap.Pipeline(Holds(ap.range(9).map(abs, ordered=False)._node)).iterate() as run:
        next(run)
        with pytest.raises(ap.StateError, match="ordered=False"):
            run.state_dict()


def test_an_apply_that_reads_in_a_task_resumes_under_a_shuffle():
    async def reading_ahead(elements):
        queue = asyncio.Queue(next(depths))

        async def read():
            async for x in elements:
                await queue.put(x)
            await queue.put(None)

        task = asyncio.create_task(read())
        try:
            while (x := await queue.get()) is not None:
                yield x
        finally:
            task.cancel()
            await asyncio.wait([task])

    depths = iter([1, 7, 30])
    pipe = ap.range(100).apply(reading_ahead).shuffle(10, seed=0)
    with pipe.iterate(epoch=0) as run:
        got = [next(run) for _ in range(40)]
    assert got + list(pipe.iterate(state=run.state_dict())) == list(pipe.iterate(epoch=0))


def test_a_lane_that_would_repeat_its_last_pass_is_refused():
    pipe = ap.range(1).flat_map(lambda _: ap.range(20).shuffle(seed=0).shard(2, 0).repeat(2))
    assert len(list(pipe)) == 20
    with pytest.raises(ap.ArgumentError, match="would repeat the last one"):
        list(pipe)
