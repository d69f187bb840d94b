"""Random pipelines, each with the plain Python that it must equal.

A model is a function of `When`, since random stages differ by epoch, round and lane.
"""

import asyncio
import bisect
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import asyncpipe as ap
from asyncpipe.core.randomness import Permutation, derive, draws, draws_below, generator
from tests.support import rechunked

POOL = ThreadPoolExecutor(2)
FILES = 5


class When(NamedTuple):
    epoch: int
    path: tuple = ()


class World(NamedTuple):
    """What may differ between a saved run and the resumed one."""

    folder: object
    failing: frozenset = frozenset()  # Values of the first source at which a call fails.
    reversed_file: int | None = None

    def lines(self, file):
        lines = list(range(file * 20, file * 20 + 6 + 3 * file))
        return lines[::-1] if file == self.reversed_file else lines

    def write(self, file):
        ending = "\r\n" if file == self.reversed_file else "\n"  # So that its size differs too.
        text = "".join(f"{line}{ending}" for line in self.lines(file))
        (self.folder / f"{file}.txt").write_bytes(text.encode())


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
            (fn, {}),
            (fn, {}),
            (lambda *args: awaited(*args) if args[0] % 8 == 5 else fn(*args), {}),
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


def groups(data, size):
    return [data[i : i + size] for i in range(0, len(data), size)]


def key_of(pipe, seed, when):
    traits = pipe._node.traits
    return derive(seed, traits.random_stages, traits.shards, (when.epoch, when.path, 0))


def permuted(data, key):
    return [data[i] for i in Permutation(len(data), key)(np.arange(len(data)))]


def buffer_shuffled(data, size, key):
    pool, out = data[:size], []
    for slot, item in zip(draws_below(size, key, size, len(data[size:])), data[size:], strict=True):
        out.append(pool[slot])
        pool[slot] = item
    return out + permuted(pool, derive(key, "drain"))


def mixed(inputs, weights, key, until_all):
    inputs, alive, out = [iter(each) for each in inputs], [0, 1], []
    while alive:
        edges = np.cumsum([weights[slot] for slot in alive])
        point = (int(draws(key, len(out), 1)[0]) >> 11) * (edges[-1] / 2**53)
        slot = alive[bisect.bisect_right(edges[:-1], point)]
        if (item := next(inputs[slot], None)) is not None:
            out.append(item)
        else:
            alive = [other for other in alive if until_all and other != slot]
    return out


def bucketed(data, sizes):
    buckets, out = [[], [], []], []
    for x in data:
        index = bisect.bisect_right([2, 5], x % 9)
        buckets[index].append(x)
        if len(buckets[index]) == sizes[index]:
            out += buckets[index]
            buckets[index] = []
    return out + [x for bucket in buckets for x in bucket]


def padded_share(data, ranks, rank, indexed):
    rest = len(data) % ranks
    spare = data if indexed else data[len(data) - rest :]
    start = 0 if indexed else rest
    padding = [spare[(start + i) % len(spare)] for i in range(-len(data) % ranks)]
    return (data + padding)[rank::ranks]


async def doubled(elements):
    async for x in elements:
        yield x
        yield x + 1


async def unchanged(elements):
    async for x in elements:
        yield x


def from_memory(shape, how):
    n = shape.choice([1, 5, 23, 60, 60, 300])

    async def agenerate():
        for value in range(n):
            yield value

    def generate():
        yield from range(n)

    # Only a generator function leaves a digest in the state, so it cannot stand in for a lambda.
    makers = [agenerate, generate] if n % 2 else [lambda: agenerate(), lambda: iter(range(n))]
    sources = [
        ap.range(n),
        ap.from_iterable(list(range(n))),
        ap.from_iterable(how.choice(makers)),
    ]
    return shape.choice(sources), list(range(n))


def from_files(shape, world):
    lanes, pattern = [world.lines(file) for file in range(FILES)], world.folder / "*.txt"
    files, flat = ap.list_files(pattern), [line for lane in lanes for line in lane]
    each = [ap.read_lines(world.folder / f"{file}.txt") for file in range(FILES)]
    pipe, data = shape.choice(
        [
            (ap.read_lines(pattern), flat),
            (files.flat_map(ap.read_lines), flat),
            (files.interleave(ap.read_lines, 2, 3), interleaved(lanes, 2, 3)),
            (files.fetch().flat_map(bytes.split), flat),
            (ap.concatenate(*each), flat),
        ]
    )
    return pipe.map(int), data


def extend(pipe, model, kind, shape, how, other):
    """One more stage, and the new model. `other` makes a second input."""
    k, j, flag = shape.randint(1, 6), shape.randint(1, 4), shape.random() < 0.5
    seed, traits, indexed = shape.randrange(9), pipe._node.traits, pipe._node.indexed

    def then(new, change):
        return new, lambda when: change(model(when))

    def randomly(new, change):
        return new, lambda when: change(model(when), key_of(new, seed, when))

    match kind:
        case "map":
            fn, options = placed(how, lambda x: x * 3 % 1009)
            return then(pipe.map(fn, **options), lambda data: [x * 3 % 1009 for x in data])
        case "skip_errors":
            fn, options = placed(how, fails_on_sevens)
            new = pipe.map(fn, on_error="skip", **options)
            return then(new, lambda data: [x for x in data if x % 7])
        case "filter":
            fn, options = placed(how, lambda x: x % (k + 1))
            return then(pipe.filter(fn, **options), lambda data: [x for x in data if x % (k + 1)])
        case "random_map":

            def add(x, rng):
                return x + int(rng.integers(100))

            fn, options = placed(how, add)
            return randomly(
                pipe.random_map(fn, seed=seed, **options),
                lambda data, key: [add(x, generator(key, i)) for i, x in enumerate(data)],
            )
        case "flat_map":
            new = pipe.flat_map(lane_function(shape, how))
            return then(new, lambda data: [y for x in data for y in lane_of(x)])
        case "interleave":
            concurrency = how.choice([1, 3, 9, ap.AUTOTUNE])
            new = pipe.interleave(lane_function(shape, how), k, j, concurrency=concurrency)
            return then(new, lambda data: interleaved(map(lane_of, data), k, j))
        case "random_lanes":

            def lane(when, position, x):
                path = (*when.path, ("lane", traits.random_stages, traits.shards, position))
                return permuted(range(x % 4), derive(1, 1, (), (when.epoch, path, 0)))

            new = pipe.interleave(lambda x: ap.range(x % 4).shuffle(seed=1), k)
            return new, lambda w: interleaved([lane(w, *at) for at in enumerate(model(w))], k, 1)
        case "shuffle" if indexed and flag:
            return randomly(pipe.shuffle(seed=seed), permuted)
        case "shuffle":
            size = shape.choice([1, 4, 30, 140, 10**9])
            new = pipe.shuffle(size, seed=seed)
            return randomly(new, lambda data, key: buffer_shuffled(data, size, key))
        case "batch":
            new = pipe.batch(k, drop_remainder=flag).enumerate().map(lambda pair: total(pair[1]))
            return then(
                new, lambda data: [sum(g) for g in groups(data, k) if len(g) == k or not flag]
            )
        case "rebatch":
            return pipe.batch(k).unbatch().map(int), model
        case "bucket":
            new = pipe.bucket_by_length(lambda x: x % 9, [2, 5], [k, j, 3], collate=list)
            return then(new.unbatch(), lambda data: bucketed(data, [k, j, 3]))
        case "cost":
            return pipe.batch_by_cost(lambda x: x % 4, k + 2, collate=list).unbatch(), model
        case "window":
            stride = shape.randint(1, 3)

            def windows(data):
                found = [data[i::stride][:k] for i in range(0, len(data), j)]
                return [sum(window) for window in found if len(window) == k or not flag]

            return then(pipe.window(k, j, stride, drop_remainder=flag).map(total), windows)
        case "pack":
            new = pipe.map(lane_of).pack(k, eos=1).map(lambda row: total(row["tokens"]))
            return then(
                new, lambda d: [*map(sum, groups([y for x in d for y in [*lane_of(x), 1]], k))]
            )
        case "enumerate":
            return then(pipe.enumerate(k).map(sum), lambda data: [*map(sum, enumerate(data, k))])
        case "take":
            return then(pipe.take(k * 9), lambda data: data[: k * 9])
        case "skip" if not traits.reshuffled:
            return then(pipe.skip(k), lambda data: data[k:])
        case "take_while":
            new = pipe.take_while(lambda x: x != 49)
            return then(new, lambda data: list(itertools.takewhile(lambda x: x != 49, data)))
        case "repeat":
            return pipe.repeat(2), lambda w: [
                x for n in (0, 1) for x in model(When(w.epoch, (*w.path, n)))
            ]
        case "shard" if not traits.disagreement and flag:
            return then(pipe.shard(k, j % k), lambda data: data[j % k :: k])
        case "shard" if not traits.disagreement:
            new = pipe.shard(k, j % k, remainder="pad")
            return then(new, lambda data: padded_share(data, k, j % k, indexed))
        case "cache":
            return pipe.cache(), lambda when: model(When(0))
        case "apply":
            return then(pipe.apply(doubled), lambda data: [y for x in data for y in (x, x + 1)])
        case "zip" | "concatenate" | "mix" if other:
            second, its = other()
            if kind == "zip":
                new = ap.zip(pipe, second).map(sum)
                return new, lambda w: [*map(sum, zip(model(w), its(w), strict=False))]
            if kind == "concatenate":
                return ap.concatenate(pipe, second), lambda w: model(w) + its(w)
            new = ap.mix([pipe, second], [k, j], seed=seed, stop="all" if flag else "first")
            return new, lambda w: mixed([model(w), its(w)], [k, j], key_of(new, seed, w), flag)
    return pipe, model


STAGES = [
    "map", "skip_errors", "filter", "random_map", "flat_map", "interleave", "random_lanes",
    "shuffle", "shuffle", "batch", "rebatch", "bucket", "cost", "window", "pack", "enumerate",
    "take", "skip", "take_while", "repeat", "shard", "cache", "apply", "zip", "concatenate", "mix",
]  # fmt: skip


INNOCENT = [
    lambda p: p.prefetch(2),
    lambda p: p.map(lambda x: x),
    lambda p: p.filter(lambda x: True),
    lambda p: p.enumerate().map(lambda pair: pair[1]),
    lambda p: p.take(10**9),
    lambda p: p.flat_map(lambda x: iter([x])),
    lambda p: p.batch(4, collate=list).unbatch(),
    lambda p: p.window(3).unbatch(),
    lambda p: p.apply(unchanged),
    lambda p: ap.concatenate(p),
    lambda p: ap.zip(p).map(lambda only: only[0]),
]


def build(shape, how, world, *, innocent=None, only_once=False, is_second=False):
    """`shape` decides the stages, and `how` only the way they are run.

    `innocent` picks a stage that must not change the output, and its place. With `only_once`, each
    file and each failing value is met once.
    """
    uses_files = not is_second and shape.random() < (0.6 if only_once else 0.3)
    pipe, data = from_files(shape, world) if uses_files else from_memory(shape, how)
    if only_once and not is_second:
        fn, options = placed(how, lambda x: x + 0 // (x not in world.failing))
        pipe, data = (
            pipe.map(fn, on_error="skip", **options),
            [x for x in data if x not in world.failing],
        )
    model, count = (lambda when: data), shape.randint(1, 4)
    other = None if is_second else lambda: build(shape, how, world, is_second=True)
    place = innocent and innocent.randrange(count)
    for step in range(count):
        kind = shape.choice([kind for kind in STAGES if kind != "repeat" or not only_once])
        pipe, model = extend(pipe, model, kind, shape, how, other)
        if not pipe._node.indexable:
            if innocent and step >= place:
                pipe, innocent = innocent.choice(INNOCENT)(pipe), None
            if how.random() < 0.3:
                pipe = rechunked(pipe, how.random())
            if how.random() < 0.2:
                pipe = pipe.prefetch(how.choice([1, ap.AUTOTUNE]))
    return pipe, model
