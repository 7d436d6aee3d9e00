"""Draws a language run's learning curve as a small SVG, for the README.

    uv run python benchmarks/curve_svg.py RUN docs/quickstart.svg [--title TEXT]

It shows the training reward, and each evaluation set's reward with its 95% interval. Its colours suit a light and a
dark page.
"""

import argparse
import math
import sys
from html import escape
from pathlib import Path

from rltrain.errors import InputError
from rltrain.tools.report.curves import curves
from rltrain.tools.report.run import ReportedRun

WIDTH, HEIGHT = 640, 270
LEFT, RIGHT, TOP, BOTTOM = 44, WIDTH - 16, 52, HEIGHT - 42
COLOURS, GREY = ["#3478e5", "#e8710a", "#1a9e6c", "#c850c0"], "#7d8590"
Points = list[list[float]]


def ticks(low: float, high: float, count: int, least: float = 0.0) -> list[float]:
    """Round numbers that enclose the range."""
    rough = max((high - low) / count, least) or 1.0
    power = 10.0 ** math.floor(math.log10(rough))
    gap = power * next(factor for factor in (1, 2, 5, 10) if factor * power >= rough * 0.999)
    first = math.floor(low / gap)
    return [place * gap for place in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = GREY) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def draw(training: Points, sets: dict[str, Points], title: str) -> str:
    values = [
        value for points in [[point[:2] for point in training], *sets.values()] for p in points for value in p[1:]
    ]
    levels, last = ticks(min(0, *values), max(values), 5), training[-1][0]

    def x(step: float) -> float:
        return round(LEFT + 8 + (RIGHT - LEFT - 16) * step / last, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    parts = [f"<title>{escape(title)}</title>", f'<g font-weight="600">{text(LEFT, 16, title, "start")}</g>']
    for level in levels:
        parts.append(f'<path d="M{LEFT} {y(level)}H{RIGHT}" stroke="{GREY}" opacity=".25"/>')
        parts.append(text(LEFT - 8, y(level) + 4, f"{level:g}", "end"))
    parts += [text(x(step), BOTTOM + 18, f"{step:,.0f}") for step in ticks(0, last, 9, least=1) if step <= last]
    parts.append(text((LEFT + RIGHT) / 2, HEIGHT - 6, "step"))
    line = " ".join(f"{x(step)},{y(value)}" for step, value, *_ in training)
    parts.append(
        f'<polyline points="{line}" fill="none" stroke="{COLOURS[0]}" stroke-width="2" stroke-linejoin="round"/>'
    )
    legend = [f'<tspan fill="{COLOURS[0]}">training reward</tspan>']
    for (name, points), colour in zip(sets.items(), COLOURS[1:], strict=False):
        words = f"{name}: {points[0][1]:.3f} to {points[-1][1]:.3f}, with 95% intervals"
        legend.append(f'<tspan dx="20" fill="{colour}">{escape(words)}</tspan>')
        for step, value, *bounds in points:
            if bounds:
                parts.append(f'<path d="M{x(step)} {y(bounds[0])}V{y(bounds[1])}" stroke="{colour}" stroke-width="2"/>')
            parts.append(f'<circle cx="{x(step)}" cy="{y(value)}" r="4" fill="{colour}"/>')
    parts.append(f'<text x="{LEFT}" y="36">{"".join(legend)}</text>')
    size = f'width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img" font-family="sans-serif" font-size="13">'
    return "\n".join([opening, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("run", type=Path)
    parser.add_argument("to", type=Path)
    parser.add_argument("--title", help="unset: the model's name")
    given = parser.parse_args()
    try:
        run = ReportedRun.open(given.run)
    except InputError as error:
        sys.exit(str(error))
    series = {name: curve["points"] for name, curve in curves(run)["series"].items()}
    if "reward/mean" not in series:
        sys.exit(f"{given.run} has no reward/mean to draw.")
    names = [dataset["name"] for dataset in run.settings["eval.datasets"]]
    sets = {name: series[key] for name in names[: len(COLOURS) - 1] if (key := f"eval/{name}/reward") in series}
    title = given.title or Path(run.settings["model.path"]).name
    given.to.write_text(draw(series["reward/mean"], sets, title), encoding="utf-8")


if __name__ == "__main__":
    main()
