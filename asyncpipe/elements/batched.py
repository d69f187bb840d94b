"""A function that takes a list of elements, and gives a result for each."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from itertools import chain
from types import CoroutineType
from typing import Any

from asyncpipe.core.errors import ElementError
from asyncpipe.core.tree import table_problem
from asyncpipe.elements import snapshots
from asyncpipe.elements.columns import Adapter, OnColumns, Unpacking, unwrapped


class Miscounted(ElementError):
    """No one element is to blame, so this is never skipped."""


class Batched(Adapter):
    """With `input_col` or `unpack`, the function is given a list for each argument."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__(unwrapped(fn))
        self._adapter = fn

    def __call__(self, elements: list[Any]) -> Any:
        # A failed call is made again on parts of the list, which it may have edited by then.
        untouched = _copies(elements)
        try:
            returned = self.__wrapped__(*self._arguments(elements))
            if type(returned) is CoroutineType:
                return self._later(elements, untouched, returned)
            return self._placed(elements, returned)
        except BaseException:
            elements[:] = untouched
            raise

    async def _later(self, elements: list[Any], untouched: list[Any], call: Awaitable[Any]) -> Any:
        try:
            return self._placed(elements, await call)
        except BaseException:
            elements[:] = untouched
            raise

    def _arguments(self, elements: list[Any]) -> list[list[Any]]:
        if not isinstance(self._adapter, OnColumns | Unpacking):
            return [elements.copy()]
        return list(map(list, zip(*map(self._adapter.arguments, elements), strict=True)))

    def _placed(self, elements: list[Any], returned: Any) -> list[Any]:
        results = _as_results(returned)
        if len(results) != len(elements):
            raise Miscounted(
                f"with batch_size, the function must give one result for each element, but it gave "
                f"{len(results)} for {len(elements)}. To change the number, use "
                "batch(size, collate=list).flat_map(fn)"
            )
        if isinstance(self._adapter, OnColumns):
            return list(map(self._adapter.place, elements, results))
        return results


def _copies(elements: list[Any]) -> list[Any]:
    kinds = set(map(type, elements))
    if kinds <= snapshots.IMMUTABLE:
        return elements
    values = chain.from_iterable(map(dict.values, elements))
    if kinds == {dict} and snapshots.IMMUTABLE.issuperset(map(type, values)):
        return list(map(dict.copy, elements))
    return [snapshots.snapshot(element, {}) for element in elements]


def _as_results(returned: Any) -> list[Any]:
    is_ordered = not isinstance(returned, Mapping | str | bytes | set | frozenset)
    if not (is_ordered and isinstance(returned, Iterable)) or table_problem(returned):
        raise Miscounted(
            "with batch_size, the function must give a list or an array with one result for each "
            f"element, not a {type(returned).__name__}. Pick one of its parts, or use "
            "batch(size).map(fn).unbatch()"
        )
    # The function may fill the same array again, and rows of it are too many to watch.
    if snapshots.is_array(returned):
        return list(snapshots.snapshot(returned, {}))
    results = list(returned)
    if results and snapshots.is_view(results[0]):
        return [snapshots.snapshot(result, {}) for result in results]
    return results
