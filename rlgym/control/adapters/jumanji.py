"""Jumanji's puzzles and games, as `jumanji:Snake-v1`. A team is one agent, with the sum of its members' rewards."""

import copy
import dataclasses
import math
import warnings
from typing import Any

from rlgym.control.jax_env import JaxEnv, Transition, make_on

# isort: split
import jax
import jax.numpy as jnp
import jumanji
import matplotlib
import numpy as np
from gymnasium import Space, spaces
from jumanji import specs
from jumanji.viewer import MatplotlibViewer
from numpy.typing import NDArray

from rlgym.control.adapters import check_known
from rlgym.control.env import MASK, BatchedEnv
from rlgym.control.usage import Usage
from rlgym.trees import Tree


class Jumanji(JaxEnv):
    """One of Jumanji's environments, batched."""

    frames_per_second = 5.0

    def __init__(self, env: Any, num_envs: int, device: Any) -> None:
        self._env, self._spec = env, env.action_spec
        # Most tasks of Jumanji 1.1 report their time limit as they do a death. A twin with more time tells which.
        self._with_more_time = None
        if hasattr(env, "time_limit"):
            self._with_more_time = copy.copy(env)
            self._with_more_time.time_limit += 1
        mask = getattr(jax.eval_shape(env.reset, jax.random.PRNGKey(0))[1].observation, MASK, None)
        choices = tuple(self._spec.num_values.tolist()) if isinstance(self._spec, specs.MultiDiscreteArray) else None
        self._joint = choices if mask is not None and mask.shape == choices else None
        """The parts of an action whose mask allows their combinations, which makes them one choice."""
        self.action_space = self._action_space(mask)
        super().__init__(num_envs, device)

    def _action_space(self, mask: Any) -> Space[Any]:
        if self._joint:
            return spaces.Discrete(math.prod(self._joint))
        if mask is not None and mask.ndim == 2:  # A row for each part. MultiCVRP's spec calls that a range of numbers.
            return spaces.MultiDiscrete([mask.shape[1]] * mask.shape[0])
        if isinstance(self._spec, specs.DiscreteArray):
            return spaces.Discrete(int(self._spec.num_values))
        if isinstance(self._spec, specs.MultiDiscreteArray):
            return spaces.MultiDiscrete(np.array(self._spec.num_values))
        low, high = (np.broadcast_to(bound, self._spec.shape) for bound in (self._spec.minimum, self._spec.maximum))
        return spaces.Box(low, high, dtype=self._spec.dtype)

    def start(self, key: Any) -> tuple[Any, Tree]:
        state, first = self._env.reset(key)
        return state, self._observation(first.observation)

    def advance(self, state: Any, action: Any) -> Transition:
        action = (jnp.stack(jnp.unravel_index(action, self._joint)) if self._joint else action).astype(self._spec.dtype)
        following, step = self._env.step(state, action)
        verdict = self._with_more_time.step(state, action)[1] if self._with_more_time else step
        terminated = verdict.last() & (verdict.discount == 0).all()
        return Transition(following, self._observation(step.observation), step.reward.sum(), terminated, step.last())

    def _observation(self, record: Any) -> Tree:
        observation = _as_dicts(record)
        if isinstance(observation, dict) and MASK in observation:
            mask = observation[MASK].astype(bool)
            mask = mask.ravel() if self._joint else mask
            # A trapped snake has no legal move, and still has to make one.
            observation[MASK] = (mask | ~mask.any(-1, keepdims=True)).ravel()
        return observation

    def render(self) -> NDArray[np.uint8] | None:
        """Several tasks drop what their viewer returns, so the image is taken from the viewer."""
        viewer = next((part for part in vars(self._env).values() if isinstance(part, MatplotlibViewer)), None)
        if viewer is None:
            return None
        frames = []
        viewer._display = lambda figure: frames.append(viewer._display_rgb_array(figure))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
            self._env.render(self.first_state())
        return np.array(frames[-1][..., :3])

    def close(self) -> None:
        self._env.close()


def _as_dicts(record: Any) -> Tree:
    if dataclasses.is_dataclass(record):
        return {field.name: _as_dicts(getattr(record, field.name)) for field in dataclasses.fields(record)}
    if hasattr(record, "_asdict"):
        return {name: _as_dicts(value) for name, value in record._asdict().items()}
    return jnp.asarray(record)


def make(name: str, num_envs: int, device: str, render: bool, args: dict[str, Any], usage: Usage) -> BatchedEnv:
    check_known("Jumanji", [name], jumanji.registered_environments())
    if render:
        matplotlib.use("agg")  # Otherwise a viewer opens a window.
    return make_on(device, lambda found: Jumanji(jumanji.make(name, **args), num_envs, found))
