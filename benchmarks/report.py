"""What is printed while the benchmarks run, and the JSON that records a run."""

import importlib.metadata
import json
import platform
import textwrap
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness import CORES

_FORMAT_VERSION = 1
_TAGS = {"limit": " (limit)", "aside": " (not judged)"}


def figure(value):
    for scale, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= 0.9995 * scale:
            return f"{value / scale:.3g}{suffix}"
    return f"{value:.3g}"


def show_result(result):
    if result.status == "skipped":
        return
    if result.status == "ok":
        text = "   ".join(_summary(result, unit) for unit in result.samples)
    else:
        text = f"{result.status.upper()}: {textwrap.indent(result.detail, ' ' * 6).lstrip()}"
    print(f"  {result.name + _TAGS.get(result.role, ''):<52}{text}", flush=True)


def _summary(result, unit):
    samples = result.samples[unit]
    spread = f" ({figure(min(samples))} to {figure(max(samples))})" if len(samples) > 1 else ""
    return f"{figure(result.median(unit)):>7} {unit}{spread}"


def show_verdict(verdict, prefix="  ->"):
    judged = verdict.target and f"   target {verdict.target}: {verdict.outcome.upper()}"
    print(f"{prefix} {verdict.what} = {verdict.value:.3g}{judged}", flush=True)


def show_summary(finished, seconds):
    counts = Counter()
    print()
    for row, results, verdicts in finished:
        counts.update([verdict.outcome for verdict in verdicts] + [r.status for r in results])
        for result in results:
            if result.status in ("absent", "failed"):
                print(f"{row.name}: {result.name}: {result.status.upper()}")
        for verdict in verdicts:
            if verdict.outcome == "missed":
                show_verdict(verdict, f"{row.name}:")
    print(
        "Targets: {met} met, {missed} missed, {open} open. Contenders: {ok} checked, "
        "{failed} failed, {absent} absent, {skipped} left out.".format_map(counts),
        f"{seconds:.0f} s on {CORES} cores.",
    )


def save(path, finished, **settings):
    rows = [
        {
            "name": row.name,
            "about": row.about,
            "results": [
                asdict(result) | {"medians": {unit: result.median(unit) for unit in result.samples}}
                for result in results
            ],
            "verdicts": [asdict(verdict) for verdict in verdicts],
        }
        for row, results, verdicts in finished
    ]
    machine = {"cores": CORES, "system": platform.platform(), "python": platform.python_version()}
    record = {"version": _FORMAT_VERSION, **settings, "machine": machine, "packages": _packages()}
    path.write_text(json.dumps(record | {"rows": rows}, indent=1) + "\n")


def _packages():
    wanted = Path(__file__).with_name("requirements.txt").read_text().split()
    installed = {package.name.lower(): package for package in importlib.metadata.distributions()}
    return {name: installed[name].version if name in installed else None for name in wanted}
