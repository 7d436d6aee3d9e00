"""A run's metrics as curves of bounded size, and where its time went."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean

from rltrain.tools.report.run import Json, ReportedRun, Row

MAX_POINTS = 500
_PHASES = {"time/rollout": "Sampling and scoring", "time/train": "Training", "time/publish": "Syncing weights"}


def curves(run: ReportedRun) -> Json:
    """`series` has each metric's points, as [step, value] or, with a band, [step, value, low, high].

    `clock` has the seconds and the environment's steps that had passed at each of those steps.
    """
    series: defaultdict[str, list[list[float]]] = defaultdict(list)
    rows, bands = run.rows, {}
    for row in rows:
        for name, value in row.items():
            if name not in ("step", "env_steps") and not _is_bound(name, row):
                band, bounds = _band(name, row)
                series[name].append([row["step"], value, *bounds])
                if band:
                    bands[name] = band
    shown = {name: _curve(points, bands.get(name), run.nulls[name]) for name, points in series.items()}
    used = {point[0] for curve in shown.values() for point in curve["points"]}
    seconds = accumulate(row.get("time/step", 0) + row.get("time/eval", 0) for row in rows)
    counts_env_steps = any("env_steps" in row for row in rows)
    clock = {
        row["step"]: [round(passed, 3), row.get("env_steps", 0) if counts_env_steps else None]
        for row, passed in zip(rows, seconds, strict=True)
        if row["step"] in used
    }
    return {"series": shown, "clock": clock}


def _is_bound(name: str, row: Row) -> bool:
    estimate, _, end = name.rpartition("_")
    return name.startswith("eval/") and end in ("low", "high") and estimate in row


def _band(name: str, row: Row) -> tuple[str | None, list[float]]:
    if name.startswith("eval/") and f"{name}_low" in row and f"{name}_high" in row:
        return "95% interval", [row[f"{name}_low"], row[f"{name}_high"]]
    if name == "eval/return" and (deviation := row.get("eval/return_std")) is not None:
        return "± 1 deviation over episodes", [row[name] - deviation, row[name] + deviation]
    return None, []


def _curve(points: list[list[float]], band: str | None, nulls: int) -> Json:
    """Merged points keep their extremes as a band, so that a spike of one step stays in view."""
    last, merged = points[-1], math.ceil(len(points) / MAX_POINTS)
    constant = all(point[1] == last[1] for point in points)
    if merged > 1:
        batches = (points[start : start + merged] for start in range(0, len(points), merged))
        points = [_merge(batch) for batch in batches]
    points = [[step, *map(_rounded, values)] for step, *values in points]
    return {"points": points, "band": band, "merged": merged, "constant": constant, "last": last, "nulls": nulls}


def _merge(points: list[list[float]]) -> list[float]:
    values = [value for point in points for value in point[1:]]
    mean, low, high = fmean(point[1] for point in points), min(values), max(values)
    return [points[-1][0], mean, low, high] if low < high else [points[-1][0], low]


def _rounded(value: float) -> float:
    return value if isinstance(value, int) else float(f"{value:.5g}")


def time_spent(rows: Sequence[Row], is_control: bool) -> dict[str, float]:
    """Seconds by phase, over the whole run."""

    def total(name: str) -> float:
        return sum(row.get(name, 0) for row in rows)

    phases, rest = ({"time/env": "Environment"}, "Acting and learning") if is_control else (_PHASES, "Other")
    spent = {label: total(name) for name, label in phases.items()}
    spent |= {rest: total("time/step") - sum(spent.values()), "Evaluation": total("time/eval")}
    return {label: seconds for label, seconds in spent.items() if seconds >= 0.0005}
