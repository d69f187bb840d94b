"""The autotuner against simulated workloads, on a virtual clock."""

import heapq
import random

import pytest

from asyncpipe.core.meter import Meter
from asyncpipe.tuning.controller import Controller, Tuner, Window

CORES = 8


def simulate(workload, start, seconds, ceiling=1024, stride=4):
    """`workload(now, running)` gives a call's seconds, CPU seconds and retries.

    Returns (time, concurrency) for each finished call.
    """
    meter = Meter("map", "map")
    tuner = Tuner(Controller(start, ceiling, stride), meter, CORES, 0.7, lambda: spent)
    rng, now, limit, calls, log, spent = random.Random(0), 1.0, start, [], [], 0.0
    while now < 1 + seconds:
        while len(calls) < limit:
            took, cpu, retries = workload(now - 1, limit)
            heapq.heappush(calls, (now + took * rng.uniform(0.9, 1.1), now, cpu, retries))
            load = limit * cpu / took
        spent += load * (calls[0][0] - now)  # The process's CPU clock runs on between results.
        now, began, cpu, retries = heapq.heappop(calls)
        meter.cpu_seconds += cpu
        meter.retries += retries
        limit = tuner.record(began, now, 1, (now - began) / limit)
        log.append((now - 1, limit))
    return log


def between(log, start, stop):
    """The rate, and the median concurrency."""
    values = sorted(value for at, value in log if start <= at < stop)
    return len(values) / (stop - start), values[len(values) // 2]


def latency(seconds, capacity):
    return lambda now, running: (seconds * max(1, running / capacity), 0, 0)


def computing(cores, cpu=0.004, wait=0.0):
    return lambda now, running: (max(cpu + wait, cpu * running / cores), cpu, 0)


@pytest.mark.parametrize(("seconds", "capacity"), [(0.02, 300), (0.005, 40), (0.1, 200)])
def test_it_climbs_to_what_a_server_can_take(seconds, capacity):
    rate, value = between(simulate(latency(seconds, capacity), 16, 4), 2, 4)
    assert rate > 0.9 * capacity / seconds
    assert value <= 4 * capacity


def test_it_stays_near_the_cores_for_cpu_bound_work():
    rate, value = between(simulate(computing(CORES), 2, 10), 2, 10)
    assert rate > 0.9 * CORES / 0.004
    assert value <= 2 * CORES


def test_it_goes_past_the_cores_for_mixed_work():
    assert between(simulate(computing(CORES, wait=0.012), 8, 4), 2, 4)[0] > 0.88 * CORES / 0.004


def test_it_stays_low_when_threads_hold_the_gil():
    assert between(simulate(computing(1), 8, 10), 3, 10)[1] <= 2


def test_it_backs_off_when_a_server_throttles():
    rng = random.Random(1)

    def throttling(now, running):
        refusals = 0
        while rng.random() > 24 / running:
            refusals += 1
        return 0.02 * (1 + refusals), 0, refusals

    assert 12 <= between(simulate(throttling, 256, 10), 4, 10)[1] <= 40


def test_steady_random_failures_are_not_taken_for_throttling():
    rng = random.Random(1)

    def flaky(now, running):
        return 0.02 * max(1, running / 128), 0, rng.random() < 0.05

    assert between(simulate(flaky, 16, 8), 3, 8)[0] > 0.85 * 128 / 0.02


def test_it_does_not_grow_once_the_consumer_is_the_limit():
    meter = Meter("map", "map")
    tuner = Tuner(Controller(16, 1024, 4), meter, CORES, 0.7, lambda: meter.cpu_seconds)
    values = {tuner.record(step / 100, step / 100 + 0.02, 1, 0.02 / 16) for step in range(1, 300)}
    assert max(values) == 16


def test_it_follows_a_workload_that_changes():
    def shifting(now, running):
        return (computing(CORES) if now < 20 else latency(0.05, 200))(now, running)

    log = simulate(shifting, 8, 24)
    assert between(log, 15, 20)[1] <= 2 * CORES
    assert between(log, 22, 24)[0] > 0.9 * 200 / 0.05


def test_short_passes_come_back_down_from_too_many_workers():
    """More workers do not help here, and each pass is only long enough for a few trials."""
    value, upward = 32, True
    for _ in range(6):
        controller = Controller(value, 1024, 4, upward)
        for step in range(5):
            controller.update(Window(rate=1000, saturated=True), now=1 + 0.05 * step)
        value, upward = controller.settled, controller.upward
    assert value < 8
