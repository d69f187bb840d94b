"""Other libraries' datasets and samplers, which may give another order in each pass."""

import sys
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator, Mapping
from contextlib import aclosing
from itertools import islice
from typing import Any

import numpy as np

from asyncpipe.core.context import Lineage
from asyncpipe.core.errors import ArgumentError, StateError
from asyncpipe.core.node import ENDLESS
from asyncpipe.core.randomness import derive
from asyncpipe.cuda.leaves import is_tensor

COMPARED = 16  # So many of a pass's first elements stand for its order.
_PARTS = ("sampler", "batch_sampler", "dataset")  # Of a DataLoader or a BatchSampler.
_MOST_HASHED = 1024  # Items of one list or array.


def _with_parts(source: Any) -> list[Any]:
    found = [source]
    if type(source).__module__.startswith("torch"):
        for name in _PARTS:
            part = getattr(source, name, None)
            if part is not None and not (name == "dataset" and _is_sampler(source)):
                found += _with_parts(part)
    return list({id(each): each for each in found}.values())


def _is_sampler(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("torch.utils.data"), "Sampler", ()))


def _takes_epoch(source: Any) -> bool:
    return not isinstance(source, type) and callable(getattr(source, "set_epoch", None))


class EpochForwarder:
    """Calls `set_epoch` on a source, and on the sampler or dataset inside a DataLoader."""

    def __init__(self, source: Any) -> None:
        self.targets = list(filter(_takes_epoch, _with_parts(source)))
        self._latest = 0

    def forward(self, lineage: Lineage) -> None:
        epoch = _number(lineage)
        is_only_counted = not (lineage.numbered or lineage.rounds)
        for target in self.targets:
            # Then a program that calls `set_epoch` itself knows better.
            is_set_by_user = getattr(target, "epoch", 0) not in (0, self._latest)
            if not (is_only_counted and (is_set_by_user or epoch == self._latest == 0)):
                target.set_epoch(epoch)
        self._latest = epoch


def _number(lineage: Lineage) -> int:
    """Each round of a `repeat` is an epoch to the source."""
    if not lineage.rounds:
        return lineage.epoch
    if len(lineage.path) == 1 and (lineage.rounds != ENDLESS or not lineage.epoch):
        return int(lineage.path[0] + (lineage.epoch and lineage.epoch * lineage.rounds))
    return derive(lineage.epoch, lineage.path) % (1 << 30)  # It may be added to a 32-bit seed.


def refuse_unshared_order(source: Any) -> None:
    """Before `shard`: a sampler must give all ranks one order, whatever each has done before."""
    for sampler in filter(_is_sampler, reversed(_with_parts(source))):
        name = type(sampler).__name__
        if getattr(sampler, "num_replicas", 1) > 1:
            raise ArgumentError(
                f"{name} gives each rank its own share already, so shard() would drop samples: "
                "leave out one of the two"
            )
        draws = hasattr(sampler, "generator") and not _takes_epoch(sampler)
        if draws or _opening(sampler) != _opening(sampler):
            raise ArgumentError(
                f"before shard() every rank must see the same elements in the same order, but "
                f"{name} draws a new order each time from its own rank's generator. Use "
                "range(n).shuffle(seed=0), or range(n).sample(weights, count, seed=0), in its place"
            )


def _opening(sampler: Any) -> int:
    return _digest(list(islice(sampler, COMPARED)), 0)


class Opening:
    """Digests of a pass's first elements, by which a resumed pass shows that it is the same."""

    def __init__(self, source: Any, skip: int, saved: int) -> None:
        self._source, self._skip, self._saved = source, skip, saved
        self.digests = [0]  # After each number of elements.

    def watch(self, iterator: Iterator[Any]) -> Iterator[Any]:
        try:
            for element in islice(iterator, COMPARED):
                self._note(element)
                yield element
                del element
            if len(self.digests) > COMPARED:
                yield from islice(iterator, None)
        finally:
            if isinstance(iterator, Generator):
                iterator.close()

    async def watch_async(self, generator: AsyncGenerator[Any, None]) -> AsyncIterator[Any]:
        async with aclosing(generator):
            async for element in generator:
                if len(self.digests) <= COMPARED:
                    self._note(element)
                box = [element]  # Holding it here would make it look like a reused buffer.
                del element
                yield box.pop()

    def _note(self, element: Any) -> None:
        self.digests.append(_digest(element, self.digests[-1]) or 1)  # 0 means none.
        if len(self.digests) - 1 == min(self._skip, COMPARED) and self.digests[-1] != self._saved:
            raise self._differs()

    def _differs(self) -> StateError:
        return StateError(
            f"cannot resume: this {type(self._source).__name__} begins with other elements than it "
            "did in the saved run, so skipping ahead in it would double some and lose others. "
            "Leave randomness to shuffle() and random_map(), or give it a set_epoch that decides "
            "its order. If only its values are random, give from_iterable a lambda that returns "
            "it or the generator, which is not compared"
        )


def _digest(value: Any, before: int) -> int:
    """The same in every process. Objects of unknown types count only by their type."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for part in value[:_MOST_HASHED]:
            before = _digest(part, before)
        return before
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        value = value.flat[:: value.size // _MOST_HASHED + 1].tobytes()
    elif is_tensor(value):
        if value.is_sparse or value.is_nested or value.is_meta:
            return before
        return _digest(value.flatten()[:: value.numel() // _MOST_HASHED + 1].tolist(), before)
    if not isinstance(value, bytes):
        is_plain = isinstance(value, str | int | float | np.generic)
        value = (str(value) if is_plain else type(value).__name__).encode(errors="replace")
    return zlib.crc32(value, before)
