"""Batches a simulator that is written as pure JAX functions. Import this before the simulator."""

import os
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

# JAX otherwise takes three quarters of a GPU with its first array, and leaves the networks too little.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces

from rlgym.control.env import BatchedEnv, Step
from rlgym.trees import Tree


class Transition(NamedTuple):
    """What one copy's `advance` returns."""

    state: Any
    observation: Tree
    reward: Any
    terminated: Any
    ended: Any
    """For any reason, a time limit included."""


class JaxEnv(BatchedEnv):
    """A JAX simulator. A subclass says how one copy starts and advances, and a step of all is one compiled call."""

    def __init__(self, num_envs: int, device: Any) -> None:
        self.num_envs, self._device = num_envs, device
        self.device = "cpu" if device.platform == "cpu" else f"cuda:{device.local_hardware_id}"
        self._key = self._new_key(int(np.random.default_rng().integers(2**31)))
        self._state: Any = None
        self._reset_all, self._step_all = jax.jit(self._reset), jax.jit(self._step)
        self.observation_space = _space(jax.eval_shape(self.start, self._key)[1])

    @abstractmethod
    def start(self, key: Any) -> tuple[Any, Tree]:
        """One copy's first state and observation."""

    @abstractmethod
    def advance(self, state: Any, action: Any) -> Transition: ...

    def reset(self, seed: int | None = None) -> Step:
        step: Step
        self._key, self._state, step = self._reset_all(self._key if seed is None else self._new_key(seed))
        return step

    def step(self, action: Any) -> Step:
        if not isinstance(action, np.ndarray | jax.Array):
            # JAX takes no tensor with gaps, such as a slice of a wider one.
            action = jnp.from_dlpack(action.contiguous() if hasattr(action, "contiguous") else action)
        step: Step
        self._key, self._state, step = self._step_all(self._key, self._state, action)
        return step

    def first_state(self) -> Any:
        return jax.tree.map(lambda leaf: leaf[0], self._state)

    def _new_key(self, seed: int) -> Any:
        """A compiled call runs where its arguments are, so this decides the device."""
        return jax.device_put(jax.random.PRNGKey(seed), self._device)

    def _start_all(self, key: Any) -> tuple[Any, Tree]:
        started = jax.vmap(self.start)(jax.random.split(key, self.num_envs))
        return _typed_as(started, started)  # type: ignore[no-any-return]

    def _reset(self, key: Any) -> tuple[Any, Any, Step]:
        key, own = jax.random.split(key)
        state, observation = self._start_all(own)
        never = jnp.zeros(self.num_envs, bool)
        return key, state, Step(observation, never.astype(jnp.float32), never, never, observation, ~never)

    def _step(self, key: Any, state: Any, action: Any) -> tuple[Any, Any, Step]:
        key, own = jax.random.split(key)
        after = jax.vmap(self.advance)(state, action)
        ended, terminated = after.ended.astype(bool), after.terminated.astype(bool)
        last = _typed_as((after.state, after.observation), jax.eval_shape(self._start_all, own))

        def restart() -> Any:
            return jax.tree.map(lambda new, old: jax.vmap(jnp.where)(ended, new, old), self._start_all(own), last)

        state, observation = jax.lax.cond(ended.any(), restart, lambda: last)
        reward, active = after.reward.astype(jnp.float32), jnp.ones_like(ended)
        return key, state, Step(observation, reward, terminated, ended & ~terminated, last[1], active)


def make_on(device: str, build: Callable[[Any], JaxEnv]) -> JaxEnv:
    """Builds it with JAX's own name for a device such as `cuda:1`, and with the simulator's constants there."""
    platform, _, index = device.partition(":")
    try:
        found = jax.devices(platform)[int(index or 0)]
    except (RuntimeError, IndexError):
        raise ValueError(f"JAX has no device {device}. Run pip install 'jax[cuda13]', or use the CPU.") from None
    with jax.default_device(found):
        return build(found)


def _typed_as(tree: Any, like: Any) -> Any:
    """Simulators return a number in one type from reset and in another from step, which would compile twice."""
    return jax.tree.map(lambda leaf, other: jax.lax.convert_element_type(leaf, other.dtype), tree, like)


def _space(shapes: Tree) -> Space[Any]:
    """Without bounds: Brax has none, and Jumanji's observations leave theirs."""
    if isinstance(shapes, dict):
        return spaces.Dict({key: _space(value) for key, value in shapes.items()})
    low, high = -np.inf, np.inf
    if shapes.dtype == bool:
        low, high = 0, 1
    elif np.issubdtype(shapes.dtype, np.integer):
        low, high = np.iinfo(shapes.dtype).min, np.iinfo(shapes.dtype).max
    return spaces.Box(low, high, shapes.shape, shapes.dtype)
