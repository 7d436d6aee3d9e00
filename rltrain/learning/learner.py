"""Updates the policy and the critic on one step's batch."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from rltrain.algorithms import losses
from rltrain.algorithms.batch import Batch, padded
from rltrain.algorithms.function import TensorFunction
from rltrain.algorithms.losses import Aggregation
from rltrain.algorithms.schedules import lr_factor
from rltrain.backends.protocol import Backend
from rltrain.config.schema.algorithm import AlgorithmConfig, CriticConfig, OptimConfig
from rltrain.data.order import derive_seed, permutation
from rltrain.learning.objectives import PolicyLoss, ValueLoss, skips_zero_advantages
from rltrain.types import Metrics, Trajectory

# How many trajectories are scored just for the sampler check, when the update scores none.
_CHECKED_ROWS = 4


@dataclass
class Learner:
    policy: Backend
    critic: Backend | None
    algorithm: AlgorithmConfig
    critic_config: CriticConfig
    optim: OptimConfig
    steps: int
    seed: int
    max_new_tokens: int
    loss: TensorFunction

    def update(self, batch: Batch | None, step: int) -> Metrics:
        """Losses and gradient norms are means over the step's mini-batches."""
        metrics: Metrics = {"loss/policy": None, "grad_norm": None, "lr": 0.0, "logprob_gap": None}
        if batch is None:
            return metrics
        minibatches = self._minibatches(batch, step)
        # The policy's log-probs before any update. NaN in the rows where nothing needs them.
        before = batch.targets.old_logprobs
        before = torch.full_like(batch.targets.advantages, torch.nan) if before is None else before
        trains_policy = self._trains_policy(step)
        if before.isnan().all() and not (trains_policy and any(self._active(batch))):
            # Now, not after the update: momentum moves the policy even on a zero gradient.
            self._score(batch, list(range(len(batch.trajectories)))[:_CHECKED_ROWS], before)
        if trains_policy:
            metrics |= self._update_policy(batch, minibatches, before, step)
        if self.critic is not None:
            metrics |= self._update_critic(self.critic, batch, minibatches, step)
        return metrics | self._compare(batch, before, version=step - 1)

    def planned_updates(self, groups: int, step: int) -> list[str]:
        """The role of each optimizer step that `update` takes on a batch of so many groups, in order."""
        count = self.algorithm.update_epochs * math.ceil(groups / (self.algorithm.minibatch_size or groups or 1))
        return ["policy"] * count * self._trains_policy(step) + ["critic"] * count * (self.critic is not None)

    def _trains_policy(self, step: int) -> bool:
        return not self.critic_config.only and step > self.critic_config.warmup_steps

    def _minibatches(self, batch: Batch, step: int) -> list[list[int]]:
        """Every epoch's, in order. Each holds whole groups."""
        members = defaultdict(list)
        for index, trajectory in enumerate(batch.trajectories):
            members[trajectory.group].append(index)
        groups, minibatches = list(members.values()), []
        size = self.algorithm.minibatch_size or len(groups)
        for epoch in range(self.algorithm.update_epochs):
            order = permutation(len(groups), derive_seed(self.seed, "minibatch", step, epoch))
            for start in range(0, len(groups), size):
                minibatches.append(sorted(index for group in order[start : start + size] for index in groups[group]))
        return minibatches

    def _active(self, batch: Batch) -> list[bool]:
        """A trajectory with no advantage adds no gradient, unless another term of the loss reaches it."""
        every_row = not skips_zero_advantages(self.algorithm, self.loss)
        return [every_row or moves for moves in (batch.targets.advantages != 0).any(1).tolist()]

    def _update_policy(self, batch: Batch, minibatches: list[list[int]], before: Tensor, step: int) -> Metrics:
        config, targets, late = self.algorithm, batch.targets, self.critic_config.warmup_steps
        lr = self._rate(self.optim.lr or 0.0, step - late, self.steps - late)
        active = self._active(batch)
        # The first mini-batch is on-policy, so its own forward pass gives its old log-probs.
        if targets.old_logprobs is None:
            first = set(minibatches[0])
            self._score(batch, [row for row, needed in enumerate(active) if needed and row not in first], before)
        results = []
        for number, minibatch in enumerate(minibatches):
            rows = [row for row in minibatch if active[row]]
            given = replace(targets, old_logprobs=before if number else None).take(rows)
            loss = PolicyLoss(config, given, self._aggregation(batch, minibatch), self.loss, step)
            result = self.policy.forward_backward([batch.trajectories[row] for row in rows], loss)
            norms = self.policy.optim_step(lr)
            if number == 0 and targets.old_logprobs is None:
                _fill(before, rows, result.scores)
            results.append({"loss/policy": 0.0, "clip_fraction": 0.0, **result.metrics, **norms})
        return {**_means(results), "lr": lr}

    def _update_critic(self, critic: Backend, batch: Batch, minibatches: list[list[int]], step: int) -> Metrics:
        targets, results = batch.targets, []
        lr = self._rate(self.critic_config.lr, step, self.steps)
        for rows in minibatches:
            loss = ValueLoss(self.critic_config.value_clip, targets.take(rows), self._aggregation(batch, rows))
            result = critic.forward_backward([batch.trajectories[row] for row in rows], loss)
            results.append({**result.metrics, "critic/grad_norm": critic.optim_step(lr)["grad_norm"]})
        assert targets.old_values is not None and targets.returns is not None
        values, returns = targets.old_values[targets.mask], targets.returns[targets.mask]
        variance = float(returns.var(correction=0))
        explained = 1 - float((returns - values).var(correction=0)) / variance if variance > 0 else None
        return {
            **_means(results),
            "critic/lr": lr,
            "critic/value": float(values.mean()),
            "critic/explained_variance": explained,
        }

    def _rate(self, peak: float, step: int, steps: int) -> float:
        warmup_steps = self.optim.warmup_steps or int(self.optim.warmup_ratio * steps)
        return peak * lr_factor(step, steps, self.optim.schedule, warmup_steps, self.optim.min_lr_ratio)

    def _aggregation(self, batch: Batch, rows: list[int]) -> Aggregation:
        return Aggregation(
            self.algorithm.aggregation, int(batch.targets.mask[rows].sum()), len(rows), self.max_new_tokens
        )

    def _score(self, batch: Batch, rows: list[int], into: Tensor) -> None:
        if rows:
            _fill(into, rows, self.policy.score([batch.trajectories[row] for row in rows]))

    def _compare(self, batch: Batch, before: Tensor, version: int) -> Metrics:
        """How far the policy, before this step's update, was from the sampler, the reference and the teacher."""
        targets = batch.targets
        known = targets.mask & ~before.isnan()
        current = known & (padded([trajectory.sampled_versions for trajectory in batch.trajectories]) == version)
        current &= torch.tensor([_replays_exactly(trajectory) for trajectory in batch.trajectories])[:, None]
        gaps = (before - targets.sampler_logprobs)[current].abs()
        metrics: Metrics = {"logprob_gap": float(gaps.mean()) if len(gaps) else None}
        if targets.reference_logprobs is not None:
            divergence = losses.kl(before, targets.reference_logprobs, known, self.algorithm.kl.estimator)
            metrics["kl"] = float(divergence[known].mean())
        if targets.teacher_logprobs is not None:
            metrics["distill/kl"] = float((before - targets.teacher_logprobs)[known].mean())
        return metrics


def _replays_exactly(trajectory: Trajectory) -> bool:
    """Weights that continued an answer routed its beginning anew, while the record keeps the older weights' choice."""
    return all(segment.experts is None for segment in trajectory.segments) or len(set(trajectory.sampled_versions)) == 1


def _fill(into: Tensor, rows: list[int], scores: Tensor) -> None:
    into[rows] = torch.nn.functional.pad(scores, (0, into.shape[1] - scores.shape[1]))


def _means(results: list[dict[str, float]]) -> Metrics:
    names = dict.fromkeys(name for result in results for name in result)
    return {name: fmean(result[name] for result in results if name in result) for name in names}
