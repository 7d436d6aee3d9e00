"""Turns rewards, and a teacher's log-probs, into advantages."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rltrain.algorithms import advantages, losses
from rltrain.algorithms.batch import Batch, Targets, padded
from rltrain.algorithms.registry import find_advantage
from rltrain.backends.protocol import Scorer
from rltrain.config.schema.algorithm import AlgorithmConfig, DistillConfig
from rltrain.errors import InputError, RunStoppedError
from rltrain.types import Trajectory
from rltrain.user_code.errors import user_code_errors


class Estimator:
    """Makes a batch of trajectories: their advantages, and the other models' scores that the losses need."""

    def __init__(
        self,
        config: AlgorithmConfig,
        policy: Scorer,
        critic: Scorer | None,
        reference: Scorer | None,
        teacher: Scorer | None = None,
        distill: DistillConfig | None = None,
    ) -> None:
        self._advantage, self._kl, self._distill = find_advantage(config), config.kl, distill or DistillConfig()
        self._policy, self._critic, self._reference, self._teacher = policy, critic, reference, teacher

    def estimate(self, trajectories: Sequence[Trajectory]) -> Batch | None:
        """Of the scored trajectories or, with `distill.only`, of all. None if there are none."""
        kept = [trajectory for trajectory in trajectories if self._distill.only or trajectory.reward is not None]
        if not kept:
            return None
        sampled = padded([trajectory.sampled_logprobs for trajectory in kept])
        mask = torch.arange(sampled.shape[1]) < torch.tensor([[trajectory.sampled_count] for trajectory in kept])
        targets = Targets(mask, sampled, advantages=torch.zeros_like(sampled))
        if self._reference is not None:
            targets.reference_logprobs = self._reference.score(kept)
        if not self._distill.only:
            targets.advantages = self._from_rewards(kept, targets)
        if self._teacher is not None:
            targets.teacher_logprobs = self._teacher.score(kept)
            log_ratio = advantages.distillation(self._policy_logprobs(kept, targets), targets.teacher_logprobs, mask)
            targets.advantages = targets.advantages + self._distill.coef * log_ratio
        return Batch(kept, targets)

    def _policy_logprobs(self, trajectories: list[Trajectory], targets: Targets) -> Tensor:
        """The sampler's would save this pass, but they may be those of older or of quantised weights.

        Even their rounding would break ties within a group, and dividing by the group's deviation would blow that
        noise up into whole advantages.
        """
        if targets.old_logprobs is None:
            targets.old_logprobs = self._policy.score(trajectories)
        return targets.old_logprobs

    def _from_rewards(self, scored: list[Trajectory], targets: Targets) -> Tensor:
        """The advantages. With a critic, it also fills in the old values and the critic's targets."""
        # As doubles: in float32, 100000000 and 100000001 would tie.
        rewards = padded([trajectory.sampled_rewards for trajectory in scored], torch.float64)
        _check_finite(rewards, scored, "The reward", "Mend the reward, so that it stays within about 1e38.")
        scale, kl, mask = advantages.scale_of(rewards.sum(1).tolist()), self._kl, targets.mask
        if kl.coef > 0 and kl.where == "reward":
            assert targets.reference_logprobs is not None
            logprobs = self._policy_logprobs(scored, targets)
            rewards -= kl.coef * losses.kl(logprobs, targets.reference_logprobs, mask, kl.estimator, kl.cap)
        if self._critic is not None:
            targets.old_values = self._critic.score(scored)
        result = self._advantage(
            rewards=rewards.float() if "rewards" in self._advantage.takes else None,
            rewards_fp64=rewards,
            reward_scale=scale,
            mask=mask,
            groups=torch.tensor([trajectory.group for trajectory in scored]),
            values=targets.old_values,
        )
        if "values" in self._advantage.takes:
            if not isinstance(result, tuple) or len(result) != 2:
                raise InputError('algorithm.advantage: it takes "values", so it should return (advantages, returns).')
            result, returns = result
            targets.returns = _per_token(returns, scored, mask)
        return _per_token(result, scored, mask)


def _per_token(result: Any, trajectories: Sequence[Trajectory], mask: Tensor) -> Tensor:
    """What an advantage returned, one per trajectory or per token, as float32 of the mask's shape."""
    with user_code_errors("algorithm.advantage"):
        values = torch.as_tensor(result).detach().to("cpu", torch.float32)
        if values.shape not in (mask.shape[:1], mask.shape):
            raise ValueError(f"it should return [{len(mask)}] or {list(mask.shape)}, not {list(values.shape)}")
    values = values.reshape(len(mask), -1).where(mask, 0)
    _check_finite(values, trajectories, "algorithm.advantage: its result", "Does it divide by a deviation of 0?")
    return values


def _check_finite(values: Tensor, trajectories: Sequence[Trajectory], what: str, advice: str) -> None:
    """In float32, which is what the gradient is computed in."""
    if not torch.stack(values.aminmax()).float().isfinite().all():
        index, token = (~values.float().isfinite()).nonzero()[0].tolist()
        raise RunStoppedError(
            f"{what} for row {trajectories[index].row} is {float(values[index, token]):.3g}, which is not finite in "
            f"float32, so the update was not applied. {advice}"
        )
