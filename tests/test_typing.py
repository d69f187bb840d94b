"""Element types flow through a chain, and each public name explains itself."""

import inspect
import subprocess
import sys

import pytest

import asyncpipe as ap
from asyncpipe import image

TYPED = """
from collections.abc import AsyncIterator, Iterator
from typing import Any, TypeGuard, assert_type
from typing_extensions import TypeIs
import asyncpipe as ap
from asyncpipe import Pipeline

def is_text(x: str | None) -> TypeGuard[str]: return True
def is_str(x: object) -> TypeIs[str]: return True
def letters(text: str) -> Iterator[bytes]: yield b""
async def pages(text: str) -> AsyncIterator[float]: yield 1.0
async def found(text: str) -> list[float]: return []
def pair(number: int, text: str) -> list[bytes]: return []
def counts(texts: list[str]) -> list[int]: return []
async def embed(texts: list[str]) -> list[float]: return []
def joined(texts: list[str]) -> bytes: return b""
async def sent(texts: list[str]) -> float: return 1.0
def lane(text: str) -> Pipeline[int]: return ap.range(3)
async def measure(text: str) -> float: return 1.0
def words(n: int) -> list[str]: return []
async def source() -> AsyncIterator[bytes]: yield b""

hexes = ap.range(3).shuffle().map(lambda n: hex(n)).filter(bool).prefetch()
assert_type(hexes, ap.Pipeline[str])
assert_type(hexes.map(measure, concurrency=2).enumerate(), ap.Pipeline[tuple[int, float]])
assert_type(ap.range(3).interleave(words).window(2), ap.Pipeline[list[str]])
assert_type(ap.zip(hexes, ap.from_iterable(source)), ap.Pipeline[tuple[str, bytes]])
assert_type(next(hexes.iterate()), str)
assert_type(hexes.serve(), ap.Service[str])
assert_type(ap.list_files("*"), Pipeline[ap.File])

def check(texts: Pipeline[str], maybe: Pipeline[str | None]) -> None:
    assert_type(texts.filter(lambda x: x.isupper(), concurrency=2), Pipeline[str])
    assert_type(maybe.filter(bool), Pipeline[str | None])
    assert_type(maybe.filter(is_text), Pipeline[str])
    assert_type(maybe.filter(is_str, executor="thread"), Pipeline[str])
    assert_type(texts.filter(counts, batch_size=8), Pipeline[str])
    assert_type(texts.enumerate().filter(pair, unpack=True), Pipeline[tuple[int, str]])
    assert_type(texts.enumerate().filter(is_text, input_col=1), Pipeline[tuple[int, str]])

    assert_type(texts.flat_map(lambda x: x.split()), Pipeline[str])
    assert_type(texts.flat_map(letters, on_error="skip"), Pipeline[bytes])
    assert_type(texts.flat_map(pages), Pipeline[float])
    assert_type(texts.flat_map(found), Pipeline[float])
    assert_type(texts.flat_map(lane), Pipeline[int])
    assert_type(texts.enumerate().flat_map(pair, unpack=True), Pipeline[bytes])
    assert_type(texts.interleave(lambda x: x.split(), 8), Pipeline[str])
    assert_type(texts.interleave(lane, executor="process"), Pipeline[int])
    assert_type(ap.list_files("*").interleave(ap.read_lines), Pipeline[str])

    assert_type(texts.map(counts, batch_size=8, concurrency=2), Pipeline[int])
    assert_type(texts.map(embed, batch_size=8), Pipeline[float])
    assert_type(texts.map(lambda xs: [len(x) for x in xs], batch_size=8), Pipeline[int])
    assert_type(texts.filter(lambda xs: [x.isupper() for x in xs], batch_size=8), Pipeline[str])
    assert_type(texts.enumerate().map(counts, input_col=1, batch_size=8), Pipeline[Any])
    assert_type(texts.map(len, executor="process", seed=0), Pipeline[int])

    assert_type(texts.batch(2), Pipeline[Any])
    assert_type(texts.batch(2, collate={"x": list}), Pipeline[Any])
    assert_type(texts.batch(2, collate=list), Pipeline[list[str]])
    assert_type(texts.batch(2, key=len, collate=joined), Pipeline[bytes])
    assert_type(texts.batch(2, collate=sent), Pipeline[float])
    assert_type(texts.bucket_by_length(len, [0.5], [1, 1], collate=joined), Pipeline[bytes])
    assert_type(texts.batch_by_cost(len, 9, collate=lambda xs: xs[0]), Pipeline[str])
    assert_type(texts.batch_by_cost(len, 9, multiple_of=8), Pipeline[Any])

    # Each of these is a mistake, or mypy would report the comment as unused.
    texts.filter(lambda x: x.imag)  # type: ignore
    ap.range(3).flat_map(letters)  # type: ignore
    ap.range(3).batch(2, collate=joined)  # type: ignore
    texts.map(len, workers=2)  # type: ignore
    texts.map(counts, batch_size=8, workers=2)  # type: ignore
    texts.fetch(batch_size=8)  # type: ignore
    ap.read_jsonlines  # type: ignore
"""


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_element_types(pytestconfig, tmp_path):
    pytest.importorskip("mypy")
    # With the project's own options, which are strict, it reuses the cache of a plain `mypy`.
    (program := tmp_path / "typed.py").write_text(TYPED)
    mypy = [sys.executable, "-m", "mypy", program]
    done = subprocess.run(mypy, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", [name for name in vars(ap.Pipeline) if not name.startswith("_")])
def test_a_method_has_an_example(name):
    last_line = inspect.getdoc(getattr(ap.Pipeline, name)).splitlines()[-1]
    assert last_line.startswith("    ")


def test_the_loaders_methods_have_examples():
    pytest.importorskip("torch")
    from asyncpipe.torch import Loader

    members = {name: each for name, each in vars(Loader).items() if not name.startswith("_")}
    methods = [each for each in members.values() if callable(each) or isinstance(each, property)]
    assert len(methods) >= 5
    for method in *methods, Loader.__len__, Loader.__iter__:
        assert inspect.getdoc(method).splitlines()[-1].startswith("    "), method


def documented():
    names = [getattr(module, name) for module in (ap, image) for name in module.__all__]
    methods = [each for name, each in vars(ap.Run).items() if not name.startswith("_")]
    results = image.ImageError, image.ImageFolder  # The functions that give them have the examples.
    return [each for each in names if callable(each) and each not in results] + methods


@pytest.mark.parametrize("public", documented(), ids=lambda each: getattr(each, "__name__", None))
def test_a_public_name_has_an_example(public):
    paragraphs = inspect.getdoc(public).split("\n\n")
    assert any(paragraph.startswith("    ") for paragraph in paragraphs)
