"""A Redis Streams consumer that acknowledges each message only after its row is in SQLite.

Killed at any moment, it loses nothing: what it had not acknowledged comes again at the next start,
and the table's key keeps a message from being stored twice. Ctrl-C or SIGTERM finishes the
messages in hand. It needs `pip install redis`, and a Redis or Valkey server:

    python examples/redis_consumer.py redis://127.0.0.1:6379 orders.sqlite
    redis-cli xadd orders '*' item tea cents 350
"""

import argparse
import asyncio
import random
import signal
import sqlite3
from contextlib import closing

from redis import ResponseError
from redis.asyncio import Redis

import asyncpipe as ap

STREAM, GROUP, REJECTED = "orders", "bookkeepers", "orders:rejected"


async def join_group(redis):
    try:
        await redis.xgroup_create(STREAM, GROUP, id="0", mkstream=True)
    except ResponseError as error:
        if "BUSYGROUP" not in str(error):
            raise


async def messages(redis, consumer):
    """First those that this consumer took and never acknowledged, and then new ones."""
    after = "0"
    while True:
        reply = await redis.xreadgroup(GROUP, consumer, {STREAM: after}, count=100, block=1000)
        entries = reply[0][1] if reply else []
        for entry in entries:
            yield entry
        if after != ">":
            after = entries[-1][0] if entries else ">"


async def to_row(message):
    key, fields = message
    await asyncio.sleep(random.uniform(0.001, 0.02))  # Stands in for a call to another service.
    return key, fields["item"], int(fields["cents"])


def store(database, rows):
    with database:  # One transaction.
        database.executemany("insert or ignore into orders values (?, ?, ?)", rows)


async def consume(redis, database, consumer):
    async def acknowledge(message):
        await redis.xack(STREAM, GROUP, message[0])

    async def reject(error, message):
        """A message that can never be stored is set aside, and then acknowledged like the rest."""
        if not isinstance(error, KeyError | ValueError):
            raise error
        await redis.xadd(REJECTED, {**message[1], "key": message[0], "error": repr(error)})

    batches = (
        ap.from_iterable(messages(redis, consumer), on_done=acknowledge)
        .map(to_row, concurrency=16, ordered=False, on_error=reject)
        .batch(50, timeout=0.05, collate=list)
    )
    async with batches.iterate() as run:
        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, lambda *_: run.stop())
        async for rows in run:
            # The batch's messages are acknowledged when the loop comes back for the next.
            await asyncio.to_thread(store, database, rows)


async def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url")
    parser.add_argument("database")
    parser.add_argument("--consumer", default="first", help="keep it the same across restarts")
    options = parser.parse_args()
    with closing(sqlite3.connect(options.database, check_same_thread=False)) as database:
        database.execute("create table if not exists orders (key text primary key, item, cents)")
        async with Redis.from_url(options.url, decode_responses=True) as redis:
            await join_group(redis)
            await consume(redis, database, options.consumer)


if __name__ == "__main__":
    asyncio.run(main())
