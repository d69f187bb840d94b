"""Habits of real servers: signed redirects, rate limits, and ranges that do not say so."""

import pytest

from asyncpipe.storage import download
from asyncpipe.storage.reader import file_version, open_random
from tests.storage.reading import DATA, file, read
from tests.storage.server import Act


@pytest.mark.parametrize("framing", ["length", "chunked"])
@pytest.mark.parametrize("validators", [("ETag",), ("Last-Modified",), ()])
async def test_a_range_that_comes_with_status_200(context, server, framing, validators):
    url = server.put("/a", DATA)
    server.always = act = Act(range_status=200, framing=framing, validators=validators)
    for offset in 0, 2, len(DATA) // 2, len(DATA):
        assert await read(context, url, offset) == DATA[offset:]
    server.plan = [Act(**vars(act) | {"cut": 5000})]
    assert await read(context, url) == DATA
    opened = await open_random(context, file(url))
    assert (opened.size, await opened.read(7, 99)) == (len(DATA), DATA[7:99])
    assert await read(context, url, 9, await file_version(context, file(url))) == DATA[9:]


@pytest.mark.parametrize(
    "refusal", [Act(status=403), Act(status=400), Act(status=503), Act(cut=-1)]
)
async def test_a_redirect_is_reused_until_it_is_refused(context, server, other_server, refusal):
    server.always = Act(status=302, headers={"Location": other_server.put("/blob", DATA)})
    opened = await open_random(context, file(server.url + "/a", headers={"x-key": "hush"}))
    assert [await opened.read(n, n + 9) for n in range(5)] == [DATA[n : n + 9] for n in range(5)]
    assert len(server.requests) == 1
    other_server.plan = [refusal, refusal] if refusal.cut else [refusal]
    assert [await opened.read(n, n + 9) for n in range(5)] == [DATA[n : n + 9] for n in range(5)]
    assert len(server.requests) >= 2
    assert not any("x-key" in request.headers for request in other_server.requests)


async def test_each_new_read_asks_where_the_file_is_now(context, server):
    for content in b"old", b"new":
        target = server.put(f"/{content.decode()}", content)
        server.plan = [Act(status=302, headers={"Location": target})]
        assert await read(context, server.url + "/latest") == content


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"RateLimit": '"resolvers";r=0;t=42'}, 42),
        ({"RateLimit": '"day";r=900;t=80000, "burst";r=0;t=7'}, 7),
        ({"RateLimit": "limit=100, remaining=0, reset=12"}, 12),
        ({"RateLimit": '"a";r=0;t=42', "Retry-After": "3"}, 3),
        ({"RateLimit": '"a";r=0;t=99999'}, 300),
        ({"RateLimit": "soon"}, 0),
    ],
)
async def test_a_rate_limit_is_waited_out(context, server, monkeypatch, headers, seconds):
    waits = []

    async def sleep(delay):
        waits.append(int(delay))

    monkeypatch.setattr(download, "sleep", sleep)
    server.plan = [Act(status=429, headers=headers)]
    assert await read(context, server.put("/a", DATA)) == DATA
    assert waits == [seconds]
