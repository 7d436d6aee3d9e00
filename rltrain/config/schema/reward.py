"""The settings of the reward."""

import itertools
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rltrain.config.objects import Arguments, Code
from rltrain.config.rules import NoEffect, Rules
from rltrain.config.schema.judge import JudgeConfig
from rltrain.config.section import Name, Section, Share, Text
from rltrain.user_code.objects import name_of

LENGTH_PENALTY = "length_penalty"
"""The name under which the length penalty is logged, as a term's is."""


class RewardTermConfig(Section):
    """One term of a reward that is a weighted sum."""

    name: Name
    """It is logged, before weighting, as `reward/<name>`."""
    weight: float = 1.0
    """Its factor in the sum."""
    function: Code | None = None
    """As `reward.function`. With no `function`, `model` or `judge`, the term is the environment's score."""
    args: Arguments = {}
    """Extra keyword arguments for the function."""
    model: Text | None = None
    """A reward model: a sequence classifier with one output, by name or folder."""
    device: Text = "cpu"
    """Where the reward model runs, such as `cuda:0`."""
    judge: JudgeConfig | None = None
    """A language model that marks each response."""

    @property
    def key(self) -> str:
        """How messages name this term."""
        return f"reward.terms[{self.name}]"

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in ("function", "model", "judge") if getattr(self, kind)]

    def rules(self) -> Rules:
        if len(self.kinds) > 1:
            yield f"{self.key} has {' and '.join(f'a {kind}' for kind in self.kinds)}. Make a term of each."
        if self.args and not self.function:
            yield f"{self.key}.args has no effect without a function."
        if self.device != "cpu" and not self.model:
            yield f"{self.key}.device has no effect without a model."
        if self.judge:
            yield from self.judge.rules(f"{self.key}.judge")


class LengthPenaltyConfig(Section):
    """The penalty for long responses."""

    free_tokens: NonNegativeInt | None = None
    """An episode may sample so many tokens without a penalty. Unset: there is none."""
    full_tokens: PositiveInt | None = None
    """The penalty grows in a straight line up to this many. Unset: `rollout.max_new_tokens`."""
    coef: PositiveFloat = 1.0
    """The full penalty. Evaluation leaves it out."""

    def rules(self, max_new_tokens: int) -> Rules:
        key, free = "reward.length_penalty", self.free_tokens
        if free is None:
            yield NoEffect(key, condition=f"without {key}.free_tokens")
        elif (full := self.full_tokens or max_new_tokens) <= free:
            setting = f"{key}.full_tokens" if self.full_tokens else "rollout.max_new_tokens"
            yield f"{key}.free_tokens={free} must be less than {setting}={full}, where the penalty is full."


def _with_names(terms: list[Any]) -> list[Any]:
    """A term without a name takes its function's. The second of two lambdas is `lambda_2`."""
    taken = [term.get("name") for term in terms if isinstance(term, dict)]
    named = []
    for term in terms:
        if isinstance(term, dict) and "name" not in term and (function := term.get("function")):
            base = function.rpartition(":")[2] if isinstance(function, str) else name_of(function)
            numbered = (f"{base}_{number}" if number > 1 else base for number in itertools.count(1))
            taken.append(next(name for name in numbered if name not in taken))
            term = {"name": taken[-1], **term}
        named.append(term)
    return named


class RewardConfig(Section):
    """The reward, and what becomes of a response that it cannot score."""

    function: Code | None = None
    """`file.py:name` or `module:name` of a function that replaces the environment's score."""
    args: Arguments = {}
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
    """A step fails when a larger share of its responses is left out for a failure or for its length. 1: never."""
    patience: PositiveInt = 3
    """After this many failed steps in a row, the run saves and stops."""

    @model_validator(mode="before")
    @classmethod
    def _functions_are_terms(cls, given: Any) -> Any:
        """A list of functions, as TRL takes them, is their sum. Each is a term that is named after it."""
        if not isinstance(given, dict):
            return given
        given = dict(given)
        if isinstance(given.get("function"), list | tuple) and given["function"] and not given.get("terms"):
            args = given.pop("args", {})
            given["terms"] = [{"function": function, "args": args} for function in given.pop("function")]
        if isinstance(given.get("terms"), list | tuple):
            given["terms"] = _with_names([{"function": term} if callable(term) else term for term in given["terms"]])
        return given

    def rules(self, max_new_tokens: int) -> Rules:
        if self.function and self.terms:
            yield "reward.function and reward.terms each replace the environment's score. Make the function a term."
        if not self.function:
            yield NoEffect("reward.args", condition="without reward.function")
        names = [term.name for term in self.terms]
        for term in self.terms:
            if names.count(term.name) > 1:
                yield f'reward.terms has more than one term named "{term.name}". Give each its own name.'
            if term.name == LENGTH_PENALTY and self.length_penalty.free_tokens is not None:
                yield f"{term.key}: reward.length_penalty is logged under that name. Choose another."
            yield from term.rules()
        if len(bare := [term.name for term in self.terms if not term.kinds]) > 1:
            yield (
                f'reward.terms: "{bare[0]}" and "{bare[1]}" both stand for the environment\'s score. '
                "Give one a function, a model or a judge."
            )
        yield from self.length_penalty.rules(max_new_tokens)
