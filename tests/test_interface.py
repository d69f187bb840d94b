"""What a user meets before anything runs."""

import subprocess
import sys

import numpy as np
import pytest

import asyncpipe as ap

P = ap.range(10)


async def coroutine(x):
    return x


def test_the_public_names():
    names = {name for name, value in vars(ap).items() if not isinstance(value, type(ap))}
    assert {name for name in names if not name.startswith("_")} == set(ap.__all__)
    errors = [
        each for each in vars(ap).values() if isinstance(each, type) and issubclass(each, Exception)
    ]
    assert all(issubclass(error, ap.PipelineError) for error in errors)


def test_importing_loads_nothing_heavy():
    code = "import sys, asyncpipe; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    heavy = "aiohttp anyio cloudpickle cupy cv2 httpx msgspec numpy.random obstore PIL pyarrow "
    heavy += "torch tqdm"
    assert "asyncpipe" in loaded.split()
    assert not set(loaded.split()) & set(heavy.split())


@pytest.mark.parametrize(
    ("build", "right"),
    [
        (lambda: ap.range(1.5), "integer"),
        (lambda: ap.range(0, 5, 0), "step other than 0"),
        (lambda: ap.from_iterable(3), "a sequence, an iterable"),
        (lambda: ap.from_queue([]), "asyncio.Queue"),
        (lambda: ap.from_arrays((np.ones(2), np.ones(3))), r"\[1\] has shape \(3,\)"),
        (lambda: ap.from_arrays(5), "first axis"),
        (lambda: ap.zip([P, P]), r"zip\(a, b\)"),
        (lambda: ap.mix(P), r"mix\(\[a, b\]\)"),
        (lambda: ap.mix([P, P], [1]), "2 numbers"),
        (lambda: ap.mix([P, P], [1, -1]), "0 or more"),
        (lambda: P.map(3), "a function"),
        (lambda: P.map(abs, executor="threads"), "'thread'"),
        (lambda: P.map(abs, concurrency=-1), "AUTOTUNE"),
        (lambda: P.map(abs, num_parallel_calls=4), "concurrency"),
        (lambda: P.map(abs, output_col=0), "needs input_col"),
        (lambda: P.map(abs, on_error="ignore"), "'skip'"),
        (lambda: P.map(abs, retry_on="OSError"), "exception class"),
        (lambda: P.map(abs, timeout=0), "above 0"),
        (lambda: P.map(abs, rate="10/s"), "a number"),
        (lambda: P.map(coroutine, executor="thread"), "concurrency="),
        (lambda: P.map(abs).shuffle(), "buffer size"),
        (lambda: P.shuffle(seed="x"), "integer"),
        (lambda: P.batch(0), "at least 1"),
        (lambda: P.batch(2, timeout=-1), "0 or more"),
        (lambda: P.batch(2, collate="stack"), "a function"),
        (lambda: P.padded_batch(2, side="top"), "'left'"),
        (lambda: P.bucket_by_length(len, [4], [1]), "one more"),
        (lambda: P.batch_by_cost(len, 9, collate=list, pad_value=1), "one or the other"),
        (lambda: P.interleave(list, executor="thread"), "'process'"),
        (lambda: P.shard(2, 2), "world_size, rank"),
        (lambda: P.repeat(-1), "leave it out"),
        (lambda: P.apply(coroutine), "async generator"),
        (lambda: P.cache("s3://bucket"), "local folder"),
        (lambda: P.cache(""), "None for memory"),
        (lambda: P.map(lambda x, y: x), "unpack=True"),
        (lambda: P.filter(lambda x, y: x), "unpack=True"),
        (lambda: P.interleave(lambda x, y: x), "unpack=True"),
        (lambda: P.random_map(lambda x, y, rng: x), "unpack=True"),
        (lambda: P.bucket_by_length(lambda x, y: 1, [4], [1, 1]), "whole element"),
        (lambda: ap.from_arrays(np.ma.array([1, 2], mask=[0, 1])), "mask"),
        (lambda: P.prefetch(device="gpu"), "cuda"),
        (lambda: P.iterate(epoch=0, state={}), "not both"),
        (lambda: P.iterate(memory_limit="1GB"), "bytes"),
    ],
)
def test_a_bad_argument_fails_where_it_is_given(build, right):
    with pytest.raises((ValueError, TypeError), match=right) as caught:
        build()
    assert isinstance(caught.value, ap.PipelineError)


def test_functions_that_fit_one_element_are_accepted():
    class Scale:
        def by(self, x, factor=2):
            return x * factor

    pipe = ap.range(3).map(Scale().by).map(lambda *xs: xs[0]).random_map(lambda x, rng: x)
    assert list(pipe) == [0, 2, 4]


def test_pandas_columns_keep_their_values():
    pd = pytest.importorskip("pandas")
    big = 2**60 + 1
    columns = {"id": [big, 2], "x": [0.5, 1.5], "name": ["a", "b"]}
    frame = pd.DataFrame(columns, index=[1, 0])
    [batch] = ap.from_arrays(frame).batch(2)
    assert {name: list(values) for name, values in batch.items()} == columns
    assert batch["id"].dtype == np.int64
    known, missing = ap.from_arrays(pd.Series([big, None], dtype="Int64"))
    assert (known, missing is pd.NA) == (big, True)
    assert list(ap.from_iterable(frame["name"]).take(1).shuffle()) == ["a"]
    with pytest.raises(TypeError, match="from_arrays"):
        ap.from_iterable(frame)
    with pytest.raises(ValueError, match="different names"):
        ap.from_arrays(frame[["x", "x"]])


def test_a_dataset_that_can_also_be_iterated_is_indexed():
    class Rows:  # The methods of a Hugging Face Dataset.
        __len__, __iter__ = lambda _: 9, lambda _: iter(range(9))
        __getitem__ = __getitems__ = lambda _, index: index

    class Stream:  # Those of a PyTorch IterableDataset with a length.
        __len__, __iter__, __getitem__ = Rows.__len__, Rows.__iter__, lambda *_: 1 / 0

    assert list(ap.from_iterable(Rows()).shuffle(seed=0)) == list(ap.range(9).shuffle(seed=0))
    assert list(ap.from_iterable(Stream())) == list(range(9))


def test_len():
    assert len(P.shuffle().map(abs).batch(3).prefetch()) == 4
    assert len(P.filter(bool).repeat().take(7)) == len(P.repeat().take(7)) == 7
    for unknown in (P.filter(bool), P.repeat(), P.map(abs, on_error="skip"), P.batch(2, timeout=1)):
        assert unknown
        with pytest.raises(TypeError):
            len(unknown)


def test_repr_shows_the_stages():
    pipe = ap.zip(P.map(abs), P.map(str, name="text")).take(2).prefetch()
    source = "range(start=0, stop=10, step=1)"
    assert repr(pipe) == (
        f"Pipeline(zip({source} -> map(abs), {source} -> text) -> take(count=2) -> prefetch())"
    )


def test_progress(capsys):
    assert list(P.progress(desc="loading")) == list(range(10))
    assert "loading: 100%" in capsys.readouterr().err


def test_a_function_that_returns_no_iterable_is_told_to_use_map():
    for pipe in (P.flat_map(abs), P.interleave(abs)):
        with pytest.raises(ap.ElementError, match="use map"):
            list(pipe)


TYPED = """
from collections.abc import AsyncIterator
from typing import assert_type
import asyncpipe as ap

async def measure(text: str) -> float: return 1.0
def words(n: int) -> list[str]: return []
async def source() -> AsyncIterator[bytes]: yield b""

texts = ap.range(3).shuffle().map(lambda n: hex(n)).filter(bool).prefetch()
assert_type(texts, ap.Pipeline[str])
assert_type(texts.map(measure, concurrency=2).enumerate(), ap.Pipeline[tuple[int, float]])
assert_type(ap.range(3).interleave(words).window(2), ap.Pipeline[list[str]])
assert_type(ap.zip(texts, ap.from_iterable(source)), ap.Pipeline[tuple[str, bytes]])
assert_type(next(texts.iterate()), str)
"""


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_element_types_flow_through_the_chain(pytestconfig):
    pytest.importorskip("mypy")
    # In this process it would leave other limits for recursion and garbage collection behind.
    mypy = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--config-file=", "-c", TYPED]
    done = subprocess.run(mypy, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
