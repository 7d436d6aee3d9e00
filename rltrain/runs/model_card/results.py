"""The figures for a model card, from a run's metrics up to the step that is exported."""

import re
from collections.abc import Iterator, Sequence
from statistics import fmean

from rltrain.runs.folder import RunFolder
from rltrain.runs.model_card.stage import Point, Result
from rltrain.runs.outcome import held_out_losses, since_questions_changed
from rltrain.runs.remedies import Row

_SAMPLED, _SCORED = r"reward|pass@\d+", "loss|accuracy|margin"
"""An evaluation set's metrics, from the policy's responses and from the set's own."""
_CURVES = ("reward/mean", "distill/kl", "loss/sft", "loss/dpo", "dpo/accuracy", "episode/return")
_WINDOW = 5
"""One step's figure is mostly noise."""


def measured(run: RunFolder, rows: Sequence[Row], sets: Sequence[str], replays: bool) -> Iterator[Result]:
    """`sets` are the evaluation sets that the policy answered. A run that `replays` rollouts earned no reward."""
    for name in sets:
        prefix = f"eval/{name}/"
        sampled = since_questions_changed(run, [row for row in rows if f"{prefix}reward" in row], name)
        for own, names in [(sampled, _SAMPLED), (held_out_losses(run, rows, name), _SCORED)]:
            for key in own[-1] if own else ():
                if re.fullmatch(f"{re.escape(prefix)}({names})", key):
                    yield from _result(key, own, 1)
    yield from _result("eval/return", rows, 1)
    for key in _CURVES:
        if not (replays and key == "reward/mean"):
            yield from _result(key, rows, _WINDOW)


def _result(key: str, rows: Sequence[Row], window: int) -> Iterator[Result]:
    if own := [row for row in rows if key in row]:
        window = max(1, min(window, len(own) // 3))
        yield Result(metric=key, first=_point(key, own[:window]) if own[1:] else None, last=_point(key, own[-window:]))


def _point(key: str, rows: Sequence[Row]) -> Point:
    low, high = (rows[0].get(f"{key}_{end}") for end in ("low", "high"))
    interval = None if low is None or high is None else (low, high)
    steps = int(rows[0]["step"]), int(rows[-1]["step"])
    return Point(value=fmean(row[key] for row in rows), steps=steps, interval=interval)
