"""The kinds that learn from responses in the data: their defaults, and which of RL's settings they read.

The lists name what is read, so a setting that is added for RL is refused here until it is listed.
"""

from collections.abc import Collection
from typing import Any

from rltrain.config.rules import NoEffect, Rules
from rltrain.config.schema.algorithm import PAIR_SETTINGS, AlgorithmConfig
from rltrain.config.schema.episodes import AgentConfig
from rltrain.config.schema.evaluation import EvalConfig
from rltrain.config.schema.reward import RewardConfig
from rltrain.config.schema.rollout import RolloutConfig
from rltrain.config.section import Section

SUPERVISED_KINDS = ("sft", "dpo")
_SHARED_DEFAULTS = {"trainer.batch_size": 16, "optim.schedule": "linear", "optim.warmup_ratio": 0.03}
KIND_DEFAULTS: dict[str, dict[str, Any]] = {
    "sft": _SHARED_DEFAULTS,
    "dpo": _SHARED_DEFAULTS | {"algorithm.loss": "dpo"},
}
"""Where they differ from those of `kind: language`."""
ALGORITHM_READS: dict[str, tuple[str, ...]] = {"sft": (), "dpo": ("loss", *PAIR_SETTINGS, "aggregation")}
"""The keys of `algorithm` that each kind reads."""

_ENGINES = ("engine", "replicas", "tp", "engine_groups", "fp8", "vllm", "transport", "cache_tokens")
_ROLLOUT_IN_EVALUATION = (*_ENGINES, "max_new_tokens", "stop", "function", "args")
_REWARD_IN_EVALUATION = ("function", "args", "terms", "timeout_s", "workers", "on_timeout", "on_error", "on_truncated")
_FOR_PROMPTS = ("data.answer_key", "data.env_key")
_UNSAMPLED_SET = ("name", "path", "subset", "split", "limit", "prompt_key")
"""What a set reads that only has a held-out loss."""


def kind_rules(kind: str, rollout: RolloutConfig) -> Rules:
    """Refuses what only RL reads."""
    if rollout.load:
        yield f"rollout.load has no effect with kind={kind}. For SFT on saved rollouts, name them as data.train."
    with_kind = f"with kind={kind}"
    of_batch = "rollout.prompts_per_step", "algorithm.minibatch_size"
    yield NoEffect(*of_batch, condition=f"{with_kind}. Set trainer.batch_size")
    yield NoEffect("rollout.temperature", condition=f"{with_kind}, which trains at 1. Evaluation has eval.temperature")
    yield NoEffect(
        *_all_but("algorithm", AlgorithmConfig, ALGORITHM_READS[kind]),
        *_all_but("rollout", RolloutConfig, _ROLLOUT_IN_EVALUATION),
        *_all_but("reward", RewardConfig, _REWARD_IN_EVALUATION),
        *("critic", "distill", "trainer.megatron.offload"),
        condition=with_kind,
    )


def sampling_rules(kind: str, evaluation: EvalConfig, sampled: Collection[str]) -> Rules:
    """Refuses what only an evaluation by reward reads, where there is none. `sampled` names the sets that have one."""
    for dataset in evaluation.datasets:
        if dataset.name in sampled:
            continue
        key = f"eval.datasets: {dataset.name}"
        for name, field in type(dataset).model_fields.items():
            if name not in _UNSAMPLED_SET and getattr(dataset, name) != field.default:
                yield f"{key}: {name} has no effect with kind={kind}, unless a reward or an environment scores the set."
        if not dataset.path:
            yield f"{key} has no path, and there is no environment to take its tasks from."
    if not sampled:
        yield NoEffect(
            *("env", "reward", "rollout", "check", "cluster.share_devices", "cluster.max_restarts"),
            *_all_but("agent", AgentConfig, ("call_format",)),  # That is also how the calls in a row are written.
            *_FOR_PROMPTS,
            *_all_but("eval", EvalConfig, ("datasets", "every")),
            condition=f"with kind={kind}, unless a reward or an environment scores an evaluation set",
        )


def _all_but(prefix: str, section: type[Section], read: Collection[str]) -> list[str]:
    return [f"{prefix}.{field.alias or name}" for name, field in section.model_fields.items() if name not in read]
