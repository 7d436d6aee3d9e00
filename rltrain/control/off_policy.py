"""What DQN and SAC share: act, store each transition, and update from the replay buffer in between."""

import math
from abc import abstractmethod
from copy import deepcopy
from pathlib import Path

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlgym.control.env import MASK
from rlgym.trees import Tree, map_leaves, named_leaves
from rltrain.config.control import ControlConfig
from rltrain.control.algorithm import Algorithm
from rltrain.control.networks import Encoder
from rltrain.control.normalization import Range
from rltrain.control.replay import PrioritizedReplayBuffer, ReplayBuffer
from rltrain.control.stream import Stream
from rltrain.errors import InputError
from rltrain.types import Metrics

_LEAST_PRIORITY = 1e-6
"""A transition that is predicted exactly can still be drawn."""


class OffPolicy(Algorithm):
    """The base of the algorithms that learn from a replay buffer."""

    replay: ReplayBuffer
    encoder: Encoder
    """Its `prepare` serves the target network too, so that both see the same statistics."""
    reported: tuple[str, ...]
    """The keys of `update`'s metrics."""

    def __init__(self, config: ControlConfig, stream: Stream, device: torch.device, scratch: Path) -> None:
        env, buffer = stream.env, config.buffer
        if env.agents:
            raise InputError(
                f"algorithm.name={config.algorithm.name} trains a single agent, but {config.env.id} is a "
                "multi-agent environment. Use algorithm.name=ppo."
            )
        self.stream, self.config, self._steps = stream, config.algorithm, config.rollout.steps_per_env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.rows_per_step = self._steps * env.num_envs
        parts = env.observation_space.spaces if isinstance(env.observation_space, spaces.Dict) else {}
        self.mask_space = parts.get(MASK)
        self.collected = 0
        """Transitions so far, over the whole run."""
        self._filled_at = 0
        """`collected` when updates may begin. A fork that starts with an empty buffer fills it first."""
        folder = scratch if buffer.on_disk else None
        if buffer.prioritized:
            self.replay = PrioritizedReplayBuffer(
                buffer.capacity, buffer.alpha, buffer.beta, num_envs=env.num_envs, device=device, folder=folder
            )
        else:
            self.replay = ReplayBuffer(buffer.capacity, num_envs=env.num_envs, device=device, folder=folder)

    @abstractmethod
    def explore(self, observation: Tree, at_random: bool) -> tuple[Tensor, Tensor]:
        """The actions as the buffer keeps them, and as the environment takes them."""

    @abstractmethod
    def update(self, batch: Tree, weights: Tensor | float) -> tuple[dict[str, Tensor], Tensor]:
        """One optimizer step on n-step transitions. Returns its metrics, and each transition's absolute error."""

    def step(self) -> Metrics:
        self.collected = self.stream.env_steps
        if not len(self.replay):
            self._filled_at = self.collected + self.config.warmup_env_steps
        records: list[dict[str, Tensor]] = []
        for _ in range(self._steps):
            before = self._updates_due()
            if not self._collect():
                break  # The loop stops the run, and names what the environment returned.
            if self.collected >= self._filled_at:
                records += [self._learn() for _ in range(self._updates_due() - before)]
            if records and not math.isfinite(records[-1]["grad_norm"].item()):
                break  # The loop stops the run. Acting on would hand NaN to the environment, and blame it.
        metrics: Metrics = {"updates": len(records), "buffer/size": len(self.replay)}
        for key in self.reported:
            metrics[key] = torch.stack([record[key] for record in records]).mean().item() if records else None
        return metrics

    def _updates_due(self) -> int:
        """Since the run began, so that no remainder is lost between steps or on resuming."""
        return int(max(self.collected - self.config.warmup_env_steps, 0) * self.config.updates_per_env_step)

    @torch.no_grad()
    def _collect(self) -> bool:
        """False for a NaN or an infinity, to which the next action would answer with NaN."""
        observation, active = self.stream.current.observation, self.stream.current.active
        kept, action = self.explore(observation, self.collected < self.config.warmup_env_steps)
        step = self.stream.step(action)
        transitions = {
            "observation": observation,
            "action": kept,
            "reward": step.reward,
            "terminated": step.terminated,
            "truncated": step.truncated,
            "next_observation": step.final_observation,
        }
        if not _has_finite_sum((observation, step.reward, step.final_observation)) and self.stream.fault():
            return False
        self.replay.extend(transitions, valid=active)
        count = int(active.sum())
        self.encoder.observe(observation if count == len(active) else map_leaves(lambda x: x[active], observation))
        self.collected += count
        return True

    def _learn(self) -> dict[str, Tensor]:
        config = self.config
        drawn = self.replay.sample(config.minibatch_size, n_step=config.n_step, gamma=config.gamma)
        if not isinstance(self.replay, PrioritizedReplayBuffer):
            return self.update(drawn, 1.0)[0]
        metrics, errors = self.update(drawn.batch, drawn.weights)
        self.replay.update_priorities(drawn.indices, errors.nan_to_num(posinf=0.0) + _LEAST_PRIORITY)
        return metrics


def _has_finite_sum(tree: Tree) -> bool:
    return math.isfinite(sum(leaf.sum() for _, leaf in named_leaves(tree) if leaf.is_floating_point()))


class TargetNetwork(nn.Module):
    """A copy of a network that trails it. The two scale images alike."""

    def __init__(self, network: nn.Module, tau: float) -> None:
        super().__init__()
        shared = {id(module): module for module in network.modules() if isinstance(module, Range)}
        self.network, self._tau = deepcopy(network, shared).requires_grad_(False), tau
        self._own: list[Tensor] = list(self.network.parameters())
        self._trained: list[Tensor] = list(network.parameters())

    def forward(self, *inputs: Tree) -> Tensor:
        outputs: Tensor = self.network(*inputs)
        return outputs

    @torch.no_grad()
    def follow(self) -> None:
        torch._foreach_lerp_(self._own, self._trained, self._tau)
