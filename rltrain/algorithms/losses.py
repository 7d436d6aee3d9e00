"""The built-in policy losses, the other terms of an objective, and how per-token values add up.

A policy loss returns one loss per token, and its metrics. A built-in one must be 0, with no gradient, where the
advantage is 0, because trajectories without an advantage are not computed.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rltrain.algorithms.registry import register_loss
from rltrain.algorithms.shapes import check_tokens

if TYPE_CHECKING:
    from torch import Tensor

# exp() of a larger log-ratio can overflow once it is multiplied and summed.
MAX_LOG_RATIO = 20.0


@register_loss("ppo")
def ppo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip: float,
    clip_high: float | None,
    dual_clip: float | None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """PPO (arXiv:1707.06347): -min(r A, clip(r, 1 - clip, 1 + clip_high) A), where r = p / p_old.

    The dual clip (arXiv:1912.09729) caps the loss at -dual_clip A where A < 0.
    """
    check_tokens(mask, logprobs=logprobs, old_logprobs=old_logprobs, advantages=advantages)
    ratio = _ratio((logprobs - old_logprobs).where(mask, 0))
    return _clipped_surrogate(ratio, advantages.where(mask, 0), clip, clip_high, dual_clip)


@register_loss("gspo")
def gspo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip: float,
    clip_high: float | None,
    dual_clip: float | None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """GSPO (arXiv:2507.18071): PPO's loss on one ratio per trajectory, s = exp(mean_t log(p / p_old)).

    This is the paper's token form: every token's ratio has the value s and the gradient s dlog p_t, which allows
    per-token advantages. With `sequence_mean` and one advantage per trajectory, it equals the sequence form.
    """
    check_tokens(mask, logprobs=logprobs, old_logprobs=old_logprobs, advantages=advantages)
    log_ratio = (logprobs - old_logprobs).where(mask, 0)
    mean = log_ratio.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
    ratio = _ratio(mean.detach() + (log_ratio - log_ratio.detach()))
    return _clipped_surrogate(ratio, advantages.where(mask, 0), clip, clip_high, dual_clip)


@register_loss("cispo")
def cispo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, clip: float, clip_high: float | None
) -> tuple[Tensor, dict[str, Tensor]]:
    """CISPO (arXiv:2506.13585): -stop_gradient(clip(r, 1 - clip, 1 + clip_high)) A log p.

    A clipped token keeps a gradient.
    """
    check_tokens(mask, logprobs=logprobs, old_logprobs=old_logprobs, advantages=advantages)
    ratio = _ratio((logprobs - old_logprobs).where(mask, 0)).detach()
    weight, advantages = _clipped(ratio, clip, clip_high), advantages.where(mask, 0)
    return -weight * advantages * logprobs.where(mask, 0), {"clip_fraction": (weight != ratio) & (advantages != 0)}


@register_loss("cross_entropy")
def cross_entropy(logprobs: Tensor, advantages: Tensor, mask: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of supervised fine-tuning: -w log p, with the advantages as the weights w."""
    check_tokens(mask, logprobs=logprobs, advantages=advantages)
    return -advantages.where(mask, 0) * logprobs.where(mask, 0), {}


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _clipped(ratio: Tensor, clip: float, clip_high: float | None) -> Tensor:
    return ratio.clamp(1 - clip, 1 + (clip_high or clip))


def _clipped_surrogate(
    ratio: Tensor, advantages: Tensor, clip: float, clip_high: float | None, dual_clip: float | None
) -> tuple[Tensor, dict[str, Tensor]]:
    unclipped = -advantages * ratio
    loss = unclipped.maximum(-advantages * _clipped(ratio, clip, clip_high))
    if dual_clip is not None:
        loss = loss.minimum(-advantages * dual_clip).where(advantages < 0, loss)
    return loss, {"clip_fraction": loss != unclipped}


def value_loss(values: Tensor, old: Tensor, returns: Tensor, mask: Tensor, clip: float | None) -> Tensor:
    """max((V - R)^2, (clip(V, V_old - clip, V_old + clip) - R)^2) / 2; with no clip, (V - R)^2 / 2."""
    check_tokens(mask, values=values, old=old, returns=returns)
    error = (values - returns).where(mask, 0).square()
    if clip is not None:
        clipped = values.clamp(old - clip, old + clip)
        error = error.maximum((clipped - returns).where(mask, 0).square())
    return error / 2


def kl(logprobs: Tensor, reference: Tensor, mask: Tensor, estimator: str, cap: float | None = None) -> Tensor:
    """Estimates KL(policy || reference) at sampled tokens (Schulman, "Approximating KL Divergence", 2020).

    With x = log(p / p_ref): k1 = x, k2 = x^2 / 2, k3 = exp(-x) - 1 + x. Each is clipped to [-cap, cap].
    """
    check_tokens(mask, logprobs=logprobs, reference=reference)
    x = (logprobs - reference).where(mask, 0)
    match estimator:
        case "k1":
            estimate = x
        case "k2":
            estimate = x.square() / 2
        case "k3":
            x = x.clamp(min=-MAX_LOG_RATIO)
            estimate = (-x).expm1() + x
        case _:
            raise ValueError(f"unknown KL estimator {estimator!r}")
    return estimate if cap is None else estimate.clamp(-cap, cap)


@dataclass(frozen=True)
class Aggregation:
    """Turns per-token values into a part's share of a mini-batch's loss.

    The counts are the whole mini-batch's, so the shares of any split of it add up to the same loss.

    token_mean:     the sum, over the number of sampled tokens.
    sequence_mean:  each trajectory's mean, over the number of trajectories.
    fixed_length:   the sum, over trajectories times `length` (Dr. GRPO).
    """

    mode: str
    tokens: int
    trajectories: int
    length: int

    def __call__(self, values: Tensor, mask: Tensor) -> Tensor:
        check_tokens(mask, values=values)
        sums = values.where(mask, 0).sum(1)
        match self.mode:
            case "token_mean":
                return sums.sum() / self.tokens
            case "sequence_mean":
                return (sums / mask.sum(1).clamp(min=1)).sum() / self.trajectories
            case "fixed_length":
                return sums.sum() / (self.trajectories * self.length)
        raise ValueError(f"unknown aggregation {self.mode!r}")
