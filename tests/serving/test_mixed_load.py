"""Seeded requests of every kind at once: each caller gets their own answer, and nothing is left."""

import asyncio
import contextvars
import gc
import random
from collections import Counter
from contextlib import aclosing

import pytest

import asyncpipe as ap
from asyncpipe.serving.tickets import ServedTicket
from tests.support import until

owner = contextvars.ContextVar("owner")

# The multiples of each fail: before the batch, in the model, and at a stream's third step.
UNREADABLE, POISON, LATE_POISON = 97, 1009, 211
FILTERED, FLAKY, HANGS = 89, 503, 2003


class Bad(Exception):
    pass


class Stages:
    """Inputs are `(caller, x)`."""

    def __init__(self):
        self.open = 0  # Generators, and calls that hang.
        self._failed_once = set()

    async def decode(self, request):
        caller, x = request
        assert owner.get() == caller
        if x % UNREADABLE == 0:
            raise Bad(x)
        if x % FLAKY == 0 and x not in self._failed_once:
            self._failed_once.add(x)
            raise ConnectionError
        if x % HANGS == 0:
            self.open += 1
            try:
                await asyncio.Event().wait()
            finally:
                self.open -= 1
        return x

    def replica(self, index):
        def model(batch):
            assert owner.get(None) is None and len(set(batch % 2)) == 1
            if (batch % POISON == 0).any():
                raise Bad(*batch.tolist())
            return {"y": -batch, "model": "v1"}

        return model

    def generate(self, batch):
        self.open += 1
        try:
            for step in range(7):
                if any(x % POISON == 0 or (x % LATE_POISON == 0 and step == 2) for x in batch):
                    raise Bad(*batch)
                yield [(x, step) if step < length(x) else ap.END for x in batch]
        finally:
            self.open -= 1

    async def generate_one(self, x):
        for [row] in self.generate([x]):
            yield row

    def services(self):
        start = ap.requests().map(self.decode, concurrency=16, retries=1, retry_on=ConnectionError)
        start = start.filter(lambda x: x % FILTERED)
        model = ap.per_worker(self.replica)
        pipes = [
            start.batch(32, key=lambda x: x % 2).map(model, concurrency=2).unbatch(),
            start.batch(16, collate=list).flat_map(self.generate).unbatch(),
            start.flat_map(self.generate_one).batch(16, collate=list).unbatch(),
        ]
        return [pipe.map(lambda y: (owner.get(), y)).serve(max_pending=150) for pipe in pipes]


def length(x):
    return 3 + x % 4


def error_of(x):
    if x % UNREADABLE and x % FILTERED == 0:
        return ap.Dropped
    return (x,) if x % UNREADABLE == 0 or x % POISON == 0 else None


def expected_many(caller, xs):
    """The outputs, and the class or the arguments of the error after them."""
    error = next(filter(None, map(error_of, xs)), None)
    return ([], error) if error else ([(caller, {"y": -x, "model": "v1"}) for x in xs], None)


def expected_stream(caller, x):
    if error_of(x):
        return [], error_of(x)
    count, error = (2, (x,)) if x % LATE_POISON == 0 else (length(x), None)
    return [(caller, (x, step)) for step in range(count)], error


@pytest.mark.parametrize(
    "total", [2000, pytest.param(100_000, marks=[pytest.mark.slow, pytest.mark.timeout(600)])]
)
async def test_mixed_requests(total):
    stages, loop = Stages(), asyncio.get_running_loop()
    plain, batched, single = services = stages.services()
    numbers, seen, problems = iter(range(total)), Counter(), []
    loop.set_exception_handler(lambda _, context: problems.append(context))

    async def ask(kind, caller, xs, outputs, most, **options):
        owner.set(caller)
        if kind == "one":
            outputs.append(await plain((caller, xs[0]), **options))
        elif kind == "many":
            outputs += await plain.many([(caller, x) for x in xs], **options)
        else:
            service = batched if kind == "batched" else single
            async with aclosing(service.stream((caller, xs[0]), **options)) as stream:
                async for output in stream:
                    outputs.append(output)
                    if len(outputs) == most:
                        return "left"
        return "served"

    async def one_request(caller):
        rng = random.Random(caller)
        kind = rng.choices(["one", "many", "batched", "single"], [70, 10, 15, 5])[0]
        xs = [rng.randrange(1, 10**9) for _ in range(rng.randint(1, 6) if kind == "many" else 1)]
        hangs = any(x % HANGS == 0 for x in xs)
        timeout = rng.random() / 20 if hangs or rng.random() < 0.1 else None
        options = {"timeout": timeout, "priority": rng.choice([0, 0, 0, 1, -1])}
        outputs, most = [], rng.choice([None] * 9 + [2])
        call = asyncio.create_task(ask(kind, caller, xs, outputs, most, **options))
        if rng.random() < 0.05:
            loop.call_later(rng.random() / 50, call.cancel)
        await asyncio.wait([call])
        is_stream = kind in ("batched", "single")
        whole, bad = expected_stream(caller, xs[0]) if is_stream else expected_many(caller, xs)
        assert outputs == whole[: len(outputs)]
        if call.cancelled():
            return "cancelled"
        error = call.exception()
        if type(error) is ap.Overloaded or (type(error) is TimeoutError and timeout is not None):
            return type(error).__name__
        if error is not None:
            assert (outputs, error.args if type(error) is Bad else type(error)) == (whole, bad)
            return "failed"
        assert call.result() == "left" or (outputs, bad) == (whole, None)
        return call.result()

    async def client():
        for caller in numbers:
            seen[outcome := await one_request(caller)] += 1
            if outcome == "Overloaded":
                await asyncio.sleep(0.01)

    async with plain, batched, single:
        await asyncio.gather(*(client() for _ in range(150)))
        await until(lambda: not stages.open)
        gc.collect()
        # An idle stage may keep the tickets of its last chunk.
        assert sum(issubclass(type(each), ServedTicket) for each in gc.get_objects()) < 1000
    stats = [service.stats() for service in services]
    assert sum(seen.values()) == total and seen["served"] > total / 2
    assert min(seen[outcome] for outcome in ("failed", "left", "cancelled", "TimeoutError")) > 0
    for field, outcome in ("served", "served"), ("failed", "failed"), ("rejected", "Overloaded"):
        assert sum(getattr(each, field) for each in stats) == seen[outcome]
    assert [(each.pending, each.queue_depth) for each in stats] == [(0, 0)] * 3
    assert (problems, len(asyncio.all_tasks())) == ([], 1)
