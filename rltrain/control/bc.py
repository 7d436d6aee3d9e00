"""Behaviour cloning: makes the recorded actions as likely as it can."""

import logging
import math
from pathlib import Path

import torch
from torch import Tensor

from rltrain.config.control import ControlConfig
from rltrain.control.algorithm import Algorithm
from rltrain.control.demonstrations import Demonstrations
from rltrain.control.optimizer import Optimizer
from rltrain.control.policy import StochasticPolicy
from rltrain.control.stream import Stream
from rltrain.errors import InputError
from rltrain.types import Metrics

log = logging.getLogger(__name__)

_IMPOSSIBLE = -1e20
"""Only a mask makes a log-prob this low."""


class Bc(Algorithm):
    """Behaviour cloning. A step of the run is one pass over the demonstrations."""

    policy: StochasticPolicy

    def __init__(self, config: ControlConfig, stream: Stream | None, device: torch.device, scratch: Path) -> None:
        if stream and stream.env.agents:
            raise InputError(
                f"algorithm.name=bc clones a single agent, but {config.env.id} is a multi-agent environment. "
                "Leave env.id out, or use algorithm.name=ppo."
            )
        spaces = (stream.env.observation_space, stream.env.action_space) if stream else None
        shown = self._shown = Demonstrations(config.data, spaces, device, scratch if config.buffer.on_disk else None)
        log.info(
            f"Read {len(shown):,} steps in {len(shown.returns):,} episodes, of mean return {shown.mean_return:.5g}"
        )
        self.observation_space, self.action_space, self.data = shown.observation_space, shown.action_space, shown.digest
        self.networks = self.policy = StochasticPolicy(self.observation_space, self.action_space, config.model).to(
            device
        )
        self.optimizers = {"policy": Optimizer(self.policy.parameters(), config.optim)}
        self._minibatches = math.ceil(len(shown) / config.algorithm.minibatch_size)
        self._survey()

    @torch.no_grad()
    def _survey(self) -> None:
        """Takes the statistics once, from all the data, and checks it against its masks."""
        self.policy.span(*self._shown.action_range())
        for rows in torch.arange(len(self._shown)).tensor_split(self._minibatches):
            observation, action = self._shown[rows]
            self.policy.encoder.observe(observation)
            if self.policy.masks(observation):
                for row in rows[(self.policy.log_prob(observation, action) < _IMPOSSIBLE).cpu()].tolist():
                    raise InputError(f"data.train: {self._shown.place(row)} has an action that its mask forbids.")

    def step(self) -> Metrics:
        records = [self._descend(rows) for rows in torch.randperm(len(self._shown)).tensor_split(self._minibatches)]
        loss, norm = torch.stack(records).mean(0).tolist()
        return {"loss/policy": loss, "grad_norm": norm, "data/return": self._shown.mean_return}

    def _descend(self, rows: Tensor) -> Tensor:
        loss = -self.policy.log_prob(*self._shown[rows]).mean()
        return torch.stack([loss.detach(), self.optimizers["policy"].step(loss)])
