"""The chunked gated delta rule over sequences laid end to end: flash-linear-attention's, or else transformers'."""

import logging
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rltrain.errors import describe
from rltrain.models.upload import upload

log = logging.getLogger(__name__)

_CHUNK = 64
_PIECE = 8 * _CHUNK
"""transformers' backward pass makes a tensor of the whole length for each chunk, so it is given a piece at a time."""


@cache
def _fla_kernel() -> Callable[..., Any] | None:
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except ImportError as error:
        log.warning(
            "Linear attention runs in plain PyTorch, which on a GPU is many times slower and takes more memory. "
            f"Install rltrain's linear-attention extra for flash-linear-attention's kernels. {describe(error)}"
        )
        return None
    kernel: Callable[..., Any] = chunk_gated_delta_rule
    return kernel


def fla_kernel(device: torch.device) -> Callable[..., Any] | None:
    """None where it cannot run. On a GPU, the first such answer comes with a warning."""
    return _fla_kernel() if device.type == "cuda" else None


@cache
def _torch_kernel() -> Callable[..., Any]:
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    kernel: Callable[..., Any] = torch_chunk_gated_delta_rule
    return kernel


class ChunkedDeltaRule:
    """The delta rule over sequences of these lengths, each from a state of its own."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths, self._fla = lengths, fla_kernel(device)
        bounds = [0, *accumulate(lengths)]
        self._bounds, self._bounds_on_host = upload(bounds, device), torch.tensor(bounds)

    def __call__(self, tokens: tuple[Tensor, ...], states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """From q, k, v, log decay and beta, each [1, tokens, heads, ...], to the output and each sequence's last state.

        A state is [1, value heads, key dim, value dim].
        """
        if self._fla:
            output, last = self._fla(
                *tokens,
                initial_state=torch.cat(states),
                output_final_state=True,
                use_qk_l2norm_in_kernel=True,
                cu_seqlens=self._bounds,
                cu_seqlens_cpu=self._bounds_on_host,
            )
            return output, list(last.split(1))
        outputs, last = [], []
        for state, *sequence in zip(states, *(x.split(self.lengths, dim=1) for x in tokens), strict=True):
            for q, k, v, log_decay, beta in zip(*(x.split(_PIECE, dim=1) for x in sequence), strict=True):
                q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
                output, state = _torch_kernel()(
                    *(q, k, v, log_decay, beta),
                    chunk_size=min(_CHUNK, q.shape[1]),
                    initial_state=state,
                    output_final_state=True,
                    use_qk_l2norm_in_kernel=True,
                )
                outputs.append(output)
            last.append(state)
        return torch.cat(outputs, dim=1), last
