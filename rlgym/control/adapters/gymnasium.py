"""Gymnasium's registered environments, with those of Atari and MuJoCo."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from numpy.typing import NDArray

from rlgym.control.adapters import naming_arguments, parameters_of, unknown
from rlgym.control.adapters.atari_vector import AtariVector
from rlgym.control.adapters.gymnasium_processes import Processes
from rlgym.control.adapters.gymnasium_vector import GymnasiumVector
from rlgym.control.adapters.gymnasium_wrappers import Wrap, for_atari, from_settings
from rlgym.control.copies import Copies, SingleEnv, SingleStep
from rlgym.control.env import BatchedEnv
from rlgym.control.layers import layers
from rlgym.control.masks import InfoMask, may_be_in_info
from rlgym.control.monitor import GAME_GOES_ON, UNWRAPPED_REWARD, Monitor, as_pair, build_monitored, monitored
from rlgym.control.usage import DEFAULT, Usage
from rlgym.extras import how_to_install
from rlgym.names import UnknownNameError
from rlgym.trees import Tree

Env = gymnasium.Env[Any, Any]

_EXTRAS = {"ale_py": "atari", "mujoco": "mujoco"}
"""By a part of an entry point."""


class GymnasiumEnv(SingleEnv):
    """One Gymnasium environment, with any action mask moved into its observation."""

    def __init__(self, env: Env, info_mask: bool = True, usage: Usage = DEFAULT) -> None:
        env = monitored(env, usage, info_mask)
        self.env, self.action_space = env, env.action_space
        self._monitor = env if isinstance(env, Monitor) else None
        self.needs_normalization = bool(self._monitor and self._monitor.needs_normalization)
        # Only a reset shows whether `info` has a mask, and the space must be known before the first.
        has_found_mask = bool(self._monitor and self._monitor.mask)
        may_hide_mask = has_found_mask or may_be_in_info(env.observation_space, env.action_space)
        info = as_pair(env.reset())[1] if info_mask and may_hide_mask else {}
        self._mask = InfoMask(env.observation_space, env.action_space, info, info_mask and not usage.is_original)
        self.observation_space = self._mask.space
        self.frames_per_second = env.metadata.get("render_fps") or self.frames_per_second

    def reset(self, seed: int | None) -> tuple[Tree, bool]:
        observation, info = as_pair(self.env.reset(seed=seed))
        self.game_goes_on = info.get(GAME_GOES_ON, False)
        return self._mask.add(observation, info), True

    def step(self, action: Tree) -> SingleStep:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if info or self._mask.found:
            observation = self._mask.add(observation, info)
        if self._monitor:
            self.unwrapped_reward = info.get(UNWRAPPED_REWARD)
        if type(reward) is not float:
            reward = np.asarray(reward).item()  # Also an array of one, as sums over a Box's action leave.
        terminated, truncated = bool(terminated), bool(truncated)
        return SingleStep(observation, reward, terminated, truncated, not (terminated or truncated))

    def simulator(self) -> Any:
        return layers(self.env)[-1]

    def state_dict(self) -> dict[str, Any]:
        return self._monitor.wrapper_state if self._monitor else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._monitor:
            self._monitor.wrapper_state = state

    def render(self) -> NDArray[np.uint8] | None:
        return np.array(self.env.render(), np.uint8) if self.env.render_mode == "rgb_array" else None

    def close(self) -> None:
        self.env.close()


def require_rendering(name: str, env: Any) -> None:
    modes = getattr(env, "metadata", {}).get("render_modes") or ["rgb_array"]
    if getattr(env, "render_mode", None) != "rgb_array" or "rgb_array" not in modes:
        raise ValueError(f'{name} cannot be drawn: it needs to support render_mode="rgb_array".')


def make(name: str, num_envs: int, device: str, render: bool, args: dict[str, Any], usage: Usage) -> BatchedEnv:
    spec, args = _spec(name), args | ({"render_mode": "rgb_array"} if render else {})
    try:
        with naming_arguments(name, args, partial(_arguments, spec)):
            return _batch(spec, num_envs, dict(args), usage)
    except gymnasium.error.DependencyNotInstalled as error:
        extra = next((extra for part, extra in _EXTRAS.items() if part in str(spec.entry_point)), None)
        how = f"{name} needs more packages. {how_to_install(extra)}" if extra else str(error)
        raise ValueError(how) from None


def _spec(name: str) -> EnvSpec:
    module, _, name = name.rpartition(":")
    if module:  # Gymnasium's own way to name a package that registers environments.
        import_module(module)
    if name not in gymnasium.registry and find_spec("ale_py"):
        import_module("ale_py")
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    if (name.startswith("ALE/") or "NoFrameskip" in name) and not find_spec("ale_py"):
        raise UnknownNameError(f"{name} needs ale_py, which is not installed. {how_to_install('atari')}")
    raise unknown("gymnasium", name, gymnasium.registry)


def _arguments(spec: EnvSpec) -> list[str]:
    creator: Any = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    return [*parameters_of(creator), "max_episode_steps", "wrappers", "vectorize", "info_mask"]


def _batch(spec: EnvSpec, num_envs: int, args: dict[str, Any], usage: Usage) -> BatchedEnv:
    wrappers, vectorize = from_settings(args.pop("wrappers", [])), args.pop("vectorize", "sync")
    if not isinstance(info_mask := args.pop("info_mask", True), bool):
        raise ValueError(f"info_mask is {info_mask!r}, but should be true or false.")
    if vectorize == "native":
        if wrappers or not spec.vector_entry_point:
            raise ValueError(f"vectorize=native needs a batched version of {spec.id}, and takes no wrappers.")
        if "ale_py" in str(spec.entry_point) and not usage.is_original:
            return AtariVector(spec, num_envs, args, usage)
        return GymnasiumVector(gymnasium.make_vec(spec, num_envs, "vector_entry_point", **args), info_mask, usage)
    if "ale_py" in str(spec.entry_point):
        wrappers = for_atari(args) + wrappers
    build = partial(_build, spec, args, wrappers)
    if vectorize == "async":
        processes = Processes(partial(build_monitored, build, usage, info_mask), num_envs)
        return GymnasiumVector(processes, info_mask, usage, monitored=True)
    if vectorize == "sync":
        return Copies(lambda: GymnasiumEnv(build(), info_mask, usage), num_envs, usage)
    raise ValueError(f'vectorize is "{vectorize}", but should be sync, async or native.')


def _build(spec: EnvSpec, args: dict[str, Any], wrappers: list[Wrap]) -> Env:
    env = gymnasium.make(spec, **{"disable_env_checker": True} | args)
    if args.get("render_mode") == "rgb_array":
        require_rendering(spec.id, env)
    for wrap in wrappers:
        env = wrap(env)
    return env
