"""EnvPool's environments, which step in C++ threads."""

from collections.abc import Callable
from typing import Any

import envpool
import numpy as np
from numpy.typing import NDArray

from rlgym.control.adapters import check_known, naming_arguments
from rlgym.control.adapters.gymnasium_vector import GymnasiumVector
from rlgym.control.env import BatchedEnv, Step
from rlgym.control.usage import Usage

_OWN = {
    "seed": "The run's seed decides it.",
    "env_seed": "The run's seed decides it.",
    "batch_size": "All copies step together.",
}


class EnvPool(GymnasiumVector):
    """One of EnvPool's pools, through its Gymnasium interface."""

    def __init__(self, build: Callable[[int], Any], usage: Usage) -> None:
        self._build = build
        super().__init__(build(0), usage=usage)

    def reset(self, seed: int | None = None) -> Step:
        if seed is not None:  # A pool takes its seeds only when it is built.
            self.env.close()
            self.env = self._build(seed)
        return super().reset()

    def _unwrapped_reward(self, reward: Any, info: dict[str, Any]) -> Any:
        """Atari's `info` has the game's own reward and end, whatever `reward_clip` and `episodic_life` do."""
        return np.array(info["reward"]) if "lives" in info and "reward" in info else None

    def _goes_on(self, info: dict[str, Any], terminated: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.asarray(terminated & ~np.asarray(info.get("terminated", True), bool), np.bool_)


def make(name: str, num_envs: int, device: str, render: bool, args: dict[str, Any], usage: Usage) -> BatchedEnv:
    check_known("envpool", [name], envpool.list_all_envs())
    for key in _OWN.keys() & args:
        raise ValueError(f"envpool:{name} cannot be given {key}. {_OWN[key]}")
    args = args | ({"render_mode": "rgb_array"} if render else {})
    with naming_arguments(name, args, lambda: set(envpool.make_spec(name).config._fields) - _OWN.keys()):
        if (players := envpool.make_spec(name, **args).config.max_num_players) > 1:
            raise ValueError(f"envpool:{name} has {players} players. For such games, use pettingzoo or openspiel.")

    def build(seed: int) -> Any:
        seeds = [(seed + i) % 2**31 for i in range(num_envs)]
        return envpool.make_gymnasium(name, num_envs=num_envs, seed=seeds, **args)

    return EnvPool(build, usage)
