import gzip
import random

import pyarrow as pa
import pytest
from pyarrow import feather

import asyncpipe as ap
from asyncpipe.core.errors import FormatError, PipelineError, StateError
from asyncpipe.formats import arrow_ipc
from tests.formats.tables import arrow_of, check_resumes, parquet_of, read_skipping
from tests.formats.test_parquet import MIXED
from tests.storage.server import Act, Server

KINDS = pytest.mark.parametrize("kind", ["file", "stream"])

RARE = pa.table(
    {
        "view": pa.array(["short", None, "longer than twelve bytes"] * 2, pa.string_view()),
        "large": pa.array([["a"], None, []] * 2, pa.large_list(pa.large_string())),
        "list_view": pa.array([[1], [2, 3], None] * 2, pa.list_view(pa.int8())),
        "map": pa.array([[("k", 1)], [], None] * 2, pa.map_(pa.string(), pa.int8())),
        "nothing": pa.nulls(6),
        "runs": pa.RunEndEncodedArray.from_arrays([2, 6], ["a", "b"]),
        "coded": pa.array([7, None, 7] * 2).dictionary_encode(),
        "fixed": pa.array([b"ab"] * 6, pa.binary(2)),
    }
)


@KINDS
@pytest.mark.parametrize("table", [MIXED, RARE], ids=["usual", "rare"])
@pytest.mark.parametrize("rows", [None, 2])
@pytest.mark.parametrize(
    "options", [{}, {"compression": "lz4"}, {"compression": "zstd"}, {"use_legacy_format": True}]
)
def test_rows_are_what_pyarrow_gives(write, kind, table, rows, options):
    path = write(arrow_of(table, kind, rows, **options))
    assert list(ap.read_arrow(path)) == table.to_pylist()
    chosen = table.column_names[::-3]
    got = list(ap.read_arrow(path, columns=chosen))
    assert (got, list(got[0])) == (table.select(chosen).to_pylist(), chosen)


def test_feather(tmp_path):
    feather.write_feather(MIXED, tmp_path / "a.feather")
    assert list(ap.read_arrow(tmp_path / "a.feather")) == MIXED.to_pylist()


@KINDS
def test_resume_at_every_row(write, kind):
    empty = pa.record_batch({"n": pa.array([], pa.int64())})
    batches = [empty, pa.record_batch({"n": [0, 1, 2]}), empty, pa.record_batch({"n": [3, 4]})]
    files = [write(arrow_of(batches, kind), "a"), write(arrow_of([empty], kind), "b")]
    files.append(write(arrow_of({"n": range(5, 9)}, kind, 1), "c"))
    assert check_resumes(ap.read_arrow(files)) == [{"n": n} for n in range(9)]


@pytest.mark.parametrize(("kind", "deltas"), [("stream", False), ("stream", True), ("file", True)])
def test_dictionaries_that_grow_or_are_replaced(write, kind, deltas):
    words = ["ab", "ab", "abc", "abc", "abcd"] + (["xy", "xyz"] if kind == "stream" else [])
    columns = [pa.DictionaryArray.from_arrays([len(w) - 1, 0], list(w)) for w in words]
    same = pa.array(["p", "q"]).dictionary_encode()
    batches = [pa.record_batch({"same": same, "c": column}) for column in columns]
    path = write(arrow_of(batches, kind, emit_dictionary_deltas=deltas))
    assert check_resumes(ap.read_arrow(path)) == pa.Table.from_batches(batches).to_pylist()


@KINDS
def test_a_resumed_download_starts_at_its_batch(kind):
    rng = random.Random(0)
    table = pa.table({"n": range(120), "blob": [rng.randbytes(50_000) for _ in range(120)]})
    with Server() as server:
        url = server.put("/a.arrow", data := arrow_of(table, kind, 10))
        assert list(ap.read_arrow(url)) == table.to_pylist()
        assert server.sent < 1.05 * len(data)
        with ap.read_arrow(url).iterate() as run:
            state = [run.state_dict() for _ in zip(range(115), run, strict=False)][-1]
        server.requests.clear()
        assert [row["n"] for row in ap.read_arrow(url).iterate(state=state)] == [*range(115, 120)]
        assert server.sent < 600_000
        server.always = lambda asked: Act(status=403 if 2e6 < asked.start < 5e6 else None)
        with pytest.raises(ap.StorageError, match="403"):
            list(ap.read_arrow(url))
        server.put("/a.arrow", arrow_of(table, kind, 11))
        with pytest.raises(StateError, match="has changed"):
            list(ap.read_arrow(url, on_error="skip").iterate(state=state))


@KINDS
def test_a_damaged_batch_is_named_or_skipped(write, kind):
    data = arrow_of({"text": ["a", "b", "c", "BAD", "e", "f"]}, kind, 2)
    path, got = write(data.replace(b"BAD", b"\xff\xfe\xfd"), "a.arrow"), []
    with pytest.raises(FormatError, match=r"a\.arrow, (record batch 1|offset \d+): .*UTF8"):
        got.extend(row["text"] for row in ap.read_arrow(path))
    assert got == ["a", "b"]
    assert [row["text"] for row in check_resumes(ap.read_arrow(path, on_error="skip"))] == [*"abef"]


@KINDS
def test_a_cut_file_gives_whole_batches_and_then_a_fault(write, kind):
    data = arrow_of({"n": range(6)}, kind, 2)
    for size in range(1, len(data), 22):  # Odd, so never between two messages.
        rows, errors = read_skipping(ap.read_arrow, write(data[:size]))
        assert ([row["n"] for row in rows], len(errors)) == (list(range(len(rows))), 1), size


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_any_damage_is_a_format_error(write, kind, compression):
    data, rng = arrow_of(MIXED, kind, 3, compression=compression), random.Random(0)
    files = []
    for number in range(100):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.choice([0, 1, 127, 128, 255])
        files.append(write(bytes(damaged), f"{number}"))
    kinds = set()
    assert list(ap.read_arrow(files, on_error=lambda error, _: kinds.add(type(error))))
    assert kinds == {FormatError}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not an Arrow IPC file"),
        (b"a,b\n1,2\n", "not an Arrow IPC file"),
        (parquet_of({"n": [1]}), "use read_parquet"),
        (b'{"splits": []}', r"write folder/data-\*.arrow"),
        (b"FEA1" + bytes(100), "version 1 of Feather"),
        (gzip.compress(arrow_of({"n": [1]})), "compressed as a whole, with gzip"),
        (arrow_of({"n": [1]}, "stream") * 2, "more data after the end"),
        (arrow_of(pa.table([[1], [2]], names=["n", "n"])), "more than one column 'n'"),
    ],
    ids=range(8),
)
def test_the_error_names_the_cause(write, content, cause):
    with pytest.raises(FormatError, match=cause):
        list(ap.read_arrow(write(content)))


@KINDS
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_size_limits(write, monkeypatch, kind, compression):
    texts = ["a", "b" * 2000, "c", "d", "e" * 9000, "f", "g"]
    path = write(arrow_of({"text": texts}, kind, 2, compression=compression))
    monkeypatch.setattr(arrow_ipc, "MAX_RECORD_SIZE", 1)
    rows, errors = read_skipping(ap.read_arrow, path, max_record_size=1000)
    assert [row["text"] for row in rows] == [*"acdg"]
    assert "row 1: a row takes 2,000 bytes" in errors[0]
    assert "at most 4,000 are decoded at once" in errors[1]


@pytest.mark.parametrize(
    "options", [{"columns": "n"}, {"max_record_size": 0}, {"partition_types": {"k": "int"}}]
)
def test_bad_arguments_fail_when_built(options):
    with pytest.raises(PipelineError, match=next(iter(options))):
        ap.read_arrow("a.arrow", **options)
