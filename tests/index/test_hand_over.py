"""Other ranks, or other weights: whatever stands around `shard`, each record still comes once."""

import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import asyncpipe as ap
from tests.index.corpus import FORMATS, numbers, serve, write
from tests.support import seeds

TOKENS = 8  # A record gives fewer than these, and they tell which record it was.


def tokens(n):
    return [1 + TOKENS * n + i for i in range(n * 5 % TOKENS)]


def all_tokens(records):
    return [token for n in records for token in tokens(n)]


def in_rows(batch):
    return batch["tokens"][batch["segment_ids"] > 0].tolist()


def padded(batch):
    return batch[batch > 0].tolist()


def alone(n):
    return [n]


def same(records):
    return records


def is_kept(n):
    return n % 7 > 1


# What may follow shard: the stages, the values in one output, and the values of some records.
TAILS = {
    "nothing": (same, alone, same),
    "batch": (lambda p: p.random_map(lambda n, _: n).batch(4).prefetch(), list, same),
    "filter": (lambda p: p.filter(is_kept), alone, lambda ns: list(filter(is_kept, ns))),
    "flat_map": (lambda p: p.flat_map(tokens).map(abs), alone, all_tokens),
    "interleave": (lambda p: p.interleave(tokens, 3, 2), alone, all_tokens),
    "pack": (lambda p: p.map(tokens).pack(5).batch(2), in_rows, all_tokens),
    "pack whole": (lambda p: p.map(tokens).pack(9, split=False, lookahead=6), in_rows, all_tokens),
    "buckets": (
        lambda p: p.map(tokens).bucket_by_length(len, [3, 6], [4, 3, 2]),
        padded,
        all_tokens,
    ),
    "keys": (lambda p: p.batch(3, key=lambda n: n % 4), list, same),
    "cost": (lambda p: p.map(tokens).batch_by_cost(len, 20), padded, all_tokens),
    "buffer": (lambda p: p.shuffle(9).enumerate(), lambda pair: [pair[1]], same),
    "unordered": (lambda p: p.map(abs, concurrency=3, ordered=False), alone, same),
    "unbatch": (lambda p: p.batch(5).unbatch().take(10_000), alone, same),
    "many": (
        lambda p: p.shuffle(4, seed=1).flat_map(tokens).batch(3, key=is_kept).pack(7).repeat(2),
        in_rows,
        lambda ns: 2 * all_tokens(ns),
    ),
}


def head_of(rng, first, second, number):
    """A function of the ranks and the rank, and the records that all ranks get together."""
    options = {
        "window_bytes": rng.choice([3000, 20_000]),
        "virtual_ranks": rng.choice([None] * 3 + [60]),
    }
    a, b = first.shuffle(seed=1, **options), second.shuffle(seed=2, **options)
    size, total = len(first), len(first) + len(second)
    ours, both = list(range(size)), list(range(total))
    joined = ap.concatenate(first, second).shuffle(seed=0, **options)
    return rng.choice([
        (lambda *r: a.shard(*r).map(number), ours),
        (lambda *r: first.shard(*r).map(number), ours),
        (lambda *r: a.repeat(3).shard(*r).map(number), 3 * ours),
        (lambda *r: a.shard(*r).repeat(3).map(number), 3 * ours),
        (lambda *r: a.shard(*r).map(number).repeat(2), 2 * ours),
        (lambda *r: a.repeat().take(2 * size).shard(*r).map(number), 2 * ours),
        (lambda *r: first.shard(*r).shuffle(seed=3).map(number), ours),
        (lambda *r: a.map(number).filter(lambda n: n % 3).shard(*r), [n for n in ours if n % 3]),
        (lambda *r: ap.concatenate(a, b).shard(*r).map(number), both),
        (lambda *r: ap.concatenate(a.shard(*r), b.shard(*r)).map(number), both),
        (lambda *r: joined.shard(*r).map(number), both),
        (lambda *r: ap.zip(first.shard(*r), ap.range(size).shard(*r)).map(
            lambda pair: 2 * pair[1] - number(pair[0])), ours),
        (lambda *r: ap.mix([a, b], [3, 1], seed=0, stop="all").shard(*r).map(number), both),
        (lambda *r: ap.mix([a.shard(*r).repeat(2), b.shard(*r)], stop="all").map(number),
         ours + both),
        (lambda *r: ap.mix([a.shard(*r), b.shard(*r)], stop="all", cost=number).map(number), both),
    ])  # fmt: skip


def through_changes(make, layouts, steps, start=None):
    """The outputs of a job that each layout but the last leaves after `steps()` on each rank."""
    outputs, start = [], start or {"epoch": 1}
    for turn, ranks in enumerate(layouts, 1):
        states = []
        for rank in range(ranks):
            with make(ranks, rank).iterate(**start) as run:
                outputs += islice(run, steps() if turn < len(layouts) else None)
                states.append(json.loads(json.dumps(run.state_dict())))
        start = {"state": states[::-1]}
    return outputs


@pytest.mark.parametrize("seed", seeds(28, 168))
def test_each_record_comes_once_through_any_changes_of_ranks(seed, tmp_path):
    rng = random.Random(seed)
    kind = rng.choice(list(FORMATS))
    _, read, number = FORMATS[kind]
    counts = [rng.randint(1, 40) for _ in range(5)]
    files = write(tmp_path / "data", kind, counts, compressed=rng.random() < 0.3)
    head, records = head_of(rng, read(files[:3], index=True), read(files[3:], index=True), number)
    tail, values, expected = list(TAILS.values())[seed % len(TAILS)]
    layouts = rng.choices([1, 2, 3, 3, 4, 5], k=rng.randint(2, 4))
    outputs = through_changes(
        lambda *ranks: tail(head(*ranks)), layouts, lambda: rng.choice([0, 1, 2, 3, 5, 8, 30])
    )
    assert Counter(v for output in outputs for v in values(output)) == Counter(expected(records))


@pytest.mark.parametrize("tail", TAILS)
def test_a_run_that_took_over_resumes_exactly_at_any_point(tail):
    def make(ranks, rank):
        return TAILS[tail][0](ap.range(40).shuffle(seed=0).shard(ranks, rank).repeat(2))

    def rest(state):
        found = [TAILS[tail][1](output) for output in make(2, 1).iterate(state=state)]
        return sorted(found) if tail == "unordered" else found

    states = []
    for rank, steps in enumerate([3, 2, 9, 1]):
        with make(4, rank).iterate(epoch=0) as run:
            list(islice(run, steps))
            states.append(run.state_dict())
    whole, given = rest(states), []
    with make(2, 1).iterate(state=states) as run:
        for output in islice(run, 12):
            given.append(TAILS[tail][1](output))
            again = given + rest(run.state_dict())
            assert (sorted(again) if tail == "unordered" else again) == whole


def test_files_in_lanes_change_ranks_too(tmp_path):
    files = write(tmp_path, "jsonl", [30] * 12)

    def make(ranks, rank):
        own = ap.list_files(files).shuffle(seed=0).shard(ranks, rank)
        return own.interleave(ap.read_jsonl, 2).shuffle(20, seed=0)

    assert sorted(numbers(through_changes(make, [3, 2, 5], lambda: 25))) == list(range(360))


@pytest.mark.slow
def test_new_ranks_fetch_the_rest_about_once(server):
    shuffled = ap.read_jsonl(serve(server, "jsonl", [500] * 40), index=True).shuffle(
        seed=0, window_bytes=60_000
    )
    total = sum(len(body) for body, _ in server.objects.values())
    states = []
    for rank in range(8):
        with shuffled.shard(8, rank).iterate(epoch=0) as run:
            list(islice(run, 1250))
            states.append(run.state_dict())
    server.requests.clear()
    assert sum(len(list(shuffled.shard(3, r).iterate(state=states))) for r in range(3)) == 10_000
    assert server.sent < 0.6 * total


def test_an_endless_job_goes_on_in_whole_epochs(tmp_path):
    records = ap.read_jsonl(write(tmp_path, "jsonl", [40] * 3), index=True)
    endless = records.shuffle(seed=0, window_bytes=5000).repeat()
    seen, start = [], {"epoch": 0}
    for ranks, steps in (4, 40), (3, 10), (2, 145):
        runs = [endless.shard(ranks, rank).iterate(**start) for rank in range(ranks)]
        seen += [n for run in runs for n in numbers(islice(run, steps))]
        start = {"state": [run.state_dict() for run in runs]}
    assert Counter(seen) == dict.fromkeys(range(120), 4)


@pytest.mark.parametrize("between", [same, lambda pipe: pipe.map(abs)])
def test_take_after_shard_keeps_the_jobs_total(between):
    def make(ranks, rank):
        return between(ap.range(1000).shard(ranks, rank)).take(10)

    outputs = through_changes(make, [4, 3, 2], iter([1, 2, 10, 0, 3, 3, 3]).__next__)
    assert len(outputs) == len(set(outputs)) == 40


@pytest.mark.parametrize("between", [same, lambda pipe: pipe.map(abs)])
@pytest.mark.parametrize("remainder", ["drop", "pad"])
def test_new_ranks_still_get_equal_counts(remainder, between):
    def make(ranks, rank):
        return between(ap.range(50)).shard(ranks, rank, remainder=remainder)

    runs = [make(4, rank).iterate() for rank in range(4)]
    given = [n for run, steps in zip(runs, [1, 5, 2, 2], strict=True) for n in islice(run, steps)]
    states = [run.state_dict() for run in runs]
    shares = [list(make(3, rank).iterate(state=states)) for rank in range(3)]
    assert set(map(len, shares)) == {13 if remainder == "drop" else 14}
    assert len({*given, *shares[0], *shares[1], *shares[2]}) == (49 if remainder == "drop" else 50)


def test_what_was_held_joins_the_new_ranks_full_batches_and_rows():
    def rows(ranks, rank):
        return ap.range(400).shard(ranks, rank).map(tokens).pack(16, drop_remainder=True)

    def batches(ranks, rank):
        return ap.range(400).shard(ranks, rank).batch(5, key=is_kept, drop_remainder=True)

    packed = through_changes(rows, [4, 1], lambda: 3)
    assert all(row["segment_ids"].all() for row in packed)
    assert len(packed) == len(all_tokens(range(400))) // 16
    assert [len(batch) for batch in through_changes(batches, [4, 1], lambda: 3)] == [5] * 80


@pytest.mark.parametrize("cost", [None, lambda n: 1 + n % 3])
@pytest.mark.parametrize("tail", TAILS)
def test_a_mix_resumes_with_other_weights(tail, cost):
    stages, values, expected = TAILS[tail]
    outputs, start = [], {}
    for weights, steps in ([1, 0], 4), ([3, 1], 1), ([0, 1], 0), ([1, 1], 5), ([1, 5], None):
        mixed = ap.mix([ap.range(60), ap.range(60, 120)], weights, seed=0, stop="all", cost=cost)
        with stages(mixed).iterate(**start) as run:
            outputs += islice(run, steps)
            start = {"state": json.loads(json.dumps(run.state_dict()))}
    assert sorted(v for output in outputs for v in values(output)) == sorted(expected(range(120)))


def test_new_weights_take_effect():
    def make(weights):
        return ap.mix([ap.range(1).repeat(), ap.range(1, 2).repeat()], weights, seed=0).batch(2000)

    with make([9, 1]).iterate() as run:
        assert next(run).mean() == pytest.approx(0.1, abs=0.03)
    assert next(make([1, 3]).iterate(state=run.state_dict())).mean() == pytest.approx(
        0.75, abs=0.03
    )


def test_a_mix_before_shard_changes_its_weights_at_one_place():
    weights = iter([[5, 1]] * 3 + [[1, 5]] * 3 + [[1, 1]] * 2 + [[2, 1]] * 2)

    def make(ranks, rank):
        mixed = ap.mix([ap.range(90), ap.range(90, 180)], next(weights), seed=0, stop="all")
        return mixed.shard(ranks, rank)

    steps = iter([9, 2, 14, 1, 0, 20, 3, 9]).__next__
    assert sorted(through_changes(make, [3, 3, 2, 2], steps)) == list(range(180))
    weights = iter([[5, 1], [1, 5]])
    with make(2, 0).iterate(epoch=0) as run:
        next(run)
    with pytest.raises(ap.StateError, match="list of every rank's state"):
        make(2, 0).iterate(state=run.state_dict())


def test_weights_can_be_shares_of_cost():
    short, long = (
        ap.from_iterable([[n] * size for size in sizes])
        for n, sizes in enumerate([(1, 3), (10, 90)])
    )
    mixed = ap.mix([short.repeat(), long.repeat()], [0.7, 0.3], seed=0, cost=len)
    with mixed.iterate(epoch=0) as run:
        head = list(islice(run, 3000))
        state, following = run.state_dict(), list(islice(run, 100))
    assert np.concatenate(head).mean() == pytest.approx(0.3, abs=0.01)
    assert list(islice(mixed.iterate(state=state), 100)) == following
    assert list(islice(mixed.iterate(epoch=1), 3000)) != head
    with pytest.raises(ap.ElementError, match="from 0 up"):
        list(ap.mix([short, long], cost=lambda _: float("nan")))
