"""Any iterable of the user's as a stream, whose state is how many elements it has given."""

import inspect
from collections.abc import AsyncIterable, Generator, Iterable, Set
from contextlib import aclosing
from functools import partial
from typing import Any

from asyncpipe.calls.around import around_calls
from asyncpipe.calls.async_iterators import AsyncReader, one_by_one, pulled
from asyncpipe.calls.iterators import IteratorThread, Lists, elements, is_container
from asyncpipe.core.chunk import NO_STATE, Chunk, Stream, counted
from asyncpipe.core.context import Context
from asyncpipe.core.faults import locate
from asyncpipe.core.node import Node, Plan
from asyncpipe.core.scope import cancellable, is_our_cancel
from asyncpipe.core.stopping import Stop
from asyncpipe.core.traits import Traits


def traits_of(iterable: Any) -> Traits:
    if isinstance(iterable, Set) and not isinstance(iterable, type({}.keys()) | type({}.items())):
        reason = "a set has another order in each process (pass sorted(...) instead)"
        return Traits(unordered=reason, unresumable=reason)
    return Traits() if is_container(iterable) else Traits(may_be_live=True, on_demand=True)


async def count_elements(context: Context, lists: Lists, position: int, *, live: bool) -> Stream:
    try:
        async with aclosing(lists):
            async for items in lists:
                yield Chunk(items, NO_STATE if live else partial(counted, position))
                position += len(items)
                del items
    except BaseException as error:
        if is_our_cancel(error):
            raise
        raise locate(error, context, f"at element {position}")  # noqa: B904


async def read_iterable(
    context: Context, node: Node, source: Any, skip: int, *, singly: bool = False
) -> Lists:
    """`source` is an iterable, sync or async, or a function that makes one."""
    around = around_calls(context)
    needs = node.needs if node.traits.on_demand else node.needs._replace(held=True)
    if singly:
        needs = needs._replace(most_ahead=1)
    if inspect.isasyncgenfunction(source) or inspect.iscoroutinefunction(source):
        source = source()
    thread = None
    while isinstance(source, Plan) or not isinstance(source, AsyncIterable):
        if inspect.isawaitable(source):
            source = await cancellable(source)
            continue
        thread = thread or IteratorThread(context, around, needs, node)
        if node.traits.may_be_live:
            thread.limit_to_demand()
            thread.fuse(True)
        made: list[Any] = []
        generator = _made_elements(source, made, skip, context.stop)
        reading = thread.read(generator, context.stop, is_guarded=node.traits.may_be_live)
        async with aclosing(reading):
            async for items in reading:
                yield items
                del items
        if not made:
            return
        source = made.pop()
    lists = pulled(source, skip, context.stop, around, from_any_task=singly)
    if not singly:
        lists = AsyncReader(context, lists, needs).read()
    elif needs.held:
        lists = one_by_one(lists)
    async with aclosing(lists):
        async for items in lists:
            yield items
            del items


def _made_elements(
    source: Any, made: list[Any], skip: int, stop: Stop
) -> Generator[Any, None, None]:
    """On the thread. If `source` makes something async, that goes into `made` instead."""
    if callable(source) and (isinstance(source, type) or not isinstance(source, Iterable)):
        source = source()
        if isinstance(source, AsyncIterable) or inspect.isawaitable(source):
            made.append(source)
            return
    yield from elements(source, skip, stop)
