"""Turns a recipe for GPUs into one for a CPU that takes the same paths: every kind of parallelism stays, at size 2."""

import os
import re
import zlib
from importlib.util import find_spec
from pathlib import Path

from rltrain.algorithms.registry import needs_critic
from rltrain.backends.megatron.arguments import ENGINE, OF_MODEL
from rltrain.config.schema.episodes import AgentConfig
from rltrain.config.schema.rollout import EngineGroupConfig, RolloutConfig
from rltrain.config.schema.run import CheckConfig
from rltrain.config.schema.trainer import MegatronConfig, TrainerConfig
from rltrain.models.loading import inspect_model
from rltrain.tools.rehearsal.full_size import samples_with_vllm
from rltrain.tools.rehearsal.models import make_model
from rltrain.tools.rehearsal.recipe import RehearsalRecipe

_PROMPTS, _GROUP, _NEW_TOKENS, _EVAL_ROWS, _LORA_RANK = 4, 4, 16, 4, 8
_MOST_WORKERS = 4
"""Data parallelism is kept only within this many."""
_LR = 1e-3
"""High enough that an engine which missed an update fails the sampler check."""
_NOISE = 0.5
_TIMEOUT_S = 600.0
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")


def shrink(recipe: RehearsalRecipe, folder: Path) -> None:
    """Writes the tiny models into `folder`. The run's length and folder are the caller's to set."""
    recipe.leave_out(
        "The real weights, and anything that depends on them: learning, response lengths, speed and memory"
    )
    recipe.leave_out("CUDA, NCCL, bfloat16 and GPU kernels such as flash-attn: it ran on the CPU")
    if recipe.config.model.quantization == "nf4":
        recipe.leave_out("bitsandbytes' GPU kernels: the base was in nf4, on those for the CPU")
    _engines(recipe)
    _workers(recipe)
    if recipe.config.sampled_sets or not recipe.config.is_supervised:
        _episodes(recipe)
    _batch(recipe)
    _models(recipe, folder)
    _update(recipe)
    config = recipe.config
    if config.cluster.address:
        recipe.leave_out(f"cluster.address={config.cluster.address}: it ran on this machine")
    config.cluster.address, config.cluster.timeout_s = None, min(config.cluster.timeout_s, _TIMEOUT_S)
    for tracker in ("wandb", "mlflow"):
        if getattr(config.log, tracker):
            recipe.leave_out(f"log.{tracker}: nothing was sent")
        setattr(config.log, tracker, None)
    if config.rollout.transport != "auto" and config.rollout.engine == "torch" and config.trainer.workers == 1:
        recipe.leave_out("rollout.transport")
        config.rollout.transport = "auto"


def _engines(recipe: RehearsalRecipe) -> None:
    config, rollout = recipe.config, recipe.config.rollout
    if not (config.samples_to_train or config.sampled_sets or config.distill.engine_group):
        return
    assert config.model.path
    vllm, groups = samples_with_vllm(config), rollout.engine_groups
    if vllm and not find_spec("vllm"):
        vllm = False
        recipe.leave_out("vLLM, which is not installed here: the torch engine sampled")
    if vllm and config.model.lora.rank and inspect_model(config.model.path, config.model.trust_remote_code).has_experts:
        vllm = False
        recipe.leave_out("vLLM, which needs a GPU for LoRA on a mixture of experts: the torch engine sampled")
    rollout.engine, rollout.cache_tokens = "vllm" if vllm else "torch", None
    sections: list[RolloutConfig | EngineGroupConfig] = [rollout, *groups]
    for section in sections:
        if section.fp8:
            recipe.leave_out("rollout.fp8: it needs a GPU")
        if section.vllm:
            recipe.leave_out(f"The effect of vLLM's own arguments ({', '.join(section.vllm)}): only their types")
        section.fp8, section.vllm, section.tp = False, {}, min(section.tp, 2) if vllm else 1
        if section.replicas:  # Each vLLM process takes many seconds to start.
            section.replicas = min(section.replicas, 1 if groups or section.tp > 1 else 2)


def _workers(recipe: RehearsalRecipe) -> None:
    trainer, parallel, own = recipe.config.trainer, recipe.config.trainer.parallel, recipe.config.trainer.megatron
    copies, shard_size = trainer.workers // (parallel.tp * parallel.cp * parallel.pp), trainer.fsdp.shard_size
    hybrid = shard_size is not None and shard_size < trainer.workers
    for kind, size in parallel:
        setattr(parallel, kind, min(size, 2))
    own.expert_tp, own.virtual_stages, own.stage_layers = min(own.expert_tp, 2), min(own.virtual_stages, 2), []
    trainer.fsdp.shard_size = min(shard_size or 2, 2) if hybrid else None
    trainer.workers = _fewest_workers(trainer, copies > 1)
    if copies > 1 and trainer.workers == parallel.tp * parallel.cp * parallel.pp:
        recipe.leave_out("Data parallelism: beside the other kinds, it would take too many processes")
    trainer.device, trainer.micro_batch_tokens = "cpu", None
    if recipe.config.model.flash_attn is True:
        recipe.leave_out("model.flash_attn=true: it needs a GPU")
        recipe.config.model.flash_attn = "auto"
    if trainer.backend == "megatron":
        _megatron(recipe, own)


def _fewest_workers(trainer: TrainerConfig, data_parallel: bool) -> int:
    parallel = trainer.parallel
    copy = parallel.tp * parallel.cp * parallel.pp
    needed = max(copy, parallel.ep * parallel.pp * trainer.megatron.expert_tp, 2 * (trainer.fsdp.shard_size or 0))
    return max(needed, 2 * copy) if data_parallel and 2 * copy <= _MOST_WORKERS else needed


def _megatron(recipe: RehearsalRecipe, own: MegatronConfig) -> None:
    recipe.leave_out("TransformerEngine: Megatron's local layers ran")
    for name in ("fp8", "deepep"):
        if getattr(own, name):
            recipe.leave_out(f"trainer.megatron.{name}: it needs a GPU")
            setattr(own, name, False)
    for name in list(own.args):
        needs = " ".join(OF_MODEL.get(name, ()))
        if any(word in needs for word in (ENGINE, "fp8", "bf16", "deepep")):
            recipe.leave_out(f"trainer.megatron.args.{name}: it needs a GPU")
            del own.args[name]
    if "moe_act" in (modules := own.args.get("recompute_modules", [])):
        recipe.leave_out("Recomputing moe_act: it needs a GPU")
        own.args["recompute_modules"] = [module for module in modules if module != "moe_act"] or ["core_attn"]
    if "recompute_num_layers" in own.args:
        own.args["recompute_num_layers"] = 1


def _episodes(recipe: RehearsalRecipe) -> None:
    config, rollout, agent = recipe.config, recipe.config.rollout, recipe.config.agent
    before, rollout.max_new_tokens = rollout.max_new_tokens, min(rollout.max_new_tokens, _NEW_TOKENS)
    penalty = config.reward.length_penalty
    if penalty.free_tokens is not None:  # In proportion, so that some responses still meet it.
        penalty.free_tokens = penalty.free_tokens * rollout.max_new_tokens // before
        if penalty.full_tokens:
            penalty.full_tokens = max(penalty.full_tokens * rollout.max_new_tokens // before, penalty.free_tokens + 1)
    agent.max_turns = min(agent.max_turns, AgentConfig().max_turns)
    if agent.timeout_s:
        recipe.leave_out("agent.timeout_s: a CPU's pace says nothing of a GPU's")
        agent.timeout_s = None


def _batch(recipe: RehearsalRecipe) -> None:
    config, rollout, algorithm = recipe.config, recipe.config.rollout, recipe.config.algorithm
    for dataset in config.eval.datasets:
        dataset.limit = min(dataset.limit or _EVAL_ROWS, _EVAL_ROWS)
        dataset.samples = min(dataset.samples, _GROUP)
        dataset.pass_at = sorted({min(k, dataset.samples) for k in dataset.pass_at})
        dataset.max_new_tokens = dataset.max_new_tokens and min(dataset.max_new_tokens, _NEW_TOKENS)
    if config.is_supervised:
        config.trainer.batch_size = min(config.batch_size, _PROMPTS)
        return
    split = (algorithm.minibatch_size or rollout.prompts_per_step) < rollout.prompts_per_step
    rollout.prompts_per_step = min(rollout.prompts_per_step, _PROMPTS)
    algorithm.minibatch_size = rollout.prompts_per_step // 2 if split else None
    algorithm.update_epochs = min(algorithm.update_epochs, 2)
    rollout.group_size = min(rollout.group_size, _GROUP)
    config.reward.workers, config.reward.noise = 1, _NOISE
    config.reward.max_failure_rate = 1.0  # A random model's responses run on more often than the real one's.


def _models(recipe: RehearsalRecipe, folder: Path) -> None:
    config, lora = recipe.config, recipe.config.model.lora
    for group in config.rollout.engine_groups:
        if group.model and not group.frozen:
            recipe.leave_out(f"{group.model}: the policy's own stand-in took its place")
            group.model = config.model.path
    teachers: list[object] = [config.distill]
    for group in config.rollout.engine_groups:
        if group.name == config.distill.engine_group:
            group.model = group.model or config.model.path
            teachers.append(group)
    for section, key in recipe.model_paths:
        outline, length = getattr(section, key), max(2, config.rollout.max_new_tokens // 2)
        # A teacher shrinks to its student's shape, and with the same seed it would have nothing to teach.
        seed = config.seed + any(section is teacher for teacher in teachers)
        # Two models' folders may have the same name.
        tiny = folder / f"tiny-{os.path.basename(outline)}-{zlib.crc32(outline.encode(), seed):08x}"
        if not tiny.exists():
            make_model(outline, tiny, True, seed, length, config.model.trust_remote_code)
        setattr(section, key, str(tiny))
        recipe.names[str(tiny)] = f"the tiny copy of {outline}"
    if lora.init:
        recipe.leave_out(f"The adapter {lora.init}: a new one stood in")
        lora.init, lora.use_tokenizer = None, True
        if config.trainer.megatron.offload and not needs_critic(config.algorithm):
            recipe.leave_out("trainer.megatron.offload: a new adapter needs no second model as its reference")
            config.trainer.megatron.offload = False
    lora.target_modules = [_LAYER_NUMBER.sub("1", name) for name in lora.target_modules]
    if lora.alpha and lora.rank > _LORA_RANK:
        lora.rank, lora.alpha = _LORA_RANK, lora.alpha * _LORA_RANK / lora.rank
    config.model.dtype = "float32"


def _update(recipe: RehearsalRecipe) -> None:
    config = recipe.config
    if config.rollout.only:
        return
    config.optim.lr, config.optim.warmup_steps = _LR, min(config.optim.warmup_steps, 1)
    if needs_critic(config.algorithm):
        config.critic.lr, config.critic.warmup_steps = _LR, min(config.critic.warmup_steps, 1)
    # SFT and DPO have a sampler to check only where an evaluation's engine has its own copy of the weights.
    if not config.is_supervised or (config.sampled_sets and config.rollout.engine == "vllm"):
        config.check.max_logprob_gap, config.check.patience, config.check.on_breach = None, 1, "stop"
    else:
        config.check = CheckConfig()
