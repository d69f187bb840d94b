"""What tells one job from another, so that a folder never passes for the output of a different one.

A whole fingerprint, as a disk cache takes, would not do: a function that holds a client or counts
its calls differs in every run, and the same command must always be able to go on.
"""

import dis
import sys
import types
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import google_crc32c
import msgspec
import numpy as np

from asyncpipe.cache.fingerprint import fingerprint
from asyncpipe.core.chunk import Chunk, State, Stream, constant
from asyncpipe.core.context import Context
from asyncpipe.core.locations import digest, identity, is_local, scheme
from asyncpipe.core.node import Node
from asyncpipe.core.threads import off_loop
from asyncpipe.core.tree import leaves
from asyncpipe.sources.arrays import FromArrays
from asyncpipe.storage.local import look_at

_SAMPLES = 32
_HASHED_AT_ONCE = 64
_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF")

# Taken once for each source, since the pipeline's functions may change its elements in place.
_samples: weakref.WeakKeyDictionary[Node, str] = weakref.WeakKeyDictionary()


def rank_of(node: Node) -> tuple[int, int]:
    """How many ranks there are, and which this is. A shard of a shard counts as one among all."""
    ranks, rank = 1, 0
    for count, index in node.traits.shards:
        ranks, rank = ranks * count, rank * count + index
    return ranks, rank


def sources_of(node: Node) -> str:
    """A hash of what the pipeline starts from, the same on all ranks."""
    sources = [each for each in node.walk() if not each.inputs]
    named = [{key: value for key, value in s.settings.items() if key != "shard"} for s in sources]
    return digest(named, [(source.kind, source.origin(), _sample(source)) for source in sources])


def _sample(source: Node) -> str:
    """A hash of the data if that is in memory, and of a few elements if it is a memory map."""
    if source not in _samples:
        parts = source.content
        if isinstance(source, FromArrays):
            parts = tuple(column for _, column in leaves(source.content))
        data = [part for part in parts if type(part) in (list, tuple, range, np.ndarray, np.memmap)]
        picked = [[*part[:: len(part) // _SAMPLES + 1], *part[-1:]] for part in data]
        hashes = [_hash_of(element) for some in picked for element in some]
        long = [p for p in data if len(p) >= _SAMPLES and type(p) not in (range, np.memmap)]
        _samples[source] = digest(hashes + list(map(_hash_of_all, long)))
    return _samples[source]


def _hash_of_all(elements: Any) -> str:
    if isinstance(elements, np.ndarray):
        return fingerprint(elements, keyed=True)
    if isinstance(elements[0], str):
        elements = [identity(e) if isinstance(e, str) and "://" in e else e for e in elements]
    encode, total = msgspec.msgpack.Encoder(order="deterministic").encode, 0
    for start in range(0, len(elements), _HASHED_AT_ONCE):
        some = elements[start : start + _HASHED_AT_ONCE]
        try:
            encoded = encode(some)  # Plain data, many times quicker than by a fingerprint.
        except (TypeError, ValueError, OverflowError, RecursionError):
            encoded = fingerprint(some, keyed=True).encode()
        total = google_crc32c.extend(total, encoded)
    return str(total)


def _hash_of(element: Any) -> str:
    """A URL stays the same when it is signed anew."""
    return identity(element) if isinstance(element, str) else fingerprint(element, keyed=True)


async def inputs_of(context: Context, node: Node) -> str:
    """A hash of the files that the pipeline names or lists, with the sizes of local ones."""
    files = [file for each in node.walk() for file in await each.files(context)]
    return await off_loop(lambda: digest([(identity(file), _size(file)) for file in files]))


def _size(file: str) -> int | None:
    return look_at(file).st_size if is_local(file) else None


class Inputs(Node):
    """Gives `inputs_of` a pipeline as its one element, without running that."""

    kind = "write"

    def __init__(self, node: Node) -> None:
        super().__init__()
        self._node = node

    async def run(self, context: Context, state: State) -> Stream:
        with suppress(OSError):  # The input of a finished job may well have been deleted.
            yield Chunk([await inputs_of(context, self._node)], partial(constant, None))


class Functions(NamedTuple):
    """Hashes of the functions that a pipeline was given. Those that they call do not count."""

    python: str  # Code can be compared only within one version.
    code: str  # With the integers that it refers to, such as a rank.
    values: str  # Its text and floats, but for URLs, whose port or signature may differ each time.

    @classmethod
    def of(cls, node: Node) -> "Functions":
        given = [part for each in node.walk() for part in each.content if callable(part)]
        parts = [part for function in given for part in _parts(function)]
        values = [part for part in parts if type(part) in (str, bytes, float)]
        values = [part for part in values if not (type(part) is str and scheme(part))]
        code = [part for part in parts if type(part) in (types.CodeType, tuple, int, bool)]
        return cls(sys.implementation.cache_tag, fingerprint(code, keyed=True), digest(values))


def _parts(function: Any) -> Iterator[Any]:
    """Its code, or else its name in a tuple, and the plain values that it is bound to."""
    bound: list[Any] = []
    if isinstance(function, partial):
        yield from _parts(function.func)
        bound = [*function.args, *function.keywords.values()]
    elif isinstance(function, types.MethodType):
        yield from _parts(function.__func__)
    elif "__wrapped__" in getattr(function, "__dict__", ()):
        yield from _parts(function.__wrapped__)
    elif not isinstance(function, types.FunctionType):
        yield (getattr(function, "__name__", type(function).__qualname__),)
    elif (function.__module__ or "").startswith("asyncpipe."):
        yield (function.__name__,)
    else:
        yield function.__code__
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        bound = [*defaults, *_constants(function)]
    yield from (value for value in bound if type(value) in (str, bytes, float, int, bool))


def _constants(function: types.FunctionType) -> list[Any]:
    """The outer variables that it reads and never assigns, which leaves out its counters."""
    code, scope = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            scope[name] = cell.cell_contents
    steps = list(_instructions(code))
    read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    scope = {name: function.__globals__.get(name) for name in read} | scope
    assigned = {step.argval for step in steps if step.opname in _ASSIGNMENTS}
    return [scope[name] for name in sorted(scope.keys() - assigned)]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)
