"""The arrays in a nested element, and their passage between NumPy and PyTorch."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from asyncpipe.core import tree

_PLAIN = frozenset({bytes, str, int, float, bool, type(None)})


def map_arrays(fn: Callable[[Any], Any], element: Any) -> Any:
    """Like `tree.map_leaves`, but into lists too, which is where a ragged batch has its arrays."""
    return tree.map_leaves(partial(_visit, fn), element)


def _visit(fn: Callable[[Any], Any], leaf: Any) -> Any:
    if type(leaf) is not list:
        return fn(leaf)
    return leaf if _PLAIN.issuperset(map(type, leaf)) else [map_arrays(fn, part) for part in leaf]


def holds_numbers(dtype: np.dtype[Any]) -> bool:
    """Whether a GPU or a tensor can hold this type. Long doubles, text and dates stay in NumPy."""
    return dtype.kind in "biufc" and dtype.char not in "gG"


def is_numeric(leaf: Any) -> bool:
    """A masked array is not, since it would lose its mask."""
    return isinstance(leaf, np.ndarray) and holds_numbers(leaf.dtype) and not hasattr(leaf, "mask")


def is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_tensors(element: Any) -> Any:
    """The element with each numeric array as a CPU tensor, over the same memory if it can be."""
    import torch

    def convert(leaf: Any) -> Any:
        if not is_numeric(leaf):
            return leaf
        odd = any(stride < 0 or stride % leaf.itemsize for stride in leaf.strides)
        if odd or not (leaf.flags.writeable and leaf.dtype.isnative):
            leaf = leaf.astype(leaf.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(leaf)

    return map_arrays(convert, element)
