"""Top-k, top-p and min-p, in the order and with the meaning of transformers' logits warpers."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rltrain.truncation import Truncation


def truncate_(logits: Tensor, temperature: float, truncation: Truncation) -> Tensor:
    """Lowers to minus infinity the fp32 logits that it drops. NaN stays, and nothing waits for a GPU.

    Only values are sorted: each filter comes down to a least logit, and top-p also to how many may tie there.
    """
    top_k = truncation.top_k if truncation.top_k < logits.shape[1] else 0
    if top_k or truncation.top_p < 1:
        largest = _largest(logits, top_k or logits.shape[1])
        if top_k:
            logits.masked_fill_(logits < largest[:, -1:], -math.inf)
        if truncation.top_p < 1:
            _keep_nucleus_(logits, largest, temperature, truncation.top_p)
    if truncation.min_p:
        least = logits.amax(1, keepdim=True) + temperature * math.log(truncation.min_p)
        logits.masked_fill_(logits < least, -math.inf)
    return logits


def _largest(logits: Tensor, count: int) -> Tensor:
    """Descending. On a CPU, NumPy's sort is vectorised, while PyTorch's moves each id along."""
    if not logits.is_cpu:
        return logits.topk(count).values if count < logits.shape[1] else logits.sort(descending=True).values
    values = logits.numpy()
    if count < logits.shape[1]:
        values = np.partition(values, -count, axis=1)[:, -count:]
    return torch.from_numpy(np.sort(values, axis=1)).flip(1)


def _keep_nucleus_(logits: Tensor, largest: Tensor, temperature: float, top_p: float) -> None:
    """A token stays if those before it have less than `top_p` together. Of equal ones, the higher id comes first."""
    peak = largest[:, :1]
    weights = (largest - peak).div_(temperature).exp_()
    before = pad(weights.cumsum(1, dtype=torch.float64), (1, 0))
    total = before[:, -1:]
    if largest.shape[1] < logits.shape[1]:  # Top-k has also kept all that tie with its last.
        ties = (logits > -math.inf).sum(1, keepdim=True) - largest.shape[1]
        total = total + ties.clamp(min=0) * weights[:, -1:]
    wanted = top_p * total
    last = (torch.searchsorted(before, wanted) - 1).clamp(0, largest.shape[1] - 1)
    least = largest.gather(1, last)
    logits.masked_fill_(logits < least, -math.inf)

    above = (largest > least).sum(1, keepdim=True)
    needed = ((wanted - before.gather(1, above)) / weights.gather(1, last)).ceil().clamp(min=1)
    tied = logits == least
    surplus = (tied.sum(1, keepdim=True) - needed).clamp(min=0).int()
    if not logits.is_cpu or surplus.any():
        logits.masked_fill_(tied & (tied.cumsum(1, dtype=torch.int32) <= surplus), -math.inf)
