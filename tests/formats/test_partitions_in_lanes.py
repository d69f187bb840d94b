"""A reader that is handed one file of a data set gives its columns the types of the whole."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncpipe as ap


@pytest.mark.parametrize("pattern", ["{root}", "{root}/**/*.parquet", "*/*/*/*.parquet"])
@pytest.mark.parametrize("executor", [None, pytest.param("process", marks=pytest.mark.slow)])
def test_all_lanes_agree_with_one_reader(tmp_path, monkeypatch, pattern, executor):
    for folder in "year=1/a/zip=007", "year=2/b/zip=12":
        (tmp_path / folder).mkdir(parents=True)
        pq.write_table(pa.table({"n": [0]}), tmp_path / folder / "0.parquet")
    monkeypatch.chdir(tmp_path)
    files = pattern.format(root=tmp_path)
    lanes = ap.list_files(files).interleave(ap.read_parquet, executor=executor)
    expected = [{"n": 0, "year": 1, "zip": "007"}, {"n": 0, "year": 2, "zip": "12"}]
    assert list(lanes) == list(ap.read_parquet(files)) == expected
