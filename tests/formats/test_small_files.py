"""Small local files are read many at a time, which must change nothing but the speed."""

import asyncio
import gzip
import os
import threading

import pytest

import asyncpipe as ap
from asyncpipe.lanes import short as lanes
from asyncpipe.sources.reading import ReadStream
from tests.support import assert_resumes_everywhere, run_with_states, until_error


@pytest.fixture
def mixed(write):
    """Small files among six that cannot be read in one go."""
    contents = [f'{{"n": {n}}}\n' * (n % 3) + f"[{n}]" for n in range(40)]
    contents[7], contents[8] = "", "\n\n"
    contents[11] = gzip.compress(b"11\n") + gzip.compress(b"12\n")
    contents[12] = gzip.compress(b"11\n")[:-3]
    contents[13] = gzip.compress(b'"%s"\n13\n' % (b"x" * (1 << 20)))
    contents[20] = "20\nbroken\n21\n"
    contents[30] = f'"{"x" * 70_000}"\n'
    return [write(content, f"{n:02}.jsonl") for n, content in enumerate(contents)]


@pytest.mark.parametrize("cycle", [None, "flat", 1, 3])
def test_elements_and_states_are_those_of_the_usual_way(mixed, monkeypatch, cycle):
    def make():
        if cycle is None:
            return ap.read_jsonl(mixed, on_error="skip")
        files, read = ap.list_files(mixed), lambda file: ap.read_jsonl(file, on_error="skip")
        return files.flat_map(read) if cycle == "flat" else files.interleave(read, cycle, 2)

    read, wholes = ReadStream._read_whole, []
    monkeypatch.setattr(lanes, "_SECONDS_IN_ONE_GO", 60)
    monkeypatch.setattr("asyncpipe.lanes.pool._SLOW_DISK_SECONDS", 60)
    monkeypatch.setattr(ReadStream, "_read_whole", lambda *a: wholes.append(read(*a)) or wholes[-1])
    pipe = make()
    quick = run_with_states(pipe, epoch=3)
    assert sum(map(bool, wholes)) == 34
    assert_resumes_everywhere(make, every=7)
    monkeypatch.setattr(ReadStream, "_read_whole", lambda *_: None)
    assert run_with_states(pipe, epoch=3) == quick


def test_a_fault_is_raised_in_its_turn_and_only_if_it_is_reached(write, tmp_path):
    files = [write("1\n", "a"), write("2\nbroken\n", "b"), str(tmp_path / "missing")]
    assert list(ap.read_jsonl(files).take(2)) == [1, 2]
    items, error = until_error(ap.read_jsonl(files), ap.FormatError)
    assert (items, f"{files[1]}, line 2" in str(error)) == ([1, 2], True)
    assert until_error(ap.read_jsonl(files[::2]), FileNotFoundError)[0] == [1]


def test_the_limit_on_a_record_holds(write):
    files = [write("a\n", "a"), write("b" * 100 + "\n", "b")]
    assert until_error(ap.read_lines(files, max_record_size=50), ap.FormatError)[0] == ["a"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_opened_once(write, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_text, args=("b\n",), daemon=True)
    writer.start()
    assert list(ap.read_lines([write("a\n", "a"), pipe, write("c\n", "c")])) == ["a", "b", "c"]
    writer.join()


def test_a_disk_cache_notices_a_changed_file(write, tmp_path):
    files = [write("a\n", "a"), write("b\n", "b")]
    pipe = ap.range(2).interleave(lambda n: ap.read_lines(files[n])).cache(tmp_path / "cache")
    assert list(pipe) == ["a", "b"]
    write("other\n", "b")
    assert list(pipe) == ["a", "other"]


def test_the_report_counts_their_records(write):
    with ap.read_lines([write("a\nb\n", f"{n}") for n in range(9)]).iterate() as run:
        list(run)
        assert {stage.name: stage.elements for stage in run.stats().stages}["read_lines"] == 18


async def test_few_messages_are_taken_ahead_from_a_live_source(write):
    queue, path = asyncio.Queue(), write("a\n")
    for _ in range(100):
        queue.put_nowait(path)
    async with ap.from_queue(queue).interleave(ap.read_lines, 1, concurrency=1).iterate() as run:
        assert await anext(run) == "a"
        await asyncio.sleep(0.3)
    assert queue.qsize() >= 94
