"""The settings of the prompts, and of how they become tokens."""

from datetime import date, datetime
from typing import Any

from pydantic import FiniteFloat, PositiveInt, field_validator

from rltrain.config.objects import Sources
from rltrain.config.rules import NoEffect, Rules
from rltrain.config.section import Section, Text


class ChatConfig(Section):
    """How the chat template turns messages into tokens."""

    system_prompt: Text | None = None
    """Put first in every prompt that has no system message of its own."""
    template: Text | None = None
    """A Jinja chat template, or a file that holds one, to replace the tokenizer's."""
    template_args: dict[str, Any] = {}
    """Variables for the template, such as `{enable_thinking: false}`. One that it never reads is refused."""
    templated: bool | None = None
    """For a prompt that already holds the template's tokens. true: taken as it is. false: text. Unset: refused."""
    date: Text | None = None
    """The date that the template sees, as `2026-01-31` or `2026-01-31T09:30`. Unset: when the run began."""

    @field_validator("date", mode="before")
    @classmethod
    def _is_iso(cls, given: Any) -> Any:
        if given is None or isinstance(given, date):
            return given and given.isoformat()
        try:
            datetime.fromisoformat(str(given))
        except ValueError:
            raise ValueError("Input should be a date such as 2026-01-31, or 2026-01-31T09:30") from None
        return given


class DataConfig(Section):
    """The training data, its columns and its order."""

    train: Sources = []
    """[Files, folders](files.md), Hub names or, from Python, the data itself. Empty: the environment's own tasks."""
    test: Sources = []
    """As `data.train`, for the evaluation set `test`."""
    subset: Text | None = None
    """The configuration of a Hub data set, such as `main` for `openai/gsm8k`."""
    split: Text = "train"
    """Which split of a Hub data set, a folder, a `DatasetDict` or the environment's tasks."""
    prompt_key: Text | None = None
    """The column of prompts, as text or chat messages. Unset: `prompt`, `messages`, `question` or `problem`."""
    answer_key: Text | None = None
    """The column of reference answers; dots reach into it. Unset: `answer`, `ground_truth`, or verl's and TRL's."""
    completion_key: Text | None = None
    """For SFT: the column of responses. Unset: `completion`, `response`, `output`, `solution` or `answer`."""
    min_reward: FiniteFloat | None = None
    """For SFT on [a run's saved rollouts](conversations.md#saved-rollouts): the least reward of those to train on."""
    shuffle: bool = True
    """Take the rows in a new order each epoch."""
    epochs: PositiveInt | None = None
    """Passes over the data, where `trainer.steps` is unset. Unset: 1, or more of small data."""
    fill_last_batch: bool | None = None
    """Fill an epoch's short last batch from the next epoch, skipping no row. Unset: derived as the run starts."""
    max_prompt_tokens: PositiveInt | None = None
    """Rows whose rendered prompt, with its tools and images, is longer are left out, and counted in the log."""
    max_tokens: PositiveInt | None = None
    """For SFT and DPO: longer rows are left out, and counted in the log. Unset: what the model can read."""
    image_key: Text | None = None
    """The column of images, as files, bytes or lists of them. Unset: `images` or `image`."""
    max_image_side: PositiveInt | None = None
    """Images are scaled down until no side has more pixels."""
    env_key: Text | None = None
    """The column that names each row's environment: an id, or a name in `env.named`. A blank cell means `env.id`."""

    def rules(self, is_required: bool) -> Rules:
        if not self.train and is_required:
            yield "data.train is not set. Name a file of prompts, or an env.id that has its own tasks."
        if not self.train:
            yield NoEffect("data.subset", condition="without data.train")

    def example_rules(self, kind: str) -> Rules:
        if kind != "sft":
            yield NoEffect("data.completion_key", "data.min_reward", condition="without kind=sft")
        if kind not in ("sft", "dpo"):
            yield NoEffect("data.max_tokens", condition="without kind=sft or kind=dpo")

    def image_rules(self, has_images: bool) -> Rules:
        if not has_images:
            yield NoEffect("data.max_image_side", condition="on data without images")
