"""A hash of everything that decides a pipeline's output, the same in every process.

Pickle will not do: its bytes depend on line numbers, set order and which strings are shared.
"""

import copyreg
import hashlib
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from asyncpipe.core.node import Node, Plan
from asyncpipe.storage.config import File, Storage, identity

_PLAIN = frozenset({int, float, complex, bool, str, bytes, type(None)})
_DEEPEST = 60
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def fingerprint(*values: Any) -> str:
    hasher = _Hasher()
    hasher.add(values, 0)
    return hasher.hash.hexdigest()


class _Hasher:
    def __init__(self) -> None:
        self.hash = hashlib.blake2b(digest_size=16)
        self._seen: dict[int, tuple[int, Any]] = {}  # Holds each value, so that no id is reused.

    def add(self, value: Any, depth: int) -> None:
        kind = type(value)
        if kind in _PLAIN or (kind in (list, tuple) and _PLAIN.issuperset(map(type, value))):
            self.hash.update(ascii(value).encode() + b";")
        elif id(value) in self._seen:
            self.hash.update(b"again %d;" % self._seen[id(value)][0])
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self.add((str(value.dtype), *value.shape), depth)
            self.hash.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif depth < _DEEPEST:
            if kind is not tuple:
                self._seen[id(value)] = (len(self._seen), value)
            self.hash.update(f"{kind.__qualname__}(".encode())
            for part in _parts(value):
                self.add(part, depth + 1)
            self.hash.update(b")")


def _parts(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple):
        yield from value
    elif isinstance(value, dict):
        yield from (list(value), list(value.values()))
    elif isinstance(value, set | frozenset):
        yield sorted(repr(each) if type(each) in _PLAIN else fingerprint(each) for each in value)
    elif isinstance(value, Plan):
        yield value._node
    elif isinstance(value, Node):
        yield [value.describe(), value.content, value.inputs]
    elif isinstance(value, File):
        yield identity(value)
    elif isinstance(value, types.ModuleType):
        yield value.__name__
    elif isinstance(value, types.CodeType):
        yield [value.co_code, value.co_consts, value.co_names]
    elif isinstance(value, types.FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, types.MethodType):
        yield [value.__func__, value.__self__]
    elif isinstance(value, type):
        yield value.__qualname__
        members = [vars(base) for base in value.__mro__]
        yield [each for member in members for each in member.values() if _is_users(each)]
    elif type(value).__module__.startswith("torch") and hasattr(value, "detach"):
        yield value.detach().cpu().double().numpy()  # Its pickle holds a memory address.
    elif not isinstance(value, Storage):  # How a file is reached does not change what it holds.
        yield from _object_parts(value)


def _is_users(value: Any) -> bool:
    value = getattr(value, "__func__", value)
    if not isinstance(value, types.FunctionType) or _is_ours(value):
        return False
    return not value.__code__.co_filename.startswith((*_LIBRARIES, "<frozen", "<string>"))


def _is_ours(fn: types.FunctionType) -> bool:
    return (fn.__module__ or "").partition(".")[0] == "asyncpipe"


def _function_parts(fn: types.FunctionType) -> Iterator[Any]:
    yield fn.__qualname__ if _is_ours(fn) else fn.__code__
    yield [fn.__defaults__, fn.__kwdefaults__]
    for cell in fn.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            yield None
    if not (_is_ours(fn) or fn.__code__.co_filename.startswith(_LIBRARIES)):
        # The constants and helpers of the user's own module.
        names = sorted(_names(fn.__code__) & fn.__globals__.keys())
        yield [fn.__globals__[name] for name in names]


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def _object_parts(value: Any) -> Iterator[Any]:
    yield type(value)
    if hasattr(type(value), "__wrapped__") or "__wrapped__" in getattr(value, "__dict__", ()):
        yield value.__wrapped__
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # A lock or a connection, which has no say in the output.
        yield getattr(value, "__name__", None)
        return
    if isinstance(reduced, str):
        yield reduced
    else:
        yield [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
