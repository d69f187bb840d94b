"""How an element becomes a function's arguments, and the result an element again."""

import copy
from collections.abc import Awaitable, Callable, Hashable, Mapping, MutableMapping
from operator import itemgetter
from types import CoroutineType, FunctionType, MethodType
from typing import Any

from asyncpipe.core import checks
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError, ElementError
from asyncpipe.core.tree import rebuild

Column = Hashable
Columns = Column | list[Column]


def adapt(
    fn: Callable[..., Any],
    *,
    unpack: bool = False,
    input_col: Columns = None,
    output_col: Column = None,
    replace: bool = True,
) -> Callable[..., Any]:
    """A function of the whole element; further arguments are passed on after the element's.

    Without `replace` it gives the bare result, as a predicate has to.
    """
    checks.flag("unpack", unpack)
    if input_col is None:
        if output_col is not None:
            raise ArgumentError("output_col needs input_col, to say what the function is given")
        return Unpacking(fn) if unpack else fn
    if unpack:
        raise ArgumentError(
            "unpack and input_col exclude each other: list the columns in input_col"
        )
    inputs = list(input_col) if isinstance(input_col, list | tuple) else [input_col]
    if not inputs or not all(isinstance(column, Hashable) for column in [*inputs, output_col]):
        raise ArgumentTypeError(
            "input_col must be an index, a key or a list of them, and output_col one index or key"
        )
    return (OnColumns if replace else FromColumns)(fn, inputs, output_col)


def check_arity(fn: Any, given: int, advice: str) -> None:
    """Refuse a function that counts on tuples being unpacked, as tf.data's do."""
    is_method = type(fn) is MethodType
    plain = fn.__func__ if is_method else fn
    if type(plain) is FunctionType:
        needed = plain.__code__.co_argcount - len(plain.__defaults__ or ()) - is_method
        if needed > given:
            raise ArgumentTypeError(
                f"{plain.__name__} needs {needed} arguments, and is called with {given}: {advice}"
            )


class Adapter:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self.__wrapped__ = fn


def unwrapped(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn.__wrapped__ if isinstance(fn, Adapter) else fn


class Unpacking(Adapter):
    def __call__(self, element: Any, *more: Any) -> Any:
        return self.__wrapped__(*self.arguments(element), *more)

    def arguments(self, element: Any) -> Any:
        if not isinstance(element, (tuple, list)):
            raise ElementError(f"unpack=True needs tuples, and this is a {type(element).__name__}")
        return element


class OnColumns(Adapter):
    def __init__(self, fn: Callable[..., Any], inputs: list[Column], output: Column) -> None:
        super().__init__(fn)
        self.inputs = inputs
        self.output = output
        self._get = itemgetter(*inputs)

    def __call__(self, element: Any, *more: Any) -> Any:
        result = self.__wrapped__(*self.arguments(element), *more)
        if type(result) is CoroutineType:
            return self._place_later(element, result)
        return self.place(element, result)

    def arguments(self, element: Any) -> Any:
        try:
            return [self._get(element)] if len(self.inputs) == 1 else self._get(element)
        except (LookupError, TypeError) as error:
            has = f"the keys {list(element)}" if isinstance(element, Mapping) else "no such column"
            error.add_note(
                f"asyncpipe: input_col is {self.inputs}; this {type(element).__name__} has {has}"
            )
            raise

    async def _place_later(self, element: Any, result: Awaitable[Any]) -> Any:
        return self.place(element, await result)

    def place(self, element: Any, result: Any) -> Any:
        """A copy of the element with the result in it."""
        if type(element) is dict or isinstance(element, Mapping):
            if self.output == -1:
                raise ElementError("output_col=-1 appends to a tuple or list; a dict needs a key")
            keeps_type = type(element) is not dict and isinstance(element, dict)
            row: Any = copy.copy(element) if keeps_type else dict(element)
            self._write(row, self.inputs, result)
            return row
        if not isinstance(element, tuple | list):
            raise ElementError(
                f"input_col needs dicts, tuples or lists, and this is a {type(element).__name__}"
            )
        row = list(element)
        if self.output == -1:
            row.append(result)
        else:
            self._write(row, [range(len(row))[column] for column in self.inputs], result)  # type: ignore[call-overload]
        if isinstance(element, list):
            return row
        return rebuild(element, row) if len(row) == len(element) else tuple(row)

    def _write(self, row: MutableMapping[Any, Any], inputs: list[Any], result: Any) -> None:
        if self.output is not None:
            row[self.output] = result
            return
        row[inputs[0]] = result
        if len(inputs) > 1:
            others = set(inputs) - {inputs[0]}
            for column in sorted(others, reverse=True) if isinstance(row, list) else others:
                del row[column]


class FromColumns(OnColumns):
    def place(self, element: Any, result: Any) -> Any:
        return result
