"""The settings of evaluation."""

from collections.abc import Collection
from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeFloat, NonNegativeInt, PositiveInt

from rltrain.config.objects import Sources
from rltrain.config.rules import NoEffect, Rules
from rltrain.config.schema.episodes import PartConfig
from rltrain.config.schema.rollout import TopK, TopP, vllm_temperature_rules
from rltrain.config.section import Name, Section, Share, Text, as_list
from rltrain.truncation import Truncation

_FILTERS = ("top_k", "top_p", "min_p")


class EvalSetConfig(Section):
    """One evaluation set, and how it is sampled."""

    name: Name
    """Its metrics are `eval/<name>/...`."""
    path: Sources = []
    """As `data.train`. Empty: the environment's own tasks."""
    subset: Text | None = None
    """As `data.subset`."""
    split: Text = "test"
    """As `data.split`."""
    limit: PositiveInt | None = None
    """Use only the first so many rows."""
    engine_group: Text | None = None
    """A frozen group of `rollout.engine_groups` that samples in the policy's place, as a baseline."""
    prompt_key: Text | None = None
    """Unset: `data.prompt_key`."""
    answer_key: Text | None = None
    """Unset: `data.answer_key`."""
    env: PartConfig | None = None
    """Its own environment, which alone renders and scores it. Unset: the run's environment and reward."""
    samples: PositiveInt = 1
    """Responses for each prompt."""
    pass_at: Annotated[list[PositiveInt], BeforeValidator(as_list)] = []
    """The values of k for pass@k, at most `samples`. Empty: 1 and `samples`, where that is more than 1."""
    pass_score: float = 1.0
    """The least reward that counts as a pass."""
    temperature: NonNegativeFloat | None = None
    """Unset: `eval.temperature`."""
    top_k: TopK | None = None
    """Unset: `eval.top_k`."""
    top_p: TopP | None = None
    """Unset: `eval.top_p`."""
    min_p: Share | None = None
    """Unset: `eval.min_p`."""
    max_new_tokens: PositiveInt | None = None
    """Unset: `rollout.max_new_tokens`."""

    @property
    def filters(self) -> dict[str, Any]:
        """The fields of a `Truncation` that it sets itself."""
        return {name: value for name in _FILTERS if (value := getattr(self, name)) is not None}

    def temperature_or(self, default: float) -> float:
        return default if self.temperature is None else self.temperature

    def rules(self, default_temperature: float) -> Rules:
        key, temperature = f"eval.datasets: {self.name}", self.temperature_or(default_temperature)
        for name, value in self.filters.items():
            if Truncation(**{name: value}) and not temperature:
                yield f"{key}: {name} has no effect at temperature 0. Set its temperature above 0."
        if max(self.pass_at, default=1) > self.samples:
            yield f"{key} has a pass_at above its samples={self.samples}."
        if self.samples > 1 and not temperature:
            yield f"{key} would give the same response {self.samples} times. Set its temperature above 0."
        if self.pass_score != 1 and self.samples == 1 and not self.pass_at:
            yield f"{key}: pass_score has no effect without pass_at or several samples."


class EvalConfig(Section):
    """The evaluation sets, and when they are scored."""

    datasets: list[EvalSetConfig] = []
    """Scored before the first step and after the last."""
    every: NonNegativeInt = 0
    """Also score them every so many steps."""
    temperature: NonNegativeFloat = 0.0
    """0 takes the most likely token."""
    top_k: TopK = 0
    """Draw from so many of the likeliest tokens. 0: all."""
    top_p: TopP = 1.0
    """Of those, draw from the fewest that have this probability together."""
    min_p: Share = 0.0
    """Of those, draw from the ones with at least this share of the likeliest one's probability."""

    def truncation_of(self, dataset: EvalSetConfig) -> Truncation:
        return Truncation(**{name: getattr(self, name) for name in _FILTERS} | dataset.filters)

    @property
    def engine_groups(self) -> set[str]:
        return {dataset.engine_group for dataset in self.datasets if dataset.engine_group}

    def rules(self, frozen_groups: Collection[str]) -> Rules:
        if missing := self.engine_groups.difference(frozen_groups):
            yield f'eval.datasets: rollout.engine_groups has no frozen group "{min(missing)}".'
        if len({dataset.name for dataset in self.datasets}) < len(self.datasets):
            yield "eval.datasets: two sets have the same name."
        for dataset in self.datasets:
            yield from dataset.rules(self.temperature)
        if not self.datasets:
            yield NoEffect("eval", condition="without eval.datasets")
        sampled = [dataset for dataset in self.datasets if dataset.temperature_or(self.temperature)]
        condition = "where every set that samples has its own" if sampled else "at eval.temperature=0"
        for name in _FILTERS:
            if all(name in dataset.filters for dataset in sampled):
                yield NoEffect(f"eval.{name}", condition=condition)

    def vllm_rules(self) -> Rules:
        yield from vllm_temperature_rules("eval.temperature", self.temperature)
        for dataset in self.datasets:
            yield from vllm_temperature_rules(f"eval.datasets: the temperature of {dataset.name}", dataset.temperature)
