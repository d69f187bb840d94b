import json
import random
import subprocess
import sys
import time
from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncpipe as ap
from asyncpipe.core import threads
from asyncpipe.core.errors import FormatError, PipelineError, StateError
from tests.formats.support import varint
from tests.formats.tables import check_resumes, parquet_of, read_skipping
from tests.storage.server import Act, Server


def numbers(start, stop, rows_a_group):
    return parquet_of({"n": range(start, stop)}, row_group_size=rows_a_group)


def heavy():
    """Eight row groups, each with a column of 100 KB."""
    rng = random.Random(0)
    table = {"n": range(80), "blob": [rng.randbytes(10_000) for _ in range(80)]}
    return parquet_of(table, row_group_size=10, write_statistics=False)


MIXED = pa.table(
    {
        "n": range(6),
        "gaps": [1, None, 2**62 + 1, 4, 5, 6],
        "text": ["é", None, "", "a", "b", "c"],
        "flag": [True, False] * 3,
        "tokens": [[1, 2], [], [3], [4], [5, 6, 7], [8]],
        "deep": [[["a"]], [], [[], None], None, [["b"]], []],
        "pair": pa.array([[i, i + 0.5] for i in range(6)], pa.list_(pa.float32(), 2)),
        "point": [{"x": i, "y": "p"} for i in range(6)],
        "a.b": pa.array(list("xyxyxy")).dictionary_encode(),
        "day": [date(2024, 1, i + 1) for i in range(6)],
        "money": [Decimal("1.10")] * 6,
    }
)


def test_rows_are_what_pyarrow_gives(write):
    path = write(parquet_of(MIXED, row_group_size=4))
    assert list(ap.read_parquet(path)) == MIXED.to_pylist()
    chosen = ["point", "a.b", "n"]
    rows = list(ap.read_parquet(path, columns=chosen))
    assert rows == MIXED.select(chosen).to_pylist()
    assert list(rows[0]) == chosen


def test_column_batches_are_writable_and_keep_their_values(write):
    batches = list(ap.read_parquet(write(parquet_of(MIXED, row_group_size=5)), batch_size=3))
    assert [batch["n"].tolist() for batch in batches] == [[0, 1, 2], [3, 4], [5]]
    first, second, _ = batches
    assert first["gaps"] == [1, None, 2**62 + 1]
    assert first["text"] == ["é", None, ""]
    assert [tokens.tolist() for tokens in second["tokens"]] == [[4], [5, 6, 7]]
    assert (second["pair"].dtype, second["pair"].tolist()) == (np.float32, [[3, 3.5], [4, 4.5]])
    assert all(a.flags.writeable for a in (first["n"], first["pair"], first["tokens"][0]))


def test_a_large_row_group_comes_in_full_batches(write):
    batches = list(ap.read_parquet(write(numbers(0, 50_000, 50_000)), batch_size=300))
    assert {len(batch["n"]) for batch in batches[:-1]} == {300}
    assert np.concatenate([batch["n"] for batch in batches]).tolist() == list(range(50_000))


@pytest.mark.parametrize("batch_size", [None, 2])
def test_resume_at_every_element(write, batch_size):
    files = [
        write(numbers(0, 7, 3), "a"),
        write(numbers(0, 0, 1), "b"),
        write(numbers(7, 12, 5), "c"),
    ]
    pipe = ap.read_parquet(files, batch_size=batch_size).map(
        lambda row: np.ravel(row["n"]).tolist()
    )
    with pipe.iterate() as run:
        steps = [(element, json.dumps(run.state_dict())) for element in run]
    assert [n for element, _ in steps for n in element] == list(range(12))
    for index, (_, state) in enumerate(steps):
        with pipe.iterate(state=json.loads(state)) as run:
            assert [(element, json.dumps(run.state_dict())) for element in run] == steps[
                index + 1 :
            ]


def test_only_the_chosen_columns_cross_the_network():
    with Server() as server:
        rows = list(ap.read_parquet(server.put("/a.parquet", heavy()), columns=["n"]))
        assert rows == [{"n": n} for n in range(80)]
        assert server.sent < 60_000


def test_resume_and_shard_download_only_their_row_groups():
    with Server() as server:
        url = server.put("/a.parquet", heavy())
        rows = [row["n"] for row in ap.read_parquet(url, shard=(4, 1))]
        assert rows == [*range(10, 20), *range(50, 60)]
        assert server.sent < 260_000
        with ap.read_parquet(url).iterate() as run:
            assert sum(1 for _ in zip(range(75), run, strict=False)) == 75
            state = run.state_dict()
        server.requests.clear()
        assert [row["n"] for row in ap.read_parquet(url).iterate(state=state)] == [*range(75, 80)]
        assert server.sent < 160_000
        server.put("/a.parquet", numbers(0, 80, 10))
        with pytest.raises(StateError, match="has changed"):
            list(ap.read_parquet(url, on_error="skip").iterate(state=state))


def test_ranks_share_files_of_one_row_group_and_draw_their_own_numbers(write):
    files = [write(numbers(5 * i, 5 * i + 5, 5), f"f{i}") for i in range(6)]
    pipes = [ap.read_parquet(files, shard=(3, rank)) for rank in range(3)]
    shares = [[row["n"] for row in pipe] for pipe in pipes]
    assert [len(share) for share in shares] == [10, 10, 10]
    assert sorted(n for share in shares for n in share) == list(range(30))
    draws = {x for pipe in pipes for x in pipe.random_map(lambda _, rng: rng.random(), seed=0)}
    assert len(draws) == 30


def test_a_damaged_row_group_is_named_or_skipped(write):
    data = bytearray(parquet_of({"n": range(30)}, row_group_size=10, write_page_checksum=True))
    chunk = pq.read_metadata(pa.BufferReader(bytes(data))).row_group(1).column(0)
    data[chunk.data_page_offset - 3] ^= 1
    path, got = write(bytes(data), "a.parquet"), []
    with pytest.raises(FormatError, match=r"a\.parquet, row group 1: .*checksum"):
        got.extend(row["n"] for row in ap.read_parquet(path))
    assert got == list(range(10))
    assert [row["n"] for row in ap.read_parquet(path, on_error="skip")] == [
        *range(10),
        *range(20, 30),
    ]


def test_a_file_cut_anywhere_is_refused(write):
    data, errors = numbers(0, 5, 5), []
    files = [write(data[:size], f"cut{size}") for size in range(0, len(data), 7)]
    assert list(ap.read_parquet(files, on_error=lambda error, _: errors.append(str(error)))) == []
    assert len(errors) == len(files)
    assert all("no Parquet footer" in error for error in errors)


def test_a_footer_larger_than_the_first_read(write):
    table = {f"column {i}": [i] for i in range(600)}
    assert list(ap.read_parquet(write(parquet_of(table)))) == pa.table(table).to_pylist()


def test_the_interpreter_may_exit_while_a_batch_is_decoded(write):
    table = {"text": [f"{i:300}" for i in range(50_000)]}
    path = write(parquet_of(table, row_group_size=10_000, compression="gzip"))
    code = "import sys, asyncpipe as ap; next(run := ap.read_parquet(sys.argv[1:]).iterate())"
    for _ in range(3):
        done = subprocess.run([sys.executable, "-c", code, *[path] * 20], capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")


def test_a_missing_column(write):
    with pytest.raises(FormatError, match=r"no column 'm' among \['n'\]"):
        list(ap.read_parquet(write(numbers(0, 3, 3)), columns=["m"]))


@pytest.mark.parametrize(
    "options", [{"columns": "n"}, {"batch_size": 0}, {"shard": 2}, {"shard": (2, 2)}]
)
def test_bad_arguments_fail_when_built(options):
    with pytest.raises(PipelineError, match=next(iter(options))):
        ap.read_parquet("a.parquet", **options)


def test_conformance(conformance):
    paths = sorted((conformance / "parquet").glob("*.parquet"))
    assert paths
    for path in paths:
        assert list(ap.read_parquet(path)) == pq.read_table(path).to_pylist(), path


@pytest.mark.parametrize("writer", [b"parquet-mr", b"parquet-mr version 1.2.8 (build 99)"])
def test_columns_whose_size_an_old_writer_understated(tmp_path, writer):
    path, words = tmp_path / "old.parquet", [f"word {n}" for n in range(30)]
    plain_options = {"compression": "none", "write_statistics": False, "store_schema": False}
    pq.write_table(pa.table({"word": words}), path, **plain_options)
    metadata, data = pq.read_metadata(path), path.read_bytes()
    cut = len(data) - 8 - int.from_bytes(data[-8:-4], "little")

    def sizes(size):  # Two of Thrift's 64-bit fields.
        return (b"\x16" + varint(2 * size)) * 2

    size, ours = metadata.row_group(0).column(0).total_compressed_size, metadata.created_by.encode()
    footer = data[cut:-8].replace(sizes(size), sizes(size - 14), 1)
    footer = footer.replace(varint(len(ours)) + ours, varint(len(writer)) + writer)
    path.write_bytes(data[:cut] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    assert pq.read_metadata(path).row_group(0).column(0).total_compressed_size == size - 14
    assert [row["word"] for row in ap.read_parquet(path)] == words


@pytest.mark.parametrize("remote", [False, True])
def test_a_row_group_larger_than_the_memory_limit_is_read_column_by_column(write, remote):
    rng = np.random.default_rng(0)
    blobs = [rng.bytes(4000) for _ in range(4000)]
    data = parquet_of({"n": range(4000), "a": blobs, "b": blobs[::-1]}, write_batch_size=32)
    with Server() as server:
        pipe = ap.read_parquet(server.put("/a.parquet", data) if remote else write(data))
        with pipe.iterate(memory_limit=8 << 20) as run:
            first = next(run)
            assert server.sent < len(data) / 2
            rows = [first, *run]
        assert server.sent < 1.2 * len(data)
    assert rows == [{"n": n, "a": blobs[n], "b": blobs[-1 - n]} for n in range(4000)]


def test_a_server_that_fails_in_the_midst_of_a_large_row_group():
    rng = np.random.default_rng(0)
    data = parquet_of({"a": [rng.bytes(4000) for _ in range(3000)]}, write_batch_size=32)
    with Server() as server:
        url = server.put("/a.parquet", data)
        server.always = lambda asked: Act(status=403 if 6e6 < asked.start < 9e6 else None)
        with pytest.raises(ap.StorageError, match="403"):
            list(ap.read_parquet(url).iterate(memory_limit=8 << 20))


def test_closing_frees_a_thread_that_waits_for_the_server():
    with Server() as server:
        url = server.put("/a.parquet", heavy())
        server.always = lambda asked: Act(cut=0 if 1e5 < asked.start < 7e5 else None, how="stall")
        before = set(threads._busy)
        with ap.read_parquet(url).iterate() as run:
            assert next(run)["n"] == 0
        deadline = time.monotonic() + 20
        while threads._busy - before:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_only_a_row_over_the_limit_is_lost(write, batch_size):
    path = write(parquet_of({"text": ["a", "b", "c" * 5000, "d", "e", "f"]}))
    options = {"max_record_size": 1000, "batch_size": batch_size}
    with pytest.raises(FormatError, match=r"row group 0: a row takes 5,000 .* max_record_size="):
        list(ap.read_parquet(path, **options))
    rows = check_resumes(ap.read_parquet(path, on_error="skip", **options))
    assert "".join("".join(row["text"]) for row in rows) == ("abef" if batch_size else "abdef")


def test_only_a_row_that_python_cannot_hold_is_lost(write):
    days = pa.array([0, 1, 2**31 - 1, 3], pa.date32())
    rows, errors = read_skipping(ap.read_parquet, write(parquet_of({"day": days})))
    assert ([row["day"].day for row in rows], len(errors)) == ([1, 2, 4], 1)


@pytest.mark.parametrize("groups", [[1], [2], [2, 2]])
def test_ranks_that_would_repeat_nothing_are_refused_on_every_rank(write, groups):
    files = [write(numbers(0, count, 1), f"f{i}") for i, count in enumerate(groups)]
    for rank in range(4):
        pipe = ap.read_parquet(files, shard=(4, rank))
        with pytest.raises(PipelineError, match="some ranks would get nothing"):
            list(pipe.repeat().take(3))
    assert sum(len(list(ap.read_parquet(files, shard=(4, r)))) for r in range(4)) == sum(groups)


def test_few_files_with_enough_row_groups_repeat(write):
    files = [write(numbers(0, 1, 1), "a"), write(numbers(1, 3, 1), "b")]
    shares = [ap.read_parquet(files, shard=(3, rank)).repeat().take(2) for rank in range(3)]
    assert [[row["n"] for row in share] for share in shares] == [[0, 0], [1, 1], [2, 2]]
