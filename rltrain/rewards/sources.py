"""The rewards that run in worker processes, as descriptions that are sent there and then loaded."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rlgym import names
from rlgym.arguments import copy_args
from rltrain.compat.rewards import stand_in_for_slime
from rltrain.rewards.call import RewardCall
from rltrain.rewards.function import RewardFunction, SlimeFunction
from rltrain.user_code.env_instances import EnvInstances, EnvSpec
from rltrain.user_code.errors import user_code_errors


class LoadedReward(Protocol):
    """A reward, once its worker has loaded it."""

    per_group: bool
    """Whether it takes a whole group and returns a list. Otherwise it is given one response at a time."""
    is_async: bool

    def __call__(self, calls: Sequence[RewardCall]) -> Any: ...


@dataclass(frozen=True)
class FunctionSource:
    """A user's reward function, with what the data offers to it."""

    key: str
    """The section that names it, for messages."""
    function: str
    args: dict[str, Any]
    columns: frozenset[str]
    has_answers: bool

    def load(self) -> LoadedReward:
        stand_in_for_slime()
        with user_code_errors(f"{self.key}.function"):
            if SlimeFunction.fits(loaded := names.load(self.function)):
                return SlimeFunction(loaded, copy_args(self.args))
            function = RewardFunction(loaded, copy_args(self.args))
        function.check(self.key, self.columns, self.has_answers)
        return function


@dataclass(frozen=True)
class EnvSource:
    """An environment's `score`."""

    spec: EnvSpec

    def load(self) -> LoadedReward:
        with user_code_errors("env.id"):
            return _EnvScorer(EnvInstances(self.spec))


@dataclass(frozen=True)
class ModelSource:
    """A reward model."""

    key: str
    path: str
    device: str

    def load(self) -> LoadedReward:
        with user_code_errors(f"{self.key}.model"):
            # By name, so that only this worker loads torch.
            model: LoadedReward = names.load("rltrain.rewards.model:RewardModel")(self.key, self.path, self.device)
        return model


RewardSource = FunctionSource | EnvSource | ModelSource


class _EnvScorer:
    """Scores with a new instance of an environment, for episodes that have not called theirs."""

    def __init__(self, instances: EnvInstances) -> None:
        self._instances, self.per_group = instances, False
        self.is_async = inspect.iscoroutinefunction(instances.example.score)

    def __call__(self, calls: Sequence[RewardCall]) -> Any:
        [call] = calls
        instance = self._instances.make(call.task, call.seed)
        result = instance.env.score(call.response, call.task)

        async def later() -> Any:
            score = await result  # type: ignore[misc]
            return await self(calls) if self._instances.was_disturbed(instance) else score

        if inspect.iscoroutine(result):
            return later()
        return self(calls) if self._instances.was_disturbed(instance) else result
