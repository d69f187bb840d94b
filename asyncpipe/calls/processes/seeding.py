"""`map(seed=)`: in a worker process, each element starts the random generators anew."""

import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import numpy as np

from asyncpipe.core.randomness import derive
from asyncpipe.core.user_code import content_of, nested_code

_SEED_LIBRARY: dict[str, Callable[[Any, int], object]] = {
    "random": lambda module, seed: module.seed(seed),
    "numpy.random": lambda module, seed: module.seed(seed % (1 << 32)),
    "torch": lambda module, seed: module.default_generator.manual_seed(seed),
    "cv2": lambda module, seed: module.setRNGSeed(seed % (1 << 31)),
}
_INSTALLED = (sys.prefix + "/", sys.base_prefix + "/")
_SCALARS = frozenset({int, float, bool, str, bytes, type(None), np.ndarray})


class Seeded:
    """Calls `fn` with `(element, key, position)`.

    Some transforms, such as those of albumentations, have generators of their own. So those that
    the function holds are seeded too, each differently.
    """

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self._fn = fn
        self._held: list[Any] | None = None

    def __call__(self, argument: tuple[Any, int, int]) -> Any:
        element, key, position = argument
        if self._held is None:
            self._held = _generators_in(self._fn)
        seed = partial(derive, key, position)
        for number, generator in enumerate(self._held):
            _seed_generator(generator, seed(number))
        for name, seed_library in _SEED_LIBRARY.items():
            if (module := sys.modules.get(name)) is not None:
                seed_library(module, seed(name))
        sys.meta_path.insert(0, finder := _SeedsOnImport(seed))
        try:
            return self._fn(element)
        finally:
            sys.meta_path.remove(finder)


class _SeedsOnImport:
    """A function that imports a library itself must find it seeded in its first call too."""

    def __init__(self, seed: Callable[[str], int]) -> None:
        self._seed = seed

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _SEED_LIBRARY or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_seed(module: types.ModuleType) -> None:
            del loader.exec_module
            execute(module)
            _SEED_LIBRARY[name](sys.modules[name], self._seed(name))

        loader.exec_module = execute_and_seed
        return spec


def _seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(seed % (1 << 32))
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


def _generators_in(fn: Any) -> list[Any]:
    """In an order that is the same in every worker, and in every run."""
    of_torch = getattr(sys.modules.get("torch"), "Generator", ())
    kinds = (random.Random, np.random.RandomState, np.random.BitGenerator, of_torch)
    found, seen, unseen = [], {}, deque([fn])
    while unseen:
        value = unseen.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value  # Held, so that no other object gets its id.
        if issubclass(type(value), kinds):
            found.append(value)
        else:
            unseen += [part for part in _parts_of(value) if type(part) not in _SCALARS]
    return found


def _parts_of(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is dict:
        return list(value.values())
    if kind in (list, tuple):
        return list(value)
    if issubclass(kind, np.random.Generator):
        return [value.bit_generator]
    if kind is types.FunctionType:
        return _parts_of_function(value)
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [value.__self__, getattr(value, "__func__", None)]
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__] if _is_users_class(value) else []
    if issubclass(kind, types.ModuleType):
        return []
    return _parts_of_object(value)


def _parts_of_object(value: Any) -> list[Any]:
    kind = type(value)
    parts: list[Any] = [kind]
    if issubclass(kind, dict):
        parts += dict.values(value)
    elif issubclass(kind, list | tuple | deque):
        parts += value
    with suppress(AttributeError):  # Not getattr, which would set off a lazy object.
        parts += object.__getattribute__(value, "__dict__").values()
    for base in kind.__mro__:
        for slot in vars(base).values():
            if type(slot) is types.MemberDescriptorType:
                with suppress(AttributeError):
                    parts.append(slot.__get__(value))
    return parts


def _parts_of_function(fn: types.FunctionType) -> list[Any]:
    """A library's globals are left alone: one of them makes the names of temporary files."""
    parts: list[Any] = [fn.__defaults__, fn.__kwdefaults__]
    parts += map(content_of, fn.__closure__ or ())
    if _is_users(fn.__module__, fn.__code__.co_filename):
        names = [name for code in nested_code(fn.__code__) for name in code.co_names]
        parts += map(fn.__globals__.get, names)
        for module in [part for part in parts if type(part) is types.ModuleType]:
            if _is_users(module.__name__, vars(module).get("__file__") or _INSTALLED[0]):
                parts += map(vars(module).get, names)
    return parts


def _is_users_class(kind: type) -> bool:
    module = str(kind.__module__)
    return _is_users(module, getattr(sys.modules.get(module), "__file__", None) or "")


def _is_users(module: str | None, path: str) -> bool:
    package = (module or "").partition(".")[0]
    is_library = package == "asyncpipe" or package in sys.stdlib_module_names
    return not (is_library or path.startswith(_INSTALLED))
