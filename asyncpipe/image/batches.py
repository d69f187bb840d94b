"""A batch of images: the plan for each, which every device follows, and the CPU's rendering."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from asyncpipe.calls.parallel import ParallelLoop
from asyncpipe.core.randomness import draws
from asyncpipe.image.headers import Encoded, ImageError, examine
from asyncpipe.image.recipe import DRAWS, Choice, Recipe

T = TypeVar("T")


class Row(NamedTuple):
    place: int  # In the batch as it came.
    image: Encoded
    choice: Choice


class Failures:
    """The bad images of one batch, by their place in it."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self.errors: dict[int, Exception] = {}

    def attempt(self, place: int, fn: Callable[..., T], *args: Any) -> T | None:
        try:
            return fn(*args)
        except ImageError as error:
            # Its frames would keep the whole batch alive.
            self.errors[place] = error.with_traceback(None)
            return None

    def survivors(self, rows: Sequence[Row]) -> list[int]:
        """The indices of the rows that did not fail. If none may, raises for the first that did."""
        if self._strict and self.errors:
            place = min(self.errors)
            self.errors[place].add_note(f"asyncpipe: image {place} of its batch")
            raise self.errors.pop(place)
        return [index for index, row in enumerate(rows) if row.place not in self.errors]


class Renderer(Protocol):
    def render(self, rows: list[Row], failures: Failures) -> Any:
        """One array of the rows that can be decoded."""


def plan(
    encoded: Sequence[Any], recipe: Recipe, key: int, max_pixels: int, failures: Failures
) -> list[Row]:
    """An image's draws follow from its place, so a bad neighbour does not change them."""
    bits = draws(key, 0, len(encoded) * DRAWS).reshape(-1, DRAWS) >> np.uint64(11)
    rows = []
    for place, numbers in enumerate((bits / (1 << 53)).tolist()):
        if (image := failures.attempt(place, examine, encoded[place], max_pixels)) is not None:
            rows.append(Row(place, image, recipe.choose(image, numbers)))
    return rows


class CpuRenderer(NamedTuple):
    """Each image is written straight into its place in the batch."""

    recipe: Recipe
    parallel: ParallelLoop
    allocate: Callable[..., Any]

    def render(self, rows: list[Row], failures: Failures) -> Any:
        out = self.allocate((len(rows), *self.recipe.shape), self.recipe.dtype)

        def one(index: int) -> None:
            place, image, choice = rows[index]
            failures.attempt(place, self.recipe.render, image, choice, out[index])

        self.parallel.map(one, len(rows))
        kept = failures.survivors(rows)
        return out if len(kept) == len(rows) else out[kept]
