"""Print the figures that `python -m benchmarks.grain --save` wrote as an SVG chart."""

import argparse
import json
import math
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path

from benchmarks.curves import Curve, crossing, duration, half_way

WIDTH, HEIGHT = 760, 380
LEFT, RIGHT, TOP, BOTTOM = 64, 560, 56, 320  # The edges of the plot.
INK, GRID = "#24292f", "#d8dee4"
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")  # Distinct to the colour-blind, too.


def draw(curves: Mapping[str, Curve], cpus: int) -> Iterator[str]:
    """The lines of the file."""
    sizes = sorted({size for curve in curves.values() for size, _ in curve})

    def x(size: float) -> int:
        along = math.log(size / sizes[0]) / math.log(sizes[-1] / sizes[0])
        return round(LEFT + (RIGHT - LEFT) * along)

    def y(share: float) -> int:
        return round(BOTTOM - (BOTTOM - TOP) * share)

    title = f"Share of the ideal speed-up on {cpus} CPUs"
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" '
        f'font-family="sans-serif" font-size="13" fill="{INK}" role="img"><title>{title}</title>'
    )
    yield f'<rect width="{WIDTH}" height="{HEIGHT}" rx="6" fill="white"/>'  # For dark pages.
    yield text(LEFT, TOP - 26, title, 'font-size="16" font-weight="bold"')
    for share in (0, 0.25, 0.5, 0.75, 1):
        stroke = f'stroke="{INK}" stroke-dasharray="4"' if share == 0.5 else f'stroke="{GRID}"'
        yield f'<path d="M{LEFT} {y(share)}H{RIGHT}" {stroke}/>'
        yield text(LEFT - 8, y(share) + 4, f"{share:.0%}", 'text-anchor="end"')
    for size in sizes:
        yield text(x(size), BOTTOM + 20, duration(size), 'text-anchor="middle"')
    yield text((LEFT + RIGHT) // 2, BOTTOM + 44, "CPU work in each task", 'text-anchor="middle"')

    legend = RIGHT + 24
    yield text(legend, TOP + 4, "Smallest task at 50%", 'font-weight="bold"')
    for index, (label, curve) in enumerate(curves.items()):
        color, row = COLORS[index % len(COLORS)], TOP + 26 * (index + 1)
        pen = f'fill="none" stroke="{color}" stroke-width="2.5" stroke-linejoin="round"'
        points = " ".join(f"{x(size)},{y(share)}" for size, share in curve)
        yield f'<polyline points="{points}" {pen}/>'
        if size := crossing(curve):
            yield f'<circle cx="{x(size)}" cy="{y(0.5)}" r="5" fill="{color}"/>'
        yield f'<path d="M{legend} {row}h18" {pen}/>'
        yield text(legend + 26, row + 4, f"{label}: {half_way(curve)}")
    yield "</svg>"


def text(x: int, y: int, words: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(words)}</text>'


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("figures", type=Path)
    print(*draw(**json.loads(parser.parse_args().figures.read_text())), sep="\n")


if __name__ == "__main__":
    main()
