"""Run asyncpipe and its peers side by side, check their outputs, and judge the targets.

It needs Linux, the packages in benchmarks/requirements.txt and, for the HTTP rows, nginx with the
echo module (Debian's nginx-light). The exit status is 1 if a contender failed or gave wrong
output; a missed target is only reported.
"""

import argparse
import contextlib
import importlib.util
import signal
import sys
from pathlib import Path
from time import perf_counter

from benchmarks import corpus, isolate, nginx, report, rows, targets
from benchmarks.harness import rows_of


def parse(standard):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names = " ".join(name for module in standard for name in rows_of(module))
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="row",
        help=f"by default all of: {names}. A module (operators, autotune, overhead, "
        "shapes, classifier, gpu) stands for its rows, and module:text for those so named",
    )
    parser.add_argument(
        "--only",
        action="append",
        metavar="NAME",
        help="run the contenders whose name or role (ours, peer, limit) contains NAME; repeatable",
    )
    parser.add_argument("--repeat", type=int, metavar="N", help="timed passes (default 3)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: checks, but no figures")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    if options.repeat is None:
        options.repeat = 1 if options.quick else 3
    if options.repeat < 1:
        parser.error("--repeat must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    chosen = []
    for name in options.rows or [None]:
        chosen += find(name, standard) or parser.error(f"no row {name!r}; choose from: {names}")
    options.rows = [(m, row) for m, row in chosen if any(wanted(c, options) for c in entries(row))]
    if not options.rows:
        parser.error(f"no contender in these rows matches --only {' or '.join(options.only)}")
    return options


def find(name, standard):
    """The (module, row) pairs that a name stands for; for None, all the standard ones."""
    pairs = [(module, row) for module in standard for row in rows_of(module).values()]
    if found := [(module, row) for module, row in pairs if name in (None, row.name)]:
        return found
    name, _, only = name.partition(":")
    for module in (f"benchmarks.rows.{name}", f"benchmarks.{name}"):
        if name.isidentifier() and importlib.util.find_spec(module):
            return [(module, row) for row in rows_of(module).values() if only in row.name]
    return []


def entries(row):
    return row.contenders.values()


def wanted(contender, options):
    label = f"{contender.name} {contender.role}".lower()
    return not options.only or any(part.lower() in label for part in options.only)


def run_row(module, row, options):
    for part in row.data:
        corpus.build(part)
    print(f"\n{row.name}: {row.about}", flush=True)
    sized = [(contender, row.items(contender, options.quick)) for contender in entries(row)]
    chosen = [entry for entry in sized if wanted(entry[0], options)]
    with nginx.serving(corpus.ROOT) if row.http else contextlib.nullcontext():
        results = isolate.run(module, row, chosen, options.repeat)
    for result in results:
        report.show_result(result)
    results += [
        isolate.Result(c.name, c.role, n, "skipped") for c, n in sized if (c, n) not in chosen
    ]
    verdicts = [] if options.quick else targets.verdicts(row, results)
    for verdict in verdicts:
        report.show_verdict(verdict)
    return row, results, verdicts


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that our children are ended.
    options = parse(rows.MODULES)
    if options.quick:
        print("Quick run: outputs are checked, but the sizes are too small to judge any speed.")
    began, finished = perf_counter(), []
    for module, row in options.rows:
        finished.append(run_row(module, row, options))
        if options.json:
            report.save(options.json, finished, quick=options.quick, repeat=options.repeat)
    report.show_summary(finished, perf_counter() - began)
    return any(result.status == "failed" for _, results, _ in finished for result in results)


if __name__ == "__main__":
    sys.exit(int(main()))
