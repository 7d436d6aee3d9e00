"""Checks and plans a recipe as it would run on GPUs, before it is shrunk. Reads only the models' configs."""

import logging
from importlib.util import find_spec

from rltrain.backends.megatron.arguments import ENGINE, OF_MODEL
from rltrain.backends.megatron.kernels import FP8_RECIPES
from rltrain.backends.megatron.plan import check_run
from rltrain.config.schema import Config
from rltrain.config.schema.model import LoraConfig
from rltrain.config.schema.rollout import EngineGroupConfig
from rltrain.distributed.layout import ProcessLayout
from rltrain.engines.vllm.arguments import check_arguments, check_updates
from rltrain.errors import InputError
from rltrain.memory.estimate import ASSUMED_GPU_GIB, assumed_gpus
from rltrain.memory.fitter import announce
from rltrain.memory.planner import MemoryPlanner
from rltrain.memory.refusal import refuse_what_cannot_fit
from rltrain.memory.run_models import RunModels
from rltrain.memory.terms import Workload
from rltrain.models.configs import read_config
from rltrain.models.quantization import stored_quantization

log = logging.getLogger(__name__)


def samples_with_vllm(config: Config) -> bool:
    """On a cluster that has it."""
    return config.engine == "vllm" or (config.engine == "auto" and config.trainer.device != "cpu")


def check_layout(config: Config) -> None:
    layout, args = ProcessLayout.of(config, on_gpus=True), config.trainer.megatron.args
    if config.trainer.backend == "megatron" and layout.workers:
        check_run(config, on_gpus=True)
        if "fp8_recipe" in args and str(args["fp8_recipe"]) not in FP8_RECIPES:
            raise InputError(f"trainer.megatron.args.fp8_recipe should be one of {', '.join(FP8_RECIPES)}.")
    for group in {group.name: group for group in layout.engines.values()}.values():
        _check_engine(config, group)
    needing_bf16 = {
        "model.flash_attn=true": config.model.flash_attn is True,
        "trainer.megatron.fp8": config.trainer.megatron.fp8,
        "trainer.megatron.deepep": config.trainer.megatron.deepep,
        **{f"trainer.megatron.args.{name}": ENGINE in OF_MODEL.get(name, ()) for name in args},
        "rollout.fp8": any(map(config.rollout.is_fp8, layout.engines.values())),
        "LoRA in vLLM": layout.engines and config.model.lora.rank and samples_with_vllm(config),
    }
    dtype = config.model.dtype_setting(config.rollout.on_policy, samples_with_vllm(config))
    for what, given in needing_bf16.items():
        if given and dtype == "float32":
            raise InputError(f"On a GPU, {what} needs model.dtype=bfloat16, and this run would be in float32.")


def plan_memory(config: Config, workload: Workload, gpu_gib: float | None) -> None:
    """Shows the plan and its estimate, and gives `config` the plan's recomputation and offloading, to be rehearsed."""
    planner = MemoryPlanner(config, workload, assumed_gpus(config, gpu_gib or ASSUMED_GPU_GIB), RunModels.of(config))
    plan = planner.choose()
    log.info(f"\n{planner.estimate(plan).render()}\n")
    try:
        refuse_what_cannot_fit(planner)
        announce(planner, plan)
    except InputError as refusal:
        if gpu_gib:
            raise
        log.warning(str(refusal))
    if not gpu_gib:
        log.info(f"That is for GPUs of {ASSUMED_GPU_GIB} GiB. --gpu-gib gives another size.")
    if not config.rollout.only:
        trainer = config.trainer
        config.model.gradient_checkpointing, trainer.fsdp.cpu_offload = plan.recomputation, plan.fsdp_offload
        trainer.megatron.offload, trainer.megatron.cpu_adam = plan.megatron_offload, plan.cpu_adam


def _check_engine(config: Config, group: EngineGroupConfig) -> None:
    rollout, path, tp = config.rollout, group.model or config.model.path, group.tp
    arguments = rollout.vllm | group.vllm
    if not samples_with_vllm(config):
        config.enforce(rollout.engine_rules([group], with_vllm=False, on_gpu=True, shares_tensors=False))
        return
    assert path
    whole = read_config(path, config.model.trust_remote_code)
    model = whole.get_text_config()
    stored_as = None if group.frozen or rollout.only else stored_quantization(whole).get("quant_method")
    lora = LoraConfig() if group.frozen or (rollout.only and not config.model.lora.init) else config.model.lora
    check_updates(lora, bool(getattr(model, "num_experts_per_tok", 0)), stored_as)
    model = model.per_layer_config[0] if getattr(model, "is_heterogeneous", False) else model
    key_heads = getattr(model, "num_key_value_heads", None) or 1
    counts = {
        "attention heads": getattr(model, "num_attention_heads", 0),
        "key-value heads": 0 if tp % key_heads == 0 or key_heads == 1 else key_heads,  # vLLM repeats too few.
        "MLP features": getattr(model, "intermediate_size", 0),
        "features of an expert": getattr(model, "moe_intermediate_size", 0),
    }
    key = f"rollout.engine_groups: {group.name}'s tp" if rollout.engine_groups else "rollout.tp"
    for what, count in counts.items():
        if isinstance(count, int) and count % tp:
            raise InputError(f"{key}={tp} should divide the model's {count} {what}.")
    if arguments and find_spec("vllm"):
        check_arguments(arguments)
    if isinstance(share := arguments.get("gpu_memory_utilization"), int | float) and not 0 < share <= 1:
        raise InputError(f"rollout.vllm.gpu_memory_utilization is a share, above 0 and at most 1, not {share}.")
