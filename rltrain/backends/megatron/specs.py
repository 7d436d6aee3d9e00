"""Which classes a model's layers are built from.

Norms stand apart from the linear layers even with TransformerEngine, which could fuse them. So a tensor has one name
and LoRA one input everywhere, and the structure that runs on a GPU is the one that is tested on a CPU.
"""

from functools import partial
from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import LocalSpecProvider, get_backend
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec_for_backend
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec_for_backend
from megatron.core.transformer import multi_latent_attention, multi_token_prediction
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnBackend, AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.multi_latent_attention import MLASelfAttentionSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import (
    TransformerLayer,
    TransformerLayerSubmodules,
    get_transformer_layer_offset,
)

from rltrain.backends.megatron.family import Family
from rltrain.backends.megatron.layers import LatentAttention, Norm, PackedAttention, Router, SandwichLayer


class _Local(LocalSpecProvider):  # type: ignore[misc]
    """Megatron's own local norm and attention refuse packed rows, and sequence and context parallelism."""

    def __init__(self) -> None:
        super().__init__()
        # Version 0.21 uses these two names even where it has failed to import them from TransformerEngine.
        multi_latent_attention.QuantizedTensor = type("QuantizedTensor", (), {})
        multi_token_prediction.is_inference_column_parallel_linear = lambda module: False

    def layer_norm(self, **unused: Any) -> type:
        return Norm

    def core_attention(self) -> type:
        return PackedAttention


def stage_specs(config: Any, family: Family, stage: int | None) -> tuple[Any, Any]:
    """For one of this worker's stages: its decoder layers, and any multi-token prediction layers."""
    provider = _Local() if config.transformer_impl == "local" else get_backend(config.transformer_impl)
    first = get_transformer_layer_offset(config, vp_stage=stage)
    layers = range(first, first + get_num_layers_to_build(config, vp_stage=stage))
    routed = config.moe_layer_freq if config.num_moe_experts else [False] * config.num_layers
    block = TransformerBlockSubmodules(
        layer_specs=[_layer(config, family, provider, routed[layer]) for layer in layers],
        layer_norm=provider.layer_norm(rms_norm=True),
    )
    if not (config.mtp_num_layers and layers.stop == config.num_layers):
        return block, None
    return block, get_gpt_mtp_block_spec_for_backend(config, block, provider, vp_stage=stage)


def _layer(config: Any, family: Family, provider: Any, routed: bool) -> Any:
    norm = provider.layer_norm(rms_norm=True)
    column, row = provider.column_parallel_linear(), provider.row_parallel_linear()
    core = PackedAttention if config.attention_backend == AttnBackend.local else provider.core_attention()
    if config.multi_latent_attention:
        projections = {f"linear_{name}_proj": column for name in ("q", "q_down", "q_up", "kv_down", "kv_up")}
        parts = MLASelfAttentionSubmodules(
            q_layernorm=norm, kv_layernorm=norm, core_attention=core, linear_proj=row, **projections
        )
    else:
        norms = {"q_layernorm": norm, "k_layernorm": norm} if config.qk_layernorm else {}
        parts = SelfAttentionSubmodules(linear_qkv=column, core_attention=core, linear_proj=row, **norms)
    if routed:
        mlp = get_moe_module_spec_for_backend(provider, config.num_moe_experts, config.moe_grouped_gemm)
        mlp.keywords["submodules"].router = Router
    else:
        mlp = partial(MLP.as_mlp_submodule, submodules=MLPSubmodules(linear_fc1=column, linear_fc2=row))
    attention = LatentAttention if config.multi_latent_attention else SelfAttention
    return ModuleSpec(
        SandwichLayer if "mlp_output_norm" in family.layer else TransformerLayer,
        submodules=TransformerLayerSubmodules(
            input_layernorm=norm,
            self_attention=ModuleSpec(attention, {"attn_mask_type": AttnMaskType.causal}, parts),
            self_attn_bda=get_bias_dropout_add,
            pre_mlp_layernorm=norm,
            mlp=mlp,
            mlp_bda=get_bias_dropout_add,
        ),
    )
