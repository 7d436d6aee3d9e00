"""A user's `BatchedEnv` whose `action_masks` method gives a mask for each copy."""

from typing import Any

import numpy as np

from rlgym.control.checks import cast
from rlgym.control.env import MASK, BatchedEnv, ContractError, Step
from rlgym.control.masks import CURRENT_MASK, InfoMask
from rlgym.trees import Tree


class WithMask(BatchedEnv):
    """A `BatchedEnv` with the result of its `action_masks` added to each observation."""

    def __init__(self, env: Any) -> None:
        if env.agents or env.device:
            raise ContractError(
                f"With several agents or arrays of its own, an environment gives its mask as the observation's {MASK}. "
                "Put it there, and remove action_masks."
            )
        self.env, self.num_envs, self.frames_per_second = env, env.num_envs, env.frames_per_second
        env.reset(0)
        self._mask = InfoMask(env.observation_space, env.action_space, {CURRENT_MASK: env.action_masks()[0]})
        self.observation_space, self.action_space = self._mask.space, env.action_space

    def reset(self, seed: int | None = None) -> Step:
        return self._masked(self.env.reset(seed))

    def step(self, action: Tree) -> Step:
        step, self.score = self.env.step(action), self.env.score
        return self._masked(step)

    def _masked(self, step: Step) -> Step:
        """The method knows only the next observation, so an episode's last allows everything."""
        space: Any = self.observation_space
        mask = cast(f"observation.{MASK}", space[MASK], self.env.action_masks()).reshape(self.num_envs, -1)
        ended = np.logical_or(step.terminated, step.truncated)
        observation = self._mask.attach(step.observation, mask)
        final = self._mask.attach(step.final_observation, mask | ended[:, None])
        return step._replace(observation=observation, final_observation=final)

    def simulators(self) -> list[Any]:
        return list(self.env.simulators())

    def state_dict(self) -> dict[str, Any]:
        return dict(self.env.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.env.load_state_dict(state)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()
