"""No thread of ours is at work when the interpreter ends, since in C++ that aborts it."""

import subprocess
import sys
import textwrap
from importlib.util import find_spec

import pytest

# Like a tensor, an Element lets go of the GIL while it is freed.
PRELUDE = """
import asyncio, atexit, os, threading, time
import asyncpipe as ap

def note(mark):
    os.write(1, mark)

class Element:
    def __init__(self, _=None):
        made.release()

    def __del__(self, note=note, sleep=time.sleep):
        note(b"(")
        sleep(0.03)
        note(b")")

made = threading.Semaphore(0)

def reading_ahead():
    run = ap.range(8).map(Element, concurrency=1).prefetch(8).iterate()
    next(run)
    for _ in range(8):
        made.acquire()
    return run
"""


def output_of(*parts):
    code = "".join(map(textwrap.dedent, parts))
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(
    "ending",
    [
        "run = reading_ahead()",
        "reading_ahead().close()",
        "atexit.register(lambda: reading_ahead().close()); list(ap.range(1))",
    ],
    ids=["held in a global", "closed last", "in an earlier atexit handler"],
)
def test_what_was_read_ahead_is_freed_before_the_end(ending):
    marks = output_of(PRELUDE, ending)
    assert marks.count("(") == marks.count(")") == 8


def test_a_result_that_comes_after_the_close_is_freed_before_the_end():
    ending = """
        def late(x):
            if x:
                started.set()
                time.sleep(0.2)
                return Element()
        started = threading.Event()
        with ap.range(2).map(late, executor="thread", concurrency=2).iterate() as run:
            next(run)
            started.wait()
    """
    assert output_of(PRELUDE, ending) == "()"


@pytest.mark.parametrize(
    "start",
    [
        "list(ap.range(1).map(leave_work))",
        "service = ap.requests().map(leave_work).serve().__enter__(); service.call(0)",
    ],
    ids=["of for", "of a service"],
)
def test_a_loop_finishes_its_turn(start):
    work = """
        async def leave_work(_):
            asyncio.get_running_loop().call_later(0.1, work)
        def work():
            note(b"(")
            made.release()
            time.sleep(0.3)
            note(b")")
    """
    assert output_of(PRELUDE, work, start, "\nmade.acquire()") == "()"


@pytest.mark.slow
def test_a_call_that_computes_gets_longer_than_one_that_is_blocked():
    ending = """
        def call(x):
            if x:
                made.release()
            if x == 1:
                ends = time.monotonic() + 2.5
                while time.monotonic() < ends:
                    pass
                note(b"computed")
            elif x == 2:
                threading.Event().wait()
        run = ap.range(3).map(call, executor="thread", concurrency=3).iterate()
        next(run), made.acquire(), made.acquire()
    """
    assert output_of(PRELUDE, ending) == "computed"


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_a_script_ends_with_tensors_in_its_buffers():
    ending = """
        import torch
        def tensors(_):
            made.release()
            return [torch.zeros(2) for _ in range(3000)]
        run = ap.range(20).map(tensors).prefetch(20).iterate()
        next(run)
        for _ in range(20):
            made.acquire()
    """
    assert output_of(PRELUDE, ending) == ""
