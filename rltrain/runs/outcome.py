"""Whether a run improved: by its evaluations and their intervals where it has them, else by its training curve."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

from rltrain.config.schema.supervised import SUPERVISED_KINDS
from rltrain.runs import answers, remedies
from rltrain.runs.folder import RunFolder
from rltrain.runs.provenance import of_evaluation_set
from rltrain.runs.remedies import Row

_STANDARD_ERRORS = 2.5
"""A change in a training curve counts from here. More than the usual 2, since the noise is itself an estimate."""
_ENOUGH_GROUPS = 4
"""For the spread of a step's rewards to show how prompts differ."""
_CURVES = {
    "distill/kl": "KL to the teacher",
    "reward/without_noise": "reward",
    "reward/mean": "reward",
    "episode/return": "return",
    "loss/sft": "loss",
    "loss/dpo": "loss",
}
"""A run is judged by the first of these that it has."""
_FALLING = ("distill/kl", "loss/sft", "loss/dpo")
_SAME_LOSS = 0.01
"""Held-out losses that differ by less than this share count as level. They are of the same tokens, with no sampling."""
_UNKNOWN = "Nothing shows whether it improved. Give it held-out prompts, with data.test."
_NARROW = "Train on more prompts like the evaluation's, or for fewer steps, and check that the reward cannot be gamed."
_OVERFITTED = "Train on more rows like the evaluation's, or lower data.epochs or optim.lr."
_TRAINING_ONLY = "Nothing improved in the evaluation, though training did."
_UNCONFIRMED = "Training improved, but the evaluation cannot tell its own gain from noise. Evaluate on more prompts."


class Trend(NamedTuple):
    """How a score moved over a run, in words and beside its noise."""

    text: str
    gain: float
    noise: float
    """How large a gain or a loss could be by chance."""

    @property
    def rose(self) -> bool:
        return self.gain > self.noise

    @property
    def fell(self) -> bool:
        return self.gain < -self.noise


class Outcome(NamedTuple):
    """The lines with which a run ends."""

    figures: list[str]
    verdict: str
    """What the figures alone would let a reader miss, and what to try. Empty for a run that clearly improved."""


def assess(folder: RunFolder, settings: Mapping[str, Any]) -> Outcome:
    """`settings` are by dotted key."""
    rows = [{name: value for name, value in row.items() if value is not None} for row in folder.metrics.read()]
    if not rows or settings.get("rollout.only") or settings.get("critic.only"):
        return Outcome([], "")
    figures: list[str] = []
    evaluations: dict[str, Trend] = {}
    for name in [dataset["name"] for dataset in settings.get("eval.datasets") or () if not dataset.get("engine_group")]:
        evaluated = [row for row in rows if f"eval/{name}/unscored" in row or f"eval/{name}/reward" in row]
        if len(own := since_questions_changed(folder, evaluated, name)) > 1:
            figures.append((change := _evaluation(name, own)).text)
            # A set that is level since the middle of the run may still have gained before it.
            if own[0]["step"] == 0 or change.rose or change.fell:
                evaluations[name] = change
        elif own:
            figures.append(f"{name}: reward {_score(own[0], name)} after step {own[0]['step']}.")
        if len(losses := held_out_losses(folder, rows, name)) > 1:
            figures.append((change := _held_out_loss(name, losses)).text)
            # A loss can rise while the responses get better, so the reward has the say where it has moved.
            if not (name in evaluations and (evaluations[name].rose or evaluations[name].fell)):
                evaluations[name] = change
    # Replayed rewards are those of the run that sampled them.
    training = None if settings.get("rollout.load") else _training(rows, settings.get("rollout.prompts_per_step") or 0)
    if training and not any(change.rose for change in evaluations.values()):
        figures.insert(0, training.text)
    if not evaluations and not training:
        return Outcome(figures, "" if figures or settings.get("kind") == "control" else _UNKNOWN)
    narrow = _OVERFITTED if settings.get("kind") in SUPERVISED_KINDS else _NARROW
    remedy = partial(remedies.choose, folder.path, settings, rows)
    return Outcome(figures, _verdict(evaluations, training, remedy, narrow))


def _verdict(
    evaluations: Mapping[str, Trend], training: Trend | None, remedy: Callable[[bool], str], narrow: str
) -> str:
    """`remedy` is told whether the run got worse. `narrow` is the advice for a gain that does not carry over."""
    judged = [*evaluations.values()] or [*filter(None, [training])]
    worse_sets = [name for name, change in evaluations.items() if change.fell]
    if any(change.rose for change in judged):
        return f"The run got worse on {', '.join(worse_sets)}. {narrow}" if worse_sets else ""
    is_up, is_worse = any(change.gain > 0 for change in judged), any(change.fell for change in judged)
    if training and training.rose:
        return _UNCONFIRMED if is_up and not is_worse else f"{_TRAINING_ONLY} {narrow}"
    finding = ": it got worse" if is_worse else " beyond the noise" if is_up else ""
    return f"Nothing improved{finding}. {remedy(is_worse)}"


def since_questions_changed(folder: RunFolder, rows: Sequence[Row], name: str) -> list[Row]:
    """Of the rows that evaluate a set, those that asked the last one's questions. A resumed run may ask others."""

    def questions(row: Row) -> set[tuple[int, str]]:
        """Empty where the file is gone or damaged."""
        with suppress(OSError, ValueError, TypeError):
            responses = answers.read(folder.answers, int(row["step"]))
            return {(one.row, str(one.question)) for one in responses if one.dataset == name}
        return set()

    if len(rows) > 1 and (last := questions(rows[-1])):
        rows = rows[next(place for place, row in enumerate(rows) if questions(row) in (last, set())) :]
    return list(rows)


def held_out_losses(folder: RunFolder, rows: Sequence[Row], name: str) -> list[Row]:
    """The rows with a set's loss, since that set last changed."""
    changed = folder.last_change(of_evaluation_set(name))
    own = [row for row in rows if f"eval/{name}/loss" in row]
    return [row for row in own if changed is None or row["step"] > changed] or own[-1:]


def _held_out_loss(name: str, rows: Sequence[Row]) -> Trend:
    key, first, last = f"eval/{name}/loss", rows[0], rows[-1]
    before, after = (f"after step {row['step']}" if first["step"] else "" for row in (first, last))
    text = f"{name}: loss {first[key]:.3f} {before or 'before training'}, {last[key]:.3f} {after or 'after'}."
    best, noise = min(rows, key=lambda row: row[key]), _SAME_LOSS * first[key]
    if best is not first and last[key] - best[key] > noise:
        text += f" It was {best[key]:.3f} after step {best['step']}, so the later steps overfitted."
    return Trend(text, first[key] - last[key], noise)


def _evaluation(name: str, rows: Sequence[Row]) -> Trend:
    key, first, last = f"eval/{name}/reward", rows[0], rows[-1]
    before, after = (f"after step {row['step']}" if first["step"] else "" for row in (first, last))
    text = (
        f"{name}: reward {_score(first, name)} {before or 'before training'}, {_score(last, name)} {after or 'after'}."
    )
    if key not in first or key not in last:
        return Trend(text, 0.0, 0.0)
    change, best = _difference(key, first, last), max(rows, key=lambda row: row.get(key, -math.inf))
    if change.gain and not change.rose:
        text += " That is worse." if change.fell else " By the 95% intervals, that may be chance."
    if best is not first and _difference(key, best, last).fell:
        text += f" It was {best[key]:.3f} after step {best['step']}."
    return change._replace(text=text)


def _score(row: Row, name: str) -> str:
    reward, unscored = row.get(f"eval/{name}/reward"), row.get(f"eval/{name}/unscored")
    return ("none" if reward is None else f"{reward:.3f}") + (f" ({unscored:.0f} unscored)" if unscored else "")


def _difference(key: str, first: Row, last: Row) -> Trend:
    """The noise joins the sides of the two intervals that face each other (Newcombe, 1998)."""
    low, high = sorted((first, last), key=lambda row: row[key])
    reach = low.get(f"{key}_high", low[key]) - low[key], high[key] - high.get(f"{key}_low", high[key])
    return Trend("", last[key] - first[key], math.hypot(*reach))


def _training(rows: Sequence[Row], groups: int) -> Trend | None:
    """The last steps, of `groups` groups each, against the first. None where no curve says how good the policy is."""
    key = next((key for key in _CURVES if any(key in row for row in rows)), None)
    has_opponents = any(name.startswith("episode/return/") for row in rows for name in row)
    if key is None or has_opponents or len(own := [row for row in rows if key in row]) < 2:
        return None
    window = max(min(len(own) // 3, 5), len(own) // 10, 1)
    ends = own[:window], own[-window:]
    before, after = (fmean(row[key] for row in end) for end in ends)
    # A step's variance, from the differences between neighbours, which a slow trend hardly enlarges.
    variance = fmean((b[key] - a[key]) ** 2 for a, b in pairwise(own)) / 2
    if key == "reward/mean" and groups >= _ENOUGH_GROUPS and all("reward/std" in row for row in own):
        # A fast one does. The spread within a step bounds the variance too, as if each group were one draw.
        variance = min(variance, fmean(row["reward/std"] ** 2 for row in own) / (groups - 1))
    text = f"Training: {_CURVES[key]} {before:.3f} {_span(ends[0])}, {after:.3f} {_span(ends[1])}."
    if unscored := remedies.share(ends[1], "reward/unscored"):
        text += f" The last leaves out the {unscored:.0%} of responses that were unscored."
    gain = before - after if key in _FALLING else after - before
    return Trend(text, gain, _STANDARD_ERRORS * math.sqrt(2 * variance / window))


def _span(rows: Sequence[Row]) -> str:
    clock, unit = ("env_steps", "environment step") if "env_steps" in rows[0] else ("step", "step")
    first, last = rows[0][clock], rows[-1][clock]
    return f"at {unit} {last:,.0f}" if first == last else f"over {unit}s {first:,.0f} to {last:,.0f}"
