"""All that needs a GPU, in under ten minutes: `python -m benchmarks.hardware`.

It runs the hardware tests and then the rows of `benchmarks.gpu`, and prints their figures as
Markdown for the manual. It needs pytest and the extras `image` and `cuda12` or `cuda13`. With a
build of PyTorch that has CUDA, it also tests tensors and times DataLoader. A part that outlasts its
time is stopped and counts as failed. The exit status is 1 if anything failed.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from time import monotonic
from xml.etree import ElementTree

from benchmarks import gpu
from benchmarks.harness import CORES, rows_of
from benchmarks.isolate import CHECKOUT, is_installed
from benchmarks.report import figure

SECONDS = 550
_SECONDS_TO_STOP = 5
_RESERVE_SECONDS = 90  # For each part still to come, so that one that hangs spoils no other.
_NEEDS = ["pytest", "cupy", "nvidia.nvimgcodec", "PIL", "simplejpeg", "cv2"]
# These are asked in other processes, so that this one holds none of the GPU's memory.
_DESCRIBE_GPU = """
import cupy
runtime = cupy.cuda.runtime
name = runtime.getDeviceProperties(0)["name"].decode()
major, rest = divmod(runtime.runtimeGetVersion(), 1000)
print(f"{name}, CUDA {major}.{rest // 10}, CuPy {cupy.__version__}")
"""
_DESCRIBE_TORCH = "import torch; torch.zeros(1).cuda(); print('PyTorch', torch.__version__)"


def ask(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def run_module(arguments, seconds):
    """Why `python -m` failed with these arguments, or "" if it did not."""
    with subprocess.Popen([sys.executable, "-m", *arguments], cwd=CHECKOUT) as process:
        try:
            status = process.wait(seconds)
            return f"exit status {status}" if status else ""
        except subprocess.TimeoutExpired:
            process.terminate()  # The benchmarks then end their own children.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)
            process.kill()
            return f"stopped after {seconds:.0f} seconds"


def count_tests(path):
    counts = ElementTree.parse(path).find("testsuite").attrib
    failed, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
    passed = int(counts["tests"]) - failed - skipped
    return f"Of the hardware tests, {passed} passed, {failed} failed and {skipped} were skipped."


def table(row):
    """A row of the benchmarks' JSON as lines of Markdown."""
    lines = [f"| {row['about']} | Items a second | Least to most |", "|---|---|---|"]
    for result in row["results"]:
        name = result["name"] + (" (limit)" if result["role"] == "limit" else "")
        if result["status"] == "ok":
            rates = result["samples"]["items/s"]
            median, spread = result["medians"]["items/s"], (min(rates), max(rates))
            lines.append(f"| {name} | {figure(median)} | {' to '.join(map(figure, spread))} |")
        else:
            lines.append(f"| {name} | {result['status']} | |")
    lines.append("")
    for verdict in row["verdicts"]:
        ratio = f"- {verdict['what']} = {verdict['value']:.3g}"
        lines.append(f"{ratio}; target {verdict['target']}: {verdict['outcome']}")
    return lines


def run_parts(folder, row_options):
    """The lines of the report, and the failure of each part that had one."""
    ends, tests = monotonic() + SECONDS, folder / "tests.xml"
    parts = {"tests": ["pytest", "-m", "gpu", "-q", "-rfEs", f"--junitxml={tests}"]}
    for name in rows_of(gpu.__name__):
        parts[name] = ["benchmarks", f"gpu:{name}", f"--json={folder / name}.json", *row_options]
    failures = {}
    for done, (name, arguments) in enumerate(parts.items(), 1):
        seconds = ends - monotonic() - _RESERVE_SECONDS * (len(parts) - done)
        if failure := run_module(arguments, seconds):
            failures[name] = failure
    lines = [count_tests(tests)] if tests.exists() else []
    for path in sorted(folder.glob("*.json")):
        lines += ["", *table(json.loads(path.read_text())["rows"][0])]
    return lines, failures


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.hardware", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes: checks, but no figures")
    is_quick = parser.parse_args().quick
    if missing := [name for name in _NEEDS if not is_installed(name)]:
        sys.exit(f'{", ".join(missing)} not installed: pip install pytest ".[cuda12,image]"')
    device, torch = ask(_DESCRIBE_GPU), ask(_DESCRIBE_TORCH)
    if device.returncode:
        sys.exit(f"{device.stderr}CuPy finds no GPU that it can use")
    options = ["--quick"] if is_quick else []
    if torch.returncode:
        options += ["--only=ours", "--only=aside", "--only=limit"]
    with tempfile.TemporaryDirectory() as folder:
        lines, failures = run_parts(Path(folder), options)
    peers = torch.stdout.strip() or "no PyTorch with CUDA, and so no peers"
    print(f"\nOn {device.stdout.strip()} and {CORES} cores, with {peers}.")
    print("A quick run measures no speed." if is_quick else "Figures are medians of three passes.")
    print(*lines, sep="\n")
    for name, failure in failures.items():
        print(f"\nFAILED: {name}: {failure}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(int(main()))
