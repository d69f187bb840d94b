"""Run asyncpipe and its peers side by side, check their outputs, and judge the targets.

It needs Linux, the packages in benchmarks/requirements.txt and, for the HTTP rows, nginx with the
echo module (Debian's nginx-light). The exit status is 1 if a contender failed or gave wrong
output; a missed target is only reported. `python -m benchmarks pipelines --help` describes a
second command, which times many everyday pipelines beside plain Python.
"""

import argparse
import contextlib
import importlib.util
import signal
import sys
from time import perf_counter

from benchmarks import arguments, corpus, isolate, nginx, report, rows, targets
from benchmarks.harness import rows_of
from benchmarks.pipelines import command as pipelines


def parse(standard):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    known = [row for module in standard for row in rows_of(module).values()]
    names = " ".join(row.name for row in known if not row.variant_of)
    variants = " ".join(row.name for row in known if row.variant_of)
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="row",
        help=f"by default all of: {names}. A module (operators, autotune, overhead, "
        "shapes, classifier, gpu, packing, table_readers, json_arrays, class_folders, zips) "
        "stands for its rows, and module:text for those so named",
    )
    parser.add_argument(
        "--only",
        action="append",
        metavar="NAME",
        help="run the contenders whose name or role (ours, peer, limit) contains NAME; repeatable",
    )
    parser.add_argument(
        "--best",
        action="store_true",
        help="run only asyncpipe and the contender to beat, in the rows that name one",
    )
    parser.add_argument(
        "--variants",
        action="store_true",
        help=f"also run the chosen rows' variants, which can be named too: {variants}",
    )
    options = arguments.parse(parser, sys.argv[1:])
    chosen = []
    for name in options.rows or [None]:
        found = find(name, standard, options.variants)
        chosen += found or parser.error(f"no row {name!r}; choose from: {names} {variants}")
    options.rows = [
        (module, row)
        for module, row in chosen
        if any(wanted(row, c, options) for c in entries(row))
    ]
    if not options.rows:
        parser.error(f"no contender in these rows matches --only {' or '.join(options.only)}")
    return options


def find(name, standard, variants=False):
    """The (module, row) pairs that a name stands for; for None, all the standard ones."""
    pairs = [(module, row) for module in standard for row in rows_of(module).values()]

    def matches(row):
        if row.variant_of and name != row.name:
            return variants and name in (None, row.variant_of)
        return name in (None, row.name)

    if found := [(module, row) for module, row in pairs if matches(row)]:
        return found
    name, _, only = name.partition(":")
    for module in (f"benchmarks.rows.{name}", f"benchmarks.{name}"):
        if name.isidentifier() and importlib.util.find_spec(module):
            return [(module, row) for row in rows_of(module).values() if only in row.name]
    return []


def entries(row):
    return row.contenders.values()


def wanted(row, contender, options):
    only_best = options.best and any(other.best for other in entries(row))
    if only_best and contender.role != "ours" and not contender.best:
        return False
    label = f"{contender.name} {contender.role}".lower()
    return not options.only or any(part.lower() in label for part in options.only)


def run_row(module, row, options):
    for part in row.data:
        corpus.build(part)
    print(f"\n{row.name}: {row.about}", flush=True)
    sized = [(contender, row.items(contender, options.quick)) for contender in entries(row)]
    chosen = [entry for entry in sized if wanted(row, entry[0], options)]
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
    if sys.argv[1:2] == ["pipelines"]:
        return pipelines.main(sys.argv[2:])
    options = parse(rows.MODULES)
    began, finished = perf_counter(), []
    for module, row in options.rows:
        finished.append(run_row(module, row, options))
        if options.json:
            report.save(options.json, finished, quick=options.quick, repeat=options.repeat)
    report.show_summary(finished, perf_counter() - began)
    return any(result.status == "failed" for _, results, _ in finished for result in results)


if __name__ == "__main__":
    sys.exit(int(main()))
