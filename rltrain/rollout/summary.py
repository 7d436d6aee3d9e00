"""The metrics that trajectories give by themselves."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, pstdev

import numpy as np

from rltrain import sampling_masks
from rltrain.config.schema.reward import LENGTH_PENALTY
from rltrain.types import Failure, Metrics, StopReason, Trajectory, sampled_masks

_TAKEN = {"mean", "std", "tied_groups", "unscored", "timeouts", "errors", "truncated", "reward", "tokens"}
_TAKEN |= {"reward_low", "reward_high", "dropped"}
_NOT_EARNED = ("tools/", "env/", LENGTH_PENALTY)
"""Parts that the run adds, and which a failed response either has or has no share in."""


def mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def parts(trajectories: Sequence[Trajectory], missed: Sequence[Trajectory]) -> Metrics:
    """The mean of each extra value. Those of `missed` that lack it count as its lowest, and at most 0."""
    means: Metrics = {}
    for name in sorted({name for trajectory in trajectories for name in trajectory.reward_parts}):
        values = [t.reward_parts[name] for t in trajectories if name in t.reward_parts]
        lacking = 0 if name.startswith(_NOT_EARNED) else sum(name not in t.reward_parts for t in missed)
        means[f"own_{name}" if name in _TAKEN else name] = fmean(values + [min(0.0, *values)] * lacking)
    return means


def faults(trajectories: Sequence[Trajectory]) -> Metrics:
    """How many responses went wrong in each way."""
    return {
        "unscored": sum(t.reward is None for t in trajectories),
        "dropped": sum(t.reward is None and t.failure is not None for t in trajectories),
        "timeouts": sum(t.failure is Failure.TIMEOUT for t in trajectories),
        "errors": sum(t.failure is Failure.ERROR for t in trajectories),
        "truncated": sum(t.stop_reason.cut_off for t in trajectories),
    }


def cut_offs(trajectories: Sequence[Trajectory]) -> Metrics:
    """How many episodes each limit ended."""
    reasons = [trajectory.stop_reason for trajectory in trajectories]
    return {f"cut_off/{reason}": reasons.count(reason) for reason in StopReason if reason.cut_off}


def shape(trajectories: Sequence[Trajectory]) -> Metrics:
    """An episode's mean number of turns and of segments."""
    return {
        "episode/turns": mean(trajectory.turns for trajectory in trajectories),
        "episode/segments": mean(len(trajectory.segments) for trajectory in trajectories),
    }


def staleness(trajectories: Sequence[Trajectory], step: int) -> Metrics:
    """How many steps before this one each token's weights were current."""
    ages = step - 1 - np.concatenate([trajectory.sampled_versions for trajectory in trajectories])
    return {"staleness/mean": float(ages.mean()), "staleness/max": int(ages.max())}


def mask_sizes(trajectories: Sequence[Trajectory]) -> Metrics:
    """Empty where every token was drawn from the whole vocabulary."""
    found = sampled_masks([segment for trajectory in trajectories for segment in trajectory.segments])
    if found is None or not (masks := [mask for mask in found if mask is not None]):
        return {}
    sizes = list(map(sampling_masks.size, masks))
    return {
        "sampling_mask/size": fmean(sizes),
        "sampling_mask/forced": sizes.count(1) / len(found),
        "sampling_mask/mib": sum(map(len, masks)) / 2**20,
    }


def summarize(trajectories: Sequence[Trajectory], replacements: Sequence[Trajectory] = ()) -> Metrics:
    """Means are over the step's own batch, like those of a run with no filter. Counts cover the `replacements` too."""
    sampled = [*trajectories, *replacements]
    groups = defaultdict(list)
    for trajectory in trajectories:
        if trajectory.reward is not None:
            groups[trajectory.group].append(trajectory.reward)
    rewards = [reward for group in groups.values() for reward in group]
    logprobs = np.concatenate([trajectory.sampled_logprobs for trajectory in trajectories])
    penalised = [trajectory for trajectory in trajectories if trajectory.failure and trajectory.reward is not None]
    return {
        **{k if k.startswith("tools/") else f"reward/{k}": v for k, v in parts(trajectories, penalised).items()},
        **{f"reward/{name}": value for name, value in faults(sampled).items()},
        "reward/mean": mean(rewards),
        "reward/std": pstdev(rewards) if rewards else None,
        "reward/tied_groups": mean(len(set(group)) == 1 for group in groups.values() if len(group) > 1),
        "samples": len(sampled),
        **cut_offs(sampled),
        **shape(trajectories),
        **mask_sizes(trajectories),
        "tokens/response": len(logprobs) / len(trajectories),
        # The mean surprise of sampled tokens estimates the entropy without bias, and covers rows the update skips.
        "entropy": -float(logprobs.mean(dtype=np.float64)),
    }
