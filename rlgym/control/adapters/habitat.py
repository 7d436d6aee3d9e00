"""Habitat-Lab's tasks, named by their config file. Each copy has a process, since a simulator owns its GL context."""

from functools import partial
from typing import Any, ClassVar

import gymnasium
import habitat
import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from habitat.core.dataset import EpisodeIterator
from habitat.gym import make_gym_from_config

from rlgym.control.adapters import check_known
from rlgym.control.adapters.gymnasium_vector import GymnasiumVector
from rlgym.control.checks import cast
from rlgym.control.env import BatchedEnv
from rlgym.control.spaces import leaf_spaces
from rlgym.control.usage import Usage
from rlgym.trees import Tree, map_leaves


class HabitatTask(gymnasium.Env[Any, Any]):
    """One of Habitat-Lab's tasks as a Gymnasium environment."""

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 10}  # type: ignore[misc]

    def __init__(self, path: str, overrides: list[str], render: bool) -> None:
        config = habitat.get_config(path, overrides)
        self._env, self._config = make_gym_from_config(config), config.habitat
        self._core = self._env.unwrapped.habitat_env
        self._episodes = list(self._core.episodes)
        self.observation_space, self.action_space = _space(self._env.observation_space), _space(self._env.action_space)
        self.render_mode = "rgb_array" if render else None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tree, dict[str, Any]]:
        if seed is not None:
            self._core.seed(seed)
            # Habitat orders its episodes once, by the config's seed, so all copies would run the same ones.
            order = self._config.environment.iterator_options
            self._core.episode_iterator = EpisodeIterator(list(self._episodes), **order)
        return self._observation(self._env.reset()), {}

    def step(self, action: Tree) -> tuple[Tree, float, bool, bool, dict[str, Any]]:
        is_choice = isinstance(self.action_space, spaces.Discrete)
        observation, reward, done, metrics = self._env.step(int(action) if is_choice else np.asarray(action, "float32"))
        task = self._config.task
        # `done` is also true at the time limit.
        terminated = not self._core.task.is_episode_active or bool(
            task.end_on_success and metrics[task.success_measure]
        )
        return self._observation(observation), float(reward), terminated, done and not terminated, {}

    def _observation(self, observation: Tree) -> Tree:
        leaves = leaf_spaces(self.observation_space)
        return map_leaves(
            lambda space, part: cast("observation", space, part).reshape(space.shape), leaves, observation
        )

    def render(self) -> Any:
        return self._env.render("rgb_array") if self.render_mode else None

    def close(self) -> None:
        self._env.close()


def _space(space: Any) -> Space[Any]:
    """From those of Gym 0.22."""
    if hasattr(space, "spaces"):
        return spaces.Dict({key: _space(part) for key, part in space.spaces.items()})
    if hasattr(space, "low"):
        return spaces.Box(space.low, space.high, dtype=space.dtype)
    if hasattr(space, "n"):
        return spaces.Discrete(space.n)
    raise ValueError(f"A {type(space).__name__} cannot be batched. Leave its sensor out of habitat.gym.obs_keys.")


def make(name: str, num_envs: int, device: str, render: bool, args: dict[str, Any], usage: Usage) -> BatchedEnv:
    check_known("habitat", args, ["overrides"], "argument")
    overrides = args.get("overrides", [])
    if not (isinstance(overrides, list) and all(isinstance(one, str) for one in overrides)):
        raise ValueError(f"overrides is {overrides!r}, but should be a list such as [habitat.dataset.split=val].")
    # A GL context does not survive a fork.
    tasks = [partial(HabitatTask, name, overrides, render)] * num_envs
    return GymnasiumVector(AsyncVectorEnv(tasks, context="spawn", autoreset_mode=AutoresetMode.SAME_STEP))
