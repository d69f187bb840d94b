"""Threads that share the parts of one call, for our own work on a large element."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from asyncpipe.core import threads

T = TypeVar("T")


class ParallelLoop:
    """At most `size` parts run at once, however many threads call `map`."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._places = threading.Semaphore(size)
        self._closed = False

    def map(self, fn: Callable[[int], T], count: int) -> list[T]:
        """`fn` of each index below `count`. An error is raised once no part is running."""
        results: list[Any] = [None] * count
        errors: list[BaseException] = []
        rest, finished, done = iter(range(count)), itertools.count(1), threading.Event()

        def work() -> None:
            with self._places:
                for index in rest:
                    try:
                        if self._closed:
                            raise CancelledError
                        results[index] = fn(index)
                    except BaseException as error:
                        errors.append(error)
                    if next(finished) == count:
                        done.set()

        if count:
            for _ in range(min(self._size, count) - 1):
                threads.start(work)
            work()
            done.wait()
        if errors:
            del errors[1:]
            raise errors.pop()
        return results

    def close(self) -> None:
        """Give up the parts that have not begun."""
        self._closed = True
