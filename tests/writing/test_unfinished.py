import asyncio
import os
import shutil

import pytest

import asyncpipe as ap
from tests.support import until
from tests.writing.support import failing_at, lines, parts


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("pattern", ["", "/*.jsonl"])
def test_a_folder_is_refused_until_every_rank_has_finished(tmp_path, index, pattern):
    def write(rank, fn=int):
        ap.range(10).shard(2, rank).map(fn).write(tmp_path, "jsonl", max_rows=2)

    def read():
        return len(list(ap.read_jsonl(f"{tmp_path}{pattern}", index=index, on_error="skip")))

    write(0)
    with pytest.raises(ap.StateError, match=r"not finished on ranks \[1\]"):
        read()
    with pytest.raises(ZeroDivisionError):
        write(1, failing_at(7))
    with pytest.raises(ap.StateError, match=r"not finished on ranks \[1\]"):
        read()
    assert len(list(ap.read_jsonl(parts(tmp_path)))) == 8
    assert len(list(ap.read_jsonl(f"{tmp_path}/part-00000-0000000{{0..2}}.jsonl"))) == 5
    write(1)
    assert read() == 10


def test_what_a_one_shot_iterator_left_is_refused(tmp_path):
    with pytest.raises(ZeroDivisionError):
        ap.from_iterable(iter(range(9))).map(failing_at(5)).write(tmp_path, "jsonl")
    with pytest.raises(ap.StateError, match="not finished"):
        list(ap.read_jsonl(tmp_path))


async def test_the_folder_of_a_queue_can_be_read_at_any_time(tmp_path):
    queue = asyncio.Queue()
    queue.put_nowait(7)
    task = asyncio.create_task(ap.from_queue(queue).awrite(tmp_path, "jsonl", max_rows=1))
    await until(lambda: lines(tmp_path))
    assert await ap.read_jsonl(tmp_path).collect() == [7]
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def test_a_folder_that_has_lost_a_part_is_refused(tmp_path):
    files = ap.range(6).write(folder := tmp_path / "a [1]", "jsonl", max_rows=2)
    assert list(ap.read_jsonl(f"{tmp_path}/*/*0.jsonl")) == [0, 1]
    os.remove(files[1])
    with pytest.raises(ap.StateError, match="only 2 of its 3 parts"):
        list(ap.read_jsonl(folder))
    shutil.rmtree(folder / "_asyncpipe")
    assert list(ap.read_jsonl(folder)) == [0, 1, 4, 5]
