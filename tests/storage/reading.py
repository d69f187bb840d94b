"""Ways to call the reader without a pipeline."""

import asyncio
import random

from asyncpipe.core.context import Context, Lineage, Shared
from asyncpipe.core.meter import Meter
from asyncpipe.core.stopping import Stop
from asyncpipe.storage.config import File, Storage
from asyncpipe.storage.reader import open_file

DATA = random.Random(0).randbytes(20_000)


def new_context(memory_limit=1 << 30):
    return Context(Shared(memory_limit), Lineage(), Meter("read", "read"), Stop())


def file(location, **settings):
    return File(location, Storage(**settings))


async def drain(opened):
    return b"".join([block async for block in opened.blocks()])


async def read(context, location, offset=0, version=None, **settings):
    opened = await open_file(context, file(location, **settings), offset=offset, version=version)
    return await drain(opened)


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)
