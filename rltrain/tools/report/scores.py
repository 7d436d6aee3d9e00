"""The figures at the top of the page: each score's first and last value, with the steps that they are from."""

import re
from itertools import chain

from rltrain.runs import outcome
from rltrain.tools.report.run import Json, ReportedRun, Row

_SCORE = re.compile(r"reward/mean|distill/kl|episode/return|eval/return|eval/(?P<set>.+)/(reward|pass@\d+)")
_FAULTS = {"unscored": "unscored", "errors": "failed", "timeouts": "timed out", "truncated": "cut off"}


def scores(run: ReportedRun) -> list[Json]:
    """Every evaluation set's, and then training's."""
    names = dict.fromkeys(chain(*run.rows, run.nulls))
    found = [score for name in names if (score := _SCORE.fullmatch(name))]
    found.sort(key=lambda score: not score[0].startswith("eval/"))
    return [_score(run, score[0], score["set"]) for score in found]


def _score(run: ReportedRun, name: str, eval_set: str | None) -> Json:
    section, remarks = name.rpartition("/")[0], []
    # A step at which nothing was scored counts, or an earlier value would stand for it.
    rows = [row for row in run.rows if name in row or f"{section}/unscored" in row]
    if eval_set:
        if len(comparable := outcome.since_questions_changed(run.folder, rows, eval_set)) < len(rows):
            remarks.append("since its questions changed")
        rows = comparable
        datasets = run.settings.get("eval.datasets") or ()
        if group := next((one.get("engine_group") for one in datasets if one["name"] == eval_set), None):
            remarks.append(f"by the frozen group {group}, not the policy")
    ends = [rows[0], rows[-1]] if len(rows) > 1 else rows
    return {"name": name, "about": ", ".join(remarks), "values": [_value(run, name, row) for row in ends]}


def _value(run: ReportedRun, name: str, row: Row) -> Json:
    section, step = name.rpartition("/")[0], int(row["step"])
    return {
        "value": row.get(name),
        "when": f"at {run.moment(step)}" if step else "before training",
        "interval": [row[bound] for bound in (f"{name}_low", f"{name}_high") if bound in row],
        "faults": [f"{count:,.0f} {word}" for key, word in _FAULTS.items() if (count := row.get(f"{section}/{key}"))],
    }
