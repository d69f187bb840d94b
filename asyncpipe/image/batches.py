"""A batch of images: the plan for each, which every device follows, and the CPU's rendering."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from asyncpipe.calls.parallel import ParallelLoop
from asyncpipe.core.errors import ElementError, StorageError
from asyncpipe.core.randomness import draws, fractions
from asyncpipe.image.errors import ImageError, name_in, named
from asyncpipe.image.headers import Encoded, as_file, examine
from asyncpipe.image.pixels import Size, decode_raw, nearest
from asyncpipe.image.recipe import DRAWS, Choice, Recipe

T = TypeVar("T")


class Row(NamedTuple):
    place: int  # In the batch as it came.
    image: Encoded
    choice: Choice


class Failures:
    """The bad images of one batch, by their place in it. `name_of` gives a place's file or key."""

    def __init__(self, strict: bool, name_of: Callable[[int], str]) -> None:
        self._strict, self._name_of = strict, name_of
        self.errors: dict[int, Exception] = {}

    def attempt(self, place: int, fn: Callable[..., T], *args: Any) -> T | None:
        try:
            return fn(*args)
        except (ImageError, StorageError) as error:
            if isinstance(error, ImageError):
                named(error, self._name_of(place))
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
    encoded: Sequence[Any],
    recipe: Recipe,
    key: int,
    max_pixels: int,
    failures: Failures,
    parallel: ParallelLoop,
) -> list[Row]:
    """An image's draws follow from its place, so a bad neighbour does not change them."""
    choose = _chooser(recipe, key, len(encoded))

    def one(place: int) -> Row | None:
        image = failures.attempt(place, examine, encoded[place], max_pixels)
        return image and Row(place, image, choose(place, image))

    # Files are worth threads, since they have to be read.
    are_files = len(encoded) and as_file(encoded[0]) is not None
    rows = parallel.map(one, len(encoded)) if are_files else map(one, range(len(encoded)))
    return list(filter(None, rows))


def _chooser(recipe: Recipe, key: int, count: int) -> Callable[[int, Encoded], Choice]:
    """A function of an image's place and the image. It holds the GIL, so it is kept short."""
    if recipe.is_random:
        numbers = fractions(draws(key, 0, count * DRAWS)).reshape(-1, DRAWS).tolist()
        return lambda place, image: recipe.choose(image, numbers[place])

    by_size: dict[Size, Choice] = {}

    def without_draws(place: int, image: Encoded) -> Choice:
        if (size := image.upright_size) not in by_size:
            by_size[size] = recipe.choose(image, (0.0,) * DRAWS)
        return by_size[size]

    return without_draws


def cut_masks(
    masks: Sequence[Any],
    rows: list[Row],
    size: Size,
    max_pixels: int,
    failures: Failures,
    parallel: ParallelLoop,
) -> dict[int, Any]:
    """By place, the part of each mask that its image shows, mirrored if that is."""

    def cut(row: Row) -> Any:
        try:
            mask = examine(masks[row.place], max_pixels)
            if mask.upright_size != row.image.upright_size:
                raise ImageError(
                    "it has {} x {} pixels, and the image {} x {}".format(
                        *mask.upright_size, *row.image.upright_size
                    )
                )
            values = nearest(decode_raw(mask), row.choice.box, size)
        except ImageError as error:
            raise named(error, f"the mask {name_in(as_file(masks[row.place]))}".strip()) from None
        return values[:, ::-1] if row.choice.mirror else values

    parts = parallel.map(lambda i: failures.attempt(rows[i].place, cut, rows[i]), len(rows))
    return {row.place: part for row, part in zip(rows, parts, strict=True)}


def stack_masks(masks: list[Any], recipe: Recipe) -> Any:
    if len({mask.shape for mask in masks}) > 1:
        shapes = sorted({mask.shape[2:] for mask in masks})
        raise ElementError(
            f"the masks of one batch differ in their channels, {shapes}: save them all in one mode"
        )
    stacked = np.stack(masks) if masks else np.empty((0, *recipe.size), np.uint8)
    is_planar = recipe.layout == "CHW" and stacked.ndim == 4
    return np.ascontiguousarray(stacked.transpose(0, 3, 1, 2) if is_planar else stacked)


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
