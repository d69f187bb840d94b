"""What a user meets before anything runs."""

import ast
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest

import asyncpipe as ap

P = ap.range(10)


async def coroutine(x):
    return x


def test_the_public_names():
    values = {name: getattr(ap, name) for name in dir(ap) if not name.startswith("_")}
    public = {name: value for name, value in values.items() if not isinstance(value, type(ap))}
    assert sorted(public) == ap.__all__
    errors = [
        each for each in public.values() if isinstance(each, type) and issubclass(each, Exception)
    ]
    assert all(issubclass(error, ap.PipelineError) for error in errors)


def test_type_checkers_see_the_same_names():
    statements = ast.parse(inspect.getsource(ap)).body
    [[*imports, listed]] = [each.body for each in statements if isinstance(each, ast.If)]
    assert sorted(ast.literal_eval(listed.value)) == ap.__all__
    homes = {alias.name: each.module for each in imports for alias in each.names}
    assert homes == {name: f"asyncpipe.{module}" for name, module in ap._MODULE_OF.items()}
    with pytest.raises(AttributeError, match="read_jsonlines"):
        ap.read_jsonlines  # noqa: B018


def loaded_by(code):
    code = f"import sys, asyncpipe as ap; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_importing_loads_no_other_module_of_ours():
    loaded = loaded_by("assert 'read_csv' in dir(ap)")
    assert {name for name in loaded if name.startswith("asyncpipe")} == {"asyncpipe"}


def test_a_pipeline_in_memory_loads_only_its_own_packages():
    loaded = loaded_by("list(ap.range(9).shuffle().map(abs).batch(2).prefetch())")
    unused = "cache calls.processes cuda.delivery formats image lanes readers serving storage"
    assert "asyncpipe.stages.batch" in loaded
    assert not loaded & {f"asyncpipe.{name}" for name in [*unused.split(), "writing"]}


def test_no_public_name_loads_a_heavy_library():
    heavy = "aiohttp anyio cloudpickle cupy cv2 httpx msgspec numpy.random obstore PIL pyarrow "
    heavy += "torch tqdm"
    assert not loaded_by("from asyncpipe import *; Service") & set(heavy.split())


def test_threads_may_load_the_names_at_once():
    code = "from concurrent.futures import ThreadPoolExecutor as Pool; "
    code += "list(Pool(50).map(lambda name: getattr(ap, name), dir(ap)))"
    assert "asyncpipe.service" in loaded_by(code)


def test_a_pickle_loads_what_it_needs():
    stored = pickle.dumps((P.map(abs).pack(4), ap.File("a"), ap.END, ap.AUTOTUNE))
    code = f"import pickle; *_, end, tune = pickle.loads({stored!r}); "
    assert "asyncpipe.stages.pack" in loaded_by(
        code + "assert (end, tune) == (ap.END, ap.AUTOTUNE)"
    )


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
