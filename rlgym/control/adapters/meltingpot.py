"""Melting Pot's substrates. Its scenarios, which add trained bots, are not offered."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from meltingpot import scenario, substrate
from meltingpot.utils.substrates.substrate import build_substrate
from numpy.typing import NDArray

from rlgym.control.adapters import check_known
from rlgym.control.copies import Copies, SingleEnv, SingleStep
from rlgym.control.env import BatchedEnv
from rlgym.control.global_random import drawing_from
from rlgym.control.spaces import box_like
from rlgym.control.usage import Usage
from rlgym.trees import Tree


class Substrate(SingleEnv):
    """One of Melting Pot's games, with an agent for each role."""

    frames_per_second = 8.0

    def __init__(self, config: Any, roles: Sequence[str], max_steps: int | None) -> None:
        self._config, self._roles, self._max_steps = config, roles, max_steps
        self._build(None)
        self.agents = tuple(f"player_{i}" for i in range(len(roles)))
        specs = self._env.observation_spec()[0]
        # The benchmark forbids the others, such as the whole map.
        permitted = sorted(scenario.PERMITTED_OBSERVATIONS & {*specs})
        self._seen = spaces.Dict({key: box_like(specs[key]) for key in permitted})
        self.observation_space = spaces.Dict(dict.fromkeys(self.agents, self._seen))
        self.action_space = spaces.Dict(dict.fromkeys(self.agents, spaces.Discrete(len(config.action_set))))

    def _build(self, seed: int | None) -> None:
        config = self._config
        # Melting Pot 2.4 takes no seed. It draws one as it builds, and counts on from it at each reset.
        with drawing_from(np.random.default_rng(seed)):
            settings = config.lab2d_settings_builder(roles=self._roles, config=config)
            self._limit = settings["maxEpisodeLengthFrames"] = self._max_steps or settings["maxEpisodeLengthFrames"]
            self._env = build_substrate(
                lab2d_settings=settings,
                individual_observations=config.individual_observation_names,
                global_observations=config.global_observation_names,
                action_table=config.action_set,
            )

    def reset(self, seed: int | None) -> tuple[Tree, Any]:
        if seed is not None:
            self._env.close()
            self._build(seed)
        self._last, self._steps = self._env.reset(), 0
        return self._observation(), np.ones(len(self.agents), bool)

    def step(self, action: Tree) -> SingleStep:
        self._last = self._env.step([int(action[agent]) for agent in self.agents])
        self._steps += 1
        # The discount is 0 at every end, so only the count tells the time limit from an end that the game chose.
        ended, at_limit = np.full(len(self.agents), self._last.last()), self._steps >= self._limit
        return SingleStep(self._observation(), self._last.reward, ended & (not at_limit), ended & at_limit, ~ended)

    def _observation(self) -> Tree:
        return {
            agent: {key: np.asarray(own[key], space.dtype) for key, space in self._seen.items()}
            for agent, own in zip(self.agents, self._last.observation, strict=True)
        }

    def render(self) -> NDArray[np.uint8]:
        return np.array(self._last.observation[0]["WORLD.RGB"])

    def close(self) -> None:
        self._env.close()


def make(name: str, num_envs: int, device: str, render: bool, args: dict[str, Any], usage: Usage) -> BatchedEnv:
    if name in scenario.SCENARIOS:
        raise ValueError(f"{name} is a scenario. Train on its substrate, {scenario.get_config(name).substrate}.")
    check_known("meltingpot", [name], substrate.SUBSTRATES, "substrate")
    check_known("meltingpot", args, ["roles", "max_episode_steps"], "argument")
    config = substrate.get_config(name)
    roles, max_steps = args.get("roles", config.default_player_roles), args.get("max_episode_steps")
    if not (roles and isinstance(roles, list | tuple) and set(roles) <= config.valid_roles):
        raise ValueError(f"roles is {roles!r}, but should list one of {sorted(config.valid_roles)} for each player.")
    if max_steps is not None and not (isinstance(max_steps, int) and max_steps > 0):
        raise ValueError(f"max_episode_steps is {max_steps!r}, but should be a whole number from 1.")
    return Copies(lambda: Substrate(config, roles, max_steps), num_envs)
