"""The settings of the update."""

import math
from collections.abc import Collection, Iterator
from typing import Annotated, Any, Literal, Protocol

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from rltrain.config.objects import Arguments, Code
from rltrain.config.rules import NoEffect, Rules
from rltrain.config.schema.rollout import RolloutConfig
from rltrain.config.section import Beta, Section, Share, Text

ADVANTAGE_SETTINGS = ("normalize", "gamma", "gae_lambda")
LOSS_SETTINGS = ("clip", "clip_high", "dual_clip")
PAIR_LOSSES = ("dpo", "ipo")
PAIR_SETTINGS = ("beta", "sft_coef")


class FunctionSignature(Protocol):
    """What the rules must know of an advantage or a loss, once it is loaded."""

    built_in: bool
    parameters: list[str]
    required: list[str]
    """The parameters that have no default."""
    takes: list[str]
    """The run's inputs that it asks for, such as `entropy`."""
    settings: list[str]
    """The keys of `algorithm` that reach it."""


class KlConfig(Section):
    """The penalty for the policy's KL divergence from the reference."""

    coef: NonNegativeFloat = 0.0
    """The weight of the penalty for leaving the starting model. 0 needs no reference."""
    where: Literal["loss", "reward"] = Field("loss", alias="in")
    """Add the penalty to the loss, or take it from each token's reward."""
    estimator: Literal["k1", "k2", "k3"] = "k3"
    """With x = log(p / p_ref): x, x²/2, or exp(-x) - 1 + x."""
    cap: PositiveFloat | None = None
    """A token's estimate is cut off at this size, and then has no gradient."""

    def warnings(self) -> Iterator[str]:
        if self.coef and (self.where, self.estimator) == ("loss", "k1"):
            yield "k1 in the loss has no gradient in expectation. Use k2 or k3, or algorithm.kl.in=reward."


def _is_pair(given: Any) -> Any:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise ValueError("Input should be [low, high], such as [0.5, 2]")
    return given


def _around_one(bounds: tuple[float, float]) -> tuple[float, float]:
    low, high = bounds
    if not (0 <= low <= 1 <= high and low < high):
        raise ValueError("Input should be [low, high], with 0 <= low <= 1 <= high, such as [0.5, 2]")
    return bounds


RatioBounds = Annotated[tuple[float, float], BeforeValidator(_is_pair), AfterValidator(_around_one)]


class MaskConfig(Section):
    """Masks that leave a token out of the policy loss where p_trainer / p_sampler is too far from 1."""

    token: RatioBounds | None = None
    """`[low, high]`: a token is [left out](corrections.md) if its p_trainer / p_sampler is outside these."""
    sequence: RatioBounds | None = None
    """`[low, high]`: a trajectory is left out if the product of its tokens' ratios is outside these."""
    geometric: RatioBounds | None = None
    """`[low, high]`: a trajectory is left out if the geometric mean of its tokens' ratios is outside these."""


class AlgorithmConfig(Section):
    """The advantage, the loss, and how a step's batch is divided into updates."""

    advantage: Code = "grpo"
    """`grpo`, `dr_grpo`, `rloo`, `maxrl`, `reinforce_pp`, `gae` (with a critic), or your own, as for `loss`."""
    advantage_args: Arguments = {}
    """More arguments for your own advantage."""
    normalize: bool | None = None
    """Divide by the group's deviation or mean, or whiten over the batch. Unset: on, but for `dr_grpo` and `rloo`."""
    gamma: Share = 1.0
    """The discount per token, for `gae` and `reinforce_pp`."""
    gae_lambda: Share = 1.0
    """GAE's lambda."""
    loss: Code = "ppo"
    """`ppo`, `gspo`, `cispo`, `file.py:name`, or a [registered](algorithms.md#your-own) name. DPO: `dpo` or `ipo`."""
    loss_args: Arguments = {}
    """More arguments for your own loss."""
    beta: PositiveFloat = 0.1
    """In [DPO](dpo.md), what scales a log-ratio into a reward. A higher one holds the model nearer to the reference."""
    sft_coef: NonNegativeFloat = 0.0
    """In DPO, the weight of the chosen responses' cross-entropy."""
    clip: PositiveFloat = 0.2
    """The ratio is clipped below at 1 - clip."""
    clip_high: PositiveFloat | None = None
    """The ratio is clipped above at 1 + clip_high. Unset: `clip`."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Caps the ratio where the advantage is negative, for `ppo` and `gspo`."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    tis_cap: Annotated[float, Field(ge=1)] | None = 2.0
    """Each token is weighted by min(p_trainer / p_sampler, this). `null` turns the weights off."""
    tis_level: Literal["token", "sequence"] = "token"
    """`sequence` weights all of a trajectory's tokens by the product of their ratios, up to `tis_cap`."""
    aggregation: Literal["token_mean", "sequence_mean", "fixed_length"] = "token_mean"
    """Average over tokens, over trajectories, or over trajectories times `rollout.max_new_tokens`."""
    minibatch_size: PositiveInt | None = None
    """Prompts, with all their responses, in each optimizer step. Unset: the whole batch."""
    update_epochs: PositiveInt = 1
    """Passes over each step's batch."""
    timeout_s: Annotated[float, Field(gt=0, le=86400)] = 300.0
    """If a call to your own advantage, loss or filter takes longer, the run saves and stops."""
    kl: KlConfig = KlConfig()
    mask: MaskConfig = MaskConfig()

    def updates_per_step(self, prompts: int) -> int:
        return self.update_epochs * math.ceil(prompts / (self.minibatch_size or prompts))

    def rules(self) -> Rules:
        if self.advantage == "dr_grpo" and self.normalize is True:
            yield "algorithm.normalize=true would turn dr_grpo into grpo. Choose one."
        if self.tis_cap is None:
            yield NoEffect("algorithm.tis_level", condition="with algorithm.tis_cap=null")
        if not self.kl.coef:
            yield NoEffect("algorithm.kl", condition="without algorithm.kl.coef")
        if self.sft_coef and self.aggregation == "fixed_length":
            yield "algorithm.sft_coef needs algorithm.aggregation=token_mean or sequence_mean."

    def pair_rules(self) -> Rules:
        """Of `kind: dpo`."""
        if self.loss not in PAIR_LOSSES:
            yield f"algorithm.loss should be {' or '.join(PAIR_LOSSES)} with kind=dpo, not {self.loss!r:.60}."
        if not self.sft_coef:
            yield NoEffect("algorithm.aggregation", condition="with kind=dpo, unless algorithm.sft_coef is set")

    def batch_rules(self, rollout: RolloutConfig) -> Rules:
        """These hold where the settings decide each step's batch and loss, and not a loop of the user's own."""
        yield NoEffect("algorithm.beta", condition="without kind=dpo. RL's KL penalty is algorithm.kl.coef")
        yield NoEffect("algorithm.sft_coef", condition="without kind=dpo")
        if self.loss == "cross_entropy":
            yield "algorithm.loss=cross_entropy is for a loop of your own. For supervised training, set kind=sft."
        if (self.minibatch_size or 0) > rollout.prompts_per_step and not rollout.load:
            yield f"algorithm.minibatch_size counts prompts, and a step has only {rollout.prompts_per_step}."

    def advantage_rules(self, advantage: FunctionSignature, rollout: RolloutConfig, uses_rewards: bool) -> Rules:
        compares = advantage.built_in and "groups" in advantage.takes and uses_rewards
        if compares and rollout.group_size < 2 and not (rollout.load or rollout.only):
            yield f"rollout.group_size should be at least 2: {self.advantage} compares responses to the same prompt."
        if "values" not in advantage.takes:
            yield NoEffect("critic", condition="without algorithm.advantage=gae, or another that takes values")
        elif not uses_rewards:
            yield f"distill.only leaves a critic no reward to learn. Remove algorithm.advantage={self.advantage}."
        yield from self._unread("advantage", advantage, ADVANTAGE_SETTINGS)

    def loss_rules(self, loss: FunctionSignature, trains_on_stale: bool, has_teacher: bool) -> Rules:
        if "teacher_logprobs" in loss.required and not has_teacher:
            yield 'algorithm.loss: it asks for "teacher_logprobs". Set distill.teacher or distill.engine_group.'
        if trains_on_stale and self.tis_cap is None and "sampler_logprobs" not in loss.takes:
            yield "rollout.max_staleness needs algorithm.tis_cap: that is what corrects the loss for a sample's age."
        yield from self._unread("loss", loss, LOSS_SETTINGS)

    def _unread(self, kind: str, function: FunctionSignature, settings: Collection[str]) -> Rules:
        for name in (name for name in settings if name not in function.settings):
            if function.built_in:
                condition = f"with algorithm.{kind}={getattr(self, kind)}"
            elif name in function.parameters:
                condition = f'with your own {kind} function, whose "{name}" is set by algorithm.{kind}_args.{name}'
            else:
                condition = f'with your own {kind} function, which takes no argument "{name}"'
            yield NoEffect(f"algorithm.{name}", condition=condition)


class DistillConfig(Section):
    """On-policy distillation from a teacher."""

    teacher: Text | None = None
    """A model with the policy's tokenizer, which the trainer's workers hold."""
    engine_group: Text | None = None
    """A frozen group of `rollout.engine_groups` that serves the teacher instead."""
    coef: PositiveFloat = 1.0
    """Each token's advantage gains this times log(p_teacher / p_policy)."""
    only: bool = False
    """Learn from the teacher alone. A reward is then optional, and only logged."""

    @property
    def on(self) -> bool:
        return bool(self.teacher or self.engine_group)

    def rules(self, algorithm: AlgorithmConfig, rollout: RolloutConfig) -> Rules:
        if self.engine_group and self.engine_group not in rollout.frozen_groups:
            yield f'distill.engine_group: rollout.engine_groups has no frozen group "{self.engine_group}".'
        if self.teacher and self.engine_group:
            yield "distill.teacher and distill.engine_group each name a teacher. Choose one."
        if self.engine_group and rollout.temperature != 1:
            yield "distill.engine_group needs rollout.temperature=1, at which engines score. Or use distill.teacher."
        if not self.on:
            yield NoEffect("distill", condition="without distill.teacher or distill.engine_group")
        if self.only:
            of_advantage = ("advantage", "advantage_args", *ADVANTAGE_SETTINGS)
            yield NoEffect(*(f"algorithm.{name}" for name in of_advantage), condition="with distill.only")
            if algorithm.kl.where == "reward":
                yield NoEffect("algorithm.kl", condition="in the reward with distill.only")


class CriticConfig(Section):
    """The value model, which a run has if its advantage asks for values."""

    path: Text | None = None
    """A model with the policy's tokenizer, or an earlier run's `critic` folder. Unset: `model.path`."""
    lr: NonNegativeFloat = 1e-5
    """The critic's peak learning rate. Its other settings are those of `model` and `optim`."""
    value_clip: PositiveFloat | None = 0.5
    """How far a value may move within a step and still lower the loss. `null`: no limit."""
    warmup_steps: NonNegativeInt = 0
    """Train only the critic for this many steps. The policy's schedule starts after them."""
    only: bool = False
    """Never train the policy."""

    def rules(self, kl: KlConfig, has_teacher: bool) -> Rules:
        if not self.only:
            return
        if has_teacher:
            yield "critic.only rules out a teacher: only the policy learns from one."
        names = ("loss", "loss_args", *LOSS_SETTINGS, "entropy_coef", "tis_cap", "tis_level", "mask")
        of_loss = [f"algorithm.{name}" for name in names]
        yield NoEffect(*of_loss, "critic.warmup_steps", "trainer.megatron.train_mtp", condition="with critic.only")
        if kl.where == "loss":
            yield NoEffect("algorithm.kl", condition="in the loss with critic.only")


class OptimConfig(Section):
    """AdamW and the schedule of its learning rate."""

    lr: NonNegativeFloat | None = None
    """AdamW's peak learning rate. Unset: [derived](runs.md#default-rate-and-length) from the model and the run."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay, on every trained tensor."""
    max_grad_norm: PositiveFloat | None = 1.0
    """The gradient is scaled down to this norm. `null`: never."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate decays after warm-up. It changes once per step, not per mini-batch."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises to its peak."""
    warmup_ratio: Share = 0.0
    """The same, as a share of the run's steps, rounded down."""
    min_lr_ratio: Share = 0.0
    """The share of the peak that a decaying rate ends at."""

    def rules(self) -> Rules:
        if self.warmup_steps:
            yield NoEffect("optim.warmup_ratio", condition="beside optim.warmup_steps")
        if self.schedule == "constant":
            yield NoEffect("optim.min_lr_ratio", condition="with optim.schedule=constant")
