"""Scores the policy on the evaluation sets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from rltrain.data.order import derive_seed
from rltrain.data.prompts import TokenizedPrompt, fingerprint
from rltrain.evaluation.estimates import mean_interval, pass_at_k, share_interval
from rltrain.rollout.episodes import EpisodeRunner
from rltrain.rollout.event_loop import Tick
from rltrain.rollout.summary import cut_offs, faults, mean, parts, shape
from rltrain.runs.answers import EvalResponse, of_episode
from rltrain.types import Metrics, Sampling, Trajectory


@dataclass(frozen=True)
class EvalSet:
    """One evaluation set's prompts, and how they are sampled and judged."""

    runner: EpisodeRunner
    prompts: Sequence[TokenizedPrompt]
    sampling: Sampling
    samples: int = 1
    pass_at: tuple[int, ...] = ()
    """Empty: 1 and `samples`, where that is more than 1."""
    pass_score: float = 1.0


@dataclass(frozen=True)
class Evaluator:
    """Samples and scores every evaluation set, with the same seeds at each evaluation."""

    sets: Mapping[str, EvalSet]
    seed: int

    def evaluate(self, step: int, tick: Tick) -> tuple[Metrics, list[EvalResponse]]:
        metrics: Metrics = {}
        responses = []
        for name, given in self.sets.items():
            seed = derive_seed(self.seed, "eval", name)
            trajectories = given.runner.run(given.prompts, given.samples, given.sampling, seed, tick, step)
            metrics |= {f"eval/{name}/{key}": value for key, value in _measure(given, trajectories).items()}
            for trajectory in trajectories:
                prompt, decode = given.prompts[trajectory.group], given.runner.chat.decode
                question = prompt.task.messages[-1]["content"]
                responses.append(of_episode(name, question, trajectory, len(prompt.messages), decode))
        return metrics, responses


def _measure(given: EvalSet, trajectories: Sequence[Trajectory]) -> Metrics:
    """Responses to one prompt are not independent, so each prompt gives one value to each estimate.

    Every response counts. One without a score counts as the set's lowest, and at most 0, so that no failure is a gain.
    """
    earned = [trajectory.reward for trajectory in trajectories if trajectory.reward is not None]
    worst = min([0.0, *earned])
    scores: list[list[float]] = [[] for _ in given.prompts]
    passes = [0] * len(given.prompts)
    for trajectory in trajectories:
        reward = trajectory.reward
        scores[trajectory.group].append(worst if reward is None else reward)
        passes[trajectory.group] += reward is not None and not trajectory.failure and reward >= given.pass_score
    means = [fmean(rewards) for rewards in scores] if earned else []  # Else nothing tells the reward's scale.
    missed = [t for t in trajectories if t.reward is None or t.failure or t.stop_reason.cut_off]
    are_shares = means and all(0 <= reward <= 1 for rewards in scores for reward in rewards)
    metrics = parts(trajectories, missed) | faults(trajectories) | cut_offs(trajectories) | shape(trajectories)
    metrics["tokens"] = mean(trajectory.sampled_count for trajectory in trajectories)
    repeats = _repeats(given.prompts)
    metrics |= _estimate("reward", means, repeats, share_interval if are_shares else mean_interval)
    for k in sorted(given.pass_at or ((1, given.samples) if given.samples > 1 else ())):
        chances = [pass_at_k(given.samples, passed, k) for passed in passes]
        metrics |= _estimate(f"pass@{k}", chances, repeats, share_interval)
    return metrics


def _repeats(prompts: Sequence[TokenizedPrompt]) -> list[list[int]]:
    """Each distinct problem's places. Rows with no reference answer may differ in what the environment knows."""
    places: dict[object, list[int]] = {}
    for place, prompt in enumerate(prompts):
        key = place if prompt.task.answer is None else (prompt.env, fingerprint([prompt]))
        places.setdefault(key, []).append(place)
    return list(places.values())


def _estimate(
    name: str,
    values: Sequence[float],
    repeats: Sequence[Sequence[int]],
    interval: Callable[[Sequence[float], float], tuple[float, float] | None],
) -> Metrics:
    """A problem's repeats share their mean, and count by Kish's effective sample size."""
    low = high = None
    if values:
        pooled = [value for same in repeats for value in [fmean(values[place] for place in same)] * len(same)]
        low, high = interval(pooled, len(values) ** 2 / sum(len(same) ** 2 for same in repeats)) or (None, None)
    return {name: mean(values), f"{name}_low": low, f"{name}_high": high}
