"""What Parquet and Arrow share: pandas' conventions, fine times, folders, and decoded sizes."""

from datetime import UTC, date, datetime, time, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncpipe as ap
from asyncpipe.core.errors import FormatError
from asyncpipe.formats import arrow_times
from asyncpipe.formats.arrow_sizes import row_sizes
from tests.formats.tables import arrow_of, check_resumes, parquet_of, read_skipping, run_python
from tests.storage.server import Server

BOTH = pytest.mark.parametrize(
    ("read", "saved"),
    [(ap.read_parquet, parquet_of), (ap.read_arrow, arrow_of)],
    ids=["parquet", "arrow"],
)


@BOTH
def test_nan_that_pandas_saved_as_null(write, read, saved):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(
        {
            "x": [1.5, np.nan],
            "small": np.array([np.nan, 2], np.float32),
            "vector": [np.array([np.nan, 1]), np.array([2.0, 3])],
            "nullable": pd.array([1, None], "Float64"),
        }
    )
    path = write(saved(pa.Table.from_pandas(frame)))
    assert [row["nullable"] for row in read(path)] == [1, None]
    pipe = read(path, columns=["x", "small", "vector"])
    for [batch] in pipe.batch(2), pipe.map(dict).batch(2):
        for name, column in batch.items():
            np.testing.assert_array_equal(column, frame[name].tolist())
    assert list(read(write(saved({"x": [1.5, None]})))) == [{"x": 1.5}, {"x": None}]


@BOTH
def test_nanoseconds_without_pandas(write, monkeypatch, read, saved):
    monkeypatch.setattr(arrow_times, "_has_pandas", lambda: False)
    moment = pa.timestamp("ns", "UTC")

    def rows_of(count):
        table = {
            "at": pa.array([count, 0, None], moment),
            "took": pa.array([count, 0, None], pa.duration("ns")),
            "clock": pa.array([count, 0, None], pa.time64("ns")),
            "deep": pa.array([[{"at": count, "n": 1}], [], None], pa.list_(
                pa.struct([("at", moment), ("n", pa.int8())])
            )),
            "map": pa.array([[("k", count)], [], None], pa.map_(pa.string(), moment)),
        }  # fmt: skip
        first, second, last = read(write(saved(table)))
        assert set(last.values()) == {None}
        assert type(first["at"]) is type(second["at"])
        return first

    def expected(at, took, clock):
        return {"at": at, "took": took, "clock": clock, "deep": [{"at": at, "n": 1}]} | {
            "map": [("k", at)]
        }

    fine = np.timedelta64(1001, "ns")
    assert rows_of(1001) == expected(np.datetime64(1001, "ns"), fine, fine)
    coarse = datetime(1970, 1, 1, 0, 0, 0, 2, UTC), timedelta(microseconds=2), time(0, 0, 0, 2)
    assert rows_of(2000) == expected(*coarse)


def test_nanoseconds_with_pandas(write):
    pd = pytest.importorskip("pandas")
    path = write(parquet_of({"at": pa.array([1001], pa.timestamp("ns"))}))
    assert [row["at"] for row in ap.read_parquet(path)] == [pd.Timestamp(1001)]


def folders(root, saved, *names):
    for number, name in enumerate(names):
        (root / name).mkdir(parents=True)
        (root / name / "part").write_bytes(saved({"n": [number]}))
    return root


@BOTH
def test_folder_names_are_columns(tmp_path, read, saved):
    root = folders(
        tmp_path / "lr=0.1" / "set",
        saved,
        "year=2023/zip=007/train/city=a%2Fb c",
        "year=__HIVE_DEFAULT_PARTITION__/zip=12/train/city=7",
    )
    (root / "_SUCCESS").touch()
    expected = [
        {"n": 0, "year": 2023, "zip": "007", "city": "a/b c"},
        {"n": 1, "year": None, "zip": "12", "city": "7"},
    ]
    assert check_resumes(read(root)) == list(read(f"{root}/**/part")) == expected
    assert list(read(iter(ap.list_files(root).map(str)))) == expected
    assert list(read(root, columns=["zip", "n"])) == [{"zip": "007", "n": 0}, {"zip": "12", "n": 1}]
    assert list(read(root, columns=["year"])) == [{"year": 2023}, {"year": None}]
    assert [row["zip"] for row in read(root, partition_types={"zip": int})] == [7, 12]
    types = {"zip": str, "city": str}
    lanes = ap.list_files(root).interleave(lambda file: read(file, partition_types=types))
    assert list(lanes) == expected
    with pytest.raises(FormatError, match="city=a/b c is not of its column's type"):
        list(read(root, partition_types={"city": float}))


def test_a_partition_that_is_named_keeps_its_column_and_the_file_has_the_last_word(tmp_path):
    root = folders(tmp_path, parquet_of, "k=1/n=9", "k=2/n=9")
    assert list(ap.read_parquet(root / "k=2")) == [{"n": 1, "k": 2}]
    [batch] = ap.read_parquet(root / "k=2/n=9/part", batch_size=5)
    assert batch["k"].tolist() == [2]


def test_partitions_keep_the_types_that_pandas_saved(tmp_path):
    pd = pytest.importorskip("pandas")
    row = {"x": 1, "code": "12", "n": 3, "flag": False, "rate": 0.5, "day": date(2024, 1, 31)}
    pd.DataFrame([row]).to_parquet(tmp_path, partition_cols=list(row)[1:])
    assert repr(list(ap.read_parquet(tmp_path))) == repr([row])


def test_partitions_in_a_url():
    with Server() as server:
        server.put("/set/city=a b/part", parquet_of({"n": [0]}))
        url = f"{server.url}/set/city%3Da%20b/part?next=/x=1/y"
        assert list(ap.read_parquet(url)) == [{"n": 0, "city": "a b"}]


def test_row_sizes_count_each_use_of_a_value():
    coded = pa.DictionaryArray.from_arrays(pa.array([1, 1, None, 0]), ["a", "b" * 100])
    views = pa.array(["x" * 50, None, "y"], pa.string_view())
    cases = [
        (coded, [100, 100, 0, 1]),
        (pa.ListArray.from_arrays([0, 2, 2, 4], coded), [200, 0, 16]),
        (pa.ListViewArray.from_arrays([0, 0, 3], [2, 1, 1], coded), [200, 100, 8]),
        (pa.FixedSizeListArray.from_arrays(coded, 2), [200, 16]),
        (pa.StructArray.from_arrays([coded], ["c"]), [101, 101, 1, 2]),
        (views, [50, 0, 1]),
    ]
    for column, sizes in cases:
        assert row_sizes(column).tolist() == sizes
        assert row_sizes(column[1:]).tolist() == sizes[1:]


def repeated(count, size=50_000, first=0):
    """Rows of one long text, after `first` short ones."""
    indices = pa.array([0] * first + [1] * (count - first), pa.int32())
    return pa.DictionaryArray.from_arrays(indices, ["a", "b" * size])


def zeros(rows, each):
    return pa.FixedSizeListArray.from_arrays(pa.array(np.zeros(rows * each, np.int8)), each)


SWELLING = {
    "dictionary": lambda: parquet_of({"x": repeated(16_000)}, store_schema=False),
    "few rows": lambda: parquet_of({"x": repeated(1000, 900_000)}, store_schema=False),
    "late": lambda: parquet_of({"x": repeated(30_000, first=10_000)}, store_schema=False),
    "categorical": lambda: parquet_of({"x": repeated(16_000)}),
    "nested": lambda: parquet_of(
        {"x": pa.ListArray.from_arrays([0] * 3000 + [*range(0, 16_001, 4)], repeated(16_000))},
        store_schema=False,
    ),
    "prefixes": lambda: parquet_of(
        {"x": pa.chunked_array([["b" * 50_000] * 100] * 160)},
        use_dictionary=False,
        column_encoding="DELTA_BYTE_ARRAY",
    ),
    "runs": lambda: parquet_of({"x": zeros(8000, 8000)}),
    "arrow": lambda: arrow_of({"x": repeated(16_000)}),
}

PEAK = """
import sys, pyarrow as pa, asyncpipe as ap
read = ap.read_arrow if sys.argv[2] == "arrow" else ap.read_parquet
print(sum(1 for _ in read(sys.argv[1])), pa.default_memory_pool().max_memory() >> 20)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", SWELLING)
def test_memory_follows_decoded_size(write, kind):
    rows, peak = map(int, run_python(PEAK, write(SWELLING[kind]()), kind).split())
    assert rows >= 1000
    assert peak < 150  # Each is several hundred MiB as a whole.


def check_small_pieces(path):
    before, peak = pa.total_allocated_bytes(), 0
    for _ in ap.read_parquet(path).iterate(memory_limit=16 << 20):
        peak = max(peak, pa.total_allocated_bytes() - before)
    assert peak < 60 << 20


def test_repeated_text_is_decoded_in_small_pieces(write):
    check_small_pieces(write(parquet_of({"x": repeated(6000, first=2000)}, store_schema=False)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (lambda: zeros(1, 20 << 20), "its average row takes"),
        (lambda: pa.array([np.zeros(9 << 20, bool)]), "its average row takes"),
        (lambda: pa.array(["a" * (70 << 20), *"b" * 99]), "x, inflated from"),
    ],
    ids=["list", "flags", "text"],
)
def test_a_tiny_file_with_a_huge_row_is_refused_by_its_footer(tmp_path, column, cause):
    pq.write_table(pa.table({"x": column()}), tmp_path / "a", compression="zstd")
    rows, [error] = read_skipping(ap.read_parquet, tmp_path / "a", max_record_size=10 << 20)
    assert not rows and cause in error and "max_record_size=" in error


def test_one_list_of_a_repeated_text_is_refused_before_it_is_spelled_out(write):
    lists = pa.ListArray.from_arrays([0] * 2000 + [10_000], repeated(10_000, 200_000))
    path = write(parquet_of({"x": lists}, store_schema=False))
    rows, [error] = read_skipping(ap.read_parquet, path)
    assert (len(rows), "a row takes 2,000,000,000 bytes" in error) == (1999, True)


def test_text_whose_dictionary_was_given_up_is_decoded_in_small_pieces(write):
    """The first value is long, and stands in the many rows that come before the unique ones."""
    unique = pa.array([f"{n:0300}" for n in range(9000)])
    texts = pa.chunked_array([["b" * 40_000] * 100] * 30 + [unique])
    check_small_pieces(write(parquet_of({"x": texts})))
