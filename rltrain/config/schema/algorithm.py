"""The settings of the update."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from rltrain.config.section import Beta, Section, Share, Text


class KlConfig(Section):
    coef: NonNegativeFloat = 0.0
    """The weight of the penalty for leaving the starting model. 0 needs no reference."""
    where: Literal["loss", "reward"] = Field("loss", alias="in")
    """Add the penalty to the loss, or take it from each token's reward."""
    estimator: Literal["k1", "k2", "k3"] = "k3"
    """With x = log(p / p_ref): x, x²/2, or exp(-x) - 1 + x."""
    cap: PositiveFloat | None = None
    """A token's estimate is cut off at this size, and then has no gradient."""


class AlgorithmConfig(Section):
    advantage: Text = "grpo"
    """`grpo`, `dr_grpo`, `rloo`, `maxrl`, `reinforce_pp`, `gae` (with a critic), or `file.py:name`."""
    normalize: bool | None = None
    """Divide by the group's deviation or mean, or whiten over the batch. Unset: on, but for `dr_grpo` and `rloo`."""
    gamma: Share = 1.0
    """The discount per token, for `gae` and `reinforce_pp`."""
    gae_lambda: Share = 1.0
    """GAE's lambda."""
    loss: Text = "ppo"
    """`ppo`, `gspo`, `cispo`, or `file.py:name`."""
    clip: PositiveFloat = 0.2
    """The ratio is clipped below at 1 - clip."""
    clip_high: PositiveFloat | None = None
    """The ratio is clipped above at 1 + clip_high. Unset: `clip`."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Caps the ratio where the advantage is negative, for `ppo` and `gspo`."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    tis_cap: Annotated[float, Field(ge=1)] | None = 2.0
    """Each token is weighted by min(p_trainer / p_sampler, this). `null` turns the correction off."""
    aggregation: Literal["token_mean", "sequence_mean", "fixed_length"] = "token_mean"
    """Average over tokens, over trajectories, or over trajectories times `rollout.max_new_tokens`."""
    minibatch_size: PositiveInt | None = None
    """Prompts, with all their answers, in each optimizer step. Unset: the whole batch."""
    update_epochs: PositiveInt = 1
    """Passes over each step's batch."""
    timeout_s: Annotated[float, Field(gt=0, le=86400)] = 300.0
    """If a call to your own advantage, loss or filter takes longer, the run saves and stops."""
    kl: KlConfig = KlConfig()


class DistillConfig(Section):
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


class CriticConfig(Section):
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


class OptimConfig(Section):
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
