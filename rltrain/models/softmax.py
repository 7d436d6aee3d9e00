"""From a head's raw output to the policy's distribution, and back to its gradient.

With z the transformed logits over the temperature, log p = (z - peak) - log_total.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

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


def log_distribution(logits: Tensor, temperature: float) -> Tensor:
    """The one definition of the policy's distribution, for the sampler and the trainer alike."""
    return tempered(logits, temperature).log_softmax(-1)


def entropy_of(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs.clamp(min=torch.finfo(logprobs.dtype).min)).sum(-1)


def row_statistics(raw: Tensor, transform: LogitTransform, temperature: float, with_entropy: bool) -> RowStatistics:
    """Without `with_entropy`, the entropy may be anything."""
    rows = max(1, _CACHED_LOGITS // raw.shape[1]) if raw.is_cpu else len(raw)
    parts = [_statistics(part, transform, temperature, with_entropy) for part in raw.split(rows)]
    return RowStatistics(*map(torch.cat, zip(*parts, strict=True)))


def _statistics(raw: Tensor, transform: LogitTransform, temperature: float, with_entropy: bool) -> RowStatistics:
    z = tempered(transform(raw), temperature)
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
) -> Tensor:
    """The gradient of `raw`, which it may overwrite. A target outside the row is another worker's.

    d log p_t / dz = onehot(t) - p, and dH / dz = -p (log p + H).
    """
    logits, (peak, log_total, entropy) = transform(raw), (x[:, None] for x in statistics)
    cap_slope = None if transform.softcap is None else 1 - (logits / transform.softcap) ** 2
    logprobs = tempered(logits, temperature).sub_(peak).sub_(log_total)
    factor = own = d_logprobs[:, None] * (transform.scale / temperature)
    if d_entropy is not None:
        factor = factor + (logprobs + entropy) * (d_entropy[:, None] * (transform.scale / temperature))
    columns = targets.clamp(0, raw.shape[1] - 1)[:, None]
    gradient = logprobs.exp_().mul_(-factor).scatter_add_(1, columns, own * (columns == targets[:, None]))
    return (gradient if cap_slope is None else gradient.mul_(cap_slope)).to(dtype)
