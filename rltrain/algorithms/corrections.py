"""Corrections for a sampler that differs from the trainer, by rounding, quantisation or age.

`log_ratio` is log(rho_t), with rho_t = p_trainer / p_sampler at each sampled token. A weight multiplies a token's
policy loss, and a mask is true where that loss is kept. Ratios are compared with their bounds as logarithms, since the
product over a long trajectory is beyond the range of a float.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from rltrain.algorithms.shapes import check_tokens

if TYPE_CHECKING:
    from torch import Tensor


def truncated_importance(log_ratio: Tensor, mask: Tensor, cap: float, level: str = "token") -> tuple[Tensor, Tensor]:
    """Truncated importance sampling (TIS): each token's weight, and whether the cap has cut it.

    token:     min(rho_t, cap) (Yao et al., "On the Rollout-Training Mismatch in Modern RL Systems", 2025).
    sequence:  min(prod_t rho_t, cap), for a whole trajectory: the Seq-TIS of Liu et al. (see `sequence_mask`).
    """
    check_tokens(mask, log_ratio=log_ratio)
    log_weight = log_ratio.where(mask, 0)
    if level == "sequence":
        log_weight = log_weight.sum(1, keepdim=True).expand_as(mask)
    return log_weight.clamp(max=math.log(cap)).exp(), log_weight > math.log(cap)


def token_mask(log_ratio: Tensor, mask: Tensor, low: float, high: float) -> Tensor:
    """Keeps a token if low <= rho_t <= high.

    With the weight rho_t, this is IcePop (Ling Team, "Every Step Evolves", arXiv:2510.18855).
    """
    check_tokens(mask, log_ratio=log_ratio)
    return _within(log_ratio.where(mask, 0), low, high)


def sequence_mask(log_ratio: Tensor, mask: Tensor, low: float, high: float) -> Tensor:
    """Keeps a whole trajectory if low <= prod_t rho_t <= high. The longer it is, the sooner it is left out.

    With that product as the weight, this is Seq-MIS (Liu, Li et al., "When Speed Kills Stability: Demystifying RL
    Collapse from the Training-Inference Mismatch", 2025, part 3).
    """
    check_tokens(mask, log_ratio=log_ratio)
    return _within(log_ratio.where(mask, 0).sum(1, keepdim=True), low, high).expand_as(mask)


def geometric_mask(log_ratio: Tensor, mask: Tensor, low: float, high: float) -> Tensor:
    """Keeps a whole trajectory of T tokens if low <= (prod_t rho_t)^(1/T) <= high, whatever its length.

    This is the Geo-Mask of Liu et al. (see `sequence_mask`), which verl calls Geo-RS.
    """
    check_tokens(mask, log_ratio=log_ratio)
    mean = log_ratio.where(mask, 0).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
    return _within(mean, low, high).expand_as(mask)


MASKS = {"token": token_mask, "sequence": sequence_mask, "geometric": geometric_mask}
"""By their keys in `algorithm.mask`."""


def _within(log_ratio: Tensor, low: float, high: float) -> Tensor:
    return (log_ratio >= (math.log(low) if low else -math.inf)) & (log_ratio <= math.log(high))
