"""The linear attention of Qwen3.5 and Qwen3-Next, on a packed row.

It is a gated delta rule (Yang et al., 2024, arXiv:2412.06464) behind a short causal convolution. Both carry a state
from token to token, and transformers' layer takes the one before in the row for the one before in the sequence. So in
a packed row the layer keeps its projections and its norm, and leaves what lies between them to a `Recurrence`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from rltrain.models.attention import UnsupportedAttentionError

NORM_EPSILON = 1e-6
"""Added to a query's or a key's squared length before it is scaled to 1, as in the chunked kernels."""


class RecurrentState(NamedTuple):
    """All that a layer remembers of the tokens so far, for each of several sequences."""

    conv: Tensor
    """The convolution's last inputs, oldest first: [sequences, kernel size - 1, channels]."""
    matrix: Tensor
    """The delta rule's memory, always in fp32: [sequences, value heads, key dim, value dim]."""


@dataclass(frozen=True)
class DeltaRuleInputs:
    """A layer's projections of a packed row. Each key head serves an equal run of value heads."""

    qkv: Tensor
    """Before the convolution: [tokens, channels], with all heads' queries, then their keys, then their values."""
    conv_weight: Tensor
    """[channels, kernel size]."""
    log_decay: Tensor
    """[tokens, value heads], in fp32."""
    beta: Tensor
    """How strongly each token writes: [tokens, value heads]."""
    key_heads: int
    key_dim: int

    def split(self, channels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From [n, channels] to queries, keys and values, each [n, heads, dim]."""
        width, heads = self.key_heads * self.key_dim, (self.key_heads, self.key_heads, self.beta.shape[1])
        parts = channels.split([width, width, channels.shape[1] - 2 * width], dim=1)
        q, k, v = (part.unflatten(1, (count, -1)) for part, count in zip(parts, heads, strict=True))
        return q, k, v


class Recurrence(Protocol):
    """Computes linear attention for one packed row, given which token or state each of its tokens follows."""

    def mix(self, layer: nn.Module, inputs: DeltaRuleInputs) -> Tensor:
        """The convolution, its SiLU and the delta rule. Returns [tokens, value heads, value dim]."""


def _project_apart(layer: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    projections = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
    return tuple(projection(hidden) for projection in projections)


def _project_interleaved(layer: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    *qkv, gate, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden))
    return torch.cat([part.flatten(2) for part in qkv], dim=2), gate, b, a


_PROJECTIONS = {
    "Qwen3_5GatedDeltaNet": _project_apart,
    "Qwen3_5MoeGatedDeltaNet": _project_apart,
    "Qwen3NextGatedDeltaNet": _project_interleaved,
}


def linear_attention_layers(model: nn.Module) -> list[nn.Module]:
    """Those of the kinds that this module knows."""
    return [module for module in model.modules() if type(module).__name__ in _PROJECTIONS]


def accept_recurrence(model: nn.Module) -> list[nn.Module]:
    """Has the model's linear attention follow the `Recurrence` of a packed row, and returns those layers."""
    layers = linear_attention_layers(model)
    for layer in layers:
        layer.forward = partial(_forward, layer, layer.forward)
    return layers


def _forward(
    layer: Any,
    own_forward: Callable[..., Tensor],
    hidden_states: Tensor,
    rltrain_recurrence: Recurrence | None = None,
    **arguments: Any,
) -> Tensor:
    if rltrain_recurrence is None:
        if "rltrain_layout" in arguments:
            raise UnsupportedAttentionError("its linear attention is not told the order of the packed tokens")
        return own_forward(hidden_states, **arguments)
    qkv, gate, b, a = (x[0] for x in _PROJECTIONS[type(layer).__name__](layer, hidden_states))
    log_decay = -layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias)
    inputs = DeltaRuleInputs(
        qkv, layer.conv1d.weight[:, 0], log_decay, b.sigmoid(), layer.num_k_heads, layer.head_k_dim
    )
    mixed = rltrain_recurrence.mix(layer, inputs)
    gated = layer.norm(mixed.reshape(-1, layer.head_v_dim), gate.reshape(-1, layer.head_v_dim))
    output: Tensor = layer.out_proj(gated.view(1, len(qkv), -1))
    return output
