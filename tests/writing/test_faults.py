"""Kills, full disks and signals, with real processes."""

import errno
import os
import signal
import subprocess
import sys
from itertools import count

import pytest

import asyncpipe as ap
from asyncpipe.writing import disk
from asyncpipe.writing.encoders import parquet, row_groups
from tests.writing.support import (
    FORMATS,
    assert_only_final_parts,
    contents,
    lines,
    output,
    pipeline,
    write_job,
)
from tests.writing.victim import FAILED, FINISHED


def assert_recovers(folder, format, expected):
    assert_only_final_parts(contents(folder), expected)
    write_job(folder, format)
    assert output(contents(folder)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("format", ["jsonl", "parquet", "arrays"])  # The others are like JSONL.
def test_a_kill_at_every_step(tmp_path, victims, unbroken, format):
    expected = unbroken(format)
    for step in count():
        status = victims.run(tmp_path / str(step), format, fault="kill", step=step)
        assert_recovers(tmp_path / str(step), format, expected)
        if status != -signal.SIGKILL:
            break
    assert status == FINISHED and step > 40


def test_kills_during_recovery_too(tmp_path, victims, unbroken):
    expected = unbroken("jsonl")
    for step in count():
        if victims.run(tmp_path, "jsonl", fault="kill", step=step // 3) == FINISHED:
            break
        assert_only_final_parts(contents(tmp_path), expected)
    assert output(contents(tmp_path)) == expected and step > 40


@pytest.mark.slow
def test_a_full_disk_at_every_step(tmp_path, victims, unbroken):
    format, expected, statuses = "jsonl", unbroken("jsonl"), []
    for step in range(100):
        statuses.append(victims.run(tmp_path / str(step), format, fault="full", step=step))
        assert_recovers(tmp_path / str(step), format, expected)
    assert set(statuses) == {FAILED, FINISHED} and FAILED not in statuses[-10:]


@pytest.mark.parametrize("format", FORMATS)
def test_a_disk_that_fills_within_a_file(tmp_path, victims, unbroken, format):
    assert victims.run(tmp_path, format, room=150) == FAILED
    assert contents(tmp_path) == {}
    assert_recovers(tmp_path, format, unbroken(format))


def test_a_file_system_without_links(tmp_path, monkeypatch, unbroken):
    def link(source, target):
        raise OSError(errno.EPERM, "no links here")

    expected = unbroken("jsonl")
    monkeypatch.setattr(os, "link", link)
    assert_recovers(tmp_path, "jsonl", expected)


PROGRAM = """
import asyncio, os, signal, sys
import asyncpipe as ap

folder, name, how, source = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
if how == "handled":
    signal.signal(signal.SIGTERM, lambda *_: print("handler", file=sys.stderr))

async def call(n):
    print(n, flush=True)
    if n == 20 and name != "none":
        os.kill(os.getpid(), getattr(signal, name))
        if how == "twice":
            await asyncio.sleep(0.1)
            os.kill(os.getpid(), getattr(signal, name))
            await asyncio.Event().wait()
    await asyncio.sleep(0.02 if n >= 20 and name != "none" else 0)
    return n

def numbers():
    yield from range(1000)

pipe = ap.range(1000) if source == "range" else ap.from_iterable(numbers).batch(7).unbatch()
pipe = pipe.map(call, concurrency=4, ordered=source != "range")
if how == "async":
    async def main():
        other = ap.range(9 if name == "none" else 10**6).map(lambda n: asyncio.sleep(0.01, n))
        await asyncio.gather(pipe.awrite(folder, "jsonl"), other.awrite(folder + name, "jsonl"))
    asyncio.run(main())
else:
    pipe.write(folder, "jsonl")
"""


def run(folder, name, how="blocking", source="range"):
    command = [sys.executable, "-c", PROGRAM, str(folder), name, how, source]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    return done.returncode, sorted(map(int, done.stdout.split())), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("how", ["blocking", "async"])
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_commits_every_call_and_then_takes_its_course(tmp_path, name, how):
    status, paid, errors = run(tmp_path / "out", name, how)
    assert status == -getattr(signal, name), errors
    assert sorted(lines(tmp_path / "out")) == paid and 20 < len(paid) < 1000
    paid += run(tmp_path / "out", "none", how)[1]
    assert sorted(lines(tmp_path / "out")) == sorted(paid) == list(range(1000))


@pytest.mark.slow
def test_a_signal_leaves_out_the_rows_that_have_no_state(tmp_path):
    assert run(tmp_path, "SIGTERM", source="generator")[0] == -signal.SIGTERM
    assert 20 < len(lines(tmp_path)) < 1000
    run(tmp_path, "none", source="generator")
    assert lines(tmp_path) == list(range(1000))


@pytest.mark.slow
def test_a_job_that_the_programs_handler_outlives_does_not_pass_for_finished(tmp_path):
    status, paid, errors = run(tmp_path, "SIGTERM", "handled")
    assert status == 1 and errors.count("handler\n") == 1 and "a signal stopped" in errors
    assert sorted(lines(tmp_path)) == paid


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_second_signal_does_not_wait(tmp_path, name):
    assert run(tmp_path, name, "twice")[0] == -getattr(signal, name)
    run(tmp_path, "none")
    assert sorted(lines(tmp_path)) == list(range(1000))


def test_the_programs_handlers_are_put_back(tmp_path):
    before = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
    write_job(tmp_path, "jsonl")
    assert list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))) == before


def test_a_disk_that_fills_behind_the_parquet_encoder(tmp_path, monkeypatch):
    """Row groups are written on a thread of their own, from which the error has to come back."""

    def write(self, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(parquet, "GROUP_BYTES", 500)
    monkeypatch.setattr(row_groups, "_BUFFER_BYTES", 100)
    monkeypatch.setattr(disk._EagerFile, "write", write)
    with pytest.raises(ap.StorageError, match="No space left") as raised:
        pipeline("parquet", 3000).write(tmp_path, "parquet")
    assert raised.value.errno == errno.ENOSPC and contents(tmp_path) == {}
