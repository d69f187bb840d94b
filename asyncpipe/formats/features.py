"""What a user asks of each feature of a tf.train.Example."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from asyncpipe.core import checks
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError, FormatError

BYTES, FLOATS, INTEGERS = "bytes_list", "float_list", "int64_list"
_KINDS = {"S": BYTES, "U": BYTES, "f": FLOATS, "i": INTEGERS, "u": INTEGERS, "b": INTEGERS}


class Feature:
    """The type and shape of one feature, and its value in records that lack it.

    `dtype` is `int`, `float`, `bool`, `bytes`, `str` or a NumPy number type. The first size of
    `shape` may be None, for any length. Numbers with a shape are arrays; bytes and text are lists.
    Without a `default`, a record that lacks the feature is a `FormatError`. A `default` that does
    not fit raises `ArgumentError`, and another `dtype` raises `ArgumentTypeError`.

        Feature(np.int32, shape=(None,))
        Feature(float, default=1.0)
    """

    __slots__ = ("default", "dtype", "kind", "plain", "shape", "size", "text")

    def __init__(self, dtype: Any, shape: Sequence[int | None] = (), default: Any = None) -> None:
        try:
            self.dtype = np.dtype(np.void if dtype is None else dtype)
            self.kind = _KINDS[self.dtype.kind]
        except (TypeError, KeyError):
            raise ArgumentTypeError(
                "a feature must be int, float, bool, bytes, str, a NumPy number type or a "
                f"Feature of one, such as Feature(np.int64, shape=(None,)), not {dtype!r}"
            ) from None
        if not isinstance(shape, tuple | list):
            raise ArgumentTypeError(f"shape must be a tuple, such as (3,), not {shape!r}")
        self.shape = tuple(
            -1 if axis == 0 and size in (None, -1) else checks.integer("a size in shape", size)
            for axis, size in enumerate(shape)
        )
        if self.kind == BYTES and len(shape) > 1:
            raise ArgumentError(f"bytes and str features have at most one axis, not {shape!r}")
        self.size = math.prod(self.shape)  # Negative if any multiple of it will do.
        self.text = self.dtype.kind == "U"
        self.plain = any(dtype is kind for kind in (int, float, bool))
        self.default: Any = None
        if default is not None:
            self.default = self._checked_default(default)

    def __repr__(self) -> str:
        name = self.dtype.name if not self.plain else type(self.dtype.type(0).item()).__name__
        shape = tuple(None if size < 0 else size for size in self.shape)
        default = self.default.tolist() if hasattr(self.default, "tolist") else self.default
        return f"Feature({name}, shape={shape}, default={default!r})"

    def _checked_default(self, default: Any) -> Any:
        try:
            if self.kind == BYTES:
                values = default if isinstance(default, list | tuple) else [default]
                return self.value([v.encode() if isinstance(v, str) else b"" + v for v in values])
            numbers = np.asarray(default)
            if not numbers.ndim and self.size > 0:
                numbers = np.full(self.size, default)
            return self.value(numbers.flatten())
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"default={default!r} does not fit the feature: {error}") from None

    def fresh_default(self) -> Any:
        return copy.copy(self.default) if self.shape else self.default

    def fits(self, count: Any) -> Any:
        """Whether so many values fill the shape; for one count or an array of them."""
        return count == self.size if self.size > 0 else count % self.size == 0

    def cast(self, values: Any) -> Any:
        """A flat array, or a list of bytes, in the type that was asked for."""
        if self.kind == BYTES:
            try:
                return list(map(bytes.decode, values)) if self.text else values
            except UnicodeDecodeError:
                raise FormatError("it is not UTF-8 text: ask for bytes") from None
        if values.dtype == self.dtype:
            return values
        result = values.astype(self.dtype)
        if self.kind == INTEGERS and (changed := result != values).any():
            raise FormatError(f"{self.dtype.name} cannot hold {values[changed][0]}")
        return result

    def value(self, values: Any) -> Any:
        """What one record gives for these stored values."""
        if not self.fits(len(values)):
            raise FormatError(
                f"it has {len(values)} values, which do not fill {self!r}. "
                "Give its shape, or shape=(None,) for any length"
            )
        values = self.cast(values)
        if not self.shape:
            return values.item() if self.plain else values[0]
        return values.reshape(self.shape) if len(self.shape) > 1 else values


Features = Mapping[str, Any]


def check_features(features: Features) -> dict[str, Feature]:
    if not isinstance(features, Mapping) or not all(isinstance(name, str) for name in features):
        raise ArgumentTypeError(
            f"features must map names to types, as in {{'label': int}}, not {features!r}"
        )
    if not features:
        raise ArgumentError("features is empty: name at least one, or leave it out")
    return {name: _feature(spec) for name, spec in features.items()}


_SIMPLE: dict[type, Feature] = {kind: Feature(kind) for kind in (int, float, bool, bytes, str)}


def _feature(spec: Any) -> Feature:
    if isinstance(spec, Feature):
        return spec
    return (isinstance(spec, type) and _SIMPLE.get(spec)) or Feature(spec)
