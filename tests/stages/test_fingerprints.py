"""Code and settings that hide in a pickle's maker, behind a name, or under a dunder name."""

import dataclasses
import enum
import functools
import operator
import os
import pathlib
import typing

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.cache import fingerprint as fingerprints
from asyncpipe.cache.fingerprint import fingerprint


def with_call(wrap):
    def make(n):
        class Scale:
            __call__ = wrap(lambda _, x: x * n)

        return Scale()

    return make


def with_dunder_data(n):
    class Scale:
        __factors__ = (1, {"by": n})

    scale = Scale()
    return lambda x: x * scale.__factors__[1]["by"]


def with_own_maker(n):
    def maker():
        return n

    class Scale:
        def __reduce__(self):
            return self.maker, ()

        def __call__(self, x):
            return x * self.maker()

    scale = Scale()
    scale.maker = maker
    return scale


class Named:
    def __init__(self, n):
        self.n = n

    def __reduce__(self):
        return "NAMED"

    def __call__(self, x):
        return x * self.n


@pytest.mark.parametrize(
    "make",
    [
        lambda n: operator.methodcaller("split", sep=" ,;"[n]),
        lambda n: operator.methodcaller(("", "split", "rsplit")[n], maxsplit=1),
        with_call(functools.lru_cache),
        with_call(functools.partialmethod),
        with_call(functools.singledispatchmethod),
        lambda n: functools.cache(lambda x: x * n),
        with_dunder_data,
        with_own_maker,
        Named,
    ],
)
def test_a_disk_cache_follows_the_function(tmp_path, make):
    assert fingerprint(make(1)) == fingerprint(make(1))
    data = ["a,b;c d e"]
    outputs = [list(ap.from_iterable(data).map(make(n)).cache(tmp_path)) for n in (1, 2)]
    assert outputs == [list(map(make(n), data)) for n in (1, 2)]
    assert outputs[0] != outputs[1]


def test_a_name_that_leads_nowhere_needs_a_key(tmp_path):
    pipe = ap.range(2).map(np.frompyfunc(lambda x: x + 1, 1, 1))
    with pytest.raises(ap.ArgumentError, match=r"ufunc.*key="):
        list(pipe.cache(tmp_path))
    assert list(pipe.cache(tmp_path, key="v1")) == [1, 2]


def test_what_libraries_name_or_add_to_a_class_needs_no_key():
    element = typing.TypeVar("element")

    class Level(enum.IntEnum):
        LOW = 0

    @dataclasses.dataclass(frozen=True, slots=True)
    class Box(typing.Generic[element]):
        content: element

    class Pair(typing.NamedTuple):
        left: int

    things = [np.add, np.sum, len, ..., element, typing.Optional, Level.LOW, Box(1), Pair(1)]
    assert fingerprint(things) == fingerprint(things)


def test_a_cache_follows_the_environment_variables_that_a_function_names(tmp_path, monkeypatch):
    def read():
        return list(ap.range(1).map(lambda _: os.environ.get("ASYNCPIPE_SPLIT")).cache(tmp_path))

    assert read() == [None]
    for split in "train", "test":
        monkeypatch.setenv("ASYNCPIPE_SPLIT", split)
        assert read() == [split]
    [stored] = tmp_path.iterdir()
    before = stored.stat().st_ino
    monkeypatch.setenv("ASYNCPIPE_OTHER", "1")
    assert read() == ["test"] and stored.stat().st_ino == before


@pytest.mark.parametrize("fn", [lambda x: np.sqrt(x), np.sqrt, np.mean])
def test_an_upgrade_of_a_library_changes_the_fingerprint(monkeypatch, fn):
    monkeypatch.setattr(fingerprints, "_release_of", fingerprints._release_of.__wrapped__)
    before = fingerprint(fn, keyed=True), fingerprint(operator.neg)
    monkeypatch.setattr(np, "__version__", "99")
    assert fingerprint(fn, keyed=True) != before[0] and fingerprint(operator.neg) == before[1]


@pytest.mark.parametrize("spelling", ["constant", "variable", "default"])
def test_a_cache_follows_a_file_that_a_function_names(tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "words.txt"
    functions = {
        "constant": lambda _: pathlib.Path("words.txt").read_text(),
        "variable": lambda _: path.read_text(),
        "default": lambda _, name=str(path): pathlib.Path(name).read_text(),
    }
    for text in "one", "three":
        path.write_text(text)
        assert list(ap.range(1).map(functions[spelling]).cache("cache")) == [text]
