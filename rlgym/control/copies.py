"""Batches a library that steps one environment at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlgym.control.checks import check_choices, check_declared, check_parts
from rlgym.control.env import BatchedEnv, ContractError, EnvBase, Score, Step
from rlgym.control.spaces import leaf_spaces, stacker
from rlgym.control.usage import DEFAULT, Usage
from rlgym.trees import Tree, map_leaves, named_leaves, row


class SingleStep(NamedTuple):
    """What a `SingleEnv` returns: as in a `Step`, but scalars for a single agent, else a value for each."""

    observation: Tree
    reward: Any
    terminated: Any
    truncated: Any
    active: Any
    """The episode is over once nobody is."""


class SingleEnv(EnvBase, ABC):
    """One environment, for `Copies` to batch. It may reuse the arrays that it returns."""

    unwrapped_reward: Any = None
    """Of the last step, if it has wrappers."""
    game_goes_on: bool = False
    """Whether the last reset followed a lost life."""

    @abstractmethod
    def reset(self, seed: int | None) -> tuple[Tree, Any]:
        """The first observation, and who is active. Without a seed, it goes on with its random stream."""

    @abstractmethod
    def step(self, action: Tree) -> SingleStep: ...

    def simulator(self) -> Any:
        """The object that a step changes."""
        return self


def check_distinct(simulators: Sequence[Any]) -> None:
    if len(set(map(id, simulators))) < len(simulators):
        raise ContractError("The environment is the same object each time. Let it be built anew for each copy.")


class Copies(BatchedEnv):
    """A batch of `SingleEnv`s, which step one after another in this process."""

    def __init__(self, make: Callable[[], SingleEnv], num_envs: int, usage: Usage = DEFAULT) -> None:
        self._instances: list[SingleEnv] = []
        self._checks = not usage.is_original
        with ExitStack() as opened:
            for _ in range(num_envs):
                self._instances.append(make())
                opened.callback(self._instances[-1].close)
            first = self._instances[0]
            self._stack = stacker(first.observation_space, self._checks)
            leaf_spaces(first.action_space)
            check_distinct(self.simulators())
            for one in self._instances:
                if self._checks and one.action_space != first.action_space:
                    raise ContractError(
                        f"One copy's action is {first.action_space!s:.80}, and another's {one.action_space!s:.80}. "
                        "One policy acts in all, so give them the same space."
                    )
            self._opened = opened.pop_all()
        self.num_envs, self.agents, self.frames_per_second = num_envs, first.agents, first.frames_per_second
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self.needs_normalization = first.needs_normalization

    def reset(self, seed: int | None = None) -> Step:
        seeds = [None if seed is None else (seed + i) % 2**31 for i in range(self.num_envs)]
        observations, actives = zip(*(one.reset(s) for one, s in zip(self._instances, seeds, strict=True)), strict=True)
        check_parts(self.observation_space, observations[0])
        first = Step.first(self._stack(observations), np.array(actives, bool))
        if self._checks:
            check_declared(self.observation_space, observations[0])
        if self._checks and not self.agents:  # An agent that is not active may see anything.
            values = dict(named_leaves(first.observation, "observation"))
            for name, leaf in named_leaves(leaf_spaces(self.observation_space), "observation"):
                check_choices(name, leaf, values[name])
        return first

    def step(self, action: Tree) -> Step:
        action = map_leaves(np.array, action)  # An environment may change its action in place, or keep it.
        actions = action if isinstance(action, np.ndarray) else [row(action, i) for i in range(self.num_envs)]
        outcomes = [one.step(own) for one, own in zip(self._instances, actions, strict=True)]
        observations, rewards, terminations, truncations, actives = zip(*outcomes, strict=True)
        observation = final = self._stack(observations)
        goes_on = [any(active) for active in actives] if self.agents else actives
        if not all(goes_on):
            following = [
                (seen, active) if on else one.reset(None)
                for one, on, seen, active in zip(self._instances, goes_on, observations, actives, strict=True)
            ]
            observations, actives = zip(*following, strict=True)
            observation = self._stack(observations)
        terminated = np.array(terminations, bool)
        truncated = np.array(truncations, bool) & ~terminated
        if any(one.unwrapped_reward is not None for one in self._instances):
            self.score = self._score(rewards, terminated | truncated)
        return Step(observation, np.array(rewards, np.float32), terminated, truncated, final, np.array(actives, bool))

    def _score(self, rewards: Sequence[Any], ended: NDArray[np.bool_]) -> Score:
        paid = zip(self._instances, rewards, strict=True)
        own = [reward if one.unwrapped_reward is None else one.unwrapped_reward for one, reward in paid]
        ended[[one.game_goes_on for one in self._instances]] = False  # Those that ended have just been reset.
        return Score(np.array(own, np.float64), ended)

    def simulators(self) -> list[Any]:
        return [one.simulator() for one in self._instances]

    def state_dict(self) -> dict[str, Any]:
        copies = [one.state_dict() for one in self._instances]
        return {"copies": copies} if any(copies) else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for one, saved in zip(self._instances, cycle(state.get("copies", []))):
            one.load_state_dict(saved)

    def render(self) -> NDArray[np.uint8] | None:
        return self._instances[0].render()

    def close(self) -> None:
        self._opened.close()
