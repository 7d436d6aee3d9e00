"""Which of Megatron's own settings `trainer.megatron.args` takes, and what each needs in order to have an effect.

They are those that change speed or memory. Most others would make the model compute something that its checkpoint,
the engine and the FSDP backend do not.
"""

from collections.abc import Mapping
from typing import Any

from rltrain.config.schema import Config
from rltrain.config.schema.model import Recomputation
from rltrain.errors import InputError, suggest

ENGINE = "TransformerEngine on a GPU"
_EXPERTS, _SELECTIVE, _FULL = "a model with experts", "recompute_granularity=selective", "recompute_granularity=full"
_ORDINARY = "ordinary attention: latent attention has no such kernel"
_DENSE = "a layer without experts"
_FP8, _DEEPEP = "trainer.megatron.fp8", "trainer.megatron.deepep"

OF_MODEL: dict[str, tuple[str, ...]] = {
    "recompute_granularity": (),
    "recompute_modules": (_SELECTIVE,),
    "recompute_method": (_FULL,),
    "recompute_num_layers": (_FULL,),
    "distribute_saved_activations": (_FULL, "trainer.parallel.tp"),
    "deallocate_pipeline_outputs": ("trainer.parallel.pp",),
    "bias_activation_fusion": (),
    "apply_rope_fusion": (ENGINE, _ORDINARY),
    "cp_comm_type": (ENGINE, "trainer.parallel.cp"),
    "moe_router_dtype": (_EXPERTS,),
    "moe_grouped_gemm": (ENGINE, _EXPERTS),
    "moe_permute_fusion": (ENGINE, _EXPERTS),
    "moe_flex_dispatcher_num_sms": (_DEEPEP,),
    "fp8": (_FP8,),
    "fp8_recipe": (_FP8,),
    "first_last_layers_bf16": (_FP8,),
    "num_layers_at_start_in_bf16": ("first_last_layers_bf16=true",),
    "num_layers_at_end_in_bf16": ("first_last_layers_bf16=true",),
}
"""Fields of `TransformerConfig`."""
OF_BUFFERS: dict[str, tuple[str, ...]] = {
    "overlap_grad_reduce": (),
    "bucket_size": ("overlap_grad_reduce=true",),
    "pad_buckets_for_high_nccl_busbw": (),
}
"""Fields of `DistributedDataParallelConfig`."""

_COUNTS = ("recompute_num_layers", "bucket_size", "moe_flex_dispatcher_num_sms")
_RECOMPUTED: dict[str, tuple[str, ...]] = {
    "core_attn": (),
    "layernorm": (),
    "mlp": (_DENSE,),
    "moe": (_EXPERTS,),
    "moe_act": (_EXPERTS, ENGINE),
    "shared_experts": ("shared experts",),
    "mla_up_proj": ("latent attention",),
}

_OURS = {
    "tensor_model_parallel_size": "trainer.parallel.tp",
    "pipeline_model_parallel_size": "trainer.parallel.pp",
    "context_parallel_size": "trainer.parallel.cp",
    "expert_model_parallel_size": "trainer.parallel.ep",
    "expert_tensor_parallel_size": "trainer.megatron.expert_tp",
    "virtual_pipeline_model_parallel_size": "trainer.megatron.virtual_stages",
    "pipeline_model_parallel_layout": "trainer.megatron.stage_layers",
    "sequence_parallel": "trainer.megatron.sequence_parallel",
    "optimizer_cpu_offload": "trainer.megatron.cpu_adam",
    "mtp_num_layers": "trainer.megatron.train_mtp",
    "moe_enable_deepep": _DEEPEP,
    "moe_token_dispatcher_type": _DEEPEP,  # `allgather` needs micro-batches of one length on all workers.
    "moe_enable_routing_replay": "rollout.routing_replay",
    "attention_backend": "model.flash_attn",
    "bf16": "model.dtype",
}


def with_recomputation(args: Mapping[str, Any], gradient_checkpointing: Recomputation | None) -> dict[str, Any]:
    if args.get("recompute_granularity", "full" if gradient_checkpointing else None) != "full":
        return dict(args)
    return {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1, **args}


def without_recomputation(args: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in args.items() if not name.startswith(("recompute_", "distribute_saved_"))}


def check_arguments(config: Config, model: Mapping[str, Any], on_gpus: bool) -> None:
    """Against the policy's `Plan.settings`. The workers check the values' types, and what their GPUs have."""
    own, known = config.trainer.megatron, OF_MODEL | OF_BUFFERS
    args = with_recomputation(own.args, config.model.gradient_checkpointing)
    sizes = {f"trainer.parallel.{kind}": size > 1 for kind, size in config.trainer.parallel}
    met = {ENGINE: on_gpus, _FP8: own.fp8, _DEEPEP: own.deepep, **sizes}
    met |= {_EXPERTS: "num_moe_experts" in model, _ORDINARY: not model.get("multi_latent_attention")}
    met |= {_DENSE: not all(model.get("moe_layer_freq", [0])), "latent attention": not met[_ORDINARY]}
    met |= {"shared experts": "moe_shared_expert_intermediate_size" in model}
    key_heads = max(1, model["num_query_groups"] // config.trainer.parallel.tp)
    met |= {f"{name}={str(value).lower()}": True for name, value in args.items()}
    for name in own.args:
        key = f"trainer.megatron.args.{name}"
        if name in _OURS:
            raise InputError(f"{key}: set {_OURS[name]} instead.")
        if name not in known:
            hint = suggest(name, known)
            raise InputError(f"{key} is not a setting that can be passed.{hint} Use {', '.join(known)}.")
        if unmet := [need for need in known[name] if not met.get(need)]:
            raise InputError(f"{key} has no effect without {unmet[0]}.")
    modules = args.get("recompute_modules", ["core_attn"])
    if not (isinstance(modules, list) and modules and all(str(module) in _RECOMPUTED for module in modules)):
        raise InputError(f"trainer.megatron.args.recompute_modules should be a list of {', '.join(_RECOMPUTED)}.")
    for module in modules:
        if unmet := [need for need in _RECOMPUTED[module] if not met[need]]:
            raise InputError(f"trainer.megatron.args.recompute_modules: {module} has no effect without {unmet[0]}.")
    conflicts = {
        # Megatron would loop for ever on no layers at a time.
        **{f"{name} should be at least 1": isinstance(args.get(name), int) and args[name] < 1 for name in _COUNTS},
        "recompute_num_layers should be 1 with trainer.megatron.train_mtp and the uniform method": (
            own.train_mtp and args.get("recompute_method") == "uniform" and args.get("recompute_num_layers") != 1
        ),
        "recompute_granularity rules out model.gradient_checkpointing, which is its `full`": (
            config.model.gradient_checkpointing and args["recompute_granularity"] != "full"
        ),
        # With `all_gather`, TransformerEngine 2.21 gives flash-attn 2 the wrong part of each packed sequence.
        "cp_comm_type should be p2p or a2a": args.get("cp_comm_type", "p2p") not in ("p2p", "a2a"),
        f"cp_comm_type=a2a: trainer.parallel.cp should divide each worker's {key_heads} key-value heads": (
            args.get("cp_comm_type") == "a2a" and key_heads % config.trainer.parallel.cp
        ),
        "overlap_grad_reduce rules out trainer.megatron.train_mtp": args.get("overlap_grad_reduce") and own.train_mtp,
    }
    for message, found in conflicts.items():
        if found:
            raise InputError(f"trainer.megatron.args.{message}.")
