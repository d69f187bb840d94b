"""Random numbers as pure functions of a key and a position.

Orders are computed here rather than by NumPy's generators, whose streams may change between
releases and would then change what a checkpoint means.
"""

from __future__ import annotations

import functools
import hashlib
import math
import os
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SORTED_UP_TO = 4096
_FEISTEL_ROUNDS = 6
_TABLE_MASK = (1 << 18) - 1


class Seed:
    """What a random stage keeps from pass to pass: its seed, and its next epoch."""

    __slots__ = ("counts", "drawn", "next_epoch", "used", "value")

    def __init__(self, seed: int | None, *, counts: bool = True) -> None:
        self.counts = counts  # Whether `next_epoch` has a say in the epoch of a run.
        self.used = False  # A pass that was not numbered has given more than a first look.
        self.drawn = seed is None
        # 48 bits survive JSON readers that hold numbers as doubles.
        self.value = int.from_bytes(os.urandom(6)) if seed is None else seed
        self.next_epoch = 0


def derive(*parts: object) -> int:
    """A 64-bit key from integers, strings and tuples of them."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 finaliser, in place."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


def draws(key: int, start: int, count: int) -> NDArray[np.uint64]:
    """Numbers `start` to `start + count` of the stream that `key` names."""
    return draws_at(key, np.arange(start, start + count, dtype=np.uint64))


def draws_at(key: int, counters: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return scramble(counters * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key))


def fractions(drawn: NDArray[np.uint64]) -> NDArray[np.float64]:
    """Draws as numbers from 0 up to, but without, 1."""
    return (drawn >> np.uint64(11)) / 2**53


def draws_below(bound: int, key: int, start: int, count: int) -> NDArray[np.int64]:
    return (draws(key, start, count) % np.uint64(bound)).astype(np.int64)


class Permutation:
    """A random order of `range(length)` that is looked up, never stored.

    Long ones are a Feistel network over a near-square grid; the few values that land beyond the
    end go through it again.
    """

    def __init__(self, length: int, key: int) -> None:
        self._length = length
        if length <= _SORTED_UP_TO:
            self._order = np.argsort(draws(key, 0, length), kind="stable")
            return
        self._side = math.isqrt(length - 1) + 1
        size = min(self._side, _TABLE_MASK + 1)
        tables = draws_below(self._side, key, 0, _FEISTEL_ROUNDS * size)
        self._tables = tables.reshape(_FEISTEL_ROUNDS, size)

    def __call__(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        if self._length <= _SORTED_UP_TO:
            return self._order[positions]
        values = self._encipher(positions)
        beyond = np.flatnonzero(values >= self._length)
        while beyond.size:
            values[beyond] = self._encipher(values[beyond])
            beyond = beyond[values[beyond] >= self._length]
        return values

    def _encipher(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        side = self._side
        row = values // side
        column = values - row * side
        for table in self._tables:
            row += table.take(column if side <= _TABLE_MASK else column & _TABLE_MASK)
            # Unsigned, a value below `side` wraps upwards, so the minimum is the remainder.
            unsigned = row.view(np.uint64)
            np.minimum(unsigned, unsigned - np.uint64(side), out=unsigned)
            row, column = column, row
        return row * side + column


class _QuickSeedSequence:
    """Seeds a bit generator several times faster than a SeedSequence does."""

    def __init__(self, *parts: int) -> None:
        self._parts = parts

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> NDArray[Any]:
        digest = hashlib.blake2b(repr(self._parts).encode()).digest()
        return np.frombuffer(digest, dtype, n_words)

    def spawn(self, n_children: int) -> list[_QuickSeedSequence]:
        first = getattr(self, "_spawned", 0)
        self._spawned = first + n_children
        return [_QuickSeedSequence(*self._parts, child) for child in range(first, self._spawned)]


@functools.cache
def _numpy_random() -> Any:
    # Loaded on first use: numpy.random is a third of the import budget.
    np.random.bit_generator.ISpawnableSeedSequence.register(_QuickSeedSequence)
    return np.random


def generator(key: int, position: int) -> np.random.Generator:
    """The generator that belongs to one element."""
    random = _numpy_random()
    rng: np.random.Generator = random.Generator(random.PCG64(_QuickSeedSequence(key, position)))
    return rng
