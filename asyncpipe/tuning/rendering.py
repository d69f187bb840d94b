"""A report as text and as HTML, both made from its plain-dict form."""

from html import escape
from typing import Any

_HEADINGS = (
    "stage", "elements", "a second", "busy", "waiting", "concurrency", "buffered", "retries",
    "skipped",
)  # fmt: skip


def _cells(stage: dict[str, Any], seconds: float) -> list[str]:
    return [
        "  " * stage["depth"] + " ".join(stage["name"].split()),
        f"{stage['elements']:,}",
        f"{stage['rate']:,.0f}" if stage["rate"] >= 100 else f"{stage['rate']:.1f}",
        f"{stage['busy'] / (seconds or 1):.0%}",
        f"{stage['waiting'] / (seconds or 1):.0%}",
        str(stage["concurrency"]),
        f"{stage['buffered_bytes'] / 1e6:,.1f} MB",
        f"{stage['retries']:,}",
        f"{stage['skipped']:,}",
    ]


def table(report: dict[str, Any]) -> str:
    rows = [list(_HEADINGS), *(_cells(stage, report["seconds"]) for stage in report["stages"])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]
    return "\n".join([*lines, report["advice"]])


def html(report: dict[str, Any]) -> str:
    rows = [_row("th", list(_HEADINGS), {}, bold=True)]
    for stage in report["stages"]:
        cells = _cells(stage, report["seconds"])
        slowest = stage["name"] == report["bottleneck"]
        bars = {3: "#e4572e99" if slowest else "#4c78a899", 4: "#88888855"}
        rows.append(_row("td", cells, bars, bold=slowest))
    return (
        f'<div><table style="border-collapse:collapse">{"".join(rows)}</table>'
        f"<p>{escape(report['advice'])}</p></div>"
    )


def _row(tag: str, cells: list[str], bars: dict[int, str], *, bold: bool) -> str:
    parts = []
    for column, text in enumerate(cells):
        style = f"padding:3px 10px;white-space:pre;text-align:{'right' if column else 'left'}"
        if column in bars:  # The cell's text is its percentage.
            fill = f"linear-gradient(90deg,{bars[column]} {text},transparent {text})"
            style += f";min-width:110px;background:{fill}"
        parts.append(f'<{tag} style="{style}">{escape(text)}</{tag}>')
    return f'<tr style="font-weight:{"bold" if bold else "normal"}">{"".join(parts)}</tr>'
