"""Takes what an environment returns into tensors of our own, and compares it with what the environment declares."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import call
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from rlgym.control.checks import cast, check_choices, check_declared, check_parts, choices_of, holds_whole_numbers
from rlgym.control.env import BatchedEnv, ContractError, Step
from rlgym.control.spaces import leaf_spaces
from rlgym.trees import Tree, map_leaves, named_leaves

_REWARD = spaces.Box(-np.inf, np.inf, ())
_FLAG = spaces.Box(0, 1, (), np.bool_)  # type: ignore[arg-type]


class Receiver:
    """Copies an environment's steps into tensors, since it may write its next step into the same arrays."""

    def __init__(self, env: BatchedEnv, device: torch.device, checks: bool) -> None:
        self._env, self._device, self._checks = env, device, checks
        leaves = leaf_spaces(env.observation_space)
        names = (name for name, _ in named_leaves(leaves, "observation"))
        self._observation = map_leaves(lambda leaf: self._copier(next(names), leaf, (env.num_envs,)), leaves)
        shape = (env.num_envs, len(env.agents)) if env.agents else (env.num_envs,)
        self._reward = self._copier("reward", _REWARD, shape)
        self._flags = [self._copier(f"flag {name}", _FLAG, shape) for name in ("terminated", "truncated", "active")]
        self._choices = {
            name: leaf for name, leaf in named_leaves(leaves, "observation") if checks and choices_of(name, leaf)
        }

    def first(self, step: Step) -> Step:
        """What a reset returned."""
        if self._checks:
            check_parts(self._env.observation_space, step.observation, (self._env.num_envs,))
            check_declared(self._env.observation_space, step.observation)
        step = self.next(step)
        self.check_choices([step])
        return step

    def next(self, step: Step) -> Step:
        observation = final = map_leaves(call, self._observation, step.observation)
        if step.final_observation is not step.observation:
            final = map_leaves(call, self._observation, step.final_observation)
        terminated, truncated, active = map(call, self._flags, (step.terminated, step.truncated, step.active))
        return Step(observation, self._reward(step.reward), terminated, truncated, final, active)

    def _copier(self, name: str, leaf: Space[Any], batch: tuple[int, ...]) -> Callable[[Any], Tensor]:
        dtype = torch.from_numpy(np.zeros(0, leaf.dtype)).dtype
        return partial(self._copy, name, leaf, (*batch, *(leaf.shape or ())), dtype)

    def _copy(self, name: str, leaf: Space[Any], shape: tuple[int, ...], dtype: torch.dtype, array: Any) -> Tensor:
        if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack__"):
            tensor = torch.from_numpy(cast(name, leaf, array) if self._checks else np.array(array))
            tensor = tensor if self._device.type == "cpu" else tensor.to(self._device)
        else:
            given = from_dlpack(array)
            tensor = given.to(self._device, dtype if self._checks else given.dtype, copy=True)
            # JAX has no 64-bit integers unless it is told to. Comparing values would wait for the device.
            is_widened = given.dtype in (tensor.dtype, torch.bool) or (given.dtype, dtype) == (torch.int32, torch.int64)
            if holds_whole_numbers(leaf) and not is_widened:
                cast(name, leaf, given.double().numpy(force=True))
        if tensor.shape != shape and self._checks:
            raise ContractError(f"The {name} has shape {tuple(tensor.shape)}, but should have {shape}.")
        return tensor

    def check_choices(self, steps: Sequence[Step]) -> None:
        """Of the observations that a network reads: those to act on, and the last of an episode that is cut short."""
        if not self._choices:
            return
        seen = [step.observation for step in steps] + [step.final_observation for step in steps]
        read = torch.cat([step.active for step in steps] + [step.truncated for step in steps])
        by_name = [dict(named_leaves(one, "observation")) for one in seen]
        for name, rows in self._rows_by_name(read):
            values = torch.cat([one[name] for one in by_name]).numpy(force=True)
            check_choices(name, self._choices[name], values[rows])

    def _rows_by_name(self, read: Tensor) -> Iterator[tuple[str, Any]]:
        flags, agents = read.numpy(force=True), self._env.agents
        if not agents:
            yield from ((name, flags) for name in self._choices)
            return
        leaves = leaf_spaces(self._env.observation_space)
        for column, agent in enumerate(agents):
            own = (name for name, _ in named_leaves(leaves[agent], f"observation.{agent}"))
            yield from ((name, flags[:, column]) for name in own if name in self._choices)


def not_finite(steps: Sequence[Step]) -> str | None:
    """The name of a reward or an observation that is NaN or infinite, if there is one."""
    seen: list[Tree] = [step.observation for step in steps]
    seen += [step.final_observation for step in steps if step.final_observation is not step.observation]
    finite = {"reward": _all_finite(*(step.reward for step in steps)), "observation": map_leaves(_all_finite, *seen)}
    return next((name for name, is_finite in named_leaves(finite) if not is_finite), None)


def _all_finite(*tensors: Tensor) -> bool:
    return not tensors[0].is_floating_point() or bool(torch.cat(tensors).isfinite().all())
