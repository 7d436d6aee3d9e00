"""From a head's raw output to the policy's distribution, and back to its gradient.

With z the transformed logits over the temperature, log p = (z - peak) - log_total. Where a sampling mask has
`dropped` a logit, z is as good as minus infinity, and has no gradient.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_DROPPED = -1e30
"""Finite, since a worker's part of the vocabulary may be dropped whole."""
_NO_PROBABILITY = -1e4
"""A log-prob whose exponential is 0, and that no factor makes infinite."""
_CACHED_LOGITS = 2**20
"""So many logits stay in a CPU's cache from one operator to the next, and their copies take little memory."""


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: first the scale, then the cap."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, raw: Tensor) -> Tensor:
        scaled = raw if self.scale == 1 else raw.float() * self.scale
        return scaled if self.softcap is None else (scaled.float() / self.softcap).tanh() * self.softcap


class RowStatistics(NamedTuple):
    """What sums up each row's distribution. The first two stay apart, since their sum would lose digits."""

    peak: Tensor
    log_total: Tensor
    entropy: Tensor


def tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


def _without(z: Tensor, dropped: Tensor | None) -> Tensor:
    return z if dropped is None else z.masked_fill(dropped, _DROPPED)


def log_distribution(logits: Tensor, temperature: float, dropped: Tensor | None = None) -> Tensor:
    """The one definition of the policy's distribution, for the sampler and the trainer alike."""
    return _without(tempered(logits, temperature), dropped).log_softmax(-1)


def entropy_of(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs.clamp(min=torch.finfo(logprobs.dtype).min)).sum(-1)


def row_statistics(
    raw: Tensor, transform: LogitTransform, temperature: float, with_entropy: bool, dropped: Tensor | None = None
) -> RowStatistics:
    """Without `with_entropy`, the entropy may be anything."""
    rows = max(1, _CACHED_LOGITS // raw.shape[1]) if raw.is_cpu else len(raw)
    parts = []
    for span in (slice(start, start + rows) for start in range(0, len(raw), rows)):
        z = _without(tempered(transform(raw[span]), temperature), None if dropped is None else dropped[span])
        parts.append(_statistics(z, with_entropy))
    return RowStatistics(*map(torch.cat, zip(*parts, strict=True)))


def _statistics(z: Tensor, with_entropy: bool) -> RowStatistics:
    peak, logprobs = z.amax(1), z.log_softmax(1)
    return RowStatistics(peak, -logprobs.amax(1), entropy_of(logprobs) if with_entropy else torch.zeros_like(peak))


def logit_gradient(
    raw: Tensor,
    transform: LogitTransform,
    temperature: float,
    statistics: RowStatistics,
    targets: Tensor,
    d_logprobs: Tensor,
    d_entropy: Tensor | None,
    dtype: torch.dtype,
    dropped: Tensor | None = None,
) -> Tensor:
    """The gradient of `raw`, which it may overwrite. A target outside the row is another worker's.

    d log p_t / dz = onehot(t) - p, and dH / dz = -p (log p + H).
    """
    logits, (peak, log_total, entropy) = transform(raw), (x[:, None] for x in statistics)
    cap_slope = None if transform.softcap is None else 1 - (logits / transform.softcap) ** 2
    logprobs = tempered(logits, temperature).sub_(peak).sub_(log_total)
    if dropped is not None:
        logprobs.masked_fill_(dropped, _NO_PROBABILITY)
    factor = own = d_logprobs[:, None] * (transform.scale / temperature)
    if d_entropy is not None:
        factor = factor + (logprobs + entropy) * (d_entropy[:, None] * (transform.scale / temperature))
    columns = targets.clamp(0, raw.shape[1] - 1)[:, None]
    gradient = logprobs.exp_().mul_(-factor).scatter_add_(1, columns, own * (columns == targets[:, None]))
    return (gradient if cap_slope is None else gradient.mul_(cap_slope)).to(dtype)
