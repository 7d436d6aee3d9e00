"""What a session is started from. A run works it out from its data, and a session alone from its settings."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rltrain.config.derived import default_lr, supervised_lr
from rltrain.config.identity import chosen_keys
from rltrain.config.keys import within
from rltrain.config.load import Source, load_config, require_secrets
from rltrain.config.schema import Config
from rltrain.config.schema.rollout import vllm_temperature_rules
from rltrain.distributed.deployment import Deployment, MaxLength, Parts
from rltrain.errors import InputError
from rltrain.learning.given import ModelLimits
from rltrain.memory.fitter import Fitter, PlanRecord
from rltrain.memory.retry import retrying
from rltrain.memory.terms import Workload
from rltrain.models.chat import Chat
from rltrain.models.image_processor import image_settings
from rltrain.models.loading import ModelInfo, inspect_model
from rltrain.runs.sampler_check import SamplerCheck, default_gap_limit
from rltrain.types import Request
from rltrain.weight_sync.probe import PROBE_TOKENS, make_probe
from rltrain.weight_sync.sync import WeightSync

log = logging.getLogger(__name__)

_VLLM_CONTEXT = 2**14
"""Where `agent.max_tokens` is unset. vLLM does not start unless its cache holds the longest context that it may get."""
_USUAL_PROMPT = 512
_OPEN_ENDED_STEPS = 500
"""The length that the default rate is for, where `trainer.steps` is unset."""
_SECTIONS_OF_A_RUN = ("critic", "env", "reward", "eval", "run", "log")
_LEFT_TO_THE_LOOP = (
    *(*_SECTIONS_OF_A_RUN, "data", "agent", "distill.coef", "distill.only", "trainer.batch_size"),
    *(f"algorithm.{key}" for key in ("advantage", "advantage_args", "normalize", "gamma", "gae_lambda")),
    *(f"algorithm.{key}" for key in ("minibatch_size", "update_epochs")),
    *(f"rollout.{key}" for key in ("prompts_per_step", "group_size", "function", "args", "filter")),
    *(f"rollout.{key}" for key in ("max_oversampling", "max_staleness", "save", "load")),
)
_READ_ALL_THE_SAME = ("agent.max_tokens", "data.max_image_side")


@dataclass(frozen=True)
class SessionSetup:
    """What a `Session` is built from: its settings, its processes, and its model's tokenizer and limits."""

    config: Config
    deployment: Deployment
    model: ModelInfo
    chat: Chat
    max_length: MaxLength
    workload: Workload
    image_settings: Callable[[], dict[str, Any]]
    """For an exported processor."""
    marker: Path | None = None
    """A file in the run's folder, which every node must see."""
    steps: int | None = None
    earlier_plan: PlanRecord | None = None
    """The memory plan of the run that it resumes."""

    @classmethod
    def alone(cls, settings: Source, overrides: Sequence[str], stack: ExitStack) -> "SessionSetup":
        """For a loop of one's own. It loads no weights. `stack` ends the processes that the session starts."""
        config, kind = _read(settings, overrides)
        assert config.model.path
        deployment = Deployment(config, stack, takes_any_sampling=True)
        model = inspect_model(config.model.path, config.model.trust_remote_code, config.model.lora)
        chat = Chat(model.tokenizer, config.chat, model.stop_ids, model.vision)
        if config.optim.lr is None and not config.rollout.only:
            width, steps, alpha = model.width, config.trainer.steps or _OPEN_ENDED_STEPS, config.model.lora.alpha
            rate = default_lr(width, steps, alpha) if kind == "language" else supervised_lr(kind, width, alpha)
            config.optim.fill("lr", rate)
            log.info(f"optim.lr is {config.optim.lr:g}, the default for this model.")
        own_limit = config.agent.max_tokens or (_VLLM_CONTEXT if deployment.uses_vllm else None)
        limits = [own_limit, model.context_length, model.rescales_after, config.rollout.cache_tokens]
        longest = min(filter(None, limits), default=2**31)
        side = config.data.max_image_side
        images = partial(image_settings, model.vision, (), side) if model.vision else dict
        workload = _expected(config, longest, deployment.uses_vllm)
        return cls(config, deployment, model, chat, lambda _: longest, workload, images, steps=config.trainer.steps)

    @property
    def limits(self) -> ModelLimits:
        return ModelLimits(self.model.vocabulary, self.model.context_length)

    @property
    def model_folders(self) -> list[str]:
        config = self.config
        return [path for path in (config.model.path, config.model.lora.init, config.distill.teacher) if path]

    @property
    def memory_advice(self) -> str:
        if self.config.rollout.only:
            return "Lower rollout.max_new_tokens or rollout.cache_tokens."
        model = self.config.model
        shorter = "data.max_tokens" if self.config.is_supervised else "rollout.max_new_tokens"
        ways = [f"Lower {shorter}", *["set model.lora.rank"] * (not model.lora.rank)]
        ways += ["set model.quantization=nf4"] * (model.lora.rank > 0 and model.quantization != "nf4")
        ways += ["leave model.gradient_checkpointing unset"] * (model.gradient_checkpointing not in (None, True))
        return f"{', '.join(ways)}, or give it more memory."

    @property
    def _probe_tokens(self) -> int:
        return min(PROBE_TOKENS, self.model.context_length or PROBE_TOKENS)

    def start(self) -> tuple[Parts, Fitter]:
        """Plans the memory, and then loads the models."""

        def max_length(frozen_group: str | None) -> int:
            return max(self.max_length(frozen_group), 0 if frozen_group else self._probe_tokens)

        deployment = self.deployment
        fitter = Fitter(self.config, self.workload, deployment.reserve(self.marker), self.earlier_plan)
        parts = deployment.start(fitter.plan.applied_to(self.config), max_length, self.chat.decode)
        return retrying(parts, fitter, deployment.uses_ray), fitter

    def weight_sync(self, parts: Parts) -> WeightSync:
        rollout, full_precision = self.config.rollout, parts.compute.dtype == torch.float32
        encode = partial(self.chat.tokenizer.encode, add_special_tokens=False)
        probe = make_probe(encode, self._probe_tokens, rollout.temperature, full_precision, rollout.routing_replay)
        return WeightSync(parts.transfer, probe, bool(self.config.model.lora.rank), full_precision)

    def sampler_check(self, parts: Parts) -> SamplerCheck:
        config, rollout = self.config, self.config.rollout
        limit = config.check.max_logprob_gap or default_gap_limit(
            full_precision=parts.compute.dtype == torch.float32,
            has_experts=self.model.has_experts,
            fp8=self.deployment.samples_in_fp8 or config.trainer.megatron.fp8,
            on_policy=rollout.on_policy,
        )
        if rollout.on_policy and not rollout.only:
            saved = " Of saved rollouts, only tokens that the current weights sampled are checked." * bool(rollout.load)
            log.info(f"On-policy mode: the run stops at the first logprob_gap over {limit:g}.{saved}")
        return SamplerCheck(config.check, limit, self.steps, rollout.on_policy, replay=bool(rollout.load))

    def check_requests(self, requests: Sequence[Request]) -> None:
        """Refuses what the engines could not sample."""
        limit, model = self.max_length(None), self.model
        for request in requests:
            if self.deployment.uses_vllm:
                self.config.enforce(vllm_temperature_rules("sample: temperature", request.sampling.temperature))
            given, new = len(request.token_ids), request.sampling.max_new_tokens
            if given + new > limit:
                advice = "Lower max_new_tokens"
                if limit not in (model.context_length, model.rescales_after):
                    cached = limit == self.config.rollout.cache_tokens
                    advice += f", or raise {'rollout.cache_tokens' if cached else 'agent.max_tokens'}"
                raise InputError(
                    f"prompts[{request.group}] has {given} tokens and max_new_tokens is {new}, but there is room for "
                    f"{limit} in all. {advice}."
                )
            if (highest := max(request.token_ids)) >= model.vocabulary:
                raise InputError(
                    f"prompts[{request.group}] has the token id {highest}, but the model has only {model.vocabulary}."
                )


def _expected(config: Config, longest: int, with_vllm: bool) -> Workload:
    """A session has no prompts yet. If longer ones come, it plans again."""
    response = min(config.rollout.max_new_tokens, longest - 1)
    length = min(config.agent.max_tokens or _USUAL_PROMPT + response, longest)
    prompt = max(1, min(_USUAL_PROMPT, length - response))
    return Workload(prompt, length, certain=response + 1, longest_request=longest * with_vllm, accumulates=True)


def _read(settings: Source, overrides: Sequence[str]) -> tuple[Config, str]:
    """A copy of the settings, less those that only a run acts on, and the kind that they named."""
    config = load_config(settings, overrides, needs_data=False).model_copy(deep=True)
    if config.kind == "control":
        raise InputError("A session holds a language model. Train a control policy with rltrain.train.")
    left = [key for key in chosen_keys(config) if within(key, *_LEFT_TO_THE_LOOP) and key not in _READ_ALL_THE_SAME]
    if left := sorted({key.partition(".")[0] if within(key, *_SECTIONS_OF_A_RUN) else key for key in left}):
        log.warning(f"A session leaves these to your loop, so they have no effect: {', '.join(left)}.")
    if config.algorithm.kl.coef and config.algorithm.kl.where == "reward":
        log.warning('With algorithm.kl.in=reward, the penalty is up to your loop: see logprobs(..., "reference").')
    for warning in config.warnings():
        log.warning(warning)
    config.algorithm.advantage, config.rollout.max_staleness, config.rollout.load = "grpo", 0, None
    kind = config.kind
    if config.is_supervised:
        _keep_only_defaults_of_kind(config)
    require_secrets(config)
    if not config.trainer.steps and (config.optim.schedule != "constant" or config.optim.warmup_ratio):
        raise InputError("optim.schedule and optim.warmup_ratio need trainer.steps, the number of optim_step calls.")
    if config.chat.date is None:
        config.chat.fill("date", datetime.now().isoformat(timespec="seconds"))
    return config, kind


def _keep_only_defaults_of_kind(config: Config) -> None:
    """Any session can sample, and leaves the batches to its loop. Without a length, its rate cannot decay."""
    if config.kind == "sft":
        config.algorithm.loss = "cross_entropy"
    config.kind, config.trainer.batch_size = "language", None
    for name in {"schedule", "warmup_ratio"} - config.optim.model_fields_set if not config.trainer.steps else ():
        config.optim.fill(name, type(config.optim).model_fields[name].default)
