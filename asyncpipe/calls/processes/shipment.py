"""A function on its way to the workers, and the random generators that must not be copied as is."""

import hashlib
import os
import random
import sys
import threading
import weakref
from collections.abc import Iterable, Set
from typing import Any

import numpy as np

from asyncpipe.calls.processes import module_variables
from asyncpipe.calls.processes.failures import explain
from asyncpipe.calls.processes.mapped_files import Unreachable
from asyncpipe.calls.processes.pickling import Pickler, Untransferable, loads
from asyncpipe.core.randomness import Seed
from asyncpipe.tuning.controller import Tuning

_ADVICE = "Open files, connections and locks inside the function, on its first call"
_VARIABLES = object()  # Stands for them in what is pickled.
_names: weakref.WeakKeyDictionary[Tuning, str] = weakref.WeakKeyDictionary()


class Shipper:
    """Pickles a run's function once, on the first thread that needs it.

    A worker keeps the function it has while the key is the same. That takes the same bytes and the
    same stage: an equal function of another must not inherit what this one has remembered.
    """

    def __init__(
        self,
        owner: Tuning,
        what: str = "the function",
        counters: Set[Seed] = frozenset(),
        *,
        is_foreign: bool = False,
    ) -> None:
        """`counters` go without their counts of epochs, so that those do not change the key.

        The modules of a foreign worker are left as they are, since it serves others too.
        """
        self._what, self._counters, self._is_foreign = what, counters, is_foreign
        self.owner = weakref.ref(owner)
        # Random, since a cluster's workers serve other programs too.
        self._name = _names.setdefault(owner, os.urandom(8).hex())
        self.run = object()  # Stands for this run without keeping its function alive.
        self.share_maps = True  # Until a worker has failed to open a memory map's file.
        self._lock = threading.Lock()
        self._latest: tuple[Any, str, bytes] | None = None

    def pack(self, fn: Any) -> tuple[str, bytes]:
        """The key and the pickle."""
        with self._lock:
            if self._latest is None or self._latest[0] is not fn:
                pickler = _FunctionPickler(self.share_maps, self._counters)
                try:
                    # These are known once the function is pickled, before they themselves are.
                    variables = [] if self._is_foreign else _VARIABLES
                    data = b"".join(pickler.pack((fn, pickler.generators, variables)))
                except Untransferable as fault:
                    raise explain(fault, self._what, _ADVICE) from fault.__cause__
                self._latest = fn, self._name + hashlib.sha256(data).hexdigest(), data
            return self._latest[1:]

    def copy_maps(self) -> None:
        with self._lock:
            if self.share_maps:
                self.share_maps, self._latest = False, None


class _FunctionPickler(Pickler):
    is_kept = True

    def __init__(self, share_maps: bool, counters: Set[Seed]) -> None:
        super().__init__(share_maps=share_maps)
        self._counters = counters
        self._share_maps = share_maps
        self.generators: list[Any] = []
        self._by_name: list[Any] = []
        self._by_value: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Seed and value in self._counters:
            return _uncounted, (None if value.drawn else value.value,)
        if _is_generator(type(value)):
            self.generators.append(value)
        if value is _VARIABLES:
            code = self._by_name, self._by_value
            return list, (module_variables.collect(*code, share_maps=self._share_maps),)
        reduced = super().reducer_override(value)
        if issubclass(type(value), module_variables.CODE_KINDS):
            (self._by_name if reduced is NotImplemented else self._by_value).append(value)
        return reduced


def _uncounted(seed: int | None) -> Seed:
    return Seed(seed, counts=False)


def unpack(data: bytes) -> Any:
    try:
        fn, generators, variables = loads(data)
    except Untransferable as fault:
        advice = "The worker must be able to import the modules that it uses; see to that"
        if isinstance(fault.__cause__, Unreachable):
            advice = "Leave the file in place while the pipeline runs"
        raise explain(fault, "the function", advice) from fault.__cause__
    module_variables.adopt(variables)
    reseed(generators)
    return fn


def _is_generator(kind: type) -> bool:
    # NumPy's Generator and RandomState both keep their state in a BitGenerator.
    of_torch = getattr(sys.modules.get("torch"), "Generator", ())
    return issubclass(kind, (random.Random, np.random.BitGenerator, of_torch))


def reseed(objects: Iterable[Any]) -> None:
    """Give each generator among `objects` a stream that no other worker's copy of it has."""
    objects = list(objects)
    kinds = set(filter(_is_generator, set(map(type, objects))))
    for generator in (value for value in objects if type(value) in kinds):
        if isinstance(generator, np.random.BitGenerator):
            generator.state = type(generator)().state
        elif isinstance(generator, random.Random):
            generator.seed(os.urandom(16))
        else:
            generator.seed()
