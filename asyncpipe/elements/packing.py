"""What both ways of packing share: an example as arrays, and pieces of examples as rows."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.core import checks
from asyncpipe.core.arrays import from_numbers
from asyncpipe.core.blocks import Block
from asyncpipe.core.errors import ArgumentTypeError, ElementError
from asyncpipe.elements.columnar import Slices
from asyncpipe.elements.fields import Fields
from asyncpipe.elements.padding import fill

Piece = Sequence[Any]  # All or part of an example: an array for each key, all equally long.

VALUES_AT_ONCE = 1 << 16  # So that one pass of the loop stays short.

_TOKENS, _SEGMENT_IDS, _POSITIONS = "tokens", "segment_ids", "positions"
_INTEGERS = np.dtype(np.int64)


class Fillers(NamedTuple):
    """The values that `pack` adds. Each is one number, or a dict of them by key."""

    eos: Any = None
    pad_value: Any = 0

    @classmethod
    def checked(cls, eos: Any, pad_value: Any) -> "Fillers":
        if isinstance(eos, Mapping):
            eos = _numbers("eos", eos)
        elif eos is not None:
            eos = checks.integer("eos", eos, None)
        return cls(eos, _numbers("pad_value", pad_value))

    @property
    def settings(self) -> dict[str, Any]:
        """Beyond `eos`, which every checkpoint names."""
        return {} if self.pad_value == 0 else {"pad_value": self.pad_value}


def _numbers(name: str, value: Any) -> Any:
    """As Python's own numbers, and in one order, since a checkpoint names them."""
    if isinstance(value, Mapping):
        return {key: _numbers(f"{name}[{key!r}]", value[key]) for key in sorted(value, key=str)}
    if not isinstance(value, Real | np.bool_):
        raise ArgumentTypeError(f"{name} must be a number, or a dict of numbers, not {value!r}")
    return value.item() if isinstance(value, np.generic) else value


class Packer:
    """For one run. The first example sets the keys, and the first values of a key set its type."""

    def __init__(self, length: int, fillers: Fillers) -> None:
        self._length, self._fillers = length, fillers
        self._keys: list[Any] = []
        self._is_flat = False  # The examples are sequences of tokens, and not dicts.
        self._forms: list[tuple[Any, tuple[int, ...]]] = []  # Each key's dtype and further axes.
        self._padding: Piece = ()  # A whole row of it.
        self.eos: Piece = ()  # Empty if there is none.

    def arrays(self, example: Any) -> Piece:
        """Raises `ElementError` unless the example is like those before it."""
        if not self._keys:
            self._begin(example)
        if self._is_flat:
            return (example if _is_ready(example) else _tokens(example),)
        if not isinstance(example, Mapping) or len(example) != len(self._keys):
            raise self._other_keys(example)
        try:
            piece = [_values(example[key], key) for key in self._keys]
        except KeyError:
            raise self._other_keys(example) from None
        if len(set(map(len, piece))) > 1:
            lengths = dict(zip(self._keys, map(len, piece), strict=True))
            raise ElementError(f"pack needs equally long sequences, not the lengths {lengths}")
        if len(piece[0]):
            self._check_forms([(array.dtype, array.shape[1:]) for array in piece])
        return piece

    def padding(self, count: int) -> Piece:
        return [array[:count] for array in self._padding]

    def joined(self, pieces: list[Piece]) -> Piece:
        """None of the pieces may be empty."""
        if self._is_flat:
            tokens = [piece[0] for piece in pieces]
            return [np.concatenate(tokens, dtype=np.int64, casting="unsafe")]
        columns = zip(zip(*pieces, strict=True), self._padding, strict=True)
        return [_joined(arrays, like) for arrays, like in columns]

    def rows(self, values: Piece, ends: Sequence[int], gaps: Sequence[int] = ()) -> Block:
        """`values` are whole rows. A segment ends at each of `ends`, and also where a row does.

        The segments that end at `gaps` are padding.
        """
        length, count = self._length, len(values[0])
        edges = np.unique(np.concatenate([np.arange(0, count + 1, length), [*ends, count]]))
        starts, sizes = edges[:-1].astype(np.int32), np.diff(edges)
        first_of_row = starts.searchsorted(starts - starts % length)
        numbers = (np.arange(1, len(starts) + 1) - first_of_row).astype(np.int32)
        positions = np.arange(count, dtype=np.int32)
        positions -= starts.repeat(sizes)
        for segment in edges.searchsorted(gaps).tolist():
            numbers[segment - 1] = positions[edges[segment - 1] : edges[segment]] = 0
        columns = [*values, numbers.repeat(sizes), positions]
        return Fields.like(
            dict.fromkeys([*self._keys, _SEGMENT_IDS, _POSITIONS]),
            [Slices(each.reshape(count // length, length, *each.shape[1:])) for each in columns],
        )

    def _begin(self, example: Any) -> None:
        self._is_flat = not isinstance(example, Mapping)
        keys = [_TOKENS] if self._is_flat else list(example)
        if not keys or {_SEGMENT_IDS, _POSITIONS}.intersection(keys):
            raise ElementError(
                f"pack adds {_SEGMENT_IDS!r} and {_POSITIONS!r} to other keys, but this example "
                f"has the keys {keys}"
            )
        eos, pad_value = self._fillers
        for name, option in ("eos", eos), ("pad_value", pad_value):
            if isinstance(option, dict) and (unknown := [k for k in option if k not in keys]):
                raise ElementError(f"{name} has the key {unknown[0]!r}, and pack was given {keys}")
        named = len(eos) if isinstance(eos, dict) else 1
        if eos is not None and named < len(keys):
            raise ElementError(
                f"eos needs a value for each of the keys {keys}, as in "
                "eos={'input_ids': 2, 'labels': 2, 'attention_mask': 1}"
            )
        self._keys = keys
        if self._is_flat:
            self._make_fillers([(_INTEGERS, ())])
        else:  # These hold while there have been only empty examples.
            eos, pad_value = map(self._by_key, self._fillers)
            pairs = zip(eos, pad_value, strict=True)
            self._make_fillers([(np.array([end or 0, pad]).dtype, ()) for end, pad in pairs])

    def _check_forms(self, forms: list[tuple[Any, tuple[int, ...]]]) -> None:
        if forms == self._forms:
            return
        for key, before, now in zip(self._keys, self._forms, forms, strict=False):
            if before != now:
                raise ElementError(
                    f"pack needs one type for {key!r}, but has had {_described(*before)} and now "
                    f"{_described(*now)}. Map it to one, as with np.asarray(x, np.float32)"
                )
        self._make_fillers(forms)
        self._forms = forms

    def _make_fillers(self, forms: list[tuple[Any, tuple[int, ...]]]) -> None:
        eos, pad_value = self._fillers
        self._padding = self._filled("pad_value", pad_value, forms, self._length)
        self.eos = () if eos is None else self._filled("eos", eos, forms, 1)

    def _filled(self, name: str, option: Any, forms: list[Any], count: int) -> Piece:
        piece = [np.empty((count, *shape), dtype) for dtype, shape in forms]
        for key, array, value in zip(self._keys, piece, self._by_key(option), strict=True):
            if not fill(array, value):
                raise ElementError(
                    f"{name}={value!r} cannot be stored among {key!r}, as {array.dtype}"
                )
        return piece

    def _by_key(self, option: Any) -> list[Any]:
        return [option.get(key, 0) if isinstance(option, dict) else option for key in self._keys]

    def _other_keys(self, example: Any) -> ElementError:
        has = list(example) if isinstance(example, Mapping) else f"a {type(example).__name__}"
        return ElementError(f"pack needs the keys {self._keys} in every example, not {has}")


def _joined(arrays: Sequence[Any], like: Any) -> Any:
    if like.ndim > 1:  # The eos of an empty example may have been made before the axes were known.
        arrays = [each if each.ndim > 1 else np.full_like(like[:1], each[0]) for each in arrays]
    return np.concatenate(arrays, dtype=like.dtype, casting="unsafe")


def _described(dtype: Any, shape: tuple[int, ...]) -> str:
    return f"{dtype} in parts of shape {shape}" if shape else str(dtype)


def _as_array(sequence: Any) -> Any:
    is_listed = type(sequence) is list and sequence and type(sequence[0]) is int
    if is_listed and (array := from_numbers(sequence, int)) is not None:
        return array
    try:
        array = np.asarray(sequence)
    except ValueError:
        return np.asarray(None)
    if array.dtype == np.uint64 and array.size and array.max() >= 1 << 63:
        raise ElementError("pack needs tokens that fit in int64")
    return array


def _is_ready(sequence: Any) -> bool:
    return type(sequence) is np.ndarray and sequence.ndim == 1 and sequence.dtype is _INTEGERS


def _tokens(sequence: Any) -> Any:
    tokens = _as_array(sequence)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise ElementError(
            f"pack needs flat sequences of integers, or dicts of sequences, not a "
            f"{type(sequence).__name__} of {tokens.dtype} with shape {tokens.shape}: map each "
            "element to its tokens first"
        )
    return tokens


def _values(sequence: Any, key: Any) -> Any:
    if _is_ready(sequence):
        return sequence
    array = _as_array(sequence)
    if not array.ndim or (array.size and array.dtype.kind not in "iufb"):
        raise ElementError(
            f"pack needs a sequence of numbers for each key, but {key!r} is a "
            f"{type(sequence).__name__} of {array.dtype} with shape {array.shape}: leave that key "
            "out in a map"
        )
    return array.astype(np.int64, copy=False) if array.dtype.kind in "iu" else array
