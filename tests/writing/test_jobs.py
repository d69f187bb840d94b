"""Cutting into parts, going on, and telling one job from another."""

import asyncio
import json
import os
import shutil
import stat
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncpipe as ap
from asyncpipe.writing import job
from tests.support import rechunked, until
from tests.writing.support import (
    FORMATS,
    contents,
    failing_at,
    ids,
    lines,
    output,
    parts,
    pipeline,
    row,
)


@pytest.mark.parametrize("format", FORMATS)
async def test_parts_end_at_max_rows_and_a_second_run_does_nothing(tmp_path, format):
    files = await pipeline(format).awrite(tmp_path, format, max_rows=10)
    assert files == parts(tmp_path) and all(isinstance(file, ap.File) for file in files)
    assert [ids(format, [file]) for file in files] == [
        [*range(n, min(n + 10, 25))] for n in (0, 10, 20)
    ]
    assert ids(format, tmp_path) == list(range(25))
    before = contents(tmp_path)
    assert pipeline(format).write(tmp_path, format) == files
    assert contents(tmp_path) == before


@pytest.mark.parametrize("format", ["jsonl", "webdataset", "tfrecord"])
def test_max_bytes_bounds_each_part(tmp_path, format):
    trailer = 1024 * (format == "webdataset")
    sizes = list(
        map(os.path.getsize, pipeline(format, 300).write(tmp_path, format, max_bytes=5000))
    )
    assert len(sizes) > 1 and all(2500 < size - trailer <= 5000 for size in sizes[:-1])


def test_a_row_above_max_bytes_has_a_part_to_itself(tmp_path):
    files = ap.from_iterable(["a", "b" * 99, "c", "d"]).write(tmp_path, "jsonl", max_bytes=20)
    assert [list(ap.read_jsonl(file)) for file in files] == [["a"], ["b" * 99], ["c", "d"]]


@settings(max_examples=15)
@given(st.sampled_from(FORMATS), st.integers(0, 99), st.integers(600, 4000), st.booleans())
def test_the_bytes_do_not_depend_on_chunks(tmp_path_factory, format, seed, limit, zipped):
    compression = ("zip" if format == "arrays" else "gzip") if zipped else None
    outputs = []
    for pipe in pipeline(format, 80), rechunked(pipeline(format, 80), seed):
        folder = tmp_path_factory.mktemp("out")
        files = pipe.write(folder, format, max_bytes=limit, compression=compression)
        outputs.append(output(contents(folder)))
    assert outputs[0] == outputs[1] and ids(format, files) == list(range(80))


def test_an_empty_pipeline_finishes_with_no_parts(tmp_path):
    assert ap.range(0).write(tmp_path, "parquet") == ap.range(0).write(tmp_path, "parquet") == []


def test_parts_have_the_permissions_of_any_new_file(tmp_path):
    (tmp_path / "plain").touch()
    [file] = ap.range(1).write(tmp_path / "out", "jsonl")
    assert stat.S_IMODE(os.stat(file).st_mode) == stat.S_IMODE((tmp_path / "plain").stat().st_mode)


def test_rows_before_an_error_are_kept_and_not_paid_again(tmp_path):
    with pytest.raises(ZeroDivisionError):
        ap.range(30).map(failing_at(17)).write(tmp_path, "jsonl", max_rows=10)
    assert lines(tmp_path) == list(range(17))
    paid = []
    ap.range(30).map(lambda n: paid.append(n) or n).write(tmp_path, "jsonl", max_rows=10)
    assert (lines(tmp_path), paid) == (list(range(30)), list(range(17, 30)))


CHAINS = {
    "shuffled": lambda pipe: pipe.shuffle(20),
    "batched": lambda pipe: pipe.batch(8).map(abs).unbatch(),
    "lanes": lambda pipe: pipe.flat_map(lambda n: [n]).prefetch(),
    "unordered": lambda pipe: pipe.map(abs, executor="thread", concurrency=4, ordered=False),
}


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_going_on_after_errors_gives_each_row_once(tmp_path, chain):
    for bad in 3, 45, 46, 99:
        with pytest.raises(ZeroDivisionError):
            chain(ap.range(100).map(failing_at(bad))).write(tmp_path, "jsonl", max_rows=7)
    chain(ap.range(100).map(failing_at(None))).write(tmp_path, "jsonl", max_rows=7)
    assert sorted(lines(tmp_path)) == list(range(100))


async def test_an_unordered_map_pays_again_only_for_what_was_not_done(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "CANCEL_SECONDS", 0.01)
    paid, hung = [], asyncio.Event()

    async def call(n):
        paid.append(n)
        if n == 3:
            await hung.wait()
        return n

    pipe = ap.range(50).map(call, concurrency=4, ordered=False)
    task = asyncio.create_task(pipe.awrite(tmp_path, "jsonl", max_seconds=0.02))
    await until(lambda: len(lines(tmp_path)) == 49)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    hung.set()
    await pipe.awrite(tmp_path, "jsonl")
    assert sorted(lines(tmp_path)) == list(range(50)) and paid[50:] == [3]


async def test_a_queue_is_written_as_it_comes_and_a_later_run_appends(tmp_path):
    queue = asyncio.Queue()
    for start in 0, 10:
        task = asyncio.create_task(ap.from_queue(queue).awrite(tmp_path, "jsonl", max_seconds=0.01))
        for n in range(start, start + 5):
            queue.put_nowait(n)
        await until(lambda start=start: lines(tmp_path) == list(range(start + 5)))
        for n in range(start + 5, start + 10):
            queue.put_nowait(n)
        await until(queue.empty)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert lines(tmp_path) == list(range(start + 10))


def test_a_one_shot_iterator_is_written_but_never_twice(tmp_path, caplog):
    assert list(ap.read_jsonl(ap.from_iterable(iter("ab")).write(tmp_path / "a", "jsonl"))) == [
        "a",
        "b",
    ]
    assert "cannot be resumed" in caplog.text
    with pytest.raises(ZeroDivisionError):
        ap.from_iterable(iter(range(9))).map(failing_at(5)).write(tmp_path / "b", "jsonl")
    with pytest.raises(ap.StateError, match="rows twice"):
        ap.from_iterable(iter(range(9))).map(failing_at(None)).write(tmp_path / "b", "jsonl")
    assert lines(tmp_path / "b") == list(range(5))


def test_a_pipeline_that_cannot_resume_is_refused_before_any_call(tmp_path):
    pipe = ap.range(9).map(pytest.fail, concurrency=2, ordered=False).shuffle(4)
    with pytest.raises(ap.StateError, match="cannot be resumed"):
        pipe.write(tmp_path / "out", "jsonl")
    assert not (tmp_path / "out").exists()


def test_a_lane_that_cannot_resume_is_refused_with_its_first_rows(tmp_path):
    pipe = ap.range(3).flat_map(lambda n: ap.from_iterable(iter([n])))
    with pytest.raises(ap.StateError, match="in a lane"):
        pipe.write(tmp_path, "jsonl")
    assert contents(tmp_path) == {}


def times(factor):
    return lambda n: n * factor


def first_job():
    return ap.from_iterable([1, 2, 3]).map(times(2))


OTHER_JOBS = {
    "format": lambda out: first_job().write(out, "arrays"),
    "compression": lambda out: first_job().write(out, "jsonl", compression="zstd"),
    "data": lambda out: ap.from_iterable([1, 5, 3]).map(times(2)).write(out, "jsonl"),
    "stages": lambda out: first_job().take(2).write(out, "jsonl"),
    "code": lambda out: ap.from_iterable([1, 2, 3]).map(lambda n: n + 2).write(out, "jsonl"),
    "constant": lambda out: ap.from_iterable([1, 2, 3]).map(times(3)).write(out, "jsonl"),
    "ranks": lambda out: first_job().shard(2, 1).write(out, "jsonl"),
}


@pytest.mark.parametrize("other", OTHER_JOBS.values(), ids=OTHER_JOBS)
def test_another_jobs_folder_is_refused_and_left_untouched(tmp_path, other):
    first_job().write(tmp_path, "jsonl")
    before = contents(tmp_path), sorted(tmp_path.rglob("*"))
    with pytest.raises(ap.StateError, match="job"):
        other(tmp_path)
    assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_counters_and_rows_changed_in_place_do_not_make_another_job(tmp_path):
    calls = 0

    def count(each):
        nonlocal calls
        calls += 1
        each["id"] += 1
        return each

    pipe = ap.from_iterable([row(0), row(1)]).map(count)
    assert pipe.write(tmp_path, "jsonl") == pipe.write(tmp_path, "jsonl") and calls == 2


def test_a_finished_job_notices_new_input_but_does_not_need_it(tmp_path):
    def run():
        return ap.read_lines(f"{tmp_path}/*.txt").write(tmp_path / "out", "jsonl")

    (tmp_path / "a.txt").write_text("a\n")
    files = run()
    assert run() == files
    (tmp_path / "b.txt").write_text("b\n")
    with pytest.raises(ap.StateError, match="input files have changed"):
        run()
    for name in "ab":
        (tmp_path / f"{name}.txt").unlink()
    assert run() == files


def test_a_job_that_never_began_binds_no_folder(tmp_path):
    with pytest.raises(FileNotFoundError):
        ap.read_lines(tmp_path / "mistyped.txt").write(tmp_path / "out", "jsonl")
    assert len(ap.range(3).write(tmp_path / "out", "arrays")) == 1


@pytest.mark.parametrize("name", ["notes.txt", "part-00000000.jsonl", "more/a.jsonl"])
def test_files_of_others_are_refused(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(ap.StateError, match="did not write"):
        ap.range(3).write(tmp_path, "jsonl")
    assert contents(tmp_path) == {name: b"mine"} and len(os.listdir(tmp_path)) == 1


def test_damage_to_the_folder_is_named(tmp_path):
    def write():
        return ap.range(4).write(tmp_path, "jsonl", max_rows=2)

    os.unlink(write()[0])
    with pytest.raises(ap.StateError, match=r"part-00000000\.jsonl was written, but is gone"):
        write()
    record = tmp_path / "_asyncpipe/0/00000002.commit"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 2}))
    with pytest.raises(ap.StateError, match="upgrade asyncpipe"):
        write()
    record.write_text("{")
    with pytest.raises(ap.StateError, match="is damaged"):
        write()


async def test_ranks_write_side_by_side(tmp_path):
    def write(rank, ranks=3):
        pipe = ap.range(100).shuffle(seed=0).shard(ranks, rank).shuffle(5, seed=rank)
        return pipe.awrite(tmp_path, "jsonl", max_rows=9)

    files = await asyncio.gather(write(0), write(1))
    files.append(await write(2))
    assert [file for own in files for file in own] == parts(tmp_path)
    assert sorted(lines(tmp_path)) == list(range(100)) and await write(1) == files[1]
    with pytest.raises(ap.StateError, match="has 3 ranks and this one has 2"):
        await write(0, 2)


def test_a_shard_within_lanes_is_not_taken_for_a_finished_rank(tmp_path):
    def write(rank):
        ap.range(2).flat_map(lambda _: ap.range(4).shard(2, rank)).write(tmp_path, "jsonl")

    write(0)
    with pytest.raises(ap.StateError, match="another job"):
        write(1)


@pytest.mark.parametrize("overtaken_at", [0, 13])
def test_of_two_writers_of_one_rank_one_commits(tmp_path, overtaken_at):
    waiting, go_on, errors = threading.Event(), threading.Event(), []

    def pause(n):
        if n == overtaken_at and not waiting.is_set():
            waiting.set()
            go_on.wait()
        return n

    def write():
        try:
            ap.range(30).map(pause).write(tmp_path, "jsonl", max_rows=5)
        except ap.StateError as error:
            errors.append(str(error))

    slow = threading.Thread(target=write)
    slow.start()
    waiting.wait()
    write()
    go_on.set()
    slow.join()
    assert len(errors) == 1 and "another writer" in errors[0]
    assert lines(tmp_path) == list(range(30)) and not list(tmp_path.rglob("*.staged"))


def test_a_reused_buffer_is_written_as_it_was(tmp_path):
    buffer = np.zeros(2, int)

    def rows():
        for n in range(200):
            buffer[:] = n
            yield buffer

    assert ids("arrays", ap.from_iterable(rows).write(tmp_path, "arrays")) == list(range(200))


async def test_rows_are_encoded_off_the_callers_loop(tmp_path):
    class Row:
        def tolist(self):
            return threading.get_ident()

    await ap.from_iterable([Row()] * 3).awrite(tmp_path, "jsonl")
    assert len(lines(tmp_path)) == 3 and threading.get_ident() not in lines(tmp_path)


def test_the_bar_goes_on_from_the_committed_rows(tmp_path, capsys):
    with pytest.raises(ZeroDivisionError):
        ap.range(30).map(failing_at(12)).write(tmp_path, "jsonl")
    assert capsys.readouterr().err == ""
    ap.range(30).map(failing_at(None)).write(tmp_path, "jsonl", progress=True)
    shown = capsys.readouterr().err
    assert "12/30" in shown and "30/30" in shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "csv"}, "format must be one of"),
        ({"compression": "snappy"}, "compression for jsonl must be"),
        ({"format": "arrays", "compression": "gzip"}, "compression for arrays must be.*zip"),
        ({"max_rows": 0}, "max_rows"),
        ({"max_bytes": 1.5}, "max_bytes"),
        ({"max_seconds": 0}, "max_seconds"),
        ({"storage": {}}, "storage"),
        ({"progress": "yes"}, "progress"),
        ({"folder": 3}, "folder must be"),
        ({"folder": ""}, "give a path"),
        ({"folder": "http://127.0.0.1:1/out"}, "give a path"),
    ],
)
def test_arguments_are_checked(tmp_path, options, message):
    with pytest.raises((ap.ArgumentError, ap.ArgumentTypeError), match=message):
        ap.range(3).write(**{"folder": tmp_path, "format": "jsonl"} | options)
    assert not os.listdir(tmp_path)


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(ap.StorageError, match="Not a directory"):
        ap.range(3).write(tmp_path / "out", "jsonl")
    assert Path(tmp_path / "out").read_text() == "mine"


def stored_job(folder, bad):
    pipe = ap.from_iterable(list(map(row, range(20)))).shuffle(4, seed=0).map(failing_at(bad))
    return pipe.write(folder, "parquet", max_rows=8)


def test_an_unfinished_job_of_format_1_goes_on(tmp_path):
    """The sample is `stored_job(folder, row(12))`."""
    shutil.copytree(Path(__file__).parent / "stored-1", tmp_path / "old")
    assert 0 < len(ids("parquet", parts(tmp_path / "old"))) < 20
    whole = ids("parquet", stored_job(tmp_path / "new", None))
    assert ids("parquet", stored_job(tmp_path / "old", None)) == whole


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_finished_folder_is_refused_for_a_change_in_any_element(tmp_path, kind):
    rows = kind(range(1000))
    files = ap.from_iterable(rows).write(tmp_path, "jsonl")
    assert ap.from_iterable(rows.copy()).write(tmp_path, "jsonl") == files
    rows[7] = -1
    with pytest.raises(ap.StateError):
        ap.from_iterable(rows).write(tmp_path, "jsonl")


def test_a_finished_folder_is_refused_for_another_constant_but_not_another_url(tmp_path):
    def write(scale, server):
        return ap.range(3).map(lambda n: server and n * scale).write(tmp_path, "jsonl")

    assert write(0.5, "http://127.0.0.1:1") == write(0.5, "http://127.0.0.1:2")
    with pytest.raises(ap.StateError, match="scale has changed"):
        write(2.5, "http://127.0.0.1:1")
