"""Small objects over HTTP, in order. 128 requests in flight behind 20 ms allow 6,400 a second.

Each contender may keep its connections between passes if its library does so by itself; the
aiohttp ones open a session for each pass, as a script would.
"""

from functools import partial
from zlib import crc32

import asyncpipe as ap
from benchmarks import corpus, nginx, peers
from benchmarks.harness import Row
from benchmarks.targets import times_best

IN_FLIGHT = 128

row = Row(
    "get",
    "80 KB objects behind 20 ms, 128 in flight",
    size=4096,
    step=IN_FLIGHT,
    data=["photos"],
    http=True,
    marks=lambda data: [crc32(data)],
    expected=partial(corpus.marks, "photos"),
    targets=[times_best(0.9)],
)


def urls(n):
    return [nginx.url(path) for path in corpus.files("photos", n)]


@row.ours
def pipeline(n):
    return ap.from_iterable(urls(n)).fetch(concurrency=IN_FLIGHT)


def new_session(**options):
    import aiohttp

    connector = aiohttp.TCPConnector(limit=IN_FLIGHT)
    return aiohttp.ClientSession(connector=connector, raise_for_status=True, **options)


async def get(session, url):
    async with session.get(url) as response:
        return await response.read()


@row.peer("aiohttp under streamable", needs="aiohttp streamable")
def streamable_usual(n, **options):
    from streamable import stream

    source = stream(urls(n))

    async def one_pass():
        async with new_session(**options) as session:
            async for data in source.map(partial(get, session), concurrency=IN_FLIGHT):
                yield data

    return one_pass


@row.peer("aiohttp under streamable, lean session", needs="aiohttp streamable")
def streamable_tuned(n):
    import aiohttp

    return streamable_usual(
        n,
        read_bufsize=1 << 20,
        timeout=aiohttp.ClientTimeout(),
        skip_auto_headers=["Accept", "Accept-Encoding", "User-Agent"],
    )


@row.peer("aiohttp under SPDL", needs="aiohttp spdl", share=1 / 4)
def spdl_usual(n, **options):
    def one_pass():
        sessions, left = [], n

        # A session must be made and closed on the pipeline's own loop.
        async def download(url):
            nonlocal left
            if not sessions:
                sessions.append(new_session())
            data = await get(sessions[0], url)
            if not (left := left - 1):
                await sessions[0].close()
            return data

        def stages(builder):
            return builder.pipe(download, concurrency=IN_FLIGHT, output_order="input")

        return peers.spdl_passes(stages, addresses, **options)()

    addresses = urls(n)
    return one_pass


@row.peer("aiohttp under SPDL, a deep thread queue", needs="aiohttp spdl", share=1 / 2)
def spdl_tuned(n):
    return spdl_usual(n, buffer_size=1024, use_thread_output_queue=True)


def under_nodes(n, download):
    from torchdata import nodes

    return nodes.Loader(nodes.ParallelMapper(nodes.IterableWrapper(urls(n)), download, IN_FLIGHT))


@row.peer("requests under torchdata.nodes", needs="requests torchdata", share=1 / 8)
def nodes_usual(n):
    import requests

    return under_nodes(n, lambda url: requests.get(url).content)


@row.peer("requests under torchdata.nodes, one pool", needs="requests torchdata", share=1 / 4)
def nodes_tuned(n):
    import requests

    session = requests.Session()
    session.trust_env = False
    session.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=IN_FLIGHT))
    return under_nodes(n, lambda url: session.get(url, stream=True).raw.read())
