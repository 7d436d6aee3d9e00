"""Draws tokens from logits."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rltrain import sampling_masks
from rltrain.engines.truncation import truncate_
from rltrain.models.kernels.cpu import operators
from rltrain.models.kernels.cpu.library import kernels_load
from rltrain.models.kernels.triton_support import triton_obstacle
from rltrain.models.logit_masks import drawable_bitmaps
from rltrain.models.softmax import log_distribution
from rltrain.models.upload import upload
from rltrain.truncation import Truncation
from rltrain.types import Sampling

# The most logits at once. Each is then also held as a log-prob, a probability and a running total.
_BLOCK = {"cpu": 2**19, "cuda": 2**24}


class PendingMasks(NamedTuple):
    """Sampling masks on their way to the host."""

    bitmaps: Tensor
    sequences: list[list[int]]
    """For each bitmap, those that drew from it."""

    def by_sequence(self) -> dict[int, bytes]:
        """Once the device has got this far."""
        masks = sampling_masks.encode(self.bitmaps.numpy())
        return {sequence: mask for mask, own in zip(masks, self.sequences, strict=True) for sequence in own}


def sample_as_requested(
    logits: Tensor, rows: Sequence[int], samplings: Sequence[Sampling], draws: Sequence[float]
) -> tuple[Tensor, Tensor, list[PendingMasks]]:
    """As `sample`, under each sequence's temperature and truncation, and with the masks of those that record them."""
    device, temperatures = logits.device, [sampling.temperature for sampling in samplings]
    inputs = upload(np.array([rows, temperatures, draws], np.float64), device)
    if not any(sampling.truncates for sampling in samplings):
        return *sample(logits, inputs[0].long(), inputs[1], inputs[2]), []

    alike: dict[tuple[float, Truncation, bool], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for sequence, (row, own) in enumerate(zip(rows, samplings, strict=True)):
        how = (own.temperature, own.truncation, own.record_masks) if own.truncates else (1.0, Truncation(), False)
        alike[how][row].append(sequence)
    tokens, logprobs = (torch.empty(len(rows), dtype=dtype, device=device) for dtype in (torch.long, torch.float32))
    masks, size = [], max(1, _BLOCK[device.type] // logits.shape[1])
    for (temperature, truncation, records), by_row in alike.items():
        for start in range(0, len(by_row), size):
            block = list(by_row)[start : start + size]
            places = [(place, sequence) for place, row in enumerate(block) for sequence in by_row[row]]
            within, sequences = upload(np.array(places).T.copy(), device)
            kept = truncate_(logits.index_select(0, upload(block, device)).float(), temperature, truncation)
            tokens[sequences], logprobs[sequences] = sample(kept, within, inputs[1][sequences], inputs[2][sequences])
            if records:
                bitmaps = drawable_bitmaps(kept).to("cpu", non_blocking=True)
                masks.append(PendingMasks(bitmaps, [by_row[row] for row in block]))
    return tokens, logprobs, masks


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
