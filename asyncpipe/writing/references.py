"""A hash for each function that a pipeline was given, and for all that those refer to.

One fingerprint of the whole, as a disk cache takes, would not do. A function may hold a client,
which differs in every process, or count its calls, and the same command must still pass.
"""

import dis
import re
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from asyncpipe.cache.fingerprint import environment_of, is_special_method
from asyncpipe.calls.attempts import RateLimit
from asyncpipe.core.locations import digest
from asyncpipe.core.user_code import content_of, is_installed, is_users, nested_code
from asyncpipe.writing.hashes import hash_of

Named = tuple[str, Any]

_MOST_NAMES = 2000  # They are stored with each part. Beyond these, objects are hashed whole.
_MOST_ITEMS = 64  # Of a container that cannot be hashed whole.
_SHARED_BY_CHANCE = (str, bytes, int, float, tuple, frozenset, type(None))
_PORT = re.compile(r"^(\w+://[^/:]+):\d+")  # A server that the program starts may get any.


def hashes_of(given: Iterable[Named]) -> dict[str, str]:
    """By names that an error can show. One that comes again gets a `#` for each time."""
    hashes = {"the version of Python": sys.implementation.cache_tag}  # Code depends on it.
    seen: dict[int, Named] = {}  # It holds each value, so that no id is reused.
    waiting = deque(given)
    while waiting:
        name, value = waiting.popleft()
        label = name
        while label in hashes:
            label += "#"
        if id(value) in seen:
            hashes[label] = digest("the same as", seen[id(value)][0])
            continue
        own, parts = _hash_and_parts(name, value, may_split=len(hashes) < _MOST_NAMES)
        hashes[label] = digest(own, [part_name for part_name, _ in parts])
        waiting += parts
        if not isinstance(value, _SHARED_BY_CHANCE):
            seen[id(value)] = label, value
    return hashes


def _hash_and_parts(name: str, value: Any, *, may_split: bool) -> tuple[str, list[Named]]:
    if isinstance(value, RateLimit):  # It decides only when work is done.
        return "", []
    if type(value) is str:
        value = _PORT.sub(r"\1", value)
    kind = type(value).__qualname__
    try:
        if may_split and (parts := _parts(name, value)) is not None:
            is_code = type(value) is types.FunctionType and _is_users_function(value)
            return hash_of(value.__code__) if is_code else kind, parts
        return hash_of(value, strict=True), []
    except Exception:  # It holds a connection or the like, and what can be seen of that varies.
        return kind, _items(name, value) if may_split else []


def _parts(name: str, value: Any) -> list[Named] | None:
    """What the user's own functions, classes and objects consist of. None for anything else."""
    kind = type(value)
    if kind is types.FunctionType and _is_users_function(value):
        return list(_variables(value))
    if kind is partial:
        arguments = [(f"an argument of {name}", each) for each in value.args]
        return [(name, value.func), *arguments, *value.keywords.items()]
    if kind is types.MethodType:
        return [(name, value.__func__), ("self", value.__self__)]
    if kind is property:
        return [(name, value.fget)]
    if isinstance(value, getattr(sys.modules.get("tqdm"), "tqdm", ())):
        return [(name, vars(value).get("iterable"))]  # The rest of a bar is times and counts.
    if isinstance(value, type):
        return list(_members(value)) if is_users(value.__module__) else None
    is_adapter = kind.__module__.startswith("asyncpipe.") and callable(value)
    has_only_attributes = _is_made_by_object(kind) and hasattr(value, "__dict__")
    if has_only_attributes and (is_adapter or is_users(kind.__module__)):
        # Called on `object`, it gives the slots too, whatever the class leaves out of a pickle.
        state: Any = object.__getstate__(value)
        attributes = (state[0] or {}) | state[1] if type(state) is tuple else state or {}
        own = [(f"{kind.__name__}.{key}", each) for key, each in attributes.items()]
        return [(kind.__name__, kind), *own]
    if kind in (staticmethod, classmethod) or "__wrapped__" in getattr(value, "__dict__", ()):
        return [(name, value.__wrapped__)]  # A library's decorator.
    return None


def _is_made_by_object(kind: Any) -> bool:
    """A subclass of `dict`, `tuple` or the like has content beside its attributes."""
    return kind.__new__ is object.__new__


def _is_users_function(function: types.FunctionType) -> bool:
    is_ours = (function.__module__ or "").partition(".")[0] == "asyncpipe"
    return not (is_ours or is_installed(function.__code__.co_filename))


def _variables(function: types.FunctionType) -> Iterator[Named]:
    code, scope = function.__code__, function.__globals__
    defaults = function.__defaults__ or ()
    yield from zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    steps = [step for each in nested_code(code) for step in dis.get_instructions(each)]
    read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    variables = {name: scope[name] for name in sorted(read & scope.keys())}
    variables |= zip(code.co_freevars, map(content_of, function.__closure__ or ()), strict=True)
    attributes = sorted({name for each in nested_code(code) for name in each.co_names})
    for name, value in variables.items():
        yield from _through_modules(name, value, attributes, set())
    for name, text in environment_of(code, list(variables.values())).items():
        yield f"the environment variable {name}", text


def _through_modules(name: str, value: Any, used: list[str], passed: set[str]) -> Iterator[Named]:
    """Of a module of the user's, only the attributes that the code names count."""
    if not (isinstance(value, types.ModuleType) and is_users(value.__name__)):
        yield name, value
    elif value.__name__ not in passed:
        passed.add(value.__name__)
        for key in filter(vars(value).__contains__, used):
            yield from _through_modules(f"{name}.{key}", vars(value)[key], used, passed)


def _members(kind: type) -> Iterator[Named]:
    for base in kind.__mro__:
        for name, member in list(vars(base).items()) if is_users(base.__module__) else ():
            if not name.startswith("__") or is_special_method(base, name, member):
                yield f"{base.__name__}.{name}", member


def _items(name: str, value: Any) -> list[Named]:
    """Keys may be secret, so they are hashed and not named."""
    if isinstance(value, dict):
        value = [part for pair in islice(value.copy().items(), _MOST_ITEMS) for part in pair]
    is_listed = isinstance(value, list | tuple)
    return [(f"an item of {name}", each) for each in value[: 2 * _MOST_ITEMS]] if is_listed else []
