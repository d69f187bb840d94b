"""`RateLimit`, on a clock that moves only while a call waits for it."""

import asyncio
import pickle

import pytest

import asyncpipe as ap
from asyncpipe.calls import attempts
from tests.support import until_error


@pytest.fixture
def clock(monkeypatch):
    now, sleep = [1000.0], asyncio.sleep

    async def skip_ahead(*arguments):
        now[0] += arguments[-1]
        await sleep(0)

    monkeypatch.setattr(attempts, "monotonic", lambda: now[0])
    monkeypatch.setattr(attempts.Attempts, "_sleep", skip_ahead)
    monkeypatch.setattr(attempts, "backoff", lambda *_: 0)
    return lambda *_: now[0] - 1000


TEXTS = ["aa", "aaaa", "", "a"]


def test_per_is_the_period(clock):
    assert list(ap.range(3).map(clock, rate=ap.RateLimit(30, per=60))) == [0, 2, 4]


def test_each_element_is_charged_its_cost(clock):
    texts = ap.from_iterable(TEXTS)
    assert list(texts.map(clock, rate=ap.RateLimit(30, per=60, cost=len))) == [0, 4, 12, 12]
    assert list(texts.random_map(clock, rate=ap.RateLimit(1, cost=len))) == [12, 14, 18, 18]


def test_a_list_costs_the_sum_of_its_elements(clock):
    limit = ap.RateLimit(1, cost=len)
    pipe = ap.from_iterable(TEXTS).map(lambda xs: [clock()] * len(xs), batch_size=2, rate=limit)
    assert list(pipe) == [0, 0, 6, 6]


async def test_the_cost_of_a_request(clock):
    async with ap.requests().map(clock, rate=ap.RateLimit(1, cost=len)).serve() as service:
        assert [await service(text) for text in TEXTS] == [0, 2, 6, 6]


def test_a_pause_holds_back_retries_and_other_calls(clock):
    limit, times = ap.RateLimit(1), []

    async def call(x):
        times.append(clock())
        if len(times) == 2:
            limit.pause(30)
            limit.pause(5)  # The longer one stands.
            raise ConnectionError

    list(ap.range(3).map(call, rate=limit, retries=1, concurrency=3))
    assert times == [0, 1, 31, 32]


@pytest.mark.parametrize("bad", [-1, float("nan"), "3", None])
def test_a_bad_cost_fails_its_element(clock, bad):
    pipe = ap.from_iterable([1, bad]).map(str, rate=ap.RateLimit(1, cost=lambda x: x))
    items, error = until_error(pipe, ap.ElementError)
    assert items == ["1"]
    assert "cost" in str(error)


def test_arguments_and_pickles():
    for options in {"per": 0}, {"per": "minute"}, {"cost": 3}, {"cost": asyncio.sleep}:
        with pytest.raises((ap.ArgumentError, ap.ArgumentTypeError)):
            ap.RateLimit(1, **options)
    with pytest.raises(ap.ArgumentTypeError, match="seconds"):
        ap.RateLimit(1).pause("120")
    limit = pickle.loads(pickle.dumps(ap.RateLimit(5, per=60, cost=len)))
    assert (limit.rate, limit.per, limit.cost) == (5, 60, len)
