"""A few tasks that work through one iterable."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from asyncpipe.core.scope import Scope, is_our_cancel

T = TypeVar("T")


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[None]], at_once: int) -> None:
    """After an error no item is begun, and it is raised once those under way have finished."""
    waiting, errors = iter(items), list[BaseException]()

    async def work_through() -> None:
        try:
            for item in waiting:
                if errors:
                    return
                await work(item)
        except BaseException as error:
            if is_our_cancel(error):
                raise
            errors.append(error)

    scope = Scope()
    try:
        await asyncio.wait([scope.spawn(work_through()) for _ in range(at_once)])
    finally:
        await scope.close()
    if errors:
        raise errors[0]
