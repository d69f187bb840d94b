"""The arrays of other libraries than NumPy. A batch of them is of the same library."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np


def own_stack(kind: type) -> Callable[[list[Any]], Any] | None:
    """For arrays that NumPy would take off their device, or strip of their mask."""
    if kind.__name__ == "MaskedArray":
        return np.ma.stack
    for library, name in (("torch", "Tensor"), ("cupy", "ndarray")):
        if _is_from(kind, library, name):
            return sys.modules[library].stack  # type: ignore[no-any-return]
    return _stack_in_numpy if converts(kind) else None


def converts(kind: type) -> bool:
    """Whether it is another library's array that `to_numpy` takes: one that supports DLPack."""
    is_array = hasattr(kind, "__dlpack__") and hasattr(kind, "shape")
    return is_array and not (issubclass(kind, np.ndarray) or _is_from(kind, "cupy", "ndarray"))


def to_numpy(array: Any) -> Any:
    if _is_bfloat16_tensor(array):
        array = array.float()  # NumPy has no such type.
    if _is_from(type(array), "torch", "Tensor"):
        return array.numpy()
    return np.asarray(array) if hasattr(array, "__array__") else np.from_dlpack(array)


def from_numpy(array: Any, like: Any) -> Any:
    """In the library of `like`. It stays NumPy's if that does not follow the array API standard."""
    if _is_from(type(like), "torch", "Tensor"):
        tensor = sys.modules["torch"].from_numpy(array)
        return tensor.bfloat16() if _is_bfloat16_tensor(like) else tensor
    if not hasattr(like, "__array_namespace__"):
        return array
    # With no device, JAX leaves it uncommitted, so that it can still go to any.
    return like.__array_namespace__().asarray(array)


def keeps_any_dtype(like: Any) -> bool:
    """Whether `from_numpy` never narrows a type for it, as JAX does with 64 bits."""
    return not (hasattr(like, "__array_namespace__") or _is_bfloat16_tensor(like))


def _stack_in_numpy(arrays: list[Any]) -> Any:
    """JAX's own stack would be compiled again for each size and shape."""
    return from_numpy(np.stack(list(map(to_numpy, arrays))), arrays[0])


def _is_from(kind: type, library: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(library), name, ()))


def _is_bfloat16_tensor(array: Any) -> bool:
    return _is_from(type(array), "torch", "Tensor") and array.dtype is sys.modules["torch"].bfloat16
