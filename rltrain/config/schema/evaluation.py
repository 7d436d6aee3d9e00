"""The settings of evaluation."""

from typing import Annotated

from pydantic import BeforeValidator, NonNegativeFloat, NonNegativeInt, PositiveInt

from rltrain.config.schema.episodes import PartConfig
from rltrain.config.section import Name, Section, Text, Texts, as_list


class EvalSetConfig(Section):
    name: Name
    """Its metrics are `eval/<name>/...`."""
    path: Texts = []
    """As `data.train`. Empty: the environment's own tasks."""
    subset: Text | None = None
    """As `data.subset`."""
    split: Text = "test"
    """As `data.split`."""
    limit: PositiveInt | None = None
    """Use only the first so many rows."""
    engine_group: Text | None = None
    """A frozen group of `rollout.engine_groups` that answers in the policy's place, as a baseline."""
    prompt_key: Text | None = None
    """Unset: `data.prompt_key`."""
    answer_key: Text | None = None
    """Unset: `data.answer_key`."""
    env: PartConfig | None = None
    """Its own environment, which alone poses and scores it. Unset: the run's environment and reward."""
    samples: PositiveInt = 1
    """Answers for each prompt."""
    pass_at: Annotated[list[PositiveInt], BeforeValidator(as_list)] = []
    """The values of k for pass@k, at most `samples`. Empty: 1 and `samples`, where that is more than 1."""
    pass_score: float = 1.0
    """The least reward that counts as a pass."""
    temperature: NonNegativeFloat | None = None
    """Unset: `eval.temperature`."""
    max_new_tokens: PositiveInt | None = None
    """Unset: `rollout.max_new_tokens`."""


class EvalConfig(Section):
    datasets: list[EvalSetConfig] = []
    """Scored before the first step and after the last."""
    every: NonNegativeInt = 0
    """Also score them every so many steps."""
    temperature: NonNegativeFloat = 0.0
    """0 takes the most likely token."""
