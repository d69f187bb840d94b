"""What a fingerprint does with an object that does not pickle: look in, pass over, or refuse."""

import abc
import asyncio
import contextvars
import functools
import hashlib
import io
import json
import logging
import mmap
import random
import struct
import sys
import threading
import types
import typing
import weakref
from concurrent.futures import Executor
from typing import Any

from asyncpipe.core.errors import ArgumentError

# These decide when work is done, or report on it, and have no say in the output.
_WITHOUT_SAY = (
    type(threading.Lock()), type(threading.RLock()), threading.Barrier, threading.Condition,
    threading.Event, threading.Semaphore, threading.Thread, asyncio.AbstractEventLoop,
    asyncio.Barrier, asyncio.Condition, asyncio.Event, asyncio.Lock, asyncio.Semaphore, Executor,
    logging.Handler, logging.Logger, logging.LoggerAdapter,
    random.SystemRandom,  # It has no state, so any stored numbers are as good as new ones.
)  # fmt: skip
_MODULES_WITHOUT_SAY = ("multiprocessing.synchronize", "multiprocessing.pool")
_ABC_RECORDS = frozenset(map(type, vars(abc.ABC).values()))  # Every abstract class has one.
_JSON_SCANNER = type(vars(json.JSONDecoder())["scan_once"])  # Its settings are its decoder's.
_SEEN_WHOLE = (
    staticmethod, classmethod, type(functools.cache(len)), _JSON_SCANNER, typing.TypeVar,
    typing.ParamSpec, typing.TypeVarTuple, typing.NewType,
)  # fmt: skip
_CONTAINERS = (list, tuple, dict, set, frozenset, type(None))


class Opaque:
    """Stands among the parts of an object where its content should have been."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Policy:
    def __init__(self, keyed: bool) -> None:
        self.holders: list[Any] = []  # From the outermost down to the object being hashed.
        self._keyed = keyed
        self._excused: dict[int, Any] = {}  # What was passed over, by the id of each holder.

    def look_into(self, value: Any) -> list[Any] | None:
        """What to hash for `value`, or None if it may be passed over."""
        if _is_seen_whole(value):
            return None
        if (excuse := self._excuse()) is not None:
            self._excused.update((id(holder), value) for holder in self.holders[excuse + 1 :])
            return None
        if (content := _content(value)) is None:
            self._refuse(value)
        return content

    def meet_again(self, holder: Any) -> None:
        """What did not matter within a thread or a progress bar may matter here."""
        if id(holder) in self._excused and self._excuse() is None:
            value = self._excused[id(holder)]
            if not isinstance(value, weakref.ref):
                self._refuse(value)

    def _excuse(self) -> int | None:
        """The place of the innermost holder that has no say in the output."""
        holders = self.holders
        for place in reversed(range(len(holders))):
            holder = holders[place]
            if isinstance(holder, getattr(sys.modules.get("tqdm"), "tqdm", ())):
                wrapped = getattr(holder, "iterable", None)
                if wrapped is None or not any(inner is wrapped for inner in holders[place:]):
                    return place
            elif _has_no_say(holder):
                return place
        return None

    def _refuse(self, value: Any) -> None:
        if self._keyed:
            return
        names = [name for holder in self.holders if holder is not value and (name := _name(holder))]
        within = f" (in {', in '.join(reversed(names[-3:]))})" if names else ""
        raise ArgumentError(
            f"cache() cannot tell when {_name(value)}{within} changes, so a cache on disk could "
            'go stale. Say what it holds, as in cache(folder, key="train-v1"), and change the key '
            "when the data does; or cache in memory with cache()"
        )


def _name(value: Any) -> str:
    kind = type(value)
    if kind is types.FunctionType or kind is types.GeneratorType:
        return f"the function {value.__qualname__}"
    if kind in _CONTAINERS or str(kind.__module__).startswith("asyncpipe."):
        return ""
    if isinstance(value, io.IOBase):
        return f"the open file {getattr(value, 'name', kind.__qualname__)!r}"
    return f"a {kind.__module__}.{kind.__qualname__}".replace("builtins.", "")


def _has_no_say(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, _WITHOUT_SAY) or kind.__module__ in _MODULES_WITHOUT_SAY:
        return True
    if any(value is out for out in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
        return value is not None
    if kind is types.BuiltinFunctionType:  # pybind11 binds a function to a record of its code.
        return type(value.__self__).__name__.startswith(("PyCapsule", "pybind11"))
    if issubclass(kind, io.IOBase):  # A log, or a file from which nothing more can come.
        try:
            return bool(value.closed or not value.readable())
        except (OSError, ValueError):
            return True
    return False


def _is_seen_whole(value: Any) -> bool:
    """Whether the name and the wrapped function, which have been hashed, are all there is."""
    if isinstance(value, weakref.ref):
        return isinstance(value(), type | None)  # The keys of a cache by type.
    return isinstance(value, _SEEN_WHOLE) or type(value) in _ABC_RECORDS


def _content(value: Any) -> list[Any] | None:
    if isinstance(value, mmap.mmap):
        if value.closed:
            return []
        # A digest, since a view that the hasher held would keep the map from being closed.
        return [value.tell(), hashlib.blake2b(value).digest()]
    if isinstance(value, weakref.ref):
        return [value()]
    if type(value) is getattr(sys.modules.get("msgspec.json"), "Decoder", None):
        return [value.type, value.strict, value.dec_hook, value.float_hook]
    if isinstance(value, struct.Struct):
        return [value.format]
    if isinstance(value, contextvars.ContextVar):
        try:
            return [value.name, value.get()]
        except LookupError:
            return [value.name]
    return None
