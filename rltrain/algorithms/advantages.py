"""The built-in advantages, and the estimators that they are made of.

An advantage returns one number per trajectory or per token. One that takes a critic's `values` also returns the
critic's targets. These take `rewards_fp64`, because in float32 the rewards 100000000 and 100000001 would tie.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from rltrain.algorithms.registry import register_advantage
from rltrain.algorithms.shapes import check_tokens
from rltrain.algorithms.ties import is_tie

if TYPE_CHECKING:
    from torch import Tensor

_EPSILON = 1e-6
_SMALL_REWARD = 1e-2


@register_advantage("grpo")
def grpo(rewards_fp64: Tensor, groups: Tensor, normalize: bool | None, reward_scale: float) -> Tensor:
    """GRPO (arXiv:2402.03300): (r - mean(group)) / (std(group) + 1e-6), with the sample standard deviation."""
    return group_relative(rewards_fp64.sum(1), groups, None if normalize is False else "std", scale=reward_scale)


@register_advantage("dr_grpo")
def dr_grpo(rewards_fp64: Tensor, groups: Tensor, normalize: bool | None, reward_scale: float) -> Tensor:
    """Dr. GRPO (arXiv:2503.20783): r - mean(group). It is GRPO with `normalize` off."""
    return grpo(rewards_fp64, groups, bool(normalize), reward_scale)


@register_advantage("rloo")
def rloo(rewards_fp64: Tensor, groups: Tensor, normalize: bool | None, reward_scale: float) -> Tensor:
    """RLOO (arXiv:2402.14740): r - mean(the rest of the group). `normalize` divides by the whole group's deviation."""
    divide_by: Literal["std"] | None = "std" if normalize else None
    return group_relative(rewards_fp64.sum(1), groups, divide_by, leave_one_out=True, scale=reward_scale)


@register_advantage("maxrl")
def maxrl(rewards_fp64: Tensor, groups: Tensor, normalize: bool | None, reward_scale: float) -> Tensor:
    """MaxRL (arXiv:2602.02710): (r - mean(group)) / (mean(group) + 1e-6).

    With rewards of 0 and 1, this follows the gradient of log P(success), so a prompt that is seldom solved counts as
    much as any. In a group with a reward outside 0 to 1, the divisor counts from the lowest reward, so any two values
    for failure and success act as 0 and 1 do.
    """
    return group_relative(rewards_fp64.sum(1), groups, None if normalize is False else "mean", scale=reward_scale)


@register_advantage("reinforce_pp")
def reinforce_pp(
    rewards_fp64: Tensor, mask: Tensor, gamma: float, normalize: bool | None, reward_scale: float
) -> Tensor:
    """REINFORCE++ (arXiv:2501.03262): discounted returns, whitened over the batch."""
    returns = discounted_returns(rewards_fp64, mask, gamma)
    return returns if normalize is False else whiten(returns, mask, reward_scale)


@register_advantage("gae")
def whitened_gae(
    rewards_fp64: Tensor,
    values: Tensor,
    mask: Tensor,
    gamma: float,
    gae_lambda: float,
    normalize: bool | None,
    reward_scale: float,
) -> tuple[Tensor, Tensor]:
    """PPO's advantages, whitened over the batch, and the critic's targets."""
    advantages, returns = gae(rewards_fp64, values.double(), mask, gamma, gae_lambda)
    return advantages if normalize is False else whiten(advantages, mask, reward_scale), returns


def scale_of(rewards: Sequence[float]) -> float:
    """What multiplies the constants that guard a division: 1, unless they would outweigh rewards this small."""
    largest = max(map(abs, rewards))
    return 1.0 if is_tie([0.0, largest]) else min(1.0, largest / _SMALL_REWARD)


def group_relative(
    rewards: Tensor,
    groups: Tensor,
    divide_by: Literal["std", "mean"] | None,
    leave_one_out: bool = False,
    scale: float = 1.0,
) -> Tensor:
    """One advantage per trajectory, against the other responses to its prompt.

    A group of one, or of rewards that are equal but for rounding, gets exactly 0.
    """
    if rewards.dim() != 1 or rewards.shape != groups.shape:
        raise ValueError(f"rewards and groups should be [trajectories], not {rewards.shape} and {groups.shape}")
    advantages = rewards.new_zeros(rewards.shape).double()
    for group in groups.unique():
        members = groups == group
        values = rewards[members].double()
        if is_tie(values.tolist()):
            continue
        centred = values - values.mean()
        if leave_one_out:
            centred *= len(values) / (len(values) - 1)
        if divide_by is not None:
            divisor = values.std() if divide_by == "std" else values.mean() - _failure(values)
            centred /= divisor + _EPSILON * scale
        advantages[members] = centred
    return advantages.to(rewards.dtype)


def _failure(rewards: Tensor) -> float:
    """The reward that stands for no success at all."""
    return 0.0 if rewards.min() >= 0 and rewards.max() <= 1 else float(rewards.min())


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Advantages and value targets by generalised advantage estimation (arXiv:1506.02438).

    A_t = d_t + gamma lam A_{t+1}, where d_t = r_t + gamma V_{t+1} - V_t and t+1 is the next sampled token. The value
    after the last token is 0. The target is A_t + V_t.
    """
    check_tokens(mask, rewards=rewards, values=values)
    advantages = rewards.new_zeros(rewards.shape)
    next_value = next_advantage = rewards.new_zeros(len(rewards))
    for t in reversed(range(mask.shape[1])):
        advantage = rewards[:, t] + gamma * next_value - values[:, t] + gamma * lam * next_advantage
        next_value = values[:, t].where(mask[:, t], next_value)
        next_advantage = advantages[:, t] = advantage.where(mask[:, t], next_advantage)
    return advantages.where(mask, 0), (advantages + values).where(mask, 0)


def discounted_returns(rewards: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """G_t = r_t + gamma G_{t+1}."""
    return gae(rewards, rewards.new_zeros(rewards.shape), mask, gamma, lam=1.0)[0]


def distillation(logprobs: Tensor, teacher: Tensor, mask: Tensor) -> Tensor:
    """A_t = log p_teacher - log p, at tokens that the policy sampled.

    In expectation its policy gradient descends KL(policy || teacher) at each context that the policy reached. A token
    gets no credit for the contexts that it leads to.
    """
    check_tokens(mask, logprobs=logprobs, teacher=teacher)
    return (teacher - logprobs).where(mask, 0)


def whiten(values: Tensor, mask: Tensor, scale: float = 1.0) -> Tensor:
    """(x - mean) / sqrt(variance + 1e-8) over all sampled tokens, with the sample variance. Equal values give 0."""
    check_tokens(mask, values=values)
    sampled = values[mask].double()
    if len(sampled) == 0 or is_tie([float(sampled.min()), float(sampled.max())]):
        return values.new_zeros(values.shape)
    deviation = (sampled.var() + 1e-8 * scale**2).sqrt()
    return ((values.double() - sampled.mean()) / deviation).where(mask, 0).to(values.dtype)
