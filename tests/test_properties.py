"""Random pipelines equal plain Python, whatever runs them, and resume exactly wherever cut."""

import asyncio
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import asyncpipe as ap
from tests.support import plain, rechunked, run_with_states

POOL = ThreadPoolExecutor(2)


def interleaved(lanes, cycle, block):
    lanes, slots, out = iter(lanes), [None] * cycle, []
    more = True
    while more or any(slot is not None for slot in slots):
        for index in range(cycle):
            if slots[index] is None and more:
                lane = next(lanes, None)
                more, slots[index] = lane is not None, None if lane is None else iter(lane)
            if slots[index] is not None:
                taken = list(itertools.islice(slots[index], block))
                out += taken
                if len(taken) < block:
                    slots[index] = None
    return out


def placed(how, fn):
    """`fn` and map options that must not change the output."""

    async def awaited(*args):
        if args[0] % 3 == 0:
            await asyncio.sleep(0)
        return fn(*args)

    options = {"buffer_size": how.choice([ap.AUTOTUNE, ap.AUTOTUNE, 1, 7])}
    return how.choice(
        [
            (fn, options),
            (fn, {**options, "executor": "loop"}),
            (fn, {**options, "executor": "thread"}),
            (fn, {**options, "executor": POOL, "concurrency": 3}),
            (fn, {**options, "retries": 1, "concurrency": 2}),
            (awaited, {**options, "concurrency": how.choice([1, 5, ap.AUTOTUNE])}),
            (lambda *args: awaited(*args), {**options, "concurrency": 3}),
        ]
    )


def lane_of(x):
    return [x * 7 + i for i in range(x % 5)]


def lane_function(shape, how):
    async def generated(x):
        for value in lane_of(x):
            await asyncio.sleep(0)
            yield value

    async def listed(x):
        return lane_of(x)

    iterables = [lane_of, generated, listed, lambda x: iter(lane_of(x))]
    if shape.random() < 0.6:
        return how.choice(iterables)
    return lambda x: (
        ap.from_iterable(lane_of(x)).map(abs) if x % 2 else (value for value in lane_of(x))
    )


def fails_on_sevens(x):
    if x % 7 == 0:
        raise KeyError(x)
    return x


def total(batch):
    return int(sum(batch))


def source(shape, how):
    n = shape.choice([0, 1, 5, 23, 60, 300])

    async def agenerate():
        for value in range(n):
            yield value

    kind = shape.randrange(3)
    if kind == 0:
        return ap.range(n), list(range(n))
    if kind == 1:
        return ap.from_iterable(list(range(n))), list(range(n))
    return ap.from_iterable(how.choice([agenerate, lambda: iter(range(n))])), list(range(n))


def extend(pipe, model, shape, how, depth):
    """One more stage. The model is None once it depends on the library's random numbers."""
    k, j, flag = shape.randint(1, 6), shape.randint(1, 4), shape.random() < 0.5
    seed, data = shape.randrange(9), model or []
    traits = pipe._node.traits

    def groups(size):
        return [data[i : i + size] for i in range(0, len(data), size)]

    match shape.choice(STAGES):
        case "map":
            fn, options = placed(how, lambda x: x * 3 % 1009)
            return pipe.map(fn, **options), [x * 3 % 1009 for x in data]
        case "skip_errors":
            fn, options = placed(how, fails_on_sevens)
            return pipe.map(fn, on_error="skip", **options), [x for x in data if x % 7]
        case "filter":
            fn, options = placed(how, lambda x: x % (k + 1))
            return pipe.filter(fn, **options), [x for x in data if x % (k + 1)]
        case "random_map":
            fn, options = placed(how, lambda x, rng: x + int(rng.integers(100)))
            return pipe.random_map(fn, seed=seed, **options), None
        case "flat_map":
            return pipe.flat_map(lane_function(shape, how)), [y for x in data for y in lane_of(x)]
        case "interleave":
            concurrency = how.choice([1, 3, 9, ap.AUTOTUNE])
            pipe = pipe.interleave(lane_function(shape, how), k, j, concurrency=concurrency)
            return pipe, interleaved(map(lane_of, data), k, j)
        case "random_lanes":
            return pipe.interleave(lambda x: ap.range(x % 4).shuffle(seed=1), k), None
        case "shuffle":
            size = None if pipe._node.indexed and flag else shape.choice([1, 4, 30, 140, 10**9])
            return pipe.shuffle(size, seed=seed), None
        case "batch":
            kept = [total(g) for g in groups(k) if len(g) == k or not flag]
            return pipe.batch(k, drop_remainder=flag).map(total), kept
        case "rebatch":
            return pipe.batch(k).unbatch().map(int), data
        case "bucket":
            pipe = pipe.bucket_by_length(lambda x: x % 9, [2, 5], [k, j, 3], collate=list)
            return pipe.unbatch(), None
        case "cost":
            return pipe.batch_by_cost(lambda x: x % 4, k + 2, collate=list).unbatch(), data
        case "window":
            stride = shape.randint(1, 3)
            windows = [data[i::stride][:k] for i in range(0, len(data), j)]
            kept = [total(w) for w in windows if len(w) == k or not flag]
            return pipe.window(k, j, stride, drop_remainder=flag).map(total), kept
        case "pack":
            data = [y for x in data for y in [*lane_of(x), 1]]
            pipe = pipe.map(lane_of).pack(k, eos=1).map(lambda row: total(row["tokens"]))
            return pipe, [total(g) for g in groups(k)]
        case "enumerate":
            return pipe.enumerate(k).map(sum), [i + x for i, x in enumerate(data, k)]
        case "take":
            return pipe.take(k * 9), data[: k * 9]
        case "skip" if not traits.reshuffled:
            return pipe.skip(k), data[k:]
        case "take_while":
            kept = list(itertools.takewhile(lambda x: x != 40, data))
            return pipe.take_while(lambda x: x != 40), kept
        case "repeat":
            return pipe.repeat(2), data * 2
        case "shard" if not traits.disagreement:
            index, remainder = j % k, shape.choice(["keep", "pad"])
            kept = data[index::k] if remainder == "keep" else None
            return pipe.shard(k, index, remainder=remainder), kept
        case "cache":
            return pipe.cache(), data
        case "apply" if not traits.lossy:

            async def doubled(elements):
                async for x in elements:
                    yield x
                    yield x + 1

            return pipe.apply(doubled), [y for x in data for y in (x, x + 1)]
        case "zip" | "concatenate" | "mix" as kind if depth:
            other, others = build(shape, how, depth - 1)
            if kind == "mix":
                stop = "all" if flag else "first"
                return ap.mix([pipe, other], [k, j], seed=seed, stop=stop), None
            if kind == "zip":
                pairs = zip(data, others or [], strict=False)
                return ap.zip(pipe, other).map(sum), None if others is None else [*map(sum, pairs)]
            return ap.concatenate(pipe, other), None if others is None else data + others
    return pipe, data


STAGES = [
    "map", "skip_errors", "filter", "random_map", "flat_map", "interleave", "random_lanes",
    "shuffle", "shuffle", "batch", "rebatch", "bucket", "cost", "window", "pack", "enumerate",
    "take", "skip", "take_while", "repeat", "shard", "cache", "apply", "zip", "concatenate", "mix",
]  # fmt: skip


def build(shape, how, depth=1):
    """`shape` decides the stages, and `how` only the way they are run."""
    pipe, model = source(shape, how)
    for _ in range(shape.randint(1, 4)):
        pipe, extended = extend(pipe, model, shape, how, depth)
        model = None if model is None else extended
        if not pipe._node.indexed:
            if how.random() < 0.5:
                pipe = rechunked(pipe, how.random())
            if how.random() < 0.2:
                pipe = pipe.prefetch(how.choice([1, ap.AUTOTUNE]))
    return pipe, model


@pytest.mark.parametrize("seed", range(300))
def test_random_pipeline(seed):
    how = random.Random(f"how {seed}")

    def rebuilt():
        return build(random.Random(seed), how)[0]

    pipe, model = build(random.Random(seed), how)
    items, states = run_with_states(pipe, epoch=2)
    if model is not None:
        assert items == model
    if pipe._node.length is not None:
        assert len(pipe) == len(items)
    cuts = {0, len(items), *(how.randint(0, len(items)) for _ in range(3))}
    for cut in cuts:
        rest, later = run_with_states(rebuilt(), state=states[cut])
        assert rest == items[cut:], cut
        again = how.randint(0, len(rest))
        assert plain(list(rebuilt().iterate(state=later[again]))) == rest[again:]


@pytest.mark.parametrize("seed", range(40))
async def test_unordered_chains_give_each_element_once_across_cuts(seed):
    rng = random.Random(seed)

    async def jittered(x):
        for _ in range(rng.choice([0, 1, 2, 30])):
            await asyncio.sleep(0)
        return fails_on_sevens(x)

    def make():
        pipe = rechunked(ap.range(200).shuffle(20, seed=1), rng.random())
        if seed % 2:
            lanes = pipe.interleave(lambda x: ap.range(x, 600, 200).map(abs), 3, ordered=False)
            return lanes.filter(lambda x: x % 7).batch(3)
        pipe = pipe.flat_map(lambda x: range(x, 600, 200))
        return pipe.map(jittered, concurrency=8, ordered=False, on_error="skip").batch(3)

    seen, state = [], None
    while True:
        before = len(seen)
        async with make().iterate(state=state) as run:
            async for batch in run:
                seen += batch.tolist()
                if rng.random() < 0.05:
                    break
            state = run.state_dict()
        if len(seen) == before:
            break
    assert sorted(seen) == [x for x in range(600) if x % 7]
