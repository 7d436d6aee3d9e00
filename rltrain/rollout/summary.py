"""The metrics that trajectories give by themselves."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, pstdev

from rltrain.trajectory import Failure, Metrics, StopReason, Trajectory

_TAKEN = {"mean", "std", "tied_groups", "unscored", "timeouts", "errors", "truncated", "reward", "tokens"}


def mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def counts(trajectories: Sequence[Trajectory]) -> Metrics:
    """The means of the reward's own extra values, and how many answers went wrong in each way."""
    names = sorted({name for trajectory in trajectories for name in trajectory.reward_parts})
    return {
        **{
            f"own_{name}" if name in _TAKEN else name: mean(t.reward_parts.get(name) for t in trajectories)
            for name in names
        },
        "unscored": sum(t.reward is None for t in trajectories),
        "timeouts": sum(t.failure is Failure.TIMEOUT for t in trajectories),
        "errors": sum(t.failure is Failure.ERROR for t in trajectories),
        "truncated": sum(t.stop_reason is StopReason.LENGTH for t in trajectories),
    }


def staleness(trajectories: Sequence[Trajectory], step: int) -> Metrics:
    """How many steps before this one each token's weights were current."""
    ages = [step - 1 - version for trajectory in trajectories for version in trajectory.sampled_versions]
    return {"staleness/mean": fmean(ages), "staleness/max": max(ages)}


def summarize(trajectories: Sequence[Trajectory]) -> Metrics:
    groups = defaultdict(list)
    for trajectory in trajectories:
        if trajectory.reward is not None:
            groups[trajectory.group].append(trajectory.reward)
    rewards = [reward for group in groups.values() for reward in group]
    logprobs = [logprob for trajectory in trajectories for logprob in trajectory.sampled_logprobs]
    return {
        **{f"reward/{name}": value for name, value in counts(trajectories).items()},
        "reward/mean": mean(rewards),
        "reward/std": pstdev(rewards) if rewards else None,
        "reward/tied_groups": mean(len(set(group)) == 1 for group in groups.values() if len(group) > 1),
        "samples": len(trajectories),
        "tokens/response": len(logprobs) / len(trajectories),
        # The mean surprise of sampled tokens estimates the entropy without bias, and covers rows the update skips.
        "entropy": -fmean(logprobs),
    }
