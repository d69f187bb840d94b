"""What each format makes of a row, as we and others read it."""

import dataclasses
import datetime as dt
import io
import json
import math
import os
import subprocess
import sys
import tarfile
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncpipe as ap
from asyncpipe.elements.fields import Fields
from asyncpipe.writing.encoders import parquet
from tests.support import plain, rechunked
from tests.writing.support import contents, failing_at, ids, output, parts, pipeline, row

NOON = dt.datetime(2024, 5, 1, 12)


@dataclasses.dataclass
class Holder:
    value: object


@pytest.fixture
def write(tmp_path):
    return lambda rows, format, **more: ap.from_iterable(rows).write(tmp_path, format, **more)


@pytest.mark.parametrize("compression", ["gzip", "zstd", "bz2", "xz"])
@pytest.mark.parametrize("format", ["jsonl", "webdataset", "tfrecord"])
def test_compressed_streams_are_read_back(tmp_path, format, compression):
    [file] = pipeline(format).write(tmp_path, format, compression=compression)
    assert file.endswith({"gzip": ".gz", "zstd": ".zst"}.get(compression, compression))
    assert ids(format, [file]) == list(range(25))


@pytest.mark.parametrize("rows", [25, 3000])
def test_zipped_arrays_are_read_back_by_us_and_by_numpy(tmp_path, rows):
    data = np.arange(rows).repeat(512).reshape(rows, -1)
    files = ap.from_arrays(data).write(tmp_path, "arrays", compression="zip", max_rows=rows - 1)
    assert os.path.getsize(files[0]) < data.nbytes / 10
    with np.load(files[0]) as archive:
        assert np.array_equal(archive["rows"], data[:-1])
    assert np.array_equal(list(ap.read_arrays(tmp_path)), data)
    shuffled = [row[0] for row in ap.read_arrays(tmp_path, index=True).shuffle(seed=0)]
    assert shuffled != sorted(shuffled) == list(range(rows))


def test_json_keeps_nan_and_takes_numpy(write, tmp_path):
    rows = [
        {"a": None, "b": [math.nan, -math.inf], "c": 2**70},
        {"a": np.float32("inf"), "b": np.eye(2), "c": np.datetime64(1, "ns"), "d": ap.File("é")},
        [np.float64(1.5), Path("x"), NOON, "line\nbreak"],
    ]
    assert Path(write(rows, "jsonl")[0]).read_text().splitlines() == [
        '{"a":null,"b":[NaN,-Infinity],"c":1180591620717411303424}',
        '{"a":Infinity,"b":[[1.0,0.0],[0.0,1.0]],"c":"1970-01-01T00:00:00.000000001","d":"é"}',
        '[1.5,"x","2024-05-01T12:00:00","line\\nbreak"]',
    ]


@pytest.mark.parametrize(
    ("format", "good", "bad", "message"),
    [
        ("jsonl", 1, object(), "no form for a object"),
        *[
            ("jsonl", {"a": "aGk="}, bad, "no form for bytes")
            for bad in [
                b"hi",
                {"a": b""},
                {b"a": 1},
                [None, math.nan, b"a"],
                {"a": [*range(9), (b"a",)]},
                {"a": {"b": {b"a"}}},
                np.array([b"a"]),
                Holder(bytearray(1)),
                Holder([np.bytes_(b"a")]),
            ]
        ],
        ("webdataset", {"json": 1}, {"json": {"a": b"a"}}, "no form for bytes"),
        *[
            ("tfrecord", {"a": [0.1, 1e30, 2.0**40, math.inf]}, {"a": bad}, "would turn")
            for bad in [
                16777217.0,
                1700000001.5,
                [0.5, -16777217],
                np.float64([math.nan, 2**40 + 1]),
            ]
        ],
        ("parquet", {"a": 1}, 5, "must be a dict"),
        ("parquet", {"a": 1}, None, "must be a dict"),
        ("parquet", {"a": 1}, {"a": "1"}, "'a' has string here, but int64 before"),
        ("parquet", {"a": 1.5}, {"a": True}, "has bool"),
        ("parquet", {"a": "x"}, {"a": b"x"}, "has binary"),
        ("parquet", {"a": NOON.date()}, {"a": NOON}, "has timestamp"),
        ("parquet", {"a": NOON}, {"a": NOON.replace(tzinfo=dt.UTC)}, "tz=UTC"),
        ("parquet", {"a": 1.5}, {"a": 2**53 + 1}, "neither holds"),
        ("parquet", {"a": 2**53 + 1}, {"a": 1.5}, "neither holds"),
        ("parquet", {"a": -1}, {"a": 2**63}, "neither holds"),
        ("parquet", {"a": 1}, {"a": 2**64}, "cannot hold this int"),
        ("parquet", {"a": {"b": [1]}}, {"a": {"b": [1, "x"]}}, "'a.b' has string"),
        ("parquet", {"a": None}, {"a": {}}, "empty dict"),
        ("parquet", {"a": None}, {"a": {1: 2}}, "key 1"),
        ("parquet", {"a": None}, {"a": {1}}, "holds set"),
        ("parquet", {"a": [1]}, {"a": np.ma.array([1], mask=[True])}, "mask"),
        ("tfrecord", b"", "text", "must be a dict"),
        ("tfrecord", {"a": 1}, {"a": 2**63}, "feature 'a'"),
        ("tfrecord", {"a": 1}, {"a": 1e39}, "32-bit"),
        ("tfrecord", {"a": 1}, {"a": [1, "x"]}, "feature 'a'"),
        ("tfrecord", {"a": 1}, {"a": {"b": 1}}, "feature 'a'"),
        ("arrays", [1, 2], [1, 2, 3], r"shape \(3,\)"),
        ("arrays", [1, 2], [1, 2.5], "int64, which cannot hold"),
        ("arrays", np.uint16([1]), [-1], "uint16, which cannot hold"),
        ("arrays", np.float32([1]), [0.1], "float32, which cannot hold"),
        ("arrays", [1.5, 1], [1.5, 2**53 + 1], "exactly"),
        ("arrays", 1, {"a": 1}, "must be a number"),
        ("webdataset", {"txt": ""}, {"jpg": np.eye(2)}, "Encode it"),
        ("webdataset", {"txt": ""}, {"__key__": "a"}, "no fields"),
        ("webdataset", {"txt": ""}, {"__key__": "000000039", "txt": ""}, "row before"),
        ("webdataset", {"txt": ""}, {"__key__": "a.b", "txt": ""}, "has a dot"),
        ("webdataset", {"txt": ""}, {"/../a": ""}, "suffix"),
        ("webdataset", {"txt": ""}, {"TXT": ""}, "lower-case"),
        *[
            ("webdataset", {"txt": ""}, {"__key__": key, "txt": ""}, "within the folder")
            for key in ["../a", "a/../../b", "/etc/a", "..\\a", "C:a", "a\0", "a/", "", ".."]
        ],
    ],
)
def test_a_row_that_does_not_fit_is_named(write, tmp_path, format, good, bad, message):
    with pytest.raises(ap.ElementError, match=f"cannot write row 40 as {format}: .*{message}"):
        write([good] * 40 + [bad] + [good] * 40, format)
    [file] = parts(tmp_path)
    assert (
        len(np.load(file) if format == "arrays" else list(getattr(ap, f"read_{format}")(file)))
        == 40
    )


def test_pyarrow_reads_parquet_of_every_type(write, tmp_path):
    full = {
        "int": 1, "hash": 2**64 - 1, "float": 0.1, "bool": True, "text": ap.File("é"),
        "day": NOON.date(), "time": NOON, "zoned": NOON.replace(tzinfo=dt.UTC),
        "clock": NOON.time(), "bytes": b"\0",
        "span": dt.timedelta(1), "money": Decimal("1.25"), "list": [[1], [], None],
        "dict": {"a": [{"b": "c"}]}, "matrix": np.float32([[1, 2], [3, 4]]), "small": np.int8(3),
    }  # fmt: skip
    rows = [dict.fromkeys(full), full, full, dict.fromkeys(full), full]
    write(rows, "parquet", compression="zstd")
    table = pq.read_table(tmp_path)
    assert table.to_pylist() == plain(rows) == plain(list(ap.read_parquet(parts(tmp_path))))
    assert table.schema.field("matrix").type == pa.list_(pa.list_(pa.float32()))
    assert pq.read_metadata(parts(tmp_path)[0]).row_group(0).column(0).compression == "ZSTD"


def test_the_schema_widens_freely_until_rows_are_written(write):
    [file] = write([{"a": None, "b": 1}] * 50 + [{"a": "x", "b": 1.5, "c": [1]}], "parquet")
    expected = [{"a": None, "b": 1.0, "c": None}] * 50 + [{"a": "x", "b": 1.5, "c": [1]}]
    assert pq.read_table(file).to_pylist() == expected


def test_later_the_schema_widens_with_a_new_part(write, monkeypatch, caplog):
    monkeypatch.setattr(parquet, "GROUP_BYTES", 80)
    rows = [{"a": None, "b": 1}] * 25 + [{"a": {"c": "x"}, "b": 1}] * 5
    files = write(rows, "parquet")
    assert [pq.read_metadata(file).num_rows for file in files] == [25, 5]
    assert pq.read_metadata(files[0]).num_row_groups == 3
    assert pq.read_table(files, schema=pq.read_schema(files[-1])).to_pylist() == rows
    assert list(ap.read_parquet(files)) == rows and "'a.c' is string" in caplog.text


def test_the_schema_outlasts_a_restart(tmp_path):
    def write(bad, later):
        pipe = ap.range(4).map(failing_at(bad)).map(lambda n: later if n > 1 else {"a": 0.5})
        return pipe.write(tmp_path, "parquet")

    with pytest.raises(ZeroDivisionError):
        write(2, None)
    with pytest.raises(ap.ElementError, match=r"row 2 .* 'b' is new"):
        write(None, {"a": 1, "b": 1})
    assert [pq.read_schema(file).types for file in write(None, {"a": 1})] == [[pa.float64()]] * 2


def test_keys_that_are_data_are_refused(write, monkeypatch):
    monkeypatch.setattr(parquet, "_MOST_WIDENINGS", 10)
    with pytest.raises(ap.ElementError, match=r"row 10 .* new keys"):
        write([{"counts": {f"word{n}": 1}} for n in range(99)], "parquet")


SCALARS = st.none() | st.booleans() | st.integers(-(2**64), 2**64) | st.floats(allow_nan=False)
VALUES = st.recursive(
    SCALARS | st.sampled_from(["a", b"a", NOON, NOON.date(), Decimal("0.5")]),
    lambda inner: st.lists(inner, max_size=3) | st.fixed_dictionaries({"k": inner}),
    max_leaves=4,
)


@settings(max_examples=40)
@given(st.lists(VALUES, min_size=1, max_size=6), st.integers(1, 6))
def test_parquet_never_changes_a_value(tmp_path_factory, values, max_rows):
    folder, rows = tmp_path_factory.mktemp("out"), [{"v": value} for value in values]
    try:
        ap.from_iterable(rows).write(folder, "parquet", max_rows=max_rows)
    except ap.ElementError as error:
        rows = rows[: int(str(error).split()[3])]
    found = [each for file in parts(folder) for each in pq.read_table(file).to_pylist()]
    assert found == rows and repr(found).count("True") == repr(rows).count("True")


def test_columns_reach_parquet_without_rows_and_give_the_same_bytes(tmp_path, monkeypatch):
    numbers = np.arange(500)
    table = {name: numbers.astype("i4") for name in "abc"} | {"text": numbers.astype(str)}
    pq.write_table(pa.table(table | {"list": [[1.5] * (n % 3) for n in numbers]}), tmp_path / "in")
    arrays = ap.from_arrays({"x": np.ones((500, 2, 3), "f4"), "y": {"z": numbers.astype("u1")}})
    for name, pipe in {"table": ap.read_parquet(tmp_path / "in"), "arrays": arrays}.items():
        pipe.map(dict).write(tmp_path / f"{name}-rows", "parquet", max_bytes=9000)
        with monkeypatch.context() as patch:
            patch.setattr(Fields, "rows", None)
            files = rechunked(pipe).write(tmp_path / name, "parquet", max_bytes=9000)
        assert output(contents(tmp_path / name)) == output(contents(tmp_path / f"{name}-rows"))
        assert pq.read_table(files).to_pylist() == plain(list(pipe))


@pytest.mark.parametrize(
    "data", [np.arange(50), np.ones((50, 2, 3), ">f2"), np.ones((50, 4), bool)[:, ::2]]
)
def test_numpy_reads_arrays(tmp_path, data):
    files = ap.from_arrays(data).write(tmp_path, "arrays", max_rows=20)
    found = [np.load(file, mmap_mode="r") for file in files]
    assert np.array_equal(np.concatenate(found), data) and found[-1].dtype.name == data.dtype.name


def test_pyarrow_reads_jsonl(tmp_path):
    [file] = pipeline("jsonl").write(tmp_path, "jsonl", compression="zstd")
    assert pyarrow.json.read_json(file).to_pylist() == list(map(row, range(25)))


SAMPLES = [
    {"__key__": "a/b", "__url__": "x", "cls": np.int64(3), "json": "é", "npy": [1, 2], "txt": "é"},
    {"__key__": "long.é/" * 30 + "c", "seg.bin": bytes(512)},
    {"txt": "x" * (3 << 20)},
]


def test_tarfile_reads_webdataset(write):
    with tarfile.open(write(SAMPLES, "webdataset")[0]) as archive:
        members = {each.name: archive.extractfile(each).read() for each in archive}
    assert np.load(io.BytesIO(members.pop("a/b.npy"))).tolist() == [1, 2]
    assert members == {
        "a/b.cls": b"3", "a/b.json": '"é"'.encode(), "a/b.txt": "é".encode(),
        SAMPLES[1]["__key__"] + ".seg.bin": bytes(512), "000000002.txt": b"x" * (3 << 20),
    }  # fmt: skip


def printed_by(python, program, *files):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}
    done = subprocess.run([python, "-c", program, *files], capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("webdataset"), reason="needs webdataset")
def test_webdataset_reads_ours(write):
    program = """
import json, sys, webdataset
a, b, c = webdataset.WebDataset(sys.argv[1:], shardshuffle=False).decode()
first = [a["__key__"], a["cls"], a["json"], a["npy"].tolist(), a["txt"]]
print(json.dumps([*first, b["__key__"], len(c["txt"])]))
"""
    found = printed_by(sys.executable, program, *write(SAMPLES, "webdataset", compression="gzip"))
    assert found == ["a/b", 3, "é", [1, 2], "é", SAMPLES[1]["__key__"], 3 << 20]


EXAMPLE = {"id": -7, "score": 0.5, "name": "é", "tags": [b"a", "b"], "box": np.eye(2), "gap": None,
           "flags": np.array([True, False]), "none": []}  # fmt: skip
STORED = {"id": [-7], "score": [0.5], "name": ["é".encode()], "tags": [b"a", b"b"],
          "box": [1, 0, 0, 1], "flags": [1, 0], "none": []}  # fmt: skip


def test_dicts_become_examples_and_bytes_stay(write):
    example, raw = ap.read_tfrecord(write([EXAMPLE, b"raw"], "tfrecord"))
    assert (plain(ap.parse_example(example)), raw) == (STORED, b"raw")


@pytest.mark.slow
def test_tensorflow_reads_ours(write):
    """TensorFlow pins its dependencies, so it may have an environment of its own."""
    python = os.getenv("ASYNCPIPE_TENSORFLOW_PYTHON") or (
        find_spec("tensorflow") and sys.executable
    )
    if not python:
        pytest.skip("needs TensorFlow, or ASYNCPIPE_TENSORFLOW_PYTHON")
    program = """
import json, sys, tensorflow as tf
kinds = dict(id=tf.int64, score=tf.float32, name=tf.string, tags=tf.string, box=tf.float32,
             flags=tf.int64, none=tf.int64)
features = {name: tf.io.VarLenFeature(kind) for name, kind in kinds.items()}
records = tf.data.TFRecordDataset(sys.argv[1:], "GZIP")
examples = [tf.io.parse_single_example(record, features) for record in records]
found = [{name: v.values.numpy().tolist() for name, v in each.items()} for each in examples]
print(json.dumps(found, default=repr))
"""
    files = write([EXAMPLE] * 3, "tfrecord", compression="gzip", max_rows=2)
    assert printed_by(python, program, *files) == json.loads(json.dumps([STORED] * 3, default=repr))
