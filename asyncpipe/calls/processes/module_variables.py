"""The variables of the user's modules and classes, which go to a worker along with a function.

A worker imports those modules anew, and so would miss a line such as `config.SIZE = args.size`.
"""

import dis
import enum
import importlib
import sys
import types
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property, lru_cache, reduce
from importlib.util import resolve_name
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.calls.processes.maps import mmap_under
from asyncpipe.calls.processes.pickling import Pickler, Untransferable, loads
from asyncpipe.core.user_code import content_of, is_installed, is_users, nested_code

MOST_BYTES = 64 << 20  # Of one value. A larger one is most likely a model that the import loads.
CODE_KINDS = (types.FunctionType, type, types.ModuleType)
_BY_VALUE = ("__main__", "builtins")  # Some built-in types have no name to go by.


class Place(NamedTuple):
    module: str
    classes: tuple[str, ...]  # From the module inwards. There are none for a global.
    name: str


class Variable(NamedTuple):
    pickled: bytes
    places: list[Place]  # Several after `from config import settings`.


def collect(by_name: Iterable[Any], by_value: Iterable[Any], *, share_maps: bool) -> list[Variable]:
    """What these functions, classes and modules may read, directly or through others."""
    search = _Search(share_maps)
    for code in by_value:
        search.visit(code, is_imported=False)
    for code in by_name:
        search.visit(code)
    return search.variables()


def adopt(variables: Iterable[Variable]) -> None:
    """In a worker. A value that is equal already stays, since others may refer to that object."""
    for pickled, places in variables:
        # The function may never need it, as when it is only in a branch that imports a module.
        with suppress(ImportError, AttributeError, Untransferable):
            owners = [
                (reduce(getattr, classes, importlib.import_module(module)), name)
                for module, classes, name in places
            ]
            if any(_differs(vars(owner), name, pickled) for owner, name in owners):
                value = loads(pickled)
                for owner, name in owners:
                    setattr(owner, name, value)


def _differs(namespace: Any, name: str, pickled: bytes) -> bool:
    return name not in namespace or _ValuePickler(True).bytes_of(namespace[name]) != pickled


class _ValuePickler(Pickler):
    is_kept = True

    def __init__(self, share_maps: bool) -> None:
        self._size = 0
        super().__init__(share_maps=share_maps, file=SimpleNamespace(write=self._write))
        self.code: list[Any] = []
        self._globals_of = cache(_library_globals)

    def _write(self, piece: Any) -> None:
        self._size += memoryview(piece).nbytes
        if self._size > MOST_BYTES:
            raise OverflowError
        self.pieces.append(piece)

    def bytes_of(self, value: Any) -> bytes | None:
        try:
            return b"".join(self.pack(value))
        except Untransferable:
            return None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.nbytes > MOST_BYTES and mmap_under(value) is None:
            raise OverflowError  # Now, since pickling it may begin with a copy.
        if issubclass(type(value), CODE_KINDS):
            self.code.append(value)
            # A copy of a module's lambda or class would be cut off from the rest of that module.
            if not isinstance(value, types.ModuleType) and value.__module__ not in _BY_VALUE:
                return NotImplemented
        # So that `from random import choice` stays bound to the generator that `random.seed` seeds.
        elif name := self._globals_of(module := type(value).__module__).get(id(value)):
            return _global, (module, name)
        return super().reducer_override(value)


def _library_globals(module: str) -> dict[int, str]:
    if module not in sys.modules or is_users(module):
        return {}
    return {id(value): name for name, value in list(vars(sys.modules[module]).items())}


def _global(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


class _Usage(NamedTuple):
    names: set[str]
    globals_written: set[str]
    attributes_written: set[str]
    imports: set[str]  # As they are spelled, with any leading dots.


@lru_cache(maxsize=1024)
def _usage(code: types.CodeType) -> _Usage:
    steps = [step for each in nested_code(code) for step in dis.get_instructions(each)]
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    return _Usage(
        {name for each in nested_code(code) for name in each.co_names},
        {step.argval for step in steps if step.opname == "STORE_GLOBAL"},
        {step.argval for step in steps if step.opname == "STORE_ATTR"},
        {
            "." * level.argval + step.argval
            for level, step in zip(steps, steps[2:], strict=False)
            if step.opname == "IMPORT_NAME"
        },
    )


class _Search:
    """Any name in the code counts for every module and class that it reaches."""

    def __init__(self, share_maps: bool) -> None:
        self._share_maps = share_maps
        self._seen: dict[int, Any] = {}  # It holds each, so that no id is reused.
        self._owners: dict[tuple[str, tuple[str, ...]], Any] = {}
        self._names: set[str] = set()
        # What the code itself assigns, such as a lazy model and its flag, is each worker's own.
        self._globals_written: set[tuple[str, str]] = set()
        self._attributes_written: set[str] = set()

    def visit(self, value: Any, *, is_imported: bool = True) -> None:
        """Unless it `is_imported`, a function or class takes its own variables along."""
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        kind = type(value)
        if kind is types.FunctionType:
            self._visit_function(value, is_imported)
        elif issubclass(kind, type):
            self._visit_class(value, is_imported)
        elif issubclass(kind, types.ModuleType):
            if _is_importable(name := vars(value).get("__name__", "")):
                self._owners[name, ()] = value
        elif kind is property:
            self.visit(value.fget, is_imported=is_imported)
        elif kind is cached_property:
            self.visit(value.func, is_imported=is_imported)
        with suppress(AttributeError):  # Not getattr, which would set off a lazy object.
            self.visit(object.__getattribute__(value, "__wrapped__"), is_imported=is_imported)

    def _visit_function(self, fn: types.FunctionType, is_imported: bool) -> None:
        module = fn.__globals__.get("__name__", "")
        if is_installed(fn.__code__.co_filename) or not is_users(module):
            return
        usage = _usage(fn.__code__)
        self._names |= usage.names
        if fn.__name__ != "__init__":  # That has run in the parent.
            self._globals_written |= {(module, name) for name in usage.globals_written}
            self._attributes_written |= usage.attributes_written
        if is_imported:
            self.visit(sys.modules.get(module))
            for cell in fn.__closure__ or ():
                self.visit(content_of(cell))
        for name in usage.imports:
            with suppress(ImportError):
                self.visit(sys.modules.get(resolve_name(name, fn.__globals__.get("__package__"))))

    def _visit_class(self, kind: type, is_imported: bool) -> None:
        if not is_users(str(kind.__module__)):
            return
        if is_imported and _is_importable(kind.__module__) and not issubclass(kind, enum.Enum):
            self._owners[kind.__module__, tuple(kind.__qualname__.split("."))] = kind
        for member in list(vars(kind).values()):
            if hasattr(type(member), "__get__"):
                self.visit(member, is_imported=is_imported)
        for base in kind.__bases__:
            self.visit(base)

    def variables(self) -> list[Variable]:
        found: dict[Place, Any] = {}
        pickles: dict[int, bytes | None] = {}
        while new := {p: value for p, value in self._named().items() if p not in found}:
            found |= new
            for value in new.values():
                if id(value) not in pickles:
                    pickles[id(value)] = self._pickled(value)
        variables: dict[int, Variable] = {}
        for place in sorted(found):
            key = id(found[place])
            if (pickled := pickles[key]) is not None and not self._is_written(place):
                variables.setdefault(key, Variable(pickled, [])).places.append(place)
        return list(variables.values())

    def _named(self) -> dict[Place, Any]:
        return {
            Place(module, classes, name): value
            for (module, classes), owner in self._owners.items()
            for name, value in list(vars(owner).items())
            if name in self._names and not name.startswith("__")
            if not (classes and hasattr(type(value), "__get__"))
        }

    def _pickled(self, value: Any) -> bytes | None:
        self.visit(value)
        if issubclass(type(value), types.ModuleType):
            return None
        pickler = _ValuePickler(self._share_maps)
        pickled = pickler.bytes_of(value)
        for code in pickler.code:
            self.visit(code)
        return pickled

    def _is_written(self, place: Place) -> bool:
        if place.classes:
            return place.name in self._attributes_written
        return (place.module, place.name) in self._globals_written


def _is_importable(module: str) -> bool:
    """Whether it is the user's, and a worker can have it under that name."""
    return module != "__main__" and module in sys.modules and is_users(module)
