"""Pipelines over generators and Python lists, whose elements come one at a time."""

import asyncio

import numpy as np

import asyncpipe as ap
from benchmarks import plain
from benchmarks.pipelines.comparison import beside

AT_ONCE = 32


def events(n):
    for i in range(n):
        yield {"id": i, "value": i % 100 / 4}


def scaled(event):
    return {"id": event["id"], "value": event["value"] * 2}


def is_valid(event):
    return event["id"] % 10 != 0


def plain_events(n):
    return plain.record_batches(map(scaled, filter(is_valid, events(n))), 32)


@beside(plain_events, int, 8000)
def generator_prefetch(n):
    return ap.from_iterable(events(n)).filter(is_valid).map(scaled).prefetch(8).batch(32)


@beside(plain_events, int, 60_000)
def generator_batch_prefetch(n):
    return ap.from_iterable(events(n)).filter(is_valid).map(scaled).batch(32).prefetch(2)


def sessions(n):
    return [{"user": user, "items": list(range(user, user + 5))} for user in range(n // 5)]


def plain_sessions(sessions):
    items = plain.round_robin((session["items"] for session in sessions), 4)
    return map(np.array, plain.batched((item % 1000 for item in items), 64))


@beside(plain_sessions, sessions, 32_000)
def interleave_short_lists(sessions):
    items = ap.from_iterable(sessions).interleave(lambda session: session["items"], cycle_length=4)
    return items.map(lambda item: item % 1000).batch(64)


async def pages_of_events(n):
    """Like a client of a paged API, it waits once for every hundred."""
    for event in events(n):
        if event["id"] % 100 == 0:
            await asyncio.sleep(0)
        yield event


async def looked_up(event):
    await asyncio.sleep(0)
    return scaled(event)


async def plain_lookups(n):
    calls = []
    async for event in pages_of_events(n):
        if is_valid(event):
            calls.append(looked_up(event))
        if len(calls) == AT_ONCE:
            yield plain.collated(await asyncio.gather(*calls))
            calls = []
    if calls:
        yield plain.collated(await asyncio.gather(*calls))


@beside(plain_lookups, int, 2400)
def async_generator_map(n):
    valid = ap.from_iterable(pages_of_events(n)).filter(is_valid)
    return valid.map(looked_up, concurrency=AT_ONCE).batch(AT_ONCE)
