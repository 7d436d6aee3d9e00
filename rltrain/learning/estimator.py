"""Turns rewards into advantages."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from rltrain.algorithms import advantages, losses
from rltrain.backends.protocol import Scorer
from rltrain.config.schema import AlgorithmConfig
from rltrain.extensions import blame
from rltrain.learning.batch import Batch, Targets, padded
from rltrain.trajectory import Trajectory


class Estimator:
    def __init__(
        self,
        config: AlgorithmConfig,
        policy: Scorer,
        critic: Scorer | None,
        reference: Scorer | None,
        custom: Callable[..., Tensor] | None,
    ) -> None:
        self._config, self._custom = config, custom
        self._policy, self._critic, self._reference = policy, critic, reference
        default = config.advantage not in ("dr_grpo", "rloo")
        self._normalize = default if config.normalize is None else config.normalize

    def estimate(self, trajectories: Sequence[Trajectory]) -> Batch | None:
        """Of the scored trajectories alone. None if there are none."""
        scored = [trajectory for trajectory in trajectories if trajectory.reward is not None]
        if not scored:
            return None
        rewards = padded([trajectory.sampled_rewards for trajectory in scored])
        mask = torch.arange(rewards.shape[1]) < torch.tensor([[trajectory.sampled_count] for trajectory in scored])
        targets = Targets(mask, padded([t.sampled_logprobs for t in scored]), advantages=torch.zeros_like(rewards))
        kl = self._config.kl
        if self._reference is not None:
            targets.reference_logprobs = self._reference.score(scored)
            if kl.where == "reward":
                # The sampler's log-probs would save this pass, but their rounding would break ties within a group,
                # and dividing by the group's deviation would blow that noise up into whole advantages.
                targets.old_logprobs = self._policy.score(scored)
                rewards -= kl.coef * losses.kl(targets.old_logprobs, targets.reference_logprobs, mask, kl.estimator)
        if self._critic is not None:
            targets.old_values = self._critic.score(scored)
        groups = torch.tensor([trajectory.group for trajectory in scored])
        targets.advantages = self._advantages(rewards, groups, targets).where(mask, 0)
        return Batch(scored, targets)

    def _advantages(self, rewards: Tensor, groups: Tensor, targets: Targets) -> Tensor:
        config, mask = self._config, targets.mask
        if self._custom is not None:
            with blame("algorithm.advantage"):
                result = self._custom(rewards, mask, groups).detach().float()
                if result.shape not in (groups.shape, mask.shape):
                    raise ValueError(
                        f"it should return {list(groups.shape)} or {list(mask.shape)}, not {list(result.shape)}"
                    )
            return result.reshape(len(groups), -1)
        if targets.old_values is not None:
            result, targets.returns = advantages.gae(rewards, targets.old_values, mask, config.gamma, config.gae_lambda)
        elif config.advantage == "reinforce_pp":
            result = advantages.discounted_returns(rewards, mask, config.gamma)
        else:
            divisor: Literal["mean", "std"] = "mean" if config.advantage == "maxrl" else "std"
            divide_by, leave_one_out = divisor if self._normalize else None, config.advantage == "rloo"
            return advantages.group_relative(rewards.sum(1), groups, divide_by, leave_one_out)[:, None]
        return advantages.whiten(result, mask) if self._normalize else result
