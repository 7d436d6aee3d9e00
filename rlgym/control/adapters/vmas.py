"""VMAS's teams of robots, as `vmas:balance`. It is written in torch, so its tensors are used as they are."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import vmas
from gymnasium import Space, spaces
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack
from vmas.simulator.environment import Environment

from rlgym.control.adapters import check_known
from rlgym.control.env import BatchedEnv, Step
from rlgym.control.usage import Usage
from rlgym.trees import Tree, map_leaves

MAX_STEPS = 200
"""VMAS sets no limit, and most scenarios never end by themselves."""
FIXED = {"dict_spaces": True, "terminated_truncated": True, "grad_enabled": False, "wrapper": None}


class Vmas(BatchedEnv):
    """One of VMAS's scenarios, batched on a torch device."""

    def __init__(self, name: str, num_envs: int, device: str, args: dict[str, Any]) -> None:
        self.num_envs, self.device = num_envs, str(torch.empty(0, device=device).device)
        self._gpus = [] if self.device == "cpu" else [self.device]
        self._random = list(Environment.vmas_random_state), [torch.cuda.get_rng_state(gpu) for gpu in self._gpus]
        seed = int(np.random.default_rng().integers(2**31))
        with self._own_random_numbers():
            self._env = vmas.make_env(name, num_envs, self.device, seed=seed, **FIXED, **args)
        self.agents = tuple(agent.name for agent in self._env.agents)
        self.observation_space = spaces.Dict([(a, _space(self._env.observation_space[a])) for a in self.agents])
        self.action_space = spaces.Dict([(a, _space(self._env.action_space[a])) for a in self.agents])
        self.frames_per_second = 1 / self._env.world.dt
        self._active = torch.ones(num_envs, len(self.agents), dtype=torch.bool, device=self.device)

    @contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        """VMAS 1.5 has one stream for all its environments, and on a GPU it draws from the caller's, and seeds it."""
        shared = Environment.vmas_random_state
        outer = list(shared), [torch.cuda.get_rng_state(gpu) for gpu in self._gpus]

        def switch_to(host: list[Any], gpus: list[torch.Tensor]) -> None:
            shared[:] = host
            for gpu, state in zip(self._gpus, gpus, strict=True):
                torch.cuda.set_rng_state(state, gpu)

        switch_to(*self._random)
        try:
            yield
        finally:
            self._random = list(shared), [torch.cuda.get_rng_state(gpu) for gpu in self._gpus]
            switch_to(*outer)

    def reset(self, seed: int | None = None) -> Step:
        with self._own_random_numbers():
            observation = _floats(self._env.reset(seed))
        never = ~self._active
        return Step(observation, never.float(), never, never, observation, self._active)

    def step(self, action: Tree) -> Step:
        actions = [_tensor(action[agent]).reshape(self.num_envs, -1) for agent in self.agents]
        with self._own_random_numbers():
            final, rewards, terminated, truncated, _ = self._env.step(actions)
            observation = final = _floats(final)
            ended = terminated | truncated
            if copies := ended.nonzero().ravel().tolist():
                observation = map_leaves(lambda new, old: _where(ended, new, old), self._restart(copies), final)
        reward = torch.stack([rewards[agent].reshape(self.num_envs) for agent in self.agents], 1).float()
        terminated, truncated = (flag[:, None] & self._active for flag in (terminated, truncated & ~terminated))
        return Step(observation, reward, terminated, truncated, final, self._active)

    def _restart(self, copies: list[int]) -> Tree:
        """VMAS resets all copies or one."""
        if len(copies) == self.num_envs:
            return _floats(self._env.reset())
        for copy in copies:
            self._env.reset_at(copy, return_observations=False)
        return _floats(self._env.get_from_scenario(True, get_rewards=False, get_infos=False, get_dones=False)[0])

    def render(self) -> NDArray[np.uint8] | None:
        return np.array(self._env.render("rgb_array"))

    def close(self) -> None:
        if self._env.viewer is not None:
            self._env.viewer.close()
            self._env.viewer = None


def _tensor(array: Any) -> torch.Tensor:
    return torch.tensor(array) if isinstance(array, np.ndarray) else from_dlpack(array)


def _floats(observation: Tree) -> Tree:
    return map_leaves(torch.Tensor.float, observation)


def _where(rows: torch.Tensor, new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    return torch.where(rows.reshape(-1, *[1] * (old.ndim - 1)), new, old)


def _space(old: Any) -> Space[Any]:
    """From Gym's."""
    if hasattr(old, "spaces"):
        return spaces.Dict({key: _space(part) for key, part in old.spaces.items()})
    if hasattr(old, "nvec"):
        return spaces.MultiDiscrete(old.nvec)
    return spaces.Discrete(old.n) if hasattr(old, "n") else spaces.Box(old.low, old.high, dtype=np.float32)


def make(name: str, num_envs: int, device: str, render: bool, args: dict[str, Any], usage: Usage) -> BatchedEnv:
    check_known("VMAS", [name], vmas.scenarios + vmas.mpe_scenarios + vmas.debug_scenarios, "scenario")
    if fixed := sorted(args.keys() & {*FIXED, "seed", "device", "num_envs", "wrapper_kwargs"}):
        raise ValueError(f"Remove the argument {fixed[0]}: the adapter sets it.")
    with warnings.catch_warnings():
        # VMAS 1.5 only warns of an argument that the scenario does not know.
        warnings.filterwarnings("error", "Scenario kwargs")
        try:
            return Vmas(name, num_envs, device, {"max_steps": MAX_STEPS, **args})
        except UserWarning as warning:
            raise ValueError(str(warning).partition(" This will")[0]) from None
