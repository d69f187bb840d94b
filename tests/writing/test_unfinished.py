import pytest

import asyncpipe as ap


@pytest.mark.parametrize("index", [False, True])
def test_a_reader_says_when_a_rank_has_not_finished(tmp_path, caplog, index):
    def write(rank, fn=int):
        ap.range(10).shard(2, rank).map(fn).write(tmp_path, "jsonl", max_rows=2)

    def read():
        caplog.clear()
        return len(list(ap.read_jsonl(tmp_path, index=index)))

    write(0)
    assert read() == 5 and "not finished on ranks [1]" in caplog.text
    with pytest.raises(ZeroDivisionError):
        write(1, lambda n: n // (n != 7))
    assert read() == 8 and "not finished on ranks [1]" in caplog.text
    write(1)
    assert read() == 10 and not caplog.text
