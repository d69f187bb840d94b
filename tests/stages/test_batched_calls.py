"""`map(batch_size=)` gives what `map` gives, in fewer calls."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import asyncpipe as ap
from tests.support import notes, plain, rechunked, run_with_states, until_error


def inverse(x):
    return 1 / (x % 23 - 17)


def inverses(xs):
    return [inverse(x) for x in xs]


async def inverses_later(xs):
    await asyncio.sleep(0)
    return inverses(xs)


WAYS = [
    (inverses, {}),
    (inverses, {"executor": "loop"}),
    (inverses, {"executor": "thread", "concurrency": 3}),
    (inverses, {"executor": "process", "concurrency": 2}),
    (inverses, {"executor": ThreadPoolExecutor(2)}),
    (inverses, {"timeout": 30, "buffer_size": 64}),
    (inverses_later, {"concurrency": 4}),
    (lambda xs: inverses_later(xs), {}),
    (lambda xs: map(inverse, xs), {}),
]


@pytest.mark.parametrize("seed", range(36))
def test_outputs_errors_and_states_are_those_of_a_plain_map(seed):
    rng = random.Random(seed)
    fn, options = WAYS[seed % len(WAYS)]
    count = rng.randint(18, 90)

    def source():
        numbers = ap.from_iterable(lambda: iter(range(count))) if seed % 2 else ap.range(count)
        return rechunked(numbers, seed)

    def batched(**more):
        return source().map(fn, batch_size=rng.choice([1, 2, 7, 16, 64]), **options, **more)

    items, states = run_with_states(source().map(inverse, on_error="skip"), epoch=0)
    assert run_with_states(batched(on_error="skip"), epoch=0) == (items, states)
    cut = rng.randint(0, len(items))
    rest = run_with_states(batched(on_error="skip"), state=states[cut])
    assert rest == (items[cut:], states[cut:])
    before, error = until_error(batched(), ZeroDivisionError)
    assert before == items[:17]
    assert "at element 17" in notes(error)


def test_lists_end_at_the_same_elements_after_a_resume():
    pipe = rechunked(ap.range(25)).map(lambda xs: [xs[-1]] * len(xs), batch_size=10)
    items, states = run_with_states(pipe)
    assert items == [9] * 10 + [19] * 10 + [24] * 5
    assert list(pipe.iterate(state=states[13])) == items[13:]


def test_unordered_lists_give_each_element_once_across_a_resume():
    async def slow_at_first(xs):
        await asyncio.sleep(0.05 * (xs[0] == 0))
        return xs

    pipe = ap.range(100).map(slow_at_first, batch_size=8, concurrency=4, ordered=False)
    items, states = run_with_states(pipe)
    for cut in 3, 20, 61:
        assert sorted(items[:cut] + list(pipe.iterate(state=states[cut]))) == list(range(100))


@pytest.mark.parametrize("make", [lambda x: {"x": x}, lambda x: {"x": np.array([x])}])
def test_a_function_that_edits_its_elements_is_not_applied_to_one_twice(make):
    def double(rows):
        for row in rows:
            if row["x"] == 5:
                raise ValueError
            row["x"] *= 2
        return rows

    failed = []
    pipe = ap.range(12).map(make)
    pipe = pipe.map(double, batch_size=8, on_error=lambda _, row: failed.append(row))
    assert plain(list(pipe)) == plain([make(2 * x) for x in range(12) if x != 5])
    assert plain(failed) == plain([make(5)])


@pytest.mark.parametrize("give", [lambda rows: rows, list])
def test_a_buffer_that_is_filled_again_is_copied(give):
    buffer = np.zeros((300, 2))

    def fill(xs):
        buffer[: len(xs), 0] = xs
        return give(buffer[: len(xs)])

    assert [row[0] for row in list(ap.range(5000).map(fill, batch_size=300))] == list(range(5000))


def test_columns_and_tuples_arrive_as_a_list_for_each_argument():
    rows = ap.from_iterable([{"a": 1, "b": 2}, {"a": 3, "b": 4}])
    summed = rows.map(np.add, input_col=["a", "b"], output_col="c", batch_size=5)
    assert list(summed) == [{"a": 1, "b": 2, "c": 3}, {"a": 3, "b": 4, "c": 7}]
    assert list(ap.range(3).enumerate(1).map(np.multiply, unpack=True, batch_size=2)) == [0, 2, 6]
    large = rows.filter(lambda a: np.array(a) > 1, input_col="a", batch_size=2)
    assert list(large) == [{"a": 3, "b": 4}]


@pytest.mark.parametrize("fn", [lambda xs: xs[1:], lambda xs: {"a": xs, "b": xs}, lambda xs: None])
def test_a_wrong_number_of_results_is_never_skipped(fn):
    with pytest.raises(ap.ElementError, match="one result for each element"):
        list(ap.range(4).map(fn, batch_size=2, on_error="skip"))


def test_retries_and_rates_count_lists():
    calls = []

    def flaky(xs):
        calls.append(len(xs))
        if len(calls) == 1:
            raise OSError
        return xs

    assert list(ap.range(8).map(flaky, batch_size=4, retries=1, rate=1000)) == list(range(8))
    assert calls == [4, 4, 4]


def test_a_list_that_fails_only_as_a_whole_is_done_in_parts_and_logged(caplog):
    def small(xs):
        if len(xs) > 2:
            raise MemoryError
        return xs

    assert list(ap.range(20).map(small, batch_size=8)) == list(range(20))
    assert caplog.text.count("on neither half") == 1


async def test_a_live_source_is_not_waited_for():
    queue = asyncio.Queue()
    async with ap.from_queue(queue).map(inverses, batch_size=100).iterate() as run:
        for x in range(3):
            queue.put_nowait(x)
            assert await anext(run) == inverse(x)


async def test_each_caller_of_a_service_gets_its_own_result_or_error():
    sizes = []

    def model(xs):
        sizes.append(len(xs))
        return inverses(xs)

    async with ap.requests().map(model, batch_size=8).serve() as service:
        results = await asyncio.gather(*map(service, range(23)), return_exceptions=True)
        assert await service(1) == inverse(1)
    assert type(results.pop(17)) is ZeroDivisionError
    assert results == [inverse(x) for x in range(23) if x != 17]
    assert max(sizes) == 8


def test_it_is_refused_where_it_has_no_meaning():
    with pytest.raises(ap.ArgumentError, match="at least batch_size"):
        ap.range(3).map(inverses, batch_size=8, buffer_size=4)
    with pytest.raises(TypeError, match="option of map and filter"):
        ap.range(3).random_map(max, batch_size=2)
