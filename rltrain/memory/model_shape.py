"""What a model's memory depends on: its tensors and widths, found from its config without making any weights."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from rltrain.config.schema.model import ModelConfig
from rltrain.models.architecture import model_class
from rltrain.models.configs import read_config
from rltrain.models.decoding.cache_size import token_bytes
from rltrain.models.downloads import loading
from rltrain.models.linear_attention.layer import linear_attention_layers
from rltrain.models.lora import add_lora
from rltrain.models.network import Network
from rltrain.models.nf4.conversion import nf4_places
from rltrain.models.nf4.weights import BYTES_PER_WEIGHT
from rltrain.models.quantization import stored_quantization
from rltrain.models.vision import is_vision_language

Kind = Literal["vocabulary", "attention", "recurrent", "mlp", "experts", "adapter", "other"]
# Megatron keeps these matrices whole on every worker: routers, and latent attention's first projections.
_UNDIVIDED = ("mlp.gate.weight", "q_a_proj", "kv_a_proj")
_PACKED_LAYERS = {"full_attention", "sliding_attention", "linear_attention"}


@dataclass(frozen=True)
class ParameterShape:
    """One tensor of parameters."""

    name: str
    shape: tuple[int, ...]
    kind: Kind
    trained: bool
    in_nf4: bool = False

    @cached_property
    def size(self) -> int:
        return prod(self.shape)


Layer = list[ParameterShape]


class LinearAttention(NamedTuple):
    """The widths of a layer of linear attention."""

    heads: int
    key_width: int
    value_width: int
    channels: int
    """Of its convolution."""
    kernel: int


def count(params: Iterable[ParameterShape], *kinds: Kind) -> int:
    """The parameters of those kinds, or of all."""
    return sum(param.size for param in params if not kinds or param.kind in kinds)


def count_nf4(params: Iterable[ParameterShape], *kinds: Kind) -> int:
    return count((param for param in params if param.in_nf4), *kinds)


def weight_bytes(params: list[ParameterShape], width: int) -> float:
    """At `width` bytes each, but for those in NF4."""
    return count(params) * width - count_nf4(params) * (width - BYTES_PER_WEIGHT)


@dataclass(frozen=True)
class ModelShape:
    """A model's parameters by layer, and its widths."""

    whole_config: Any
    config: Any
    """transformers', of the text model. Where the layers each have their own, the first's."""
    layers: list[Layer]
    embedding: ParameterShape
    head: ParameterShape
    """The embedding itself where they are tied."""
    rest: list[ParameterShape]
    packed: bool
    """Whether it is likely to use packed attention. Only a probe of the real weights decides that."""
    chunked_head: bool
    """Whether its logits are made a chunk at a time."""
    recomputable: bool

    @classmethod
    def of(cls, path: str, settings: ModelConfig, critic: bool = False) -> "ModelShape":
        trust = settings.trust_remote_code
        with loading(path), torch.device("meta"):
            config = read_config(path, trust)
            model = model_class(config).from_config(config, trust_remote_code=trust)
            embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
            places = nf4_places(model, stored_quantization(config)) if settings.quantization == "nf4" else []
            in_nf4 = {module.get_parameter(name) for module, name in places}
            if settings.lora.rank:
                add_lora(Network(model), settings.lora, seed=0)
        if critic and head is not embedding:
            head.requires_grad_(False)
        if settings.freeze_embeddings:
            embedding.requires_grad = head.requires_grad = False
        params = {
            p: ParameterShape(name, (*p.shape,), _kind(name, p), p.requires_grad and p not in in_nf4, p in in_nf4)
            for name, p in model.named_parameters()
        }
        ends = [replace(params[parameter], kind="vocabulary") for parameter in (embedding, head)]
        language = model.get_decoder() if is_vision_language(config) else model  # A vision tower counts among the rest.
        stacks = [module for module in language.modules() if isinstance(module, nn.ModuleList)]
        stack = max(stacks, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[model])
        params = {p: param for p, param in params.items() if p is not embedding and p is not head}
        layers = [[params.pop(p) for p in layer.parameters() if p in params] for layer in stack]
        text = config.get_text_config()
        text = text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text
        is_replaceable = model.is_backend_compatible() or bool(linear_attention_layers(model))
        packed = is_replaceable and set(getattr(text, "layer_types", None) or ()) <= _PACKED_LAYERS
        return cls(
            whole_config=config,
            config=text,
            layers=layers,
            embedding=ends[0],
            head=ends[1],
            rest=[*params.values()],
            packed=packed and settings.forward != "plain",
            chunked_head=isinstance(model.get_output_embeddings(), nn.Linear),
            recomputable=any(isinstance(module, GradientCheckpointingLayer) for module in model.modules()),
        )

    @property
    def outside(self) -> list[ParameterShape]:
        """All that is in no layer."""
        return [*dict.fromkeys([self.embedding, self.head]), *self.rest]

    @cached_property
    def params(self) -> list[ParameterShape]:
        return [*self.outside, *(param for layer in self.layers for param in layer)]

    @property
    def hidden(self) -> int:
        return self._first("hidden_size") or self.head.shape[1]

    @property
    def vocabulary(self) -> int:
        return self.head.shape[0]

    @property
    def heads(self) -> int:
        """0 in a model without attention."""
        return self._first("num_attention_heads")

    @property
    def key_heads(self) -> int:
        return self._first("num_key_value_heads") or self.heads

    @property
    def head_widths(self) -> tuple[int, int]:
        """Of a query or a key, and of a value."""
        key = self._first("qk_head_dim", "head_dim") or self.hidden // max(1, self.heads)
        return key, self._first("v_head_dim") or key

    @property
    def latent_width(self) -> int:
        """What latent attention can cache in place of a token's keys and values. 0 for any other kind."""
        return self._first("kv_lora_rank") + self._first("qk_rope_head_dim") if self._first("kv_lora_rank") else 0

    @property
    def attention_layers(self) -> int:
        return sum(bool(count(layer, "attention")) for layer in self.layers)

    @cached_property
    def cached_values(self) -> int:
        """A token's keys and values, in all layers."""
        return token_bytes(self.whole_config, torch.uint8)

    @property
    def caps_attention(self) -> bool:
        return bool(getattr(self.config, "attn_logit_softcapping", None))

    @property
    def linear_attention(self) -> LinearAttention | None:
        heads, key_heads = self._first("linear_num_value_heads"), self._first("linear_num_key_heads")
        key, value = self._first("linear_key_head_dim"), self._first("linear_value_head_dim")
        channels, kernel = 2 * key_heads * key + heads * value, self._first("linear_conv_kernel_dim")
        return LinearAttention(heads, key, value, channels, kernel) if heads else None

    @property
    def state_bytes(self) -> int:
        """What linear attention carries for one sequence, in all layers. It is always in fp32."""
        if not (linear := self.linear_attention):
            return 0
        each = 4 * (linear.heads * linear.key_width * linear.value_width + linear.channels * (linear.kernel - 1))
        return each * sum(bool(count(layer, "recurrent")) for layer in self.layers)

    @property
    def working_values(self) -> float:
        """How many values of a token a forward pass without gradients holds at once."""
        return 4 * self.hidden + 3 * max(map(self.mlp_width, self.layers))

    @cached_property
    def dequantized_values(self) -> int:
        """The most weights that a forward pass has dequantised at once: a matrix, or a layer's experts."""
        matrices = [param.size for param in self.params if param.in_nf4]
        return max([*matrices, *(count_nf4(layer, "experts") for layer in self.layers)])

    @property
    def tower(self) -> tuple[int, int, int]:
        """A vision tower's layers, and for one token of an image the values of a layer's input and of all it saves."""
        if (tower := getattr(self.whole_config, "vision_config", None)) is None:
            return 0, 0, 0
        side = getattr(tower, "spatial_merge_size", None) or getattr(self.whole_config, "scale_factor", 1)
        hidden, inner = (getattr(tower, name, 0) for name in ("hidden_size", "intermediate_size"))
        layers = getattr(tower, "depth", None) or getattr(tower, "num_hidden_layers", 0)
        return layers, side**2 * hidden, side**2 * (10 * hidden + 2 * inner)

    @property
    def experts(self) -> tuple[int, int]:
        """How many of a layer's experts a token goes to, and how many there are."""
        total = self._first("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts") or 1
        return self._first("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k") or 1, total

    def mlp_width(self, layer: Layer) -> float:
        """The inner width of a gated MLP with as many parameters as a token meets in the layer's MLP and experts."""
        chosen, total = self.experts
        return (count(layer, "mlp") + count(layer, "experts") * chosen / total) / (3 * self.hidden)

    def norm_widths(self, layer: Layer) -> tuple[int, int]:
        """How many values of a token pass through the layer's norms: whole, and a head at a time."""
        norms = [b for b in layer if b.kind == "other" and len(b.shape) == 1 and "bias" not in b.name]
        by_head = [norm for norm in norms if norm.size == self.head_widths[0] != self.hidden]
        return count(norms) - count(by_head), count(by_head) * (self.heads + self.key_heads) // 2

    def _first(self, *names: str) -> int:
        """A config may give a value per layer, and then the largest counts."""
        values = (getattr(self.config, name, None) for name in names)
        return next((max(value) if isinstance(value, list | tuple) else int(value) for value in values if value), 0)


def _kind(name: str, parameter: nn.Parameter) -> Kind:
    if ".lora_" in name:
        return "adapter"
    if ".experts." in name:
        return "experts"
    is_norm = parameter.ndim == 1 and ("norm" in name or ".ln_" in name)
    if is_norm or any(part in name.replace(".base_layer", "") for part in _UNDIVIDED):
        return "other"
    if ".linear_attn." in name:
        return "recurrent"
    if re.search(r"attn|attention|\.[qkvo]_proj", name):
        return "attention"
    return "mlp" if parameter.ndim > 1 else "other"
