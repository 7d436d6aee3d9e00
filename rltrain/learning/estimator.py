"""Turns rewards, and a teacher's log-probs, into advantages."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from rltrain.algorithms import advantages, losses
from rltrain.algorithms.batch import Batch, Targets, padded
from rltrain.algorithms.custom import TensorFunction
from rltrain.backends.protocol import Scorer
from rltrain.config.schema.algorithm import AlgorithmConfig, DistillConfig
from rltrain.errors import RunStoppedError
from rltrain.types import Trajectory
from rltrain.user_code.errors import user_code_errors


class Estimator:
    def __init__(
        self,
        config: AlgorithmConfig,
        policy: Scorer,
        critic: Scorer | None,
        reference: Scorer | None,
        custom: TensorFunction | None,
        teacher: Scorer | None = None,
        distill: DistillConfig | None = None,
    ) -> None:
        self._config, self._custom, self._distill = config, custom, distill or DistillConfig()
        self._policy, self._critic, self._reference, self._teacher = policy, critic, reference, teacher
        default = config.advantage not in ("dr_grpo", "rloo")
        self._normalize = default if config.normalize is None else config.normalize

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
            lead = advantages.distillation(self._policy_logprobs(kept, targets), targets.teacher_logprobs, mask)
            targets.advantages = targets.advantages + self._distill.coef * lead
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
        # As doubles: in float32, 100000000 and 100000001 would tie.
        rewards, kl = padded([trajectory.sampled_rewards for trajectory in scored], torch.float64), self._config.kl
        totals = rewards.sum(1).tolist()
        _check_finite(rewards, scored, "The reward", "Mend the reward, so that it stays within about 1e38.")
        if targets.reference_logprobs is not None and kl.where == "reward":
            logprobs = self._policy_logprobs(scored, targets)
            rewards -= kl.coef * losses.kl(logprobs, targets.reference_logprobs, targets.mask, kl.estimator, kl.cap)
        if self._critic is not None:
            targets.old_values = self._critic.score(scored)
        groups = torch.tensor([trajectory.group for trajectory in scored])
        if self._custom is None:
            result = self._built_in(rewards, groups, targets, advantages.unit_of(totals)).where(targets.mask, 0)
        else:
            result = _ask(self._custom, rewards.float(), targets.mask, groups).where(targets.mask, 0)
            _check_finite(result, scored, "algorithm.advantage: its result", "Does it divide by a deviation of 0?")
        return result.float()

    def _built_in(self, rewards: Tensor, groups: Tensor, targets: Targets, unit: float) -> Tensor:
        config, mask = self._config, targets.mask
        if targets.old_values is not None:
            result, returns = advantages.gae(
                rewards, targets.old_values.double(), mask, config.gamma, config.gae_lambda
            )
            targets.returns = returns.float()
        elif config.advantage == "reinforce_pp":
            result = advantages.discounted_returns(rewards, mask, config.gamma)
        else:
            divisor: Literal["mean", "std"] = "mean" if config.advantage == "maxrl" else "std"
            divide_by, leave_one_out = divisor if self._normalize else None, config.advantage == "rloo"
            return advantages.group_relative(rewards.sum(1), groups, divide_by, leave_one_out, unit)[:, None]
        return advantages.whiten(result, mask, unit) if self._normalize else result


def _ask(custom: TensorFunction, rewards: Tensor, mask: Tensor, groups: Tensor) -> Tensor:
    given = custom.compute(rewards=rewards, mask=mask, groups=groups)
    with user_code_errors("algorithm.advantage"):
        result = torch.as_tensor(given).detach().to("cpu", torch.float32)
        if result.shape not in (groups.shape, mask.shape):
            raise ValueError(f"it should return {list(groups.shape)} or {list(mask.shape)}, not {list(result.shape)}")
    return result.reshape(len(groups), -1)


def _check_finite(values: Tensor, trajectories: Sequence[Trajectory], what: str, advice: str) -> None:
    """In float32, which is what the gradient is computed in."""
    if len(places := (~values.float().isfinite()).nonzero()):
        index, token = places[0].tolist()
        raise RunStoppedError(
            f"{what} for row {trajectories[index].row} is {float(values[index, token]):.3g}, which is not finite in "
            f"float32, so the update was not applied. {advice}"
        )
