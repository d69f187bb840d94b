"""Each contender runs in a fresh process, so that no library's threads disturb another's turn."""

import contextlib
import importlib.util
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import corpus
from benchmarks.harness import rows_of

CHECKOUT = Path(__file__).parent.parent
_PATIENCE_SECONDS = 60  # For each pass.
_LOOPBACK_ONLY = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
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


def run(module, row, contender, n, repeat):
    outcome = (contender.name, contender.role, n)
    missing = [name for name in contender.needs.split() if not importlib.util.find_spec(name)]
    if missing:
        return Result(*outcome, "absent", f"{', '.join(missing)} not installed")
    with tempfile.TemporaryDirectory() as scratch:
        answer, log = Path(scratch, "answer.json"), Path(scratch, "log")
        arguments = [module, row.name, contender.name, str(n), str(repeat), str(answer)]
        environment = os.environ | _LOOPBACK_ONLY | _BYTECODE | {"HF_HOME": scratch}
        status = _call(arguments, environment, log, _PATIENCE_SECONDS * (repeat + 1))
        if status == 0:
            return Result(*outcome, "ok", samples=json.loads(answer.read_text()))
        ending = "timed out" if status is None else f"exit status {status}"
        tail = log.read_text(errors="replace").splitlines()[-25:]
        return Result(*outcome, "failed", "\n".join([ending, *tail]))


def _call(arguments, environment, log, timeout):
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, *arguments],
            cwd=CHECKOUT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):  # Its workers, if it has left any.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _answer(module, row_name, name, n, repeat, path):
    row = rows_of(module)[row_name]
    samples = row.measure(row, row.contenders[name], int(n), int(repeat))
    Path(path).write_text(json.dumps(samples))


if __name__ == "__main__":
    _answer(*sys.argv[1:])
