"""What a file in `families/` declares, and the parts that most families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Names = Mapping[str, str | tuple[str, ...]]
"""From a Megatron module or tensor to transformers' own, or to the several that it fuses. Both are within a layer."""

NORMS: Names = {"input_layernorm": "input_layernorm", "pre_mlp_layernorm": "post_attention_layernorm"}
ATTENTION: Names = {
    "self_attention.linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attention.linear_proj": "self_attn.o_proj",
}
QK_NORMS: Names = {"self_attention.q_layernorm": "self_attn.q_norm", "self_attention.k_layernorm": "self_attn.k_norm"}
MLP: Names = {"mlp.linear_fc1": ("mlp.gate_proj", "mlp.up_proj"), "mlp.linear_fc2": "mlp.down_proj"}
EXPERTS: Names = {
    "mlp.router": "mlp.gate",
    "mlp.experts.linear_fc1.weight": "mlp.experts.gate_up_proj",
    "mlp.experts.linear_fc2.weight": "mlp.experts.down_proj",
}


@dataclass(frozen=True)
class Mtp:
    """Multi-token prediction layers: a decoder layer each, between a projection and a norm."""

    prefix: Callable[[Any, int], str]
    """The name of the nth, given transformers' config."""
    names: Names
    hidden_first: bool = False
    """Whether the projection reads the hidden state before the embedding. Megatron's reads the embedding first."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """Tensors that a file repeats in each such layer, and the model's own that they repeat."""


@dataclass(frozen=True)
class Family:
    """A kind of Hugging Face model: the names of its tensors, and the settings that it needs of Megatron."""

    layer: Names
    settings: Callable[[Any], dict[str, Any]] = lambda hf: {}
    """Given transformers' config, the fields of Megatron's in which the family differs from Llama."""
    unsupported: Callable[[Any], dict[str, bool]] = lambda hf: {}
    """Variants that Megatron would compute differently, and whether the config is one of them."""
    mtp: Mtp | None = None

    def mtp_prefixes(self, hf: Any) -> list[str]:
        """The names of a model's multi-token prediction layers, each with its final dot."""
        count = getattr(hf, "num_nextn_predict_layers", 0)
        return [f"{self.mtp.prefix(hf, index)}." for index in range(count)] if self.mtp else []

    def mtp_copies(self, hf: Any) -> dict[str, str]:
        """The tensors that those layers repeat from the model, and their originals."""
        copies = self.mtp.copies if self.mtp else {}
        return {prefix + copy: original for prefix in self.mtp_prefixes(hf) for copy, original in copies.items()}
