"""The parent's handle on one worker process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import weakref
from typing import Any

from asyncpipe.calls.processes import arena
from asyncpipe.calls.processes.channel import Channel, Kind
from asyncpipe.calls.processes.pickling import Untransferable
from asyncpipe.calls.processes.worker import Surroundings
from asyncpipe.core.errors import WorkerError

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from asyncpipe.calls.processes.worker import main; main(*map(int, sys.argv[1].split()))"
)
# There is a worker for each core already, whatever these say for the parent.
_ONE_THREAD = dict.fromkeys(
    (
        "BLIS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS", "NUMEXPR_NUM_THREADS",
        "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM", "POLARS_MAX_THREADS",
        "RAYON_NUM_THREADS", "VECLIB_MAXIMUM_THREADS",
    ),
    "1",
)  # fmt: skip
_DEFAULTS = {
    # hash("text") should not depend on which worker got the element.
    "PYTHONHASHSEED": str(int.from_bytes(os.urandom(3)) + 1),
    # Otherwise glibc hands each large result back to the system, and faults the next one in.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


def surroundings() -> Surroundings:
    return Surroundings(
        [entry for entry in sys.path if isinstance(entry, str)],
        list(sys.argv),
        os.getcwd(),
        _DEFAULTS | os.environ.copy() | _ONE_THREAD,
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None,
    )


class Child:
    def __init__(self, around: Surroundings, *, roomy: bool = False) -> None:
        if os.name != "posix":
            raise WorkerError(
                "executor='process' needs Linux or macOS; here, pass a ProcessPoolExecutor"
            )
        self.key: str | None = None  # Of the function that it holds.
        self.run: object = None  # The last run whose surroundings it took over.
        self.killed = False
        self.roomy = roomy
        self.kept_for: weakref.ref[Any] | None = None  # While that stage lives, no other gets it.
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            link, far_link = socket.socketpair()
            ours.enter_context(link)
            theirs.enter_context(far_link)
            far_lifeline, self._lifeline = os.pipe()
            ours.callback(os.close, self._lifeline)
            theirs.callback(os.close, far_lifeline)
            inherited, memory = [far_link.fileno(), far_lifeline], None
            if shared := arena.create(roomy=roomy):
                theirs.callback(os.close, shared[0])
                inherited.append(shared[0])
                memory = shared[1]
            numbers = " ".join(map(str, [os.getpid(), *inherited]))
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    *["-O"] * sys.flags.optimize,
                    "-c",
                    _PROGRAM,
                    numbers,
                    *around.path,
                ],
                stdin=subprocess.DEVNULL,
                env=around.environment,
                pass_fds=inherited,
                process_group=0,  # Out of reach of Ctrl-C, and killed along with what it starts.
            )
            self._descriptors = ours.pop_all()
        self.channel = Channel(link, memory, in_worker=False)

    def ask(self, *request: Any) -> Any:
        self.channel.send(request)
        return self.answer()

    def answer(self) -> Any:
        value = self.channel.receive()
        if self.channel.kind == Kind.FAILED:
            raise value
        if self.channel.kind == Kind.UNREADABLE:
            raise Untransferable.because(value) from value
        return value

    def kill(self) -> None:
        self.killed = True
        if self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self.channel.hang_up()

    def wait(self, patience: float) -> None:
        """Let it leave by itself, so that files which the function holds are flushed."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, patience))

    def reap(self) -> str:
        """End it and release all that it had. Says how it ended."""
        self.kill()
        code = self._process.wait()
        self.channel.close()
        self._descriptors.close()
        if code >= 0:
            return f"exit code {code}"
        hint = ", often for lack of memory" if -code == signal.SIGKILL else ""
        return f"signal {-code}, {signal.strsignal(-code)}{hint}"

    def disown(self) -> None:
        """In a forked copy of the parent, which must neither use the worker nor keep it alive."""
        self._process.returncode = 0
        self._descriptors.close()
