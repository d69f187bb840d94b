"""`random_map`: a map whose function also gets a random generator for each element."""

from collections.abc import Callable
from functools import partial
from typing import Any

from asyncpipe.calls.node import Calling
from asyncpipe.calls.options import Calls
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node
from asyncpipe.core.randomness import generator


class RandomMap(Calling):
    kind = "random_map"

    def __init__(
        self, source: Node, fn: Callable[..., Any], calls: Calls, seed: int | None
    ) -> None:
        super().__init__(source, fn, calls)
        self.declare_random(seed)

    def run(self, context: Context, state: State) -> Stream:
        return self.call_each(
            context, state, self.fn, _with_generator, key=context.random_key(self)
        )


def _with_generator(fn: Callable[..., Any]) -> Callable[[Any], Any]:
    return partial(_call_with_generator, fn)


def _call_with_generator(fn: Callable[..., Any], argument: tuple[Any, int, int]) -> Any:
    element, key, position = argument
    return fn(element, generator(key, position))
