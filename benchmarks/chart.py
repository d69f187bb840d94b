"""The README's chart: `python -m benchmarks.chart results.json > docs/ratios.svg`.

One bar for each row that has a peer: asyncpipe under `async for`, over the fastest of its peers.
"""

import json
import math
import statistics
import sys
from html import escape
from pathlib import Path

WIDTH, LINE, LEVEL, PER_DOUBLING = 720, 22, 250, 80


def ratios(rows):
    for row in rows:
        rates = [
            (result["role"], result["name"], statistics.median(result["samples"]["items/s"]))
            for result in row["results"]
            if "items/s" in result["samples"]
        ]
        peers = [(rate, name) for role, name, rate in rates if role == "peer"]
        if peers:
            ours = next(rate for role, _, rate in rates if role == "ours")
            yield ours / max(peers)[0], row["name"], max(peers)[1].split(",")[0]


def svg(bars):
    height = LINE * (len(bars) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="18" font-weight="bold">Speed over the fastest peer (log scale)</text>',
    ]
    for line, (ratio, row, peer) in enumerate(sorted(bars, reverse=True)):
        top, length = LINE * line + 32, PER_DOUBLING * math.log2(ratio)
        colour = "#4c78a8" if ratio >= 1 else "#e4572e"
        parts += [
            f'<text x="10" y="{top + 12}">{escape(row)}</text>',
            f'<rect x="{LEVEL + min(0, length):.0f}" y="{top}" width="{max(1, abs(length)):.0f}" '
            f'height="15" fill="{colour}"/>',
            f'<text x="{LEVEL + max(0, length) + 6:.0f}" y="{top + 12}">{ratio:.2g}x '
            f'<tspan fill="#666">{escape(peer)}</tspan></text>',
        ]
    parts.append(f'<path d="M{LEVEL} 28V{height - 10}" stroke="#333"/></svg>')
    return "\n".join(parts)


if __name__ == "__main__":
    print(svg(list(ratios(json.loads(Path(sys.argv[1]).read_text())["rows"]))))
