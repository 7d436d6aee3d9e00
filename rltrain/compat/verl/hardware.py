"""The keys that decide where and how fast a recipe runs."""

from dataclasses import dataclass
from math import lcm

from rltrain.compat.verl.command import ACTOR, MODEL, ROLLOUT, Command

_PARALLEL = {
    "tensor_model_parallel_size": "trainer.parallel.tp",
    "pipeline_model_parallel_size": "trainer.parallel.pp",
    "context_parallel_size": "trainer.parallel.cp",
    "expert_model_parallel_size": "trainer.parallel.ep",
    "expert_tensor_parallel_size": "trainer.megatron.expert_tp",
    "virtual_pipeline_model_parallel_size": "trainer.megatron.virtual_stages",
}
_VLLM_ARGUMENTS = {
    "enforce_eager": bool,
    "enable_chunked_prefill": bool,
    "max_num_seqs": int,
    "max_num_batched_tokens": int,
}


@dataclass(frozen=True)
class Machine:
    """The hardware that a translated command will run on."""

    has_gpus: bool
    """Here, or on the cluster that the run will join."""
    cores: int


def translate_hardware(command: Command, machine: Machine) -> None:
    configs = {"ppo_trainer": "fsdp", "ppo_megatron_trainer": "megatron"}
    configs |= {f"{name}.yaml": backend for name, backend in configs.items()}
    advice = "A config file of your own is not read: give its keys as overrides."
    backend = command.choose("--config-name", configs, "ppo_trainer", "trainer.backend", advice)
    command.choose("--config-path", dict.fromkeys(("config", "./config")), "config", "verl's defaults", advice)
    strategies = {"fsdp": "fsdp", "fsdp2": "fsdp", "megatron": "megatron"}
    backend = command.choose(f"{ACTOR}.strategy", strategies, backend, "trainer.backend")
    command.settings["trainer.backend"] = backend
    if command.choose("trainer.device", {"cuda": False, "cpu": True}, "cuda", "trainer.device"):
        command.settings["trainer.device"], machine = "cpu", Machine(False, machine.cores)
    if backend == "megatron":
        _workers(command, machine, _megatron(command, machine.has_gpus))
    else:
        _workers(command, machine, _fsdp(command, machine.has_gpus))
    _engine(command, machine.has_gpus)
    if machine.has_gpus and command.take(f"{ACTOR}.use_dynamic_bsz", False, "trainer.micro_batch_tokens"):
        command.copy(f"{ACTOR}.ppo_max_token_len_per_gpu", 16384, "trainer.micro_batch_tokens")


def _workers(command: Command, machine: Machine, least: int) -> None:
    """`least` is how many workers the parallel sizes need."""
    settings, nodes = command.settings, command.take("trainer.nnodes", 1, "trainer.workers")
    workers = gpus = nodes * command.take("trainer.n_gpus_per_node", 8, "trainer.workers")
    if not machine.has_gpus:
        workers = min(gpus, least * max(1, machine.cores // least))
        command.notices.append(
            f"There is no GPU here, so {gpus} GPU{' becomes' if gpus == 1 else 's become'} {workers} CPU "
            f"worker{'s' * (workers != 1)}, on {machine.cores} cores. trainer.workers=N overrides that."
        )
    elif nodes > 1:
        settings["cluster.address"] = "auto"
    settings["trainer.workers"] = workers
    if settings["trainer.backend"] == "fsdp" and machine.has_gpus and workers > 1:
        if 0 < (size := command.take(f"{ACTOR}.fsdp_config.fsdp_size", -1, "trainer.fsdp.shard_size")) < workers:
            settings["trainer.fsdp.shard_size"] = size
        command.copy(f"{ACTOR}.fsdp_config.reshard_after_forward", None, "trainer.fsdp.reshard", bool)


def _fsdp(command: Command, has_gpus: bool) -> int:
    command.copy(f"{MODEL}.enable_gradient_checkpointing", True, "model.gradient_checkpointing")
    if has_gpus:
        command.copy(f"{ACTOR}.fsdp_config.offload_policy", None, "trainer.fsdp.cpu_offload", bool)
    command.skip("FSDP trains", "*.megatron.*")
    return max(1, command.copy(f"{ACTOR}.ulysses_sequence_parallel_size", None, "trainer.parallel.cp", int) or 1)


def _megatron(command: Command, has_gpus: bool) -> int:
    own, settings = f"{ACTOR}.megatron", command.settings
    tp, pp, cp, ep, expert_tp, _ = (
        max(1, command.copy(f"{own}.{key}", None, setting, int) or 1) for key, setting in _PARALLEL.items()
    )
    if tp > 1:
        command.copy(f"{own}.sequence_parallel", None, "trainer.megatron.sequence_parallel", bool)
    overrides, into = f"{own}.override_transformer_config", "model.gradient_checkpointing"
    whole = command.take(f"{MODEL}.enable_gradient_checkpointing", False, into)
    granularity = command.take(f"{overrides}.recompute_granularity", None, f"{into}, trainer.megatron.args", str)
    if granularity == "selective":
        modules = command.take(f"{overrides}.recompute_modules", ["core_attn"], "trainer.megatron.args")
        settings["trainer.megatron.args"] = {"recompute_granularity": granularity, "recompute_modules": modules}
    elif whole or granularity:
        settings[into] = True
    if has_gpus:
        offload = f"{ACTOR}.optim.override_optimizer_config.optimizer_cpu_offload"
        command.copy(offload, None, "trainer.megatron.cpu_adam", bool)
        if ep > 1:
            command.copy(f"{overrides}.moe_enable_deepep", None, "trainer.megatron.deepep", bool)
        has_reference = "algorithm.kl" in settings and not settings.get("model.lora.rank")
        if has_reference or settings["algorithm.advantage"] == "gae":
            command.copy(f"{own}.param_offload", None, "trainer.megatron.offload", bool)
    command.skip("Megatron trains", "*.fsdp_config.*", "*.ulysses_sequence_parallel_size")
    return lcm(tp * cp * pp, ep * pp * expert_tp)


def _engine(command: Command, has_gpus: bool) -> None:
    settings = command.settings
    modes = {"disabled": False, "R3": True}
    replays = command.choose(f"{ACTOR}.router_replay.mode", modes, "disabled", "rollout.routing_replay")
    if command.take(f"{ROLLOUT}.enable_rollout_routing_replay", False, "rollout.routing_replay") or replays:
        settings["rollout.routing_replay"] = True
    engines = dict.fromkeys(("vllm", "sglang", "trtllm", "hf"))
    into = "rollout.engine: " + ("vLLM samples" if has_gpus else "without a GPU, the torch engine samples")
    command.choose(f"{ROLLOUT}.name", engines, "vllm", into)
    own = ("tensor_model_parallel_size", "gpu_memory_utilization", "quantization", "engine_kwargs.*", *_VLLM_ARGUMENTS)
    if not has_gpus:
        return command.skip("there is no GPU", *(f"{ROLLOUT}.{key}" for key in own))
    settings["rollout.engine"] = "vllm"
    command.copy(f"{ROLLOUT}.tensor_model_parallel_size", min(2, settings["trainer.workers"]), "rollout.tp")
    if command.choose(f"{ROLLOUT}.quantization", {None: False, "fp8": True}, None, "rollout.fp8"):
        settings["rollout.fp8"] = True
    given = {key: command.take(f"{ROLLOUT}.{key}", None, "rollout.vllm", kind) for key, kind in _VLLM_ARGUMENTS.items()}
    given["gpu_memory_utilization"] = command.take(f"{ROLLOUT}.gpu_memory_utilization", 0.5, "rollout.vllm")
    given |= command.take_all(f"{ROLLOUT}.engine_kwargs.vllm", "rollout.vllm")
    if given.pop("disable_mm_preprocessor_cache", False):  # Its name in older releases of vLLM.
        given["mm_processor_cache_gb"] = 0
    settings["rollout.vllm"] = {key: value for key, value in given.items() if value is not None}
    command.skip("vLLM samples", f"{ROLLOUT}.engine_kwargs.*")
