"""Draws tokens from logits."""

import torch
from torch import Tensor

from rltrain.models.kernels.cpu import operators
from rltrain.models.kernels.cpu.library import kernels_load
from rltrain.models.kernels.triton_support import triton_obstacle
from rltrain.models.softmax import log_distribution

# The most logits at once. Each is then also held as a log-prob, a probability and a running total.
_BLOCK = {"cpu": 2**19, "cuda": 2**24}


def sample(logits: Tensor, rows: Tensor, temperatures: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """A token and its log-prob for each sequence. The log-prob is NaN if the logits are broken.

    Sequence i takes the first token of `logits[rows[i]]` at which the cumulative probability passes `draws[i]`, a
    float64 in [0, 1). At temperature 0 it takes the likeliest, with the log-prob at temperature 1.
    """
    if logits.is_cpu and logits.shape[1] >= operators.LEAST_VOCABULARY and kernels_load():
        return operators.sample(logits, rows, temperatures, draws)
    if logits.is_cuda and not triton_obstacle():
        from rltrain.models.kernels import triton_sampling

        return triton_sampling.sample(logits, rows, temperatures, draws)
    size = max(1, _BLOCK[logits.device.type] // logits.shape[1])
    blocks = zip(rows.split(size), temperatures.split(size), draws.split(size), strict=True)
    tokens, logprobs = zip(*(_sample(logits[own], *settings) for own, *settings in blocks), strict=True)
    return torch.cat(tokens), torch.cat(logprobs)


def _sample(logits: Tensor, temperatures: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    greedy = temperatures == 0
    distribution = log_distribution(logits.float() / temperatures.float().masked_fill(greedy, 1)[:, None], 1)
    # In fp32, a running total near 1 would round the rarest tokens' shares away.
    cumulative = distribution.exp().cumsum(-1, dtype=torch.float64)
    drawn = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)[:, 0]
    tokens = torch.where(greedy, distribution.argmax(-1), drawn.clamp_(max=logits.shape[1] - 1))
    return tokens, distribution.gather(1, tokens[:, None])[:, 0]
