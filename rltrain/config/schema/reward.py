"""The settings of the reward."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from rltrain.config.schema.judge import JudgeConfig
from rltrain.config.section import Name, Section, Share, Text


class RewardTermConfig(Section):
    name: Name
    """It is logged, before weighting, as `reward/<name>`."""
    weight: float = 1.0
    """Its factor in the sum."""
    function: Text | None = None
    """As `reward.function`. With no `function`, `model` or `judge`, the term is the environment's score."""
    args: dict[str, Any] = {}
    """Extra keyword arguments for the function."""
    model: Text | None = None
    """A reward model: a sequence classifier with one output, by name or folder."""
    device: Text = "cpu"
    """Where the reward model runs, such as `cuda:0`."""
    judge: JudgeConfig | None = None
    """A language model that marks each answer."""


class LengthPenaltyConfig(Section):
    free_tokens: NonNegativeInt | None = None
    """An episode may sample so many tokens without a penalty. Unset: there is none."""
    full_tokens: PositiveInt | None = None
    """The penalty grows in a straight line up to this many. Unset: `rollout.max_new_tokens`."""
    coef: PositiveFloat = 1.0
    """The full penalty. Evaluation leaves it out."""


class RewardConfig(Section):
    function: Text | None = None
    """`file.py:name` or `module:name` of a function that replaces the environment's score."""
    args: dict[str, Any] = {}
    """Extra keyword arguments for the function."""
    terms: list[RewardTermConfig] = []
    """The parts of a weighted sum, which replaces the environment's score."""
    length_penalty: LengthPenaltyConfig = LengthPenaltyConfig()
    noise: NonNegativeFloat = 0.0
    """For tests: the deviation of seeded noise, which is added to each training reward and replaces a None."""
    timeout_s: Annotated[float, Field(gt=0, le=86400)] = 30.0
    """A call that takes longer is killed."""
    workers: PositiveInt = 2
    """How many calls of plain reward functions run at once, each in a process."""
    on_timeout: Literal["worst", "drop"] | float = "worst"
    """`worst`: the group's lowest reward, and at most 0. `drop`: left out of the baseline and the loss. Or a score."""
    on_error: Literal["worst", "drop"] | float = "worst"
    """The same, for a reward that raises or returns no finite number. An outage is always left out."""
    on_truncated: Literal["score", "drop"] | float = "score"
    """`drop` or a score for an episode cut off by a limit on tokens, turns or time. `score`: like any other."""
    max_failure_rate: Share = 0.5
    """A step fails when a larger share of its answers is left out for a failure or for its length. 1: never."""
    patience: PositiveInt = 3
    """After this many failed steps in a row, the run saves and stops."""
