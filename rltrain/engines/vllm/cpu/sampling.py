"""The sampler's kernel. `requests[i]` is the index of row i's request in the per-request tables."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_BUCKET = 256
_STEP = np.uint64(0x9E3779B97F4A7C15)


def gumbel_sample(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Draws a token per row, with noise that depends on the seed and the position alone. The noise is always fp64.

    The Gumbel-max trick picks a bucket of tokens by its total probability, then a token in that bucket. That is exact,
    and takes a few hundred random numbers, not one for every token. Inverting the CDF would take just one, but then
    the rounding that differs from batch to batch would often move a draw to a neighbouring token.
    """
    if apply_temperature or is_drafting:
        raise NotImplementedError("vLLM on a CPU has no speculative decoding, and applies the temperature beforehand.")
    buckets = torch.nn.functional.pad(logits.float(), (0, -logits.shape[1] % _BUCKET), value=-math.inf)
    buckets = buckets.unflatten(1, (-1, _BUCKET))
    noise = _gumbel_noise(seeds[requests], positions, _BUCKET + buckets.shape[1])
    bucket = (buckets.logsumexp(2) + noise[:, _BUCKET:]).argmax(1)
    within = (buckets[torch.arange(len(bucket)), bucket] + noise[:, :_BUCKET]).argmax(1)
    tokens: Tensor = bucket * _BUCKET + within
    greedy = temperatures[requests] == 0
    tokens[greedy] = logits[greedy].argmax(1)
    return tokens


def _gumbel_noise(seeds: Tensor, positions: Tensor, count: int) -> Tensor:
    streams = _mix(_mix(seeds.numpy().astype(np.uint64)) + positions.numpy().astype(np.uint64) * _STEP)
    bits = _mix(streams[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _STEP)
    uniform = ((bits >> np.uint64(12)) + 0.5) / 2**52  # Never 0 or 1.
    return -torch.from_numpy(uniform).log().neg().log()


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function. torch's own CPU generator would keep only 32 bits of a seed."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
