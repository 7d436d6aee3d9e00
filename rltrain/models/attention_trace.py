"""Finds what each attention layer of a model computes, by running it once.

A config does not tell: some name a window that the model ignores. Nor do a layer's arguments: Phi-MoE's and Qwen2-MoE's
window is only in their mask, and packed attention makes no masks of transformers'.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from rltrain.models.network import Network

_TRACE = "rltrain_trace"


@dataclass(frozen=True)
class TracedLayer:
    """What one attention layer asked for."""

    window: int | None
    masked: bool
    """Whether it was given one of transformers' masks. If not, `window` is only what it says."""
    needs_eager: bool
    """Whether it has a soft cap or sinks, which SDPA leaves out, in transformers 5.17 without a word."""


def trace_attention(network: Network, tokens: list[int]) -> dict[nn.Module, TracedLayer]:
    """The attention layers that receive the model's keyword arguments, in the order in which they run."""
    layers: dict[nn.Module, TracedLayer] = {}
    original = network.language.config._attn_implementation
    network.language.set_attn_implementation(_TRACE)
    try:
        network.model(input_ids=network.tensor([tokens]), use_cache=False, rltrain_trace=layers)
    finally:
        network.language.set_attn_implementation(original)
    return layers


def _window_as_mask(
    batch_size: int, q_length: int, kv_length: int, device: torch.device, local_size: int | None = None, **_: Any
) -> Tensor:
    """In a mask's shape, so that the model hands it on to the right layers: the window's size, or 0."""
    return torch.full((batch_size, 1, q_length, kv_length), float(local_size or 0), device=device)


def _trace(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **extra: Any
) -> tuple[Tensor, None]:
    window = extra.get("sliding_window") if attention_mask is None else int(attention_mask.max()) or None
    needs_eager = any(extra.get(name) is not None for name in ("softcap", "s_aux"))
    extra.get("rltrain_trace", {})[module] = TracedLayer(window, attention_mask is not None, needs_eager)
    batch, heads, tokens, _ = query.shape
    return value.new_zeros(batch, tokens, heads, value.shape[-1]), None


AttentionInterface.register(_TRACE, _trace)
AttentionMaskInterface.register(_TRACE, _window_as_mask)
