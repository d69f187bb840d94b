"""Maps whose function does not give the output itself: `filter`, `take_while`, `random_map`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress, count, repeat
from operator import truth
from typing import Any

import numpy as np

from asyncpipe.calls.job import Failure, are_flags
from asyncpipe.calls.options import Calls
from asyncpipe.core.chunk import Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node
from asyncpipe.core.randomness import generator
from asyncpipe.core.spans import Span
from asyncpipe.stages.mapping import Map, function_name

_FEW = 256  # Below this, calling NumPy costs more than it saves.


class Filter(Map):
    kind = "filter"
    selects = True

    def __init__(self, source: Node, fn: Callable[..., Any], calls: Calls) -> None:
        super().__init__(source, fn, calls)
        self.length = None

    def vet(self, results: list[Any], failed: bool) -> bool:
        if not failed:
            if are_flags(results):
                return False
            with suppress(Exception):  # The slow way below finds which result raised.
                results[:] = map(truth, results)
                return False
        results[:] = map(_truth, results)
        return True

    def select(
        self, positions: Sequence[int], inputs: list[Any], results: list[Any]
    ) -> tuple[Sequence[int], list[Any]]:
        if type(positions) is range and len(results) > _FEW:
            kept: Any = (
                np.flatnonzero(np.frombuffer(bytearray(results), np.uint8) > 0) + positions.start
            )
            return kept, list(compress(inputs, results))
        return list(compress(positions, results)), list(compress(inputs, results))


def _truth(result: Any) -> Any:
    try:
        return result if type(result) is Failure else bool(result)
    except Exception as error:  # An array, say, which is neither true nor false.
        return Failure(error)


class Keyed(Map):
    """Gives `(fn(element), element)` to the stage that it is a part of."""

    kind = "key"
    selects = inner = True

    def __init__(self, source: Node, fn: Callable[..., Any]) -> None:
        super().__init__(source, fn, Calls())

    def select(
        self, positions: Sequence[int], inputs: list[Any], results: list[Any]
    ) -> tuple[Sequence[int], list[Any]]:
        return positions, list(zip(results, inputs, strict=True))


class TakeWhile(Node):
    kind = "take_while"

    def __init__(self, source: Node, fn: Callable[..., Any]) -> None:
        super().__init__(Keyed(source, fn))
        self.name = f"take_while({function_name(fn)})"

    async def run(self, context: Context, state: State) -> Stream:
        async for chunk in context.open(self.source, state):
            items = []
            for passes, item in chunk.items:
                if not passes:
                    break
                items.append(item)
            if items:
                yield Chunk(items, chunk.after)
            if len(items) < len(chunk.items):
                return


class RandomMap(Map):
    kind = "random_map"

    def __init__(
        self, source: Node, fn: Callable[..., Any], calls: Calls, seed: int | None
    ) -> None:
        super().__init__(source, fn, calls)
        self.declare_random(seed)
        # One function for all epochs, so that worker processes keep what it has loaded.
        self._call = partial(_call_with_generator, fn)

    def function(self, context: Context) -> Callable[[Any], Any]:
        return self._call

    def arguments(self, context: Context, span: Span) -> list[Any]:
        return list(zip(span.items, repeat(context.random_key(self)), count(span.start)))

    def element(self, argument: Any) -> Any:
        return argument[0]


def _call_with_generator(fn: Callable[..., Any], argument: tuple[Any, int, int]) -> Any:
    element, key, position = argument
    return fn(element, generator(key, position))
