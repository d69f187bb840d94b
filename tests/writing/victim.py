"""Writers that are meant to die. Each line of input is a job, which a fresh fork runs."""

import errno
import importlib
import itertools
import json
import os
import resource
import signal
import sys

import asyncpipe as ap
from tests.writing.support import write_job

STEPS = {"open", "os.link", "os.rename", "os.remove", "os.mkdir", "os.fsync"}
FINISHED, FAILED = 0, 3


def at_step(number, folder, act):
    """Acts just before the writer's n-th change to the disk."""
    steps, fsync = itertools.count(), os.fsync

    def hook(event, arguments):
        if event in STEPS and str(arguments[0]).startswith(folder) and next(steps) == number:
            act(event)

    sys.addaudithook(hook)
    os.fsync = lambda descriptor: sys.audit("os.fsync", folder) or fsync(descriptor)


def kill(event):
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk(event):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def run(folder, format, options=None, fault=None, step=None, room=None):
    if fault:
        at_step(step, folder, {"kill": kill, "full": fill_disk}[fault])
    if room is not None:  # The system itself then fails a write half way.
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    try:
        write_job(folder, format, options)
    except ap.StorageError:
        return FAILED
    return FINISHED


if __name__ == "__main__":
    for name in "job", "encoders.parquet", "encoders.tfrecord":
        importlib.import_module(f"asyncpipe.writing.{name}")
    importlib.import_module("pyarrow.compute")
    for line in sys.stdin:
        if not (pid := os.fork()):
            print(os.getpid(), flush=True)
            os._exit(run(**json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
