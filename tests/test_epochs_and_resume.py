import asyncio
import json
import pickle
import subprocess
import sys

import pytest

import asyncpipe as ap
from tests.support import assert_resumes_everywhere, plain, run_with_states, through_json


def drawn(x, rng):
    return x, int(rng.integers(1 << 60))


def state_after(pipe, count, **options):
    with pipe.iterate(**options) as run:
        return [plain(next(run)) for _ in range(count)], through_json(run.state_dict())


def test_each_pass_is_the_next_epoch():
    pipe = ap.range(30).shuffle(seed=0)
    passes = [list(pipe), list(pipe.map(abs)), list(pipe.batch(30).unbatch())]
    assert passes == [list(pipe.iterate(epoch=epoch)) for epoch in range(3)]
    assert len({tuple(each) for each in passes}) == 3
    assert [pipe.iterate().epoch, pipe.iterate().epoch] == [3, 4]
    assert passes[1] != list(ap.range(30).shuffle(seed=1))
    fixed = ap.range(30).shuffle(reshuffle=False)
    assert list(fixed.repeat(2)) == list(fixed) * 2


def test_rounds_lanes_stages_and_ranks_draw_their_own_numbers():
    def lane(_):
        return ap.range(3).random_map(lambda x, rng: drawn(x, rng)[1], seed=0)

    numbers = []
    for rank in range(2):
        pipe = ap.range(8).shard(2, rank).interleave(lane).random_map(drawn, seed=0).repeat(2)
        numbers += [n for _ in range(2) for pair in pipe for n in pair]
    assert len(set(numbers)) == len(numbers) == 192


def test_drawn_seeds_are_saved_and_later_passes_continue():
    def make():
        lanes = ap.range(6).shuffle().interleave(lambda n: ap.range(n).shuffle())
        return lanes.shuffle(5).random_map(drawn)

    first, second = make(), make()
    whole = list(first.iterate(epoch=4))
    head, state = state_after(first, 6, epoch=4)
    assert head + list(second.iterate(state=state)) == whole
    assert list(second) == list(first)


def test_a_pipeline_can_be_pickled():
    pipe = ap.range(20).shuffle().map(abs).bucket_by_length(abs, [9], [2, 3]).unbatch().repeat(2)
    assert list(pickle.loads(pickle.dumps(pipe))) == list(pipe)


@pytest.mark.parametrize(
    ("before", "fix"),
    [
        (lambda p: p.shuffle(), "seed="),
        (lambda p: p.random_map(drawn).repeat(), "seed="),
        (lambda p: p.shuffle(seed=0), r"iterate\(epoch=n\)"),
        (lambda p: p.map(abs, ordered=False), "move shard"),
        (lambda p: p.map(abs, on_error="skip"), "move shard"),
        (lambda p: p.batch(2, timeout=1), "move shard"),
        (lambda p: p.interleave(lambda n: ap.range(9).shuffle()), "seed="),
        (lambda p: p.flat_map(lambda n: ap.range(9).shuffle(seed=0)), r"iterate\(epoch=n\)"),
        (lambda p: ap.from_iterable({"a", "b"}), "sorted"),
    ],
)
def test_what_ranks_could_disagree_on_is_refused(before, fix):
    with pytest.raises(ap.ArgumentError, match=fix):
        next(iter(before(ap.range(9)).shard(2, 0)))


def test_a_look_at_the_data_on_one_rank_changes_nothing():
    ranks = [ap.range(10).shuffle(seed=0).shard(2, rank).repeat(2) for rank in range(2)]
    next(iter(ranks[0]))
    first, second = map(list, ranks)
    assert sorted(first[:5] + second[:5]) == sorted(first[5:] + second[5:]) == list(range(10))
    assert first[:5] != first[5:]


def test_a_split_cannot_leak():
    with pytest.raises(ap.ArgumentError, match="reshuffle=False"):
        ap.range(9).shuffle(seed=0).map(abs).skip(3)
    data = ap.range(9).shuffle(reshuffle=False)
    assert sorted([*data.take(3), *data.skip(3)]) == list(range(9))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("total", [0, 8, 9, 11])
def test_shard_remainders(stream, total):
    def shares(remainder):
        def make(rank):
            pipe = ap.range(total).map(abs) if stream else ap.range(total)
            return pipe.shard(4, rank, remainder=remainder)

        found = [assert_resumes_everywhere(lambda: make(rank)) for rank in range(4)]  # noqa: B023
        assert [len(make(rank)) for rank in range(4)] == list(map(len, found))
        return found

    assert shares("keep") == [list(range(rank, total, 4)) for rank in range(4)]
    assert shares("drop") == [list(range(rank, total - total % 4, 4)) for rank in range(4)]
    padded = shares("pad")
    assert {len(share) for share in padded} == {-(-total // 4)}
    assert {x for share in padded for x in share} == set(range(total))


def test_more_ranks_than_files_fails_training_and_not_validation():
    for rank in range(4):
        for pipe in (
            ap.range(2).shard(4, rank, remainder="drop"),
            ap.range(2).shard(4, rank).repeat(),
        ):
            with pytest.raises(ap.PipelineError, match="only 2"):
                next(iter(pipe))
    assert [list(ap.range(2).shard(4, rank)) for rank in range(4)] == [[0], [1], [], []]


def job(ranks, rank, size=3, before=lambda pipe: pipe):
    pipe = before(ap.range(101).shuffle(seed=5)).shard(ranks, rank)
    return pipe.random_map(drawn, seed=1).batch(size).map(lambda batch: batch).prefetch()


@pytest.mark.parametrize("before", [lambda pipe: pipe, lambda pipe: pipe.map(abs)])
@pytest.mark.parametrize("layouts", [(4, 3), (4, 8), (4, 4), (4, 3, 4, 1)])
def test_a_job_resumes_on_another_number_of_ranks(layouts, before):
    batches, start = [], {"epoch": 2}
    for ranks in layouts[:-1]:
        saved = [state_after(job(ranks, rank, 3, before), 2, **start) for rank in range(ranks)]
        batches += [batch for head, _ in saved for batch in head]
        start = {"state": [state for _, state in reversed(saved)]}
    for rank in range(layouts[-1]):
        batches += plain(list(job(layouts[-1], rank, 5, before).iterate(**start)))
    assert sorted(x for xs, _ in batches for x in xs) == list(range(101))
    assert len({n for _, ns in batches for n in ns}) == 101


def test_resharding_is_refused_where_it_is_not_exact():
    def states(make, steps):
        return [state_after(make(2, rank), steps[rank], epoch=0)[1] for rank in range(2)]

    with pytest.raises(ap.StateError, match="every rank's"):
        job(3, 0).iterate(state=states(job, [1, 1])[0])
    for make in (
        lambda n, rank: ap.range(50).shard(n, rank).window(3, 1),
        lambda n, rank: ap.range(50).shard(n, rank).shuffle(),
        lambda n, rank: ap.range(50).shard(n, rank).cache(),
        lambda n, rank: ap.mix([ap.range(50).shard(n, rank), ap.range(50)], [1, 9], seed=0),
        lambda n, rank: ap.zip(ap.range(50).shard(n, rank).map(abs), ap.range(50)),
    ):
        with pytest.raises(ap.StateError, match="Resume the pipeline as it was"):
            make(3, 0).iterate(state=states(make, [2, 2]))


def test_functions_buffers_and_a_closing_batch_may_differ():
    _, state = state_after(ap.range(10).map(abs).batch(2), 2)
    pipe = ap.range(10).prefetch().map(lambda x: -x, concurrency=3).batch(4).prefetch(2)
    assert plain(list(pipe.iterate(state=state))) == [[-4, -5, -6, -7], [-8, -9]]
    _, state = state_after(ap.from_arrays([0, 1, 2, 3, 4]).batch(2), 1)
    assert list(ap.from_arrays([0, 1, 2, 3, 4]).batch(9, collate=sum).iterate(state=state)) == [9]


@pytest.mark.parametrize(
    "other",
    [
        ap.range(11).shuffle(seed=0).batch(2).take(4),
        ap.range(10).shuffle(seed=1).batch(2).take(4),
        ap.range(10).shuffle(seed=0).batch(3).take(4),
        ap.range(10).shuffle(seed=0).batch(2),
    ],
)
def test_a_state_from_another_pipeline_is_refused(other):
    _, state = state_after(ap.range(10).shuffle(seed=0).batch(2).take(4), 1)
    with pytest.raises(ap.StateError, match=r"it had .* where this has .*iterate\(epoch="):
        other.iterate(state=state)


def test_bad_states_are_refused():
    pipe = ap.range(10)
    _, state = state_after(pipe, 1)
    for bad, message in [
        ({**state, "version": 3}, "upgrade"),
        ({**state, "position": [7, None]}, "damaged"),
        (json.dumps(state), "state_dict"),
        ([], "state_dict"),
        ({"loader_version": 1, "epoch": 0}, "load_state_dict"),
    ]:
        with pytest.raises(ap.StateError, match=message):
            pipe.iterate(state=bad)
    _, state = state_after(ap.from_iterable([1, 2, 3]), 1)
    with pytest.raises(ap.StateError, match="changed"):
        list(ap.from_iterable([1, 2]).iterate(state=state))
    _, state = state_after(ap.from_iterable(lambda: [1, 2, 3]), 3)
    with pytest.raises(ap.StateError, match="fewer"):
        list(ap.from_iterable(lambda: [1]).iterate(state=state))


def test_a_pipeline_that_can_never_resume_says_so_at_once():
    run = ap.range(9).map(abs, ordered=False).shuffle(3).iterate()
    with pytest.raises(ap.StateError, match="ordered=False"):
        run.state_dict()


HOLDERS = {
    "shuffle": lambda p: p.shuffle(20, seed=0),
    "window": lambda p: p.window(20, 1),
    "buckets": lambda p: p.bucket_by_length(abs, [1], [2, 1]),
    "interleave": lambda p: p.interleave(lambda x: [x] * (1 if x else 99), 2),
    "cache": lambda p: p.cache().shuffle(20, seed=0),
}


@pytest.mark.parametrize("now", [set(), {7}])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_skipped_error_that_does_not_recur_is_refused(holder, now):
    def make(failing):
        return HOLDERS[holder](
            ap.range(60).map(lambda x: x + 0 // (x not in failing), on_error="skip")
        )

    whole = plain(list(make({5})))
    head, state = state_after(make({5}), 3 if holder == "window" else 25)
    assert head + plain(list(make({5}).iterate(state=state))) == whole
    with pytest.raises(ap.StateError, match="did not recur"):
        next(make(now).iterate(state=state))


def test_a_shuffle_buffer_replays_only_its_recent_past():
    def make(reads):
        return ap.range(50_000).map(lambda x: reads.append(x) or x).shuffle(300, seed=0)

    items, states = run_with_states(make([]).take(20_001))
    reads = []
    assert list(make(reads).take(20_001).iterate(state=states[20_000])) == items[20_000:]
    assert reads[0] > 15_000
    assert len(json.dumps(states[20_000])) < 500


async def test_two_runs_at_once_take_successive_epochs():
    pipe = ap.range(100).shuffle(seed=0).map(abs)
    both = await asyncio.gather(pipe.collect(), pipe.collect())
    assert both == [list(pipe.iterate(epoch=epoch)) for epoch in range(2)]


TRAINER = """
import json, os, signal, sys
import asyncpipe as ap

path, concurrency = sys.argv[1], int(sys.argv[2])
lanes = ap.range(40).shuffle().interleave(lambda n: ap.range(100 * n, 100 * n + 25), 4)
pipe = lanes.shuffle(64).map(abs, concurrency=concurrency).batch(10).prefetch()
saved = json.load(open(path)) if os.path.exists(path) else {"state": None, "seen": []}
run = pipe.iterate(state=saved["state"])
for step, batch in enumerate(run):
    if step == 37:
        os.kill(os.getpid(), signal.SIGKILL)
    saved = {"state": run.state_dict(), "seen": saved["seen"] + batch.tolist()}
    with open(path, "w") as file:
        json.dump(saved, file)
print(saved["seen"] == [x for batch in pipe.iterate(epoch=0) for x in batch], len(saved["seen"]))
"""


def test_resume_across_sigkill(tmp_path):
    command = [sys.executable, "-c", TRAINER, str(tmp_path / "checkpoint.json")]
    results = [subprocess.run([*command, n], capture_output=True, text=True) for n in "142"]
    assert [result.returncode for result in results] == [-9, -9, 0]
    assert results[-1].stdout == "True 1000\n"


@pytest.mark.parametrize("source", [ap.range(5000), ap.from_iterable(lambda: iter(range(5000)))])
def test_stop_during_a_replay_gives_nothing_twice_and_keeps_the_state(source):
    pipe = source.map(abs).shuffle(500, seed=0)
    first, state = state_after(pipe, 2000)
    with pipe.iterate(state=state) as run:
        run.stop()
        assert list(run) == []
    assert sorted(first + list(pipe.iterate(state=run.state_dict()))) == list(range(5000))


def test_no_bucket_times_out_during_a_replay():
    async def slowly():
        for value in range(12):
            await asyncio.sleep(0.01)
            yield value

    def bucketed(timeout):
        return ap.from_iterable(slowly).bucket_by_length(
            lambda x: int(x in (0, 6)), [1], [3, 3], collate=list, timeout=timeout
        )

    first, state = state_after(bucketed(60), 2)
    second, state = state_after(bucketed(0), 1, state=state)
    rest = list(bucketed(60).iterate(state=state))
    assert sorted(x for batch in first + second + rest for x in batch) == list(range(12))


async def test_skipping_to_a_state_lets_other_tasks_run():
    ticks = []

    async def source():
        for value in range(20_001):
            if value in (0, 19_999):
                ticks.append(asyncio.create_task(asyncio.sleep(0)))
                ticks.append(ticks[0].done())
            yield value

    pipe = ap.from_iterable(source)
    _, state = state_after(pipe, 20_000)
    ticks.clear()
    assert [x async for x in pipe.iterate(state=state)] == [20_000]
    assert ticks[-1]


@pytest.mark.parametrize("source", [ap.range(10), ap.range(5).repeat(2)])
@pytest.mark.parametrize(
    "stage", [lambda p: p.take(8), lambda p: p.skip(1), lambda p: p.shard(2, 0)]
)
def test_a_prefetch_that_ends_an_index_cannot_come_or_go(source, stage):
    for saved, resumed in (source, source.prefetch()), (source.prefetch(), source):
        _, state = state_after(stage(saved), 2)
        with pytest.raises(ap.StateError, match="prefetch or progress"):
            stage(resumed).iterate(state=state)


def test_editing_a_state_changes_no_later_one():
    with ap.range(9).shuffle().iterate() as run:
        next(run)
        expected = json.dumps(state := run.state_dict())
        for name in "stages", "seeds", "position":
            state[name].clear()
        assert json.dumps(run.state_dict()) == expected
