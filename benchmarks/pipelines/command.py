"""Time everyday pipelines beside plain Python, NumPy or pyarrow, and compare their outputs.

A ratio is asyncpipe's speed over the plain version's, so above 1 is faster. The table begins with
the worst ratio at the large size. The exit status is 1 if a pipeline failed or gave wrong output.
"""

import argparse
import sys
from time import perf_counter

from benchmarks import arguments, isolate, report
from benchmarks.harness import rows_of
from benchmarks.pipelines import MODULES
from benchmarks.pipelines.comparison import LOOPS, SMALL

_SIZES = ("large", "small")


def parse(argv):
    known = [(module, row) for module in MODULES for row in rows_of(module).values()]
    names = " ".join(row.name for _, row in known)
    parser = argparse.ArgumentParser("python -m benchmarks pipelines", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"names, or parts of names, among: {names}")
    options = arguments.parse(parser, argv)
    for name in options.names:
        if not any(name in row.name for _, row in known):
            parser.error(f"no pipeline {name!r}; choose from: {names}")
    parts = options.names or [""]
    options.rows = [(module, row) for module, row in known if any(p in row.name for p in parts)]
    return options


def ratios(result, size):
    return [result.median(f"{size}, plain") / result.median(f"{size}, {loop}") for loop in LOOPS]


def table(results):
    """The lines that show results, which are given by the pipelines' names."""

    def line(name, count, cells):
        return f"{name:<25}{count:>9}" + "".join(f"{cell:>11}" for cell in cells)

    def cells(result, size):
        milliseconds = [result.median(f"{size}, {side}") for side in (LOOPS[0], "plain")]
        return [f"{ratio:.2g}" for ratio in ratios(result, size)] + [
            report.figure(ms) for ms in milliseconds
        ]

    yield line("", "", ["large:", "", "", "", f"{SMALL}:"])
    yield line("pipeline", "elements", [*LOOPS, "async ms", "plain ms"] * len(_SIZES))
    measured = {name: result for name, result in results.items() if result.status == "ok"}
    for name, result in sorted(measured.items(), key=lambda item: min(ratios(item[1], "large"))):
        yield line(name, result.items, [cell for size in _SIZES for cell in cells(result, size)])
    for name, result in results.items():
        if name not in measured:
            yield f"{name}: {result.status.upper()}: {result.detail}"


def main(argv):
    options, began, finished = parse(argv), perf_counter(), []
    for module, row in options.rows:
        print(row.name, end=" ", file=sys.stderr, flush=True)
        entries = [(each, row.items(each, options.quick)) for each in row.contenders.values()]
        finished.append((row, isolate.run(module, row, entries, options.repeat), []))
    results = {row.name: result for row, [result], _ in finished}
    print("\n", *table(results), f"{perf_counter() - began:.0f} s", sep="\n")
    if options.json:
        report.save(options.json, finished, quick=options.quick, repeat=options.repeat)
    return any(result.status == "failed" for result in results.values())
