"""Runs a script, and fails if it leaves a gloo thread, which may abort the interpreter's exit."""

import contextlib
import runpy
import sys
import time
from pathlib import Path


def gloo_threads():
    time.sleep(0.5)  # A new thread has yet to name itself, and a joined one to leave /proc.
    found = set()
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if "gloo" in name.read_text():
                found.add(name.parent.name)
    return found


if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    assert not gloo_threads()
    print("no gloo thread is left")
