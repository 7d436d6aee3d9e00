"""What to try after a run that did not improve, chosen from its metrics."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rltrain.algorithms.registry import compares_groups
from rltrain.runs import samples
from rltrain.runs.health import limits_hit

Row = dict[str, float]
"""A step's metrics, without the null ones."""

_MANY = 1 / 3
"""Of the responses."""
_NEARLY_ALL = 0.8
"""Of the groups."""
_BOTTOM = 0.1
"""A mean reward, or a mean importance weight, up to this counts as none."""


def share(rows: Sequence[Row], *counts: str) -> float:
    """Of all the responses that those steps sampled."""
    return sum(row.get(name, 0) for row in rows for name in counts) / (sum(row.get("samples", 0) for row in rows) or 1)


def _mean(rows: Sequence[Row], name: str, otherwise: float) -> float:
    return fmean([row[name] for row in rows if name in row] or [otherwise])


def choose(run: Path, settings: Mapping[str, Any], rows: Sequence[Row], is_worse: bool) -> str:
    steps = [row for row in rows if row["step"]]
    rate = max((row.get("lr", 0) for row in steps), default=0) or settings.get("optim.lr") or 0
    lower = f"Lower optim.lr, from {rate:.2g} to about {rate / 3:.1g}."
    if settings.get("kind") == "control":
        return lower if is_worse else "Raise trainer.total_env_steps, and check that the policy ever meets a reward."
    remedies = [*([lower] if is_worse else []), *_obstacles(settings, steps)]
    if not remedies:
        remedies.append(
            f"The run may be too short or too slow, with {len(steps):,} step{'s' * (len(steps) != 1)} at a rate of "
            f"{rate:.2g}: raise trainer.steps, or optim.lr to about {rate * 5:.1g}."
        )
    if (path := samples.path_for(run, int(rows[-1]["step"]))).exists():
        remedies.append(f"Read the responses in {path}")
    return " ".join(remedies)


def _obstacles(settings: Mapping[str, Any], steps: Sequence[Row]) -> Iterator[str]:
    """What kept the reward from teaching, in the later half of the run."""
    late = steps[len(steps) // 2 :]
    if (failed := share(late, "reward/errors", "reward/timeouts")) > _MANY:
        yield f"The reward failed on {failed:.0%} of the responses: see the warnings."
    if (cut := share(late, "reward/truncated")) > _MANY:
        worst = max(late, key=lambda row: row.get("reward/truncated", 0))
        yield f"{cut:.0%} of the responses were cut off: raise {limits_hit(defaultdict(int, worst))}."
    if max(failed, cut) <= _MANY < (unscored := share(late, "reward/unscored")):
        yield f"{unscored:.0%} of the responses got no score, and were not trained on: give a wrong one 0, not None."
    if (masked := _mean(late, "correction/masked", 0)) > _MANY:
        yield f"algorithm.mask left {masked:.0%} of the tokens out of the policy loss: widen its bounds."
    elif (weight := _mean(late, "correction/weight", 1)) < _BOTTOM:
        remedy = "set algorithm.tis_level=token" if settings.get("algorithm.tis_level") == "sequence" else "sample anew"
        yield f"The importance weights averaged {weight:.2g}: {remedy}."
    scored = [row for row in late if "reward/mean" in row and "distill/kl" not in row]
    # A critic learns from a group that ties, as long as some other group scores differently.
    by_group = compares_groups(settings.get("algorithm.advantage"))
    ties = [row.get("reward/tied_groups", 0) if by_group else row.get("reward/std") == 0 for row in scored]
    if ties and (tied := fmean(ties)) >= _NEARLY_ALL:
        mean = fmean(row["reward/mean"] for row in scored)
        finding = f"{tied:.0%} of the groups tied, at a mean reward of {mean:.3g}, and a tie teaches nothing"
        if mean <= _BOTTOM:
            yield (
                f"{finding}: check that a right response earns more, then try easier prompts, partial credit, a "
                "stronger model or a larger rollout.group_size."
            )
        else:
            yield (
                f"{finding}: if the task is already solved, use harder prompts; if not, make the reward tell "
                "responses apart, or raise rollout.temperature."
            )
