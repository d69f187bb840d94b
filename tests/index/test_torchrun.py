"""A real job over indexed files, killed on three ranks and finished on two."""

import json
import os
import socket
import subprocess
import sys

import pytest

pytest.importorskip("torch")

from tests.index import killed_job
from tests.index.corpus import write

pytestmark = pytest.mark.slow


def torchrun(ranks, folder):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    with socket.socket() as holder:  # Bound but not listening, it keeps the port for torchrun.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        command += [f"--master-port={holder.getsockname()[1]}", killed_job.__file__, folder]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def logged(folder, ranks, most_steps=None):
    logs = [(folder / f"log-{ranks}-{rank}").read_text().splitlines() for rank in range(ranks)]
    return [token for log in logs for line in log[:most_steps] for token in json.loads(line)]


def test_each_token_comes_once(tmp_path):
    write(tmp_path / "data", "jsonl", [900, 40, 700, 360])
    killed = torchrun(3, tmp_path)
    assert "SIGKILL" in killed.stderr, killed.stderr
    finished = torchrun(2, tmp_path)
    assert finished.returncode == 0, finished.stderr
    seen = logged(tmp_path, 3, killed_job.SAVE_AT) + logged(tmp_path, 2)
    assert sorted(seen) == [token for n in range(2000) for token in killed_job.tokens({"n": n})]
