"""Random pipelines equal plain Python, whatever runs them, and resume exactly wherever cut."""

import asyncio
import itertools
import random

import pytest

import asyncpipe as ap
from tests.models import FILES, When, World, build, fails_on_sevens
from tests.support import plain, rechunked, run_with_states, seeds, through_json

EPOCH = 2


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    for file in range(FILES):
        world.write(file)
    return world


class Case:
    """The first shape from a seed that gives a few elements. Each `pipe()` is run another way."""

    def __init__(self, seed, world, **options):
        self.how, self._options = random.Random(f"how {seed}"), options
        for attempt in itertools.count():
            self._shape = f"{seed} {attempt}"
            if 3 <= len(self.expected(world)) <= 1500:
                break

    def _build(self, world, **more):
        return build(random.Random(self._shape), self.how, world, **self._options, **more)

    def pipe(self, world, **more):
        return self._build(world, **more)[0]

    def expected(self, world):
        return self._build(world)[1](When(EPOCH))


@pytest.mark.parametrize("seed", seeds(66, 200))
def test_it_equals_plain_python_and_resumes_anywhere(seed, world):
    case = Case(seed, world)
    pipe = case.pipe(world)
    items, states = run_with_states(pipe, epoch=EPOCH)
    assert items == case.expected(world)
    if pipe._node.length is not None:
        assert len(pipe) == len(items)
    for cut in {0, len(items), *(case.how.randint(0, len(items)) for _ in range(2))}:
        rest, later = run_with_states(case.pipe(world), state=states[cut])
        assert rest == items[cut:], cut
        again = case.how.randint(0, len(rest))
        assert plain(list(case.pipe(world).iterate(state=later[again]))) == rest[again:]


@pytest.mark.parametrize("seed", seeds(33, 1100, 1000))
def test_an_innocent_stage_anywhere_changes_nothing(seed, world):
    case = Case(seed, world)
    with case.pipe(world, innocent=random.Random(seed)).iterate(epoch=EPOCH) as run:
        first = list(itertools.islice(run, case.how.randint(0, len(case.expected(world)))))
        state = through_json(run.state_dict())
        rest = list(run)
    assert first + rest == case.expected(world)
    assert list(case.pipe(world, innocent=random.Random(seed)).iterate(state=state)) == rest


@pytest.mark.parametrize("seed", seeds(66, 2200, 2000))
def test_a_state_after_stop_resumes_exactly(seed, world):
    """It may be refused only where an iterable, which may be live, had to be drained."""
    case, items, start = Case(seed, world), [], {"epoch": EPOCH}
    expected, size = case.expected(world), case.how.choice([0, 0, 1, 7])
    for stops in True, True, False:
        pipe = case.pipe(world).batch(size, collate=list) if size else case.pipe(world)
        with pipe.iterate(**start) as run:
            got = list(itertools.islice(run, case.how.randint(0, len(expected) // (3 * size or 3))))
            if stops:
                run.stop()
            got += run
        items += itertools.chain.from_iterable(got) if size else got
        try:
            start = {"state": through_json(run.state_dict())}
        except ap.StateError as refusal:
            assert "may be live" in str(refusal)
            assert run._engine.context.status.may_be_live or pipe._node.traits.may_be_live
            return
        assert items == expected[: len(items)]
    assert items == expected


@pytest.mark.parametrize("seed", seeds(83, 3250, 3000))
def test_a_change_since_the_save_is_refused_or_harmless(seed, world):
    """The whole is then the unbroken run of the world before the change, or of that after it."""
    case = Case(seed, world, only_once=True)
    rng, file = case.how, None
    if seed % 2:
        before, after = rng.sample([world, world._replace(failing={rng.choice([0, 2, 21, 41])})], 2)
    else:
        before, after = world, world._replace(reversed_file=(file := rng.randrange(FILES)))
    with case.pipe(before).iterate(epoch=EPOCH) as run:
        first = list(itertools.islice(run, rng.randint(0, len(case.expected(before)) * 2 // 3)))
        state = through_json(run.state_dict())
    if file is not None:
        after.write(file)
    rest = []
    try:
        rest += case.pipe(after).iterate(state=state)
    except ap.StateError as refusal:
        assert file is None or f"{file}.txt" in str(refusal)
        assert first + rest == case.expected(before)[: len(first + rest)]
    else:
        assert first + rest in (case.expected(before), case.expected(after))


@pytest.mark.parametrize("seed", seeds(13, 40))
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
