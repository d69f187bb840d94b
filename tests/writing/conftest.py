import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.writing.support import contents, output, write_job


class Victims:
    def __init__(self, process):
        self._process = process

    def start(self, folder, format, **how):
        """Gives the writer's process id."""
        print(json.dumps({"folder": str(folder), "format": format} | how), file=self._process.stdin)
        self._process.stdin.flush()
        return int(self._process.stdout.readline())

    def wait(self):
        return int(self._process.stdout.readline())

    def run(self, folder, format, **how):
        self.start(folder, format, **how)
        return self.wait()


@pytest.fixture(scope="module")
def victims():
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    command = [sys.executable, "-m", "tests.writing.victim"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as process:
        yield Victims(process)


@pytest.fixture
def unbroken(tmp_path_factory):
    """What a folder holds after `write_job` has run with no fault."""

    def of(format):
        folder = tmp_path_factory.mktemp("unbroken")
        write_job(folder, format)
        return output(contents(folder))

    return of
