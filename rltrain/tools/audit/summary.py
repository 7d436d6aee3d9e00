"""The figures of an audit, as text, and the warnings that follow from the model's samples."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from rltrain.runs.health import limits_hit
from rltrain.tools.audit import gaming
from rltrain.tools.audit.findings import Finding, number, quoted
from rltrain.tools.audit.probes import NAMES, PADDED, RIGHT
from rltrain.tools.audit.trial import RowTrial, Trial
from rltrain.types import Metrics

_MANY_CUT, _MANY_TIED = 1 / 3, 0.8


def of_trial(trial: Trial, responses: int) -> str:
    lines = [f"Tried the reward on {len(trial.rows)} rows, with {responses:,} responses."]
    earning = [one for one in trial.rows if one.tells_apart]
    if earning and earning[0].way:
        way = earning[0].way
        lines.append(f"A right response is {way.source.name}, as in {quoted(way.format.write(earning[0].answer))}.")
    table = [("Response", "Mean reward", "Earns as much as a right one" * any(one.way for one in trial.rows))]
    for kind, name in NAMES.items():
        if any(one.of_kind(kind) for one in trial.rows):
            table.append((name, _best_mean(trial.rows, kind), _paid(trial.rows, kind)))
    lines += ["", *(f"{name:27}{mean:13}{paid}".rstrip() for name, mean, paid in table)] if table[1:] else []
    if trial.repeats:
        changed, count = len(trial.changed), len(trial.repeats)
        verdict = (
            f"no, {changed} of {count} responses got another" if changed else f"yes, {count} responses got the same"
        )
        lines += ["", f"Repeatable: {verdict} score again."]
    return "\n".join(lines)


def _best_mean(trials: Sequence[RowTrial], kind: str) -> str:
    """Over the rows, of each one's best way to write it."""
    rewards = [[one.reward for one in trial.of_kind(kind) if one.reward is not None] for trial in trials]
    return number(fmean(max(own) for own in rewards if own)) if any(rewards) else "none"


def _paid(trials: Sequence[RowTrial], kind: str) -> str:
    tried = [own for trial in trials if (own := list(gaming.compare(trial, kind)))]
    if kind in (RIGHT, PADDED) or not tried:
        return ""
    return f"{sum(any(one.pays for one in own) for own in tried)} of {len(tried)} rows"


def of_samples(metrics: Metrics, groups: int) -> str:
    count, mean, tied = int(metrics["samples"] or 0), metrics["reward/mean"], metrics["reward/tied_groups"]
    parts = ["no score" if mean is None else f"mean reward {number(mean)}"]
    parts += [] if tied is None else [f"{tied:.0%} of the groups tie"]
    parts += [f"{metrics['reward/truncated']} cut off"]
    parts += [f"{metrics['reward/unscored']} without a score"] if metrics["reward/unscored"] else []
    return f"The model's own responses, {count // groups} to each of {groups} rows: {', '.join(parts)}."


def sample_warnings(metrics: Metrics, trials: Sequence[RowTrial], ties_teach: bool) -> Iterator[Finding]:
    count, cut = metrics["samples"] or 1, metrics["reward/truncated"] or 0
    if cut > _MANY_CUT * count:
        trial, example = next((trial, one) for trial in trials for one in trial.samples if one.probe.cut_off)
        advice = f"Raise {limits_hit(defaultdict(int, metrics))}, or ask for shorter responses."
        yield Finding("cut_off", f"{cut} of the model's {count} responses were cut off.", advice, trial.row, [example])
    if not ties_teach and (tied := metrics["reward/tied_groups"] or 0) >= _MANY_TIED:
        solved = [one for one in trials if one.tells_apart and all(map(one.pays, one.samples))]
        advice = "Try easier prompts, partial credit, a warm start, a stronger model or a larger rollout.group_size."
        if 2 * len(solved) > len(trials):
            advice = "The model already solves them. Use harder prompts."
        problem = f"{tied:.0%} of the groups tie, and a group that ties teaches nothing."
        yield Finding("ties", problem, advice, trials[0].row, trials[0].samples[:1])
