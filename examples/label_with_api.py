"""Each row of a JSONL file through a paid, rate-limited API, with little paid twice.

    python examples/label_with_api.py [rows.jsonl folder url]

Rows have a `text`, and the API answers {"text": ...} with {"label": ...}. Ctrl-C and SIGTERM keep
every answer, and SIGKILL loses about the last ten seconds. With no arguments it starts an API on
loopback, cancels itself half way and then goes on.
"""

import asyncio
import contextlib
import json
import sys
import tempfile
from pathlib import Path

import aiohttp
from aiohttp import web

import asyncpipe as ap

TOKENS_A_MINUTE = 300_000


class TryLater(Exception):
    pass


async def label_all(rows: str, folder: str, url: str) -> list[ap.File]:
    limit = ap.RateLimit(TOKENS_A_MINUTE, per=60, cost=lambda row: 1 + len(row["text"]) // 4)

    async def label(row: dict) -> dict:
        async with session.post(url, json={"text": row["text"]}) as reply:
            if reply.status == 429 or reply.status >= 500:
                wait = reply.headers.get("Retry-After", "")
                limit.pause(int(wait) if wait.isdigit() else 1)  # For all the calls.
                raise TryLater(f"the API answered {reply.status}")
            reply.raise_for_status()
            return row | {"label": (await reply.json())["label"]}

    passing = (TryLater, aiohttp.ClientConnectionError, TimeoutError)
    labelled = ap.read_jsonl(rows).map(
        label, concurrency=16, ordered=False, rate=limit, timeout=60, retries=5, retry_on=passing
    )
    async with aiohttp.ClientSession() as session:
        return await labelled.awrite(folder, "jsonl", max_seconds=10)


async def demo(scratch: str, count: int = 400) -> None:
    rows, folder = f"{scratch}/rows.jsonl", f"{scratch}/labels"
    Path(rows).write_text("".join(json.dumps({"text": f"row {n}"}) + "\n" for n in range(count)))
    paid, half_way = [], asyncio.Event()

    async def answer(request: web.Request) -> web.Response:
        paid.append(text := (await request.json())["text"])
        if len(paid) == count // 2:
            half_way.set()
        return web.json_response({"label": len(text) % 2})

    app = web.Application()
    app.router.add_post("/", answer)
    await (server := web.AppRunner(app)).setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{server.addresses[0][1]}/"

    first = asyncio.create_task(label_all(rows, folder, url))
    first.add_done_callback(lambda _: half_way.set())
    await half_way.wait()
    first.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await first
    texts = [row["text"] async for row in ap.read_jsonl(await label_all(rows, folder, url))]
    print(f"{len(texts)} results for {len(set(texts))} rows, from {len(paid)} paid calls")
    await server.cleanup()


if __name__ == "__main__":
    if len(sys.argv) == 4:
        print(f"{len(asyncio.run(label_all(*sys.argv[1:])))} parts")
    elif len(sys.argv) == 1:
        with tempfile.TemporaryDirectory() as scratch:
            asyncio.run(demo(scratch))
    else:
        sys.exit(__doc__)
