"""A real Jupyter kernel, whose loop is always running and whose functions have no module."""

import sys
from contextlib import contextmanager

import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from tests.processes.conftest import eventually, has_ended

SECONDS = 60
# ipykernel notices the stop button in a cell that awaits only when something else wakes its loop.
FIRST_CELL = """
import asyncio, os, time
import asyncpipe as ap

async def keep_awake():
    while True:
        await asyncio.sleep(0.05)

ticking = asyncio.create_task(keep_awake())
"""


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def outputs(self, code, on_print=None):
        """The contents of what a cell sends, by the type of message."""
        outputs = {}

        def receive(message):
            outputs[message["msg_type"]] = message["content"]
            if message["msg_type"] == "stream":
                assert message["content"]["name"] == "stdout", message["content"]["text"]
                if on_print and "\n" in message["content"]["text"]:
                    on_print()

        self.client.execute_interactive(
            code, output_hook=receive, timeout=SECONDS, stop_on_error=False
        )
        return outputs

    def run(self, code, media="text/plain"):
        outputs = self.outputs(code)
        assert "error" not in outputs, "\n".join(outputs["error"]["traceback"])
        return outputs["execute_result"]["data"][media] if "execute_result" in outputs else None

    def interrupt(self, code):
        """Presses the stop button when the cell prints a line, and gives the error's name."""
        return self.outputs(code, self.manager.interrupt_kernel)["error"]["ename"]


@contextmanager
def kernel(folder):
    manager = KernelManager(ip="127.0.0.1", connection_file=str(folder / "kernel.json"))
    # Whatever kernels the machine has registered, use this interpreter.
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager._kernel_spec = KernelSpec(argv=command)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        manager.start_kernel(cwd=folder)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(SECONDS)
        notebook = Notebook(manager, client)
        notebook.run(FIRST_CELL)
        yield notebook
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with kernel(tmp_path_factory.mktemp("notebook")) as notebook:
        yield notebook


def test_every_way_to_iterate(notebook):
    notebook.run("async def double(x):\n    await asyncio.sleep(0)\n    return 2 * x")
    notebook.run("pipe = ap.range(4).map(double, concurrency=2).prefetch()")
    for cell in "[x for x in pipe]", "[x async for x in pipe]", "await pipe.collect()":
        assert notebook.run(cell) == "[0, 2, 4, 6]"


def test_a_run_goes_on_in_the_next_cell(notebook):
    assert notebook.run("run = ap.range(4).map(abs).prefetch().iterate()\nnext(run)") == "0"
    assert notebook.run("list(run)") == "[1, 2, 3]"
    assert notebook.run("run = ap.range(4).map(abs).prefetch().iterate()\nawait anext(run)") == "0"
    assert notebook.run("[x async for x in run]") == "[1, 2, 3]"


def test_a_cells_function_runs_on_processes_as_it_now_stands(notebook):
    notebook.run("def helper(x):\n    return x + 1\ndef work(x):\n    return helper(x)")
    notebook.run("pipe = ap.range(3).map(work, executor='process', concurrency=1)")
    assert notebook.run("list(pipe)") == "[1, 2, 3]"
    notebook.run("def helper(x):\n    return x + 10")
    assert notebook.run("await pipe.collect()") == "[10, 11, 12]"


def test_a_cells_classes_come_back_from_processes(notebook):
    notebook.run(
        "import dataclasses\n@dataclasses.dataclass\nclass Point:\n    x: int\n"
        "class Odd(Exception): pass\n"
        "def place(x):\n    if x % 2:\n        raise Odd(x)\n    return Point(x)"
    )
    notebook.run("run = ap.range(2).map(place, executor='process', concurrency=1).iterate()")
    assert notebook.run("next(run) == Point(0)") == "True"
    notebook.run("try:\n    next(run)\nexcept Odd as error:\n    caught = error")
    assert notebook.run("caught.args") == "(1,)"


def test_the_report_is_html(notebook):
    notebook.run("run = ap.range(9).map(abs, name='<b>mine').iterate()\nlist(run)")
    html = notebook.run("run.stats()", "text/html")
    assert "<table" in html
    assert "&lt;b&gt;mine" in html
    assert "<b>mine" not in html


@pytest.mark.parametrize("loop", ["for", "async for"])
def test_interrupting_a_cell_ends_its_run(notebook, loop):
    notebook.run(
        "closed = []\n"
        "async def stuck():\n"
        "    try:\n        yield 0\n        await asyncio.sleep(1000)\n"
        "    finally:\n        closed.append(True)"
    )
    cell = f"{loop} x in ap.from_iterable(stuck).prefetch():\n    print(x, flush=True)"
    assert notebook.interrupt(cell) in ("KeyboardInterrupt", "CancelledError")
    eventually(lambda: notebook.run("closed") == "[True]")
    assert notebook.run("list(ap.range(2).map(abs))") == "[0, 1]"


@pytest.mark.parametrize("loop", ["for", "async for"])
def test_interrupting_a_cell_ends_its_busy_worker(notebook, loop, tmp_path):
    marker = tmp_path / "pid"
    notebook.run(
        "def stuck(x):\n"
        f"    os.symlink(str(os.getpid()), {str(marker)!r})\n"
        "    time.sleep(1000)\n"
        "pipe = ap.range(1).map(stuck, executor='process', concurrency=1)"
    )

    def interrupt_once_busy():
        eventually(marker.is_symlink)
        notebook.manager.interrupt_kernel()

    cell = f"print(flush=True)\n{loop} x in pipe:\n    pass"
    error = notebook.outputs(cell, interrupt_once_busy)["error"]
    assert error["ename"] in ("KeyboardInterrupt", "CancelledError")
    eventually(lambda: has_ended(int(marker.readlink().name)))
    assert notebook.run("list(ap.range(2).map(abs, executor='process'))") == "[0, 1]"
