import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="package")
def launcher():
    pytest.importorskip("torch")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command = [sys.executable, "-m", "tests.trainers.launcher"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process:
        yield process


@pytest.fixture
def launch(launcher, tmp_path):
    """Calls a function on each of some ranks, in a folder under `tmp_path`, which it returns."""

    def launch(function, ranks, folder="job", *, is_killed=False, **arguments):
        (folder := tmp_path / folder).mkdir(exist_ok=True)
        job = {"module": function.__module__, "function": function.__name__}
        job |= {"ranks": ranks, "folder": str(folder), "arguments": arguments}
        print(json.dumps(job), file=launcher.stdin, flush=True)
        codes = json.loads(launcher.stdout.readline())
        logs = "\n".join((folder / f"log-{rank}").read_text() for rank in range(ranks))
        assert codes[-1] == (-signal.SIGKILL if is_killed else 0), logs
        assert is_killed or not any(codes), logs
        assert (folder / "killed").exists() == is_killed, logs
        (folder / "killed").unlink(missing_ok=True)
        return folder

    return launch
