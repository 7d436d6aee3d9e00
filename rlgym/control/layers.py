"""The layers of a wrapped environment, and a way to see what passes between two of them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlgym.trees import Tree


def layers(env: Any) -> list[Any]:
    """From the outermost wrapper to the environment itself. Gymnasium, Gym and PettingZoo all nest by `env`."""
    found = [env]
    while getattr(env, "unwrapped", env) is not env:
        env = vars(env).get("env", env.unwrapped)
        found.append(env)
    return found


class Tap:
    """Sees what a layer's `step` and `reset` return, before the wrappers around it do.

    It replaces those two methods on the object, so that wrappers keep the very object that they were given.
    """

    def __init__(self, layer: Any, convert: Callable[[Tree, bool], Tree] | None = None) -> None:
        """`convert` is given each observation, and whether the episode terminated in it."""
        self._step, self._reset, self._convert = layer.step, layer.reset, convert
        layer.step, layer.reset = self.step, self.reset
        self.observation: Tree = None
        self._rewards: Any = 0.0
        self.resets = 0

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        result = self._reset(*args, **kwargs)
        self.resets += 1
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict):
            return self._see(result[0], False), result[1]
        return self._see(result, False)  # Before Gym 0.26, there was no `info`.

    def step(self, *args: Any, **kwargs: Any) -> Any:
        observation, reward, *flags, info = self._step(*args, **kwargs)
        self._rewards = self._rewards + np.asarray(reward, np.float64)
        is_single = np.ndim(flags[0]) == 0
        return self._see(observation, is_single and bool(flags[0])), reward, *flags, info

    def _see(self, observation: Tree, terminated: bool) -> Tree:
        self.observation = self._convert(observation, terminated) if self._convert else observation
        return self.observation

    def take_rewards(self) -> Any:
        """The sum since the last call: a wrapper may step many times, and in a reset too."""
        rewards, self._rewards = self._rewards, 0.0
        return rewards
