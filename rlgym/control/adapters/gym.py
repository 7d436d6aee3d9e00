"""OpenAI's Gym, which Gymnasium replaced."""

import inspect
from importlib import import_module
from typing import Any

import gym
import gymnasium
from gymnasium import spaces

from rlgym.control.adapters import check_known, naming_arguments, parameters_of
from rlgym.control.adapters.gymnasium import Env, GymnasiumEnv, require_rendering
from rlgym.control.adapters.gymnasium_wrappers import from_settings
from rlgym.control.copies import Copies, SingleEnv
from rlgym.control.env import BatchedEnv
from rlgym.control.usage import Usage


class FromGym(gymnasium.Env[Any, Any]):
    """A Gym environment as Gymnasium's. Before Gym 0.26, `reset` has no seed and `step` a single `done`."""

    def __init__(self, env: Any) -> None:
        self.env, self.metadata, self.render_mode = env, env.metadata, env.render_mode
        self.observation_space, self.action_space = _converted(env.observation_space), _converted(env.action_space)
        self._is_old = not inspect.signature(env.reset).parameters

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if not self._is_old:
            return self.env.reset(seed=seed)
        if seed is not None and hasattr(self.env, "seed"):
            self.env.seed(seed)
        return self.env.reset(), {}

    def step(self, action: Any) -> Any:
        if len(result := self.env.step(action)) == 5:
            return result
        observation, reward, done, info = result
        truncated = done and info.get("TimeLimit.truncated", False)
        return observation, reward, done and not truncated, truncated, info

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def _converted(space: Any) -> Any:
    match space:
        case gym.spaces.Box():
            return spaces.Box(space.low, space.high, space.shape, space.dtype)
        case gym.spaces.Discrete():
            return spaces.Discrete(space.n, start=space.start)
        case gym.spaces.MultiDiscrete():
            return spaces.MultiDiscrete(space.nvec, space.dtype)
        case gym.spaces.MultiBinary():
            return spaces.MultiBinary(space.n)
        case gym.spaces.Dict():
            return spaces.Dict([(key, _converted(part)) for key, part in space.items()])
        case gym.spaces.Tuple():
            return spaces.Tuple([_converted(part) for part in space])
    return space


def make(name: str, num_envs: int, device: str, render: bool, args: dict[str, Any], usage: Usage) -> BatchedEnv:
    module, _, name = name.rpartition(":")
    if module:
        import_module(module)
    check_known("gym", [name], gym.envs.registry)
    # Gym 0.26.2's checker uses np.bool8, which NumPy 2 removed.
    args = {"disable_env_checker": True} | args | ({"render_mode": "rgb_array"} if render else {})
    wrappers = from_settings(args.pop("wrappers", []))

    def build() -> SingleEnv:
        env: Env = FromGym(gym.make(name, **args))
        if render:
            require_rendering(name, env)
        for wrap in wrappers:
            env = wrap(env)
        return GymnasiumEnv(env, usage=usage)

    with naming_arguments(name, args, lambda: _arguments(name)):
        return Copies(build, num_envs, usage)


def _arguments(name: str) -> list[str]:
    entry = gym.spec(name).entry_point
    creator = gym.envs.registration.load(entry) if isinstance(entry, str) else entry
    return [*parameters_of(creator), "max_episode_steps", "wrappers"]
