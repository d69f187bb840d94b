"""The index that comes with the parts."""

import shutil

import pytest

import asyncpipe as ap
from asyncpipe.sources import stream_blocks
from tests.support import plain
from tests.writing.support import ids, pipeline


def shuffled(format, folder, index):
    pipe = getattr(ap, f"read_{format}")(folder, index=index)
    return plain(list(pipe.shuffle(seed=0, window_bytes=100_000)))


@pytest.mark.parametrize(
    ("format", "compression", "count"),
    [
        ("jsonl", None, 9000),
        ("jsonl", "zstd", 9000),
        ("webdataset", None, 300),
        ("webdataset", "gzip", 300),
        ("tfrecord", None, 5000),
        ("parquet", None, 300),
        ("arrays", None, 300),
    ],
)
def test_the_output_is_shuffled_with_no_scan_and_as_after_one(
    tmp_path, monkeypatch, format, compression, count
):
    out = tmp_path / "out"
    pipeline(format, count).write(out, format, compression=compression, max_rows=count * 2 // 3)
    with monkeypatch.context() as patch:
        patch.setattr(stream_blocks, "Cutter", None)  # A scan would need it.
        free = shuffled(format, out, tmp_path / "free.index")
    shutil.rmtree(out / "_index", ignore_errors=True)
    assert free == shuffled(format, out, tmp_path / "scanned.index")
    in_order = plain(list(getattr(ap, f"read_{format}")(out)))
    assert free != in_order and sorted(free, key=repr) == sorted(in_order, key=repr)


def test_the_index_of_a_deleted_job_is_replaced(tmp_path):
    out = tmp_path / "out"
    [file] = ap.from_iterable([123]).write(out, "jsonl")
    shutil.rmtree(out / "_asyncpipe")
    (out / file).unlink()
    ap.from_iterable([1, 2]).write(out, "jsonl")  # As many bytes.
    assert list(ap.read_jsonl(out, index=tmp_path / "index")) == [1, 2]


def test_an_indexed_shuffle_is_written_by_ranks_that_restart(tmp_path):
    def write(rank, bad):
        def check(row):
            assert row["id"] % 50 != bad
            return row

        rows = ap.read_jsonl(tmp_path / "in", index=tmp_path / "index").shuffle(seed=0)
        return rows.shard(2, rank).map(check).write(tmp_path / "out", "parquet")

    pipeline("jsonl", 400).write(tmp_path / "in", "jsonl", max_rows=90)
    for rank in 0, 1:
        with pytest.raises(AssertionError):
            write(rank, 7)
    assert sorted(ids("parquet", write(0, None) + write(1, None))) == list(range(400))
