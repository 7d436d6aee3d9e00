"""Refuses combinations of settings that cannot work, or in which one setting would have no effect."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from rltrain.config.reward_rules import check_reward
from rltrain.config.schema import Config
from rltrain.config.schema.run import LogConfig
from rltrain.errors import InputError, suggest

GROUP_ADVANTAGES = ("grpo", "dr_grpo", "rloo", "maxrl")
ADVANTAGES = (*GROUP_ADVANTAGES, "reinforce_pp", "gae")
LOSSES = ("ppo", "gspo", "cispo")


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value})
    return flat


def within(key: str, *sections: str) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def check_combinations(config: Config) -> None:
    values = flatten(config.model_dump())
    for key, known in [("algorithm.advantage", ADVANTAGES), ("algorithm.loss", LOSSES)]:
        if values[key] not in known and ":" not in values[key]:
            hint = suggest(values[key], known)
            raise InputError(f'{key}: there is no "{values[key]}".{hint} Use {", ".join(known)} or file.py:name.')
    for conflicts in (_conflicts, _megatron_conflicts, _scaling_conflicts, _distill_conflicts, _eval_conflicts):
        for broken, message in conflicts(config):
            if broken:
                raise InputError(message)
    check_reward(config.reward, config.rollout.max_new_tokens)
    changed = _changed(config)
    for idle, sections, condition in _idle_settings(config):
        for key in changed:
            if idle and within(key, *sections):
                raise InputError(f"{key} has no effect {condition}.")


def refuse_idle(config: Config, sections: list[str], condition: str) -> None:
    """For what only the data can show."""
    for key in _changed(config):
        if within(key, *sections):
            raise InputError(f"{key} has no effect {condition}.")


def left_to_another_run(config: Config) -> list[str]:
    """Sampling and training apart may share one config, so each half names the other's settings and lets them be."""
    sections: list[str] = []
    if config.rollout.only:
        sections = ["algorithm", "distill", "critic", "optim", "check", "eval.every", "cluster.share_devices"]
        sections += [f"trainer.{key}" for key in ("backend", "workers", "micro_batch_tokens", "parallel")]
        sections += ["trainer.fsdp", "trainer.megatron", "model.flash_attn"]
        sections += ["model.gradient_checkpointing", "run.keep", "run.save_every", "run.save_in_background"]
        sections += [] if config.model.lora.init else ["model.lora"]
    elif config.rollout.load:
        engines = ("engine", "replicas", "tp", "engine_groups", "fp8", "vllm", "transport", "cache_tokens")
        sections = ["rollout.max_staleness", "rollout.filter", "rollout.max_oversampling"]
        if not (config.eval.datasets or config.distill.engine_group):
            sections += [f"rollout.{key}" for key in engines]
    resolved = {"model.lora.alpha": 2.0 * config.model.lora.rank}
    values = flatten(config.model_dump())
    unused = [key for key in _changed(config) if within(key, *sections) and values[key] != resolved.get(key)]
    return [key for key in unused if key != "algorithm.timeout_s" or not config.rollout.filter]


def dtype_setting(config: Config, with_vllm: bool) -> str:
    """Only in float32 can two sets of kernels agree closely, but vLLM's GPU kernels for LoRA lack it."""
    exact = config.rollout.on_policy and not (config.model.lora.rank and with_vllm)
    return "float32" if exact and config.model.dtype == "auto" else config.model.dtype


def _changed(config: Config) -> list[str]:
    defaults = flatten(Config().model_dump())
    return [key for key, value in flatten(config.model_dump()).items() if key not in defaults or value != defaults[key]]


def _conflicts(config: Config) -> list[tuple[bool, str]]:
    algorithm, rollout = config.algorithm, config.rollout
    compares = algorithm.advantage in GROUP_ADVANTAGES and not config.distill.only
    return [
        (
            not config.model.path and bool(config.env.id),
            "model.path is not set. Name a language model. For a game or a robot, set kind=control, or give env.id a "
            "library's prefix, as in gymnasium:CartPole-v1.",
        ),
        (not config.model.path, "model.path is not set. Name a model, or add preset=quickstart."),
        (
            not (config.data.train or config.env.id or rollout.load),
            "data.train is not set. Name a file of prompts, or an env.id that has its own tasks.",
        ),
        (
            compares and rollout.group_size < 2 and not (rollout.load or rollout.only),
            f"rollout.group_size should be at least 2: {algorithm.advantage} compares answers to the same prompt.",
        ),
        (
            algorithm.advantage == "dr_grpo" and algorithm.normalize is True,
            "algorithm.normalize=true would turn dr_grpo into grpo. Choose one.",
        ),
        (
            (algorithm.minibatch_size or 0) > rollout.prompts_per_step and not rollout.load,
            f"algorithm.minibatch_size counts prompts, and a step has only {rollout.prompts_per_step}.",
        ),
        (
            config.model.flash_attn is True and config.model.forward == "plain",
            "model.flash_attn=true rules out model.forward=plain: only the tuned path uses it.",
        ),
        (config.env.id in config.env.named, f"env.named: {config.env.id} is also env.id. Choose another name."),
        (
            rollout.filter == "varied" and rollout.group_size < 2 and not rollout.load,
            "rollout.filter=varied would keep nothing: a group of one answer cannot vary. Raise rollout.group_size.",
        ),
        *missing_loggers(config.log),
    ]


def missing_loggers(log: LogConfig) -> list[tuple[bool, str]]:
    return [
        (
            log.tensorboard and not find_spec("tensorboard"),
            "log.tensorboard needs the tensorboard extra: `uv sync --extra tensorboard` or `pip install tensorboard`.",
        ),
        (
            bool(log.wandb) and not find_spec("wandb"),
            "log.wandb needs the wandb extra: `uv sync --extra wandb` or `pip install wandb`.",
        ),
    ]


def _eval_conflicts(config: Config) -> list[tuple[bool, str]]:
    names = [dataset.name for dataset in config.eval.datasets]
    conflicts = [(len(set(names)) < len(names), "eval.datasets: two sets have the same name.")]
    for dataset in config.eval.datasets:
        key, samples = f"eval.datasets: {dataset.name}", dataset.samples
        greedy = not (config.eval.temperature if dataset.temperature is None else dataset.temperature)
        conflicts += [
            (max(dataset.pass_at, default=1) > samples, f"{key} has a pass_at above its samples={samples}."),
            (samples > 1 and greedy, f"{key} would give the same answer {samples} times. Set its temperature above 0."),
            (
                dataset.pass_score != 1 and samples == 1 and not dataset.pass_at,
                f"{key}: pass_score has no effect without pass_at or several samples.",
            ),
        ]
    return conflicts


def _distill_conflicts(config: Config) -> list[tuple[bool, str]]:
    distill = config.distill
    return [
        (
            bool(distill.teacher and distill.engine_group),
            "distill.teacher and distill.engine_group each name a teacher. Choose one.",
        ),
        (
            bool(distill.engine_group) and config.rollout.temperature != 1,
            "distill.engine_group needs rollout.temperature=1, at which engines score. Or use distill.teacher.",
        ),
        (
            distill.only and config.algorithm.advantage == "gae",
            "distill.only leaves a critic no reward to learn. Remove algorithm.advantage=gae.",
        ),
        (distill.on and config.critic.only, "critic.only rules out a teacher: only the policy learns from one."),
    ]


def _scaling_conflicts(config: Config) -> list[tuple[bool, str]]:
    rollout, trainer, groups = config.rollout, config.trainer, config.rollout.engine_groups
    frozen = {group.name for group in groups if group.frozen}
    asked = {dataset.engine_group for dataset in config.eval.datasets if dataset.engine_group}
    teaching = {config.distill.engine_group} if config.distill.engine_group else set()
    divisors = {"trainer.parallel.cp": trainer.parallel.cp, "trainer.fsdp.shard_size": trainer.fsdp.shard_size or 1}
    against_on_policy = {
        "rollout.max_staleness": rollout.max_staleness,
        "rollout.fp8": rollout.fp8 or any(group.fp8 and not group.frozen for group in groups),
        "trainer.megatron.fp8": trainer.megatron.fp8,
        "check.on_breach=warn": config.check.on_breach == "warn",
    }
    return [
        *(
            (trainer.workers % size > 0, f"{key}={size} should divide trainer.workers, which is {trainer.workers}.")
            for key, size in divisors.items()
        ),
        *(
            (rollout.on_policy and bool(given), f"rollout.on_policy rules out {key}.")
            for key, given in against_on_policy.items()
        ),
        (
            rollout.max_staleness > 0 and config.cluster.share_devices is True,
            "cluster.share_devices=true makes trainer and engines take turns, which rules out rollout.max_staleness.",
        ),
        (
            rollout.max_staleness > 0 and config.algorithm.tis_cap is None and not config.critic.only,
            "rollout.max_staleness needs algorithm.tis_cap: that is what corrects the loss for a sample's age.",
        ),
        (rollout.only and bool(rollout.load), "rollout.only samples and rollout.load does not. Choose one."),
        (
            rollout.only and config.run.resume not in ("auto", "never"),
            "rollout.only cannot start from a checkpoint. Set model.path to a run's model folder.",
        ),
        (len({group.name for group in groups}) < len(groups), "rollout.engine_groups: two groups have the same name."),
        (
            bool(groups) and len(frozen) == len(groups),
            "rollout.engine_groups: every group is frozen, so none would sample from the policy.",
        ),
        (
            bool(asked - frozen),
            f'eval.datasets: rollout.engine_groups has no frozen group "{min(asked - frozen, default="")}".',
        ),
        (
            bool(teaching - frozen),
            f'distill.engine_group: rollout.engine_groups has no frozen group "{config.distill.engine_group}".',
        ),
        (
            bool(unused := frozen - asked - teaching),
            f'rollout.engine_groups: nothing uses the frozen group "{min(unused, default="")}". '
            "Name it as an evaluation set's engine_group, or as distill.engine_group.",
        ),
        (
            rollout.engine == "vllm" and not find_spec("vllm"),
            "rollout.engine=vllm needs the vllm extra, on Linux: `uv sync --extra vllm`.",
        ),
    ]


def _megatron_conflicts(config: Config) -> list[tuple[bool, str]]:
    trainer, parallel, own = config.trainer, config.trainer.parallel, config.trainer.megatron
    if trainer.backend != "megatron":
        sizes = {kind: getattr(parallel, kind) for kind in ("tp", "pp", "ep")}
        return [(n > 1, f"trainer.parallel.{kind}={n} needs trainer.backend=megatron.") for kind, n in sizes.items()]
    copies = {
        "tp x cp x pp": parallel.tp * parallel.cp * parallel.pp,
        "ep x pp x megatron.expert_tp": parallel.ep * parallel.pp * own.expert_tp,
    }
    stages = parallel.pp * own.virtual_stages
    return [
        (
            not config.rollout.only and not find_spec("megatron"),
            "trainer.backend=megatron needs the megatron extra, on Linux with Python 3.12: `uv sync --extra megatron`.",
        ),
        *(
            (
                trainer.workers % size > 0,
                f"trainer.parallel: {product} is {size}, which should divide trainer.workers={trainer.workers}.",
            )
            for product, size in copies.items()
        ),
        (
            parallel.pp > 1 and len(own.stage_layers) not in (0, stages),
            f"trainer.megatron.stage_layers should have {stages} entries: trainer.parallel.pp x virtual_stages.",
        ),
        (
            own.train_mtp and config.model.lora.rank > 0,
            "trainer.megatron.train_mtp rules out LoRA: an adapter has no place for those layers.",
        ),
    ]


def _idle_settings(config: Config) -> list[tuple[bool, list[str], str]]:
    algorithm, parallel, megatron = config.algorithm, config.trainer.parallel, config.trainer.backend == "megatron"
    lora = config.model.lora
    second_model = algorithm.advantage == "gae" or (algorithm.kl.coef > 0 and bool(lora.init or not lora.rank))
    second_model |= bool(config.distill.teacher)
    advantage, loss = algorithm.advantage, algorithm.loss
    is_custom = advantage not in ADVANTAGES or loss not in LOSSES or ":" in (config.rollout.filter or "")
    clips = ["algorithm.clip", "algorithm.clip_high", "algorithm.dual_clip"]
    staging = ("virtual_stages", "stage_layers")
    policy_only = [*clips, "algorithm.loss", "algorithm.entropy_coef", "algorithm.tis_cap", "critic.warmup_steps"]
    return [
        (not config.model.lora.rank, ["model.lora"], "without model.lora.rank"),
        (not config.env.id, ["env.args"], "without env.id"),
        (not config.data.env_key, ["env.named"], "without data.env_key"),
        (not config.rollout.function, ["rollout.args"], "without rollout.function"),
        (not config.rollout.filter, ["rollout.max_oversampling"], "without rollout.filter"),
        (not config.distill.on, ["distill"], "without distill.teacher or distill.engine_group"),
        (config.distill.only, ["algorithm.advantage", "algorithm.normalize"], "with distill.only"),
        (config.distill.only and algorithm.kl.where == "reward", ["algorithm.kl"], "in the reward with distill.only"),
        (not config.reward.function, ["reward.args"], "without reward.function"),
        (not config.data.train, ["data.subset"], "without data.train"),
        (not config.eval.datasets, ["eval.temperature", "eval.every"], "without eval.datasets"),
        (not algorithm.kl.coef, ["algorithm.kl"], "without algorithm.kl.coef"),
        (advantage != "gae", ["critic", "algorithm.gae_lambda"], "without algorithm.advantage=gae"),
        (advantage not in ("gae", "reinforce_pp"), ["algorithm.gamma"], f"with algorithm.advantage={advantage}"),
        (advantage not in ADVANTAGES, ["algorithm.normalize"], "with your own advantage function"),
        (loss not in LOSSES, clips, "with your own loss function"),
        (not is_custom, ["algorithm.timeout_s"], "without your own advantage, loss or filter"),
        (loss == "cispo", ["algorithm.dual_clip"], "with algorithm.loss=cispo"),
        (config.critic.only, policy_only, "with critic.only"),
        (config.critic.only and algorithm.kl.where == "loss", ["algorithm.kl"], "in the loss with critic.only"),
        (bool(config.rollout.engine_groups), ["rollout.replicas", "rollout.tp"], "beside rollout.engine_groups"),
        (megatron, ["trainer.fsdp", "model.forward"], "with trainer.backend=megatron"),
        (not megatron, ["trainer.megatron"], "without trainer.backend=megatron"),
        (parallel.tp == 1, ["trainer.megatron.sequence_parallel"], "without trainer.parallel.tp"),
        (parallel.pp == 1, [f"trainer.megatron.{key}" for key in staging], "without trainer.parallel.pp"),
        (parallel.ep == 1, ["trainer.megatron.deepep"], "without trainer.parallel.ep"),
        (not second_model, ["trainer.megatron.offload"], "with one model, which already makes room for engines"),
        (config.critic.only, ["trainer.megatron.train_mtp"], "with critic.only"),
        (config.trainer.workers == 1, ["trainer.fsdp.shard_size", "trainer.fsdp.reshard"], "with one worker"),
        (config.optim.warmup_steps > 0, ["optim.warmup_ratio"], "beside optim.warmup_steps"),
        (config.optim.schedule == "constant", ["optim.min_lr_ratio"], "with optim.schedule=constant"),
    ]
