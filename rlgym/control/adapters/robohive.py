"""RoboHive's robots, which it registers with Gymnasium."""

import io
import warnings
from contextlib import redirect_stdout
from importlib import import_module
from inspect import signature
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import load_env_creator
from numpy.typing import NDArray

from rlgym.control.adapters import check_known
from rlgym.control.copies import Copies, SingleEnv, SingleStep
from rlgym.control.env import BatchedEnv
from rlgym.control.opengl import before_drawing
from rlgym.control.spaces import box_like
from rlgym.control.usage import Usage
from rlgym.trees import Tree, map_leaves


class RoboHiveTask(SingleEnv):
    """One of RoboHive's tasks, with its cameras in the observation."""

    def __init__(self, name: str, render: bool, args: dict[str, Any]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")
            self._env = gymnasium.make(name, **{"disable_env_checker": True} | args)
        self._task = cast(Any, self._env.unwrapped)
        self._draws, self._cameras = render, self._task.visual_keys
        self.action_space, self.frames_per_second = self._env.action_space, 1 / self._task.dt
        # RoboHive's own space has bounds that nothing keeps to, and leaves the cameras out.
        boxes = map_leaves(box_like, self.reset(None)[0])
        self.observation_space = spaces.Dict(boxes) if self._cameras else boxes

    def reset(self, seed: int | None) -> tuple[Tree, bool]:
        if seed is not None:
            # RoboHive 0.7 ignores reset's seed, and its `seed` leaves the sensors' noise on the old generator.
            self._task.np_random.bit_generator.state = np.random.PCG64(seed).state
        first = self._env.reset()  # Some tasks, such as the hands', still return no `info`.
        return self._observation(first[0] if isinstance(first, tuple) else first), True

    def step(self, action: Tree) -> SingleStep:
        state, reward, terminated, truncated, _ = self._env.step(action)
        return SingleStep(self._observation(state), reward, terminated, truncated, not (terminated or truncated))

    def _observation(self, state: Any) -> Tree:
        state = np.asarray(state, np.float32)
        if not self._cameras:
            return state
        seen = self._task.get_visuals()
        return {"state": state} | {
            key: seen[key] if seen[key].dtype == np.uint8 else seen[key].astype(np.float32) for key in self._cameras
        }

    def render(self) -> NDArray[np.uint8] | None:
        return np.array(self._task.sim.renderer.render_offscreen(width=640, height=480)) if self._draws else None

    def close(self) -> None:
        self._env.close()


def _arguments(task: Any) -> set[str]:
    """RoboHive hands what it does not know down to its Robot, which only prints a warning."""
    robot = import_module("robohive.robot.robot").Robot
    takers = [vars(base)[key] for base in (*task.__mro__, robot) for key in ("__init__", "_setup") if key in vars(base)]
    names = {name for taker in takers for name in signature(taker).parameters}
    return names - {"self", "args", "kwargs", "seed"} | {"max_episode_steps"}


def make(name: str, num_envs: int, device: str, render: bool, args: dict[str, Any], usage: Usage) -> BatchedEnv:
    before_drawing()  # A task's cameras draw even without `render`.
    vars(np).setdefault("product", np.prod)  # RoboHive 0.7's kitchen calls it, and NumPy 2 removed it.
    try:
        with redirect_stdout(io.StringIO()):  # It prints a line for each suite.
            suite = import_module("robohive").robohive_env_suite
        check_known("robohive", [name], suite)
        known = _arguments(load_env_creator(str(gymnasium.spec(name).entry_point)))
        check_known(f"robohive:{name}", args, known, "argument")
        return Copies(lambda: RoboHiveTask(name, render, args), num_envs)
    except (ModuleNotFoundError, ValueError) as error:
        if "SimHive" in str(error) or ("simhive" in str(error) and "resource not found" in str(error)):
            raise ValueError(f"The robot models of {name} are missing. `robohive_init` downloads them.") from None
        raise
