"""A hash of everything that decides a pipeline's output, the same in every process.

Pickle will not do: its bytes depend on line numbers, set order and which strings are shared.
"""

import copyreg
import enum
import hashlib
import io
import os
import stat
import sys
import types
from collections import ChainMap
from collections.abc import Iterator, MappingView, MutableMapping
from contextlib import suppress
from functools import cache, reduce
from itertools import chain
from pathlib import PurePath
from typing import Any

import numpy as np

from asyncpipe.cache import opaque
from asyncpipe.cache.opaque import Opaque
from asyncpipe.core.locations import identity, is_web
from asyncpipe.core.node import Node, Plan, describe
from asyncpipe.core.user_code import content_of, is_installed, is_users, nested_code
from asyncpipe.cuda.leaves import is_tensor
from asyncpipe.storage.config import File, Storage
from asyncpipe.storage.paths import version_of

_PLAIN = frozenset({int, float, complex, bool, str, bytes, type(None)})
_DEEPEST = 100_000
_ADDRESS = "_stop_words_id"  # scikit-learn's vectorizers keep an id() under this name.
_BOOKKEEPING = frozenset({"__dict__", "__weakref__", "__signature__"})
_C_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_BOUND = (types.MethodType, types.BuiltinMethodType)
_READS_ENVIRONMENT = frozenset({"environ", "getenv"})
_END: Any = object()


class Scheme:
    """How the library's own objects are hashed. An earlier format version overrides this."""

    as_text = _PLAIN - {bytes}  # Bytes may be a whole table, whose text is four times its size.
    counts_environment = True  # The variables that the user's code reads by name.
    counts_files = True  # The versions of local ones that it names.
    counts_libraries = True  # The versions of those that it refers to.

    def parts_of(self, node: Node) -> list[Any]:
        return [
            describe(node.kind, node.settings),
            bool(node.traits.lossy),
            node.content,
            node.inputs,
        ]

    def module_of(self, kind: type) -> str:
        return kind.__module__

    def keywords_of(self, fn: types.FunctionType) -> dict[str, Any] | None:
        return fn.__kwdefaults__

    def parts_of_array(self, array: Any) -> list[Any] | None:
        """What to hash in place of an array's content, if anything."""
        return None

    def meet_opaque(self, value: Any) -> None:
        """Called with each object that does not pickle. It may raise."""


def fingerprint(
    *values: Any, keyed: bool = False, scheme: Scheme | None = None, urls: list[str] | None = None
) -> str:
    """Raises `ArgumentError` at what it cannot see into, unless the user's key stands for that.

    The URLs that it comes across are added to `urls`.
    """
    found = _Found(urls)
    scheme = scheme or Scheme()
    hasher = _Hasher({}, found, opaque.Policy(keyed), scheme)
    hasher.add(values)
    while more := found.newly_named():
        hasher.add(more)
    if scheme.counts_libraries:
        hasher.add(list(filter(None, map(_release_of, sorted(found.packages)))))
    return hasher.hash.hexdigest()


class _Found:
    """The attributes of the user's modules, and the data under a class's dunder names, count only
    if the user's code names them. Most of the latter are records that Python or a library keeps.
    """

    def __init__(self, urls: list[str] | None) -> None:
        self.urls = urls
        self.names: set[str] = set()
        self.packages: set[str] = set()
        self.modules: dict[str, types.ModuleType] = {}
        self.dunders: dict[tuple[str, str], list[Any]] = {}  # By class and name.
        self._done: set[tuple[str, str]] = set()

    def newly_named(self) -> list[Any]:
        modules = self.modules
        named = {(key, name) for key in modules for name in self.names & set(vars(modules[key]))}
        attributes = [vars(modules[key])[name] for key, name in sorted(named - self._done)]
        self._done |= named
        dunders = sorted(key for key in self.dunders if key[1] in self.names)
        return attributes + [self.dunders.pop(key) for key in dunders]

    def note_module(self, name: Any) -> None:
        self.packages.add(str(name).partition(".")[0])

    def note_urls(self, value: Any) -> None:
        if self.urls is not None:
            values = value if isinstance(value, list | tuple) else [value]
            self.urls += [each for each in values if isinstance(each, str) and is_web(each)]


class _Hasher:
    def __init__(
        self,
        seen: MutableMapping[int, tuple[int, Any]],
        found: _Found,
        policy: opaque.Policy,
        scheme: Scheme,
    ) -> None:
        self._policy, self._scheme = policy, scheme
        self.hash = hashlib.blake2b(digest_size=16)
        self._seen = seen  # Holds each value, so that no id is reused.
        self._count = 0
        self._found = found

    def add(self, root: Any) -> None:
        stack: list[Iterator[Any]] = [iter([root])]
        holders, as_text = self._policy.holders, self._scheme.as_text
        holders.append(None)
        while stack:
            value = next(stack[-1], _END)
            kind = type(value)
            if value is _END:
                stack.pop()
                holders.pop()
                self.hash.update(b")")
            elif kind in as_text or (
                kind in (list, tuple) and as_text.issuperset(map(type, value))
            ):
                self.hash.update((text := ascii(value)).encode() + b";")
                if "://" in text:
                    self._found.note_urls(value)
            elif kind is bytes:
                self.hash.update(b"bytes %d;" % len(value))
                self.hash.update(value)
            elif kind is Opaque:
                self._scheme.meet_opaque(value.value)
                if (visible := self._policy.look_into(value.value)) is not None:
                    stack[-1] = chain([visible], stack[-1])
            elif (seen := self._seen.get(id(value))) is not None:
                self.hash.update(b"again %d;" % seen[0])
                self._policy.meet_again(value)
            elif kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
                if (instead := self._scheme.parts_of_array(value)) is None:
                    self._add_array(value)
                else:
                    stack[-1] = chain([instead], stack[-1])
            elif len(stack) > _DEEPEST:  # What cannot be seen whole must never match.
                self.hash.update(os.urandom(16))
                del holders[-len(stack) :]
                return
            else:
                if kind is not tuple:
                    self._seen[id(value)] = (self._count, value)
                    self._count += 1
                self.hash.update(f"{kind.__qualname__}(".encode())
                stack.append(self._parts(value))
                holders.append(value)

    def _add_array(self, array: Any) -> None:
        self.hash.update(ascii((str(array.dtype), array.shape)).encode())
        self.hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _member(self, value: Any) -> str:
        """Each member of a set is hashed apart, since they come in any order."""
        if type(value) in _PLAIN:
            self._found.note_urls(value)
            return repr(value)
        hasher = _Hasher(ChainMap({}, self._seen), self._found, self._policy, self._scheme)
        hasher._count = self._count
        hasher.add(value)
        return hasher.hash.hexdigest()

    def _parts(self, value: Any) -> Iterator[Any]:
        if type(value) in (list, tuple) or isinstance(value, MappingView):
            yield from value
        elif type(value) in (dict, types.MappingProxyType):
            if _ADDRESS in value:
                value = {**value, _ADDRESS: None}
            yield from (list(value), list(value.values()))
        elif isinstance(value, set | frozenset):
            yield sorted(map(self._member, value))
        elif isinstance(value, Plan):
            yield value._node
        elif isinstance(value, Node):
            yield self._scheme.parts_of(value)
        elif isinstance(value, type):
            self._found.note_module(value.__module__)
            yield [self._scheme.module_of(value), value.__qualname__]
            yield from self._class_members(value)
        elif isinstance(value, File):
            self._found.note_urls(value)
            yield identity(value)
        elif isinstance(value, types.ModuleType):
            self._found.note_module(value.__name__)
            yield value.__name__
            if is_users(value.__name__):
                self._found.modules[value.__name__] = value
        elif isinstance(value, types.CodeType):
            yield [value.co_code, value.co_exceptiontable, value.co_consts, value.co_names]
            yield value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
        elif isinstance(value, types.FunctionType):
            yield from self._function_parts(value)
        elif isinstance(value, types.GeneratorType):
            yield from self._generator_parts(value.gi_code, value.gi_frame)
        elif isinstance(value, types.AsyncGeneratorType):
            yield from self._generator_parts(value.ag_code, value.ag_frame)
        elif not isinstance(value, Storage):  # How a file is reached does not change what it holds.
            if isinstance(value, types.BuiltinFunctionType):
                self._found.note_module(value.__module__)
            yield from _object_parts(value)

    def _class_members(self, kind: type) -> Iterator[Any]:
        for base in kind.__mro__:
            for name, member in list(vars(base).items()) if is_users(str(base.__module__)) else ():
                if not name.startswith("__") or is_special_method(base, name, member):
                    yield [name, member]
                elif name not in _BOOKKEEPING:
                    self._found.dunders.setdefault((base.__qualname__, name), []).append(member)

    def _function_parts(self, fn: types.FunctionType) -> Iterator[Any]:
        is_ours = (fn.__module__ or "").partition(".")[0] == "asyncpipe"
        self._found.note_module(fn.__module__)
        yield fn.__qualname__ if is_ours else fn.__code__
        yield [fn.__defaults__, self._scheme.keywords_of(fn) if is_ours else fn.__kwdefaults__]
        cells = list(map(content_of, fn.__closure__ or ()))
        yield from cells
        if not (is_ours or is_installed(fn.__code__.co_filename)):
            bound = [*cells, *(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
            yield [vars(fn), self._globals(fn.__code__, fn.__globals__, bound)]

    def _generator_parts(self, code: types.CodeType, frame: Any) -> Iterator[Any]:
        yield code
        if frame is not None:
            yield [frame.f_lasti, dict(frame.f_locals)]
            if not is_installed(code.co_filename):
                yield self._globals(code, frame.f_globals, [*frame.f_locals.values()])

    def _globals(self, code: types.CodeType, scope: dict[str, Any], bound: list[Any]) -> list[Any]:
        """The constants and helpers of the user's own module, and what these or `bound` name."""
        names = _names(code)
        self._found.names |= names
        values = [scope[name] for name in sorted(names & scope.keys())]
        bound = values + bound
        if self._scheme.counts_environment:
            values += environment_of(code, bound).items()
        if self._scheme.counts_files:
            values += _versions_of_files([*_constants(code), *bound])
        return values


def _versions_of_files(values: list[Any]) -> list[str]:
    """Of those that are paths of regular files, such as a vocabulary that a function loads."""
    versions = []
    for value in values:
        with suppress(OSError, ValueError):
            if isinstance(value, str | PurePath) and stat.S_ISREG(
                (status := os.stat(value)).st_mode
            ):
                versions.append(version_of(status))
    return versions


def environment_of(code: types.CodeType, values: list[Any]) -> dict[str, str]:
    """The variables that are set, and that the code may read by a name in it or in `values`."""
    if _READS_ENVIRONMENT.isdisjoint(_names(code)):
        return {}
    texts = {value for value in [*_constants(code), *values] if type(value) is str}
    return {name: os.environ[name] for name in sorted(texts & set(os.environ))}


def _constants(code: types.CodeType) -> list[Any]:
    return [constant for each in nested_code(code) for constant in each.co_consts]


def _names(code: types.CodeType) -> set[str]:
    return {name for each in nested_code(code) for name in each.co_names}


@cache
def _release_of(package: str) -> str:
    """The name and version of an installed library other than this one, or else nothing."""
    if package == "asyncpipe" or package in sys.stdlib_module_names or is_users(package):
        return ""
    version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
    if not isinstance(version, str):
        from importlib import metadata  # Loaded late, since it is slow to import.

        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            return ""
    return f"{package} {version}"


def is_special_method(kind: type, name: str, member: Any) -> bool:
    # An enum is given some methods of `int` or `str`, which say no more than its bases do.
    is_borrowed = issubclass(kind, enum.Enum) and isinstance(member, _C_METHODS)
    if name in _BOOKKEEPING or is_borrowed:
        return False
    return callable(member) or hasattr(type(member), "__get__")


def _object_parts(value: Any) -> Iterator[Any]:
    if isinstance(value, types.MethodType):
        yield [value.__func__, value.__self__]
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, memoryview):
        yield np.asarray(value)
    elif is_tensor(value):  # Its pickle holds a memory address.
        torch = sys.modules["torch"]
        flat = value.detach().cpu().to_dense().flatten()
        yield [str(value.dtype), tuple(value.shape)]
        yield flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    elif isinstance(value, io.IOBase) and isinstance(path := getattr(value, "name", None), str):
        yield path
        yield from _file_parts(value, path)
    else:
        yield from _pickled_parts(value)


def _file_parts(file: Any, path: str) -> Iterator[Any]:
    try:
        if not file.writable():
            status = os.stat(path)
            yield [status.st_size, status.st_mtime_ns]
            # A pipe has no content to go by, and a name may have been given to another file.
            if stat.S_ISREG(status.st_mode) and os.path.samestat(status, os.fstat(file.fileno())):
                yield from _position(file)
                return
    except (OSError, ValueError):
        pass
    yield Opaque(file)


def _position(file: Any) -> Iterator[int]:
    try:
        position = file.tell()
    except OSError:  # A text file does not tell in the midst of a for loop.
        position = file.buffer.tell()
    if position:
        yield position


def _pickled_parts(value: Any) -> Iterator[Any]:
    yield type(value)
    if hasattr(type(value), "__wrapped__") or "__wrapped__" in getattr(value, "__dict__", ()):
        yield value.__wrapped__
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        yield getattr(value, "__name__", None)
        yield Opaque(value)
        return
    if isinstance(reduced, str):
        yield [getattr(value, "__module__", None), reduced]
        if is_users(str(type(value).__module__)) and hasattr(value, "__dict__"):
            yield vars(value)
        elif not _is_in_a_library(value, reduced):
            yield Opaque(value)
        return
    maker, *parts = reduced
    yield [list(part) if isinstance(part, Iterator) else part for part in parts]
    # A maker can hold state too, as the partial of a `methodcaller` with keywords does.
    if maker is not type(value) and not _is_in_a_library(maker, getattr(maker, "__qualname__", "")):
        yield maker


def _modules_from(home: Any) -> Iterator[str]:
    """First where an object says that it lives. Some do not say, such as ufuncs."""
    yield str(home)
    yield from list(sys.modules)


def _is_in_a_library(value: Any, name: str) -> bool:
    """Whether `name` leads to `value` in an installed module, so that the name is all it takes."""
    owner = getattr(value, "__self__", None) if isinstance(value, _BOUND) else None
    if isinstance(value, types.BuiltinFunctionType) and isinstance(owner, types.ModuleType | None):
        return True
    first, *rest = name.split(".")
    home = getattr(value if owner is None else owner, "__module__", None)
    for key in _modules_from(home):
        scope = getattr(sys.modules.get(key), "__dict__", {})
        if first in scope and not is_users(key):
            found = reduce(lambda holder, part: getattr(holder, part, None), rest, scope[first])
            # A class gives a new bound method each time.
            if found is value or (isinstance(found, _BOUND) and found == value):
                return True
    return False
