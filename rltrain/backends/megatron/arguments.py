"""Which of Megatron's own settings `trainer.megatron.args` takes, and what each needs in order to have an effect.

They are those that change speed or memory. Most others would make the model compute something that its checkpoint,
the engine and the FSDP backend do not.
"""

from collections.abc import Mapping
from typing import Any

from rltrain.config.schema import Config
from rltrain.errors import InputError, suggest

ENGINE = "TransformerEngine on a GPU"
_EXPERTS, _SELECTIVE, _FULL = "a model with experts", "recompute_granularity=selective", "recompute_granularity=full"
_FP8, _DEEPEP = "trainer.megatron.fp8", "trainer.megatron.deepep"

OF_MODEL: dict[str, tuple[str, ...]] = {
    "recompute_granularity": (),
    "recompute_modules": (_SELECTIVE,),
    "recompute_method": (_FULL,),
    "recompute_num_layers": (_FULL,),
    "distribute_saved_activations": (_FULL, "trainer.parallel.tp"),
    "deallocate_pipeline_outputs": ("trainer.parallel.pp",),
    "bias_activation_fusion": (),
    "apply_rope_fusion": (ENGINE,),
    "cp_comm_type": (ENGINE, "trainer.parallel.cp"),
    "cpu_offloading": (ENGINE,),
    "cpu_offloading_num_layers": ("cpu_offloading=true",),
    "cpu_offloading_double_buffering": ("cpu_offloading=true",),
    "moe_router_dtype": (_EXPERTS,),
    "moe_grouped_gemm": (ENGINE, _EXPERTS),
    "moe_permute_fusion": (ENGINE, _EXPERTS),
    "moe_flex_dispatcher_num_sms": (_DEEPEP,),
    "fp8": (_FP8,),
    "fp8_recipe": (_FP8,),
    "fp8_wgrad": (_FP8,),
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


def with_recomputation(args: Mapping[str, Any], gradient_checkpointing: bool) -> dict[str, Any]:
    if args.get("recompute_granularity", "full" if gradient_checkpointing else None) != "full":
        return dict(args)
    return {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1, **args}


def check_arguments(config: Config, has_experts: bool, on_gpus: bool) -> None:
    """Their names, and what they need. The workers check their values, and that TransformerEngine is there."""
    own, known = config.trainer.megatron, OF_MODEL | OF_BUFFERS
    args = with_recomputation(own.args, config.model.gradient_checkpointing)
    sizes = {f"trainer.parallel.{kind}": size > 1 for kind, size in config.trainer.parallel}
    met = {ENGINE: on_gpus, _EXPERTS: has_experts, _FP8: own.fp8, _DEEPEP: own.deepep, **sizes}
    met |= {f"{name}={str(value).lower()}": True for name, value in args.items()}
    for name in own.args:
        key = f"trainer.megatron.args.{name}"
        if name in _OURS:
            raise InputError(f"{key}: set {_OURS[name]} instead.")
        if name not in known:
            raise InputError(
                f"{key} is not a setting that can be passed.{suggest(name, known)} Use {', '.join(known)}."
            )
        if unmet := [need for need in known[name] if not met.get(need)]:
            raise InputError(f"{key} has no effect without {unmet[0]}.")
    conflicts = {
        "recompute_granularity rules out model.gradient_checkpointing, which is its `full`": (
            config.model.gradient_checkpointing and args["recompute_granularity"] != "full"
        ),
        "fp8_recipe=delayed keeps a history of scales that checkpoints do not hold": args.get("fp8_recipe")
        == "delayed",
        "overlap_grad_reduce rules out trainer.megatron.train_mtp": args.get("overlap_grad_reduce") and own.train_mtp,
    }
    for message, found in conflicts.items():
        if found:
            raise InputError(f"trainer.megatron.args.{message}.")
