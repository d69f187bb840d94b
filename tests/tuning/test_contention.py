"""The report's figure for the consumer's wait for the GIL."""

import hashlib
import sys
import time

import pytest

import asyncpipe as ap

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's counters")

BLOCK = bytes(4096)  # Hashing this much releases the GIL, as a small PyTorch call does.


def in_python(x):
    until = time.thread_time() + 0.03
    while time.thread_time() < until:
        pass
    return x


def without_the_gil(x):
    return hashlib.sha256(BLOCK * 1000).digest()


def small_calls():
    for _ in range(2000):
        hashlib.sha256(BLOCK)


def stats_of(pipe, step):
    with pipe.iterate() as run:
        for _ in run:
            step()
    return run.stats()


def test_a_step_that_waits_for_the_gil_is_told_to_move_the_pipeline():
    stats = stats_of(ap.range(15).map(in_python, buffer_size=2), small_calls)
    assert 0 < stats.gil_waiting < stats.seconds
    assert "wait for the GIL" in stats.advice and "prefetch(executor='process')" in stats.advice


def test_a_pipeline_that_cannot_move_gets_other_advice():
    stats = stats_of(ap.range(15).map(in_python, buffer_size=2).cache(), small_calls)
    assert "wait for the GIL" in stats.advice and "prefetch" not in stats.advice


@pytest.mark.parametrize("naps", [1, 6])
def test_a_step_that_sleeps_is_not_our_fault(naps):
    def step():
        for _ in range(naps):
            time.sleep(0.03 / naps)

    stats = stats_of(ap.range(15).map(without_the_gil, buffer_size=2), step)
    assert "GIL" not in stats.advice
