"""A queue consumer that calls a rate-limited API, and shuts down without losing a message.

It stops itself after two seconds; Ctrl-C or SIGTERM stops it sooner, in the same way.
"""

import asyncio
import itertools
import random
import signal

import asyncpipe as ap


async def call_api(message):
    """Stands in for a real client: it takes a while, and fails now and then."""
    await asyncio.sleep(random.uniform(0.01, 0.08))
    if random.random() < 0.05:
        raise ConnectionError("try again")
    return message


async def produce(queue, sent):
    for message in itertools.count():
        await queue.put(message)
        sent.append(message)


async def main():
    queue, sent, stored = asyncio.Queue(maxsize=50), [], []
    producer = asyncio.create_task(produce(queue, sent))
    replies = (
        ap.from_queue(queue)
        .map(call_api, concurrency=8, rate=100, retries=8, retry_on=ConnectionError, timeout=5)
        .batch(20, timeout=0.25, collate=list)
    )
    async with replies.iterate() as run:
        # stop() takes no more from the queue, and the loop ends once the rest has come through.
        loop = asyncio.get_running_loop()
        loop.call_later(2, run.stop)
        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, lambda *_: run.stop())
        async for batch in run:
            stored += batch
    producer.cancel()
    lost = len(sent) - len(stored) - queue.qsize()
    print(f"{len(sent)} sent, {len(stored)} stored, {queue.qsize()} still queued, {lost} lost")


if __name__ == "__main__":
    asyncio.run(main())
