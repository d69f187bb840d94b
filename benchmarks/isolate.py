"""Each contender runs in a fresh process, so that no library's threads disturb another's turn."""

import contextlib
import importlib.util
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import corpus, measure
from benchmarks.harness import rows_of

CHECKOUT = Path(__file__).parent.parent
_PATIENCE_SECONDS = 60  # For each pass.
_LOOPBACK_ONLY = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "DO_NOT_TRACK": "1",
    "NO_GCE_CHECK": "true",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}
# Where bytecode is not kept, every start compiles its imports, and the import row would time that.
_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(corpus.ROOT / "bytecode")}


@dataclass
class Result:
    name: str
    role: str
    items: int
    status: str  # "ok", "absent", "failed", or "skipped" by --only.
    detail: str = ""
    samples: dict[str, list[float]] = field(default_factory=dict)

    def median(self, unit=None):
        """In the given unit, or else the first."""
        return statistics.median(self.samples[unit or next(iter(self.samples))])


def is_installed(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # The package that it belongs to is missing too.
        return False


class Entrant:
    """A contender's process. It runs only during `step`, which ends at its next `take_turn`."""

    def __init__(self, module, row, contender, n, repeat, stack):
        self.result = Result(contender.name, contender.role, n, "running")
        missing = [name for name in contender.needs.split() if not is_installed(name)]
        if missing:
            self.result.status, self.result.detail = "absent", f"{', '.join(missing)} not installed"
            return
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        self._answer, self._log = Path(scratch, "answer.json"), Path(scratch, "log")
        self._turns, theirs = socket.socketpair()
        stack.enter_context(self._turns).settimeout(_PATIENCE_SECONDS * (repeat + 1))
        arguments = [module, row.name, contender.name, n, repeat, self._answer, theirs.fileno()]
        with theirs, self._log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, *map(str, arguments)],
                cwd=CHECKOUT,
                env=os.environ | _LOOPBACK_ONLY | _BYTECODE | {"HF_DATASETS_CACHE": scratch},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        stack.callback(self._end)
        self._listen()

    def step(self):
        os.killpg(self._process.pid, signal.SIGCONT)
        self._turns.send(b".")
        self._listen()

    def _listen(self):
        try:
            if self._turns.recv(1):
                os.killpg(self._process.pid, signal.SIGSTOP)  # Or it could fill its buffers.
                return
            ending = f"exit status {self._process.wait(_PATIENCE_SECONDS)}"
        except (TimeoutError, subprocess.TimeoutExpired):
            ending = "timed out"
        self._end()
        if self._process.returncode == 0:
            self.result.status, self.result.samples = "ok", json.loads(self._answer.read_text())
        else:
            tail = self._log.read_text(errors="replace").splitlines()[-25:]
            self.result.status, self.result.detail = "failed", "\n".join([ending, *tail])

    def _end(self):
        with contextlib.suppress(ProcessLookupError):  # Its workers too, if it has left any.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def run(module, row, entries, repeat):
    """The results of (contender, n) pairs. They take turns, since a machine's speed drifts."""
    with contextlib.ExitStack() as stack:
        entrants = [Entrant(module, row, *entry, repeat, stack) for entry in entries]
        while waiting := [each for each in entrants if each.result.status == "running"]:
            for entrant in waiting:
                entrant.step()
        return [entrant.result for entrant in entrants]


def _answer(module, row_name, name, n, repeat, path, descriptor):
    with socket.socket(fileno=int(descriptor)) as turns:
        measure.take_turn = lambda: turns.send(b".") and turns.recv(1)
        try:
            row = rows_of(module)[row_name]
            samples = row.measure(row, row.contenders[name], int(n), int(repeat))
            Path(path).write_text(json.dumps(samples))
        finally:
            turns.shutdown(socket.SHUT_RDWR)  # Forked workers may hold the socket open.


if __name__ == "__main__":
    _answer(*sys.argv[1:])
