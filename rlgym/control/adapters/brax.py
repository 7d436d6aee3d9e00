"""Brax's physics tasks, as `brax:ant`."""

import os
import sys
from ctypes.util import find_library
from typing import Any

from rlgym.control.jax_env import JaxEnv, Transition, make_on

# MuJoCo, which draws for Brax, reads this on import. Its default needs a display.
if sys.platform == "linux" and not os.environ.get("DISPLAY") and find_library("EGL"):
    os.environ.setdefault("MUJOCO_GL", "egl")

import numpy as np
from brax import envs
from gymnasium import spaces
from numpy.typing import NDArray

from rlgym.control.adapters import check_known
from rlgym.control.env import BatchedEnv
from rlgym.control.usage import Usage
from rlgym.trees import Tree


class Brax(JaxEnv):
    """One of Brax's tasks, batched."""

    def __init__(self, name: str, num_envs: int, device: Any, args: dict[str, Any]) -> None:
        # Brax 0.14's own autoreset loses the last observation, and returns each copy to one start for ever.
        self._env = envs.create(name, auto_reset=False, **args)
        # Tasks scale this to their motors. Brax's Gym wrapper gives the motors' ranges, and so scales twice.
        self.action_space = spaces.Box(-1, 1, (self._env.action_size,), np.float32)
        if hasattr(self._env, "sys"):
            self.frames_per_second = 1 / (float(self._env.dt) * args.get("action_repeat", 1))
        super().__init__(num_envs, device)

    def start(self, key: Any) -> tuple[Any, Tree]:
        state = self._env.reset(key)
        return state, state.obs

    def advance(self, state: Any, action: Any) -> Transition:
        state = self._env.step(state, action)
        return Transition(state, state.obs, state.reward, state.done - state.info.get("truncation", 0), state.done)

    def render(self) -> NDArray[np.uint8] | None:
        return self._env.render(self.first_state().pipeline_state) if hasattr(self._env, "sys") else None


def make(name: str, num_envs: int, device: str, render: bool, args: dict[str, Any], usage: Usage) -> BatchedEnv:
    check_known("Brax", [name], envs._envs)
    if fixed := sorted(args.keys() & {"auto_reset", "batch_size"}):
        raise ValueError(f"Remove the argument {fixed[0]}: the adapter batches and resets Brax's tasks itself.")
    return make_on(device, lambda found: Brax(name, num_envs, found, args))
