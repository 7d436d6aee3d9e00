"""Megatron's own config for one model."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, cast

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig
from pydantic import TypeAdapter, ValidationError

from rltrain.backends.megatron.arguments import OF_BUFFERS, OF_MODEL, with_recomputation
from rltrain.backends.megatron.kernels import Kernels
from rltrain.backends.megatron.plan import Plan
from rltrain.config.schema.trainer import MegatronConfig
from rltrain.errors import InputError, describe


def model_config(plan: Plan, kernels: Kernels, own: MegatronConfig, dtype: torch.dtype, recompute: bool) -> Any:
    latent = plan.settings.get("multi_latent_attention", False)
    settings = {
        **plan.settings,
        "activation_func": torch.nn.functional.silu,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "bf16": dtype == torch.bfloat16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "perform_initialization": False,
        "calculate_per_token_loss": True,  # Only then does it add the workers' gradients, and not average them.
        "transformer_impl": "transformer_engine" if kernels.engine else "local",
        "attention_backend": AttnBackend[kernels.attention],
        "apply_rope_fusion": kernels.engine and not latent,
        "bias_activation_fusion": kernels.engine,
    }
    if latent:
        settings["rope_type"] = "rope"  # The frequencies are replaced with transformers' own.
    if plan.has_experts:
        settings |= {"moe_router_load_balancing_type": "none", "moe_router_dtype": "fp32"}
        settings |= {"moe_grouped_gemm": kernels.engine, "moe_permute_fusion": kernels.engine}
    if plan.has_experts and own.deepep:
        settings |= {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "deepep"}
    if kernels.fp8_recipe:
        settings |= {"fp8": "e4m3", "fp8_recipe": kernels.fp8_recipe}
    given = _typed(with_recomputation(own.args, recompute), OF_MODEL, TransformerConfig)
    try:
        return (MLATransformerConfig if latent else TransformerConfig)(**settings | given)
    except (ValueError, AssertionError, NotImplementedError) as error:
        where = "trainer.megatron.args: " if own.args else ""
        raise InputError(f"{where}Megatron refuses the settings for {plan.path}. {describe(error)}") from None


def buffer_config(own: MegatronConfig) -> Any:
    given = _typed(own.args, OF_BUFFERS, DistributedDataParallelConfig)
    return DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True, **given)


def _typed(args: Mapping[str, Any], names: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """Megatron checks no types, and would take the text "false" for true."""
    typed = {}
    for field in fields(config):
        if field.name in args and field.name in names:
            try:
                typed[field.name] = TypeAdapter(cast(Any, field.type)).validate_python(args[field.name], strict=True)
            except ValidationError as error:
                raise InputError(f"trainer.megatron.args.{field.name}: {error.errors()[0]['msg']}.") from None
    return typed
