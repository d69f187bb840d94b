import os
import subprocess
import sys
import textwrap
import time

import psutil
import pytest


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def first_time(marker):
    """True for exactly one caller, in whichever process."""
    try:
        os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


@pytest.fixture
def start_script(tmp_path):
    """Starts a program of its own, in which `ap`, `np` and `os` are imported."""
    started = []

    def start(source):
        path = tmp_path / f"script{len(started)}.py"
        path.write_text("import os, numpy as np, asyncpipe as ap\n" + textwrap.dedent(source))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-u", "-W", "error::ResourceWarning", path]
        started.append(subprocess.Popen(command, cwd=tmp_path, process_group=0, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def run_script(start_script):
    """Runs such a program, which must succeed without a word on stderr, and gives its output."""

    def run(source):
        process = start_script(source)
        output, errors = process.communicate(timeout=100)
        assert (process.returncode, errors) == (0, "")
        return output.strip()

    return run
