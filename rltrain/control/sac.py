"""Soft actor-critic with twin critics and a tuned temperature (arXiv:1812.05905)."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn.functional import softplus

from rlgym.control.env import MASK
from rlgym.trees import Tree
from rltrain.config.control import ControlConfig
from rltrain.config.control.sections import ControlModelConfig
from rltrain.control.distributions import is_bounded
from rltrain.control.networks import Encoder, mlp
from rltrain.control.off_policy import OffPolicy, TargetNetwork
from rltrain.control.optimizer import Optimizer
from rltrain.control.stream import Stream
from rltrain.errors import InputError

_LOG_STD_RANGE = -20.0, 2.0


class Actor(nn.Module):
    """A Gaussian, squashed by tanh. Its choices are in units where the bounds are -1 and 1."""

    def __init__(self, encoder: Encoder, space: spaces.Box, model: ControlModelConfig) -> None:
        super().__init__()
        self.encoder, self.shape, self.size = encoder, space.shape, math.prod(space.shape)
        self.layers = mlp(encoder.width, 2 * self.size, model)
        self.low, self.high = (nn.Buffer(torch.tensor(bound).flatten()) for bound in (space.low, space.high))

    def forward(self, observation: Tree) -> Tensor:
        return self.to_env(self.layers(self.encoder(observation))[:, : self.size].tanh())

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Choices, through which gradients flow, and their log-probs."""
        mean, log_std = self.layers(features).chunk(2, 1)
        log_std, noise = log_std.clamp(*_LOG_STD_RANGE), torch.randn_like(mean)
        raw = mean.addcmul(noise, log_std.exp())
        # log(1 - tanh(raw)^2), in a form that stays finite where tanh rounds to 1.
        log_slope = 2 * (math.log(2) - raw - softplus(-2 * raw))
        return raw.tanh(), (-0.5 * noise.square() - math.log(2 * math.pi) / 2 - log_std - log_slope).sum(1)

    def to_env(self, choice: Tensor) -> Tensor:
        action = torch.lerp(self.low, self.high, ((choice + 1) / 2).to(self.low.dtype))
        return action.reshape(-1, *self.shape)


class Critics(nn.Module):
    """Twin Q-networks. They own the encoder: the actor's loss does not train its convolutions (arXiv:1910.01741)."""

    def __init__(self, space: Space[Any], actions: int, model: ControlModelConfig) -> None:
        super().__init__()
        self.encoder = Encoder(space, model)
        self.twins = nn.ModuleList(mlp(self.encoder.width + actions, 1, model) for _ in range(2))

    def forward(self, prepared: tuple[Tensor, ...], choice: Tensor) -> Tensor:
        return self.judge(self.encoder.embed(prepared), choice)

    def judge(self, features: Tensor, choice: Tensor) -> Tensor:
        """[batch, 2]"""
        inputs = torch.cat([features, choice], 1)
        return torch.cat([twin(inputs) for twin in self.twins], 1)


class Sac(OffPolicy):
    """Soft actor-critic, for an action that is one bounded Box."""

    policy: Actor
    reported = ("loss/policy", "loss/value", "grad_norm", "critic/value", "entropy", "temperature")

    def __init__(self, config: ControlConfig, stream: Stream, device: torch.device, scratch: Path) -> None:
        super().__init__(config, stream, device, scratch)
        space, wanted = _checked(self.action_space, self.mask_space), self.config.target_entropy
        size = math.prod(space.shape)
        self.target_entropy = -size if wanted == "auto" else wanted
        if self.target_entropy >= (most := size * math.log(2)):
            raise InputError(
                f"algorithm.target_entropy={wanted} cannot be reached: uniform actions have {most:.3g}. Lower it."
            )
        self.critics = Critics(self.observation_space, size, config.model)
        self.encoder, self.target = self.critics.encoder, TargetNetwork(self.critics, self.config.tau)
        self.policy = Actor(self.encoder, space, config.model)
        self.networks = nn.ModuleDict({"actor": self.policy.layers, "critics": self.critics, "target": self.target})
        self.networks.log_temperature = self.log_temperature = nn.Parameter(torch.zeros((), device=device))
        self.networks.to(device)
        self.policy.to(device)
        self.optimizers = {
            "actor": Optimizer(self.policy.layers.parameters(), config.optim),
            "critics": Optimizer(self.critics.parameters(), config.optim),
            "temperature": Optimizer([self.log_temperature], config.optim),
        }

    def explore(self, observation: Tree, at_random: bool) -> tuple[Tensor, Tensor]:
        if at_random:
            choice = 2 * torch.rand(self.stream.env.num_envs, self.policy.size, device=self.stream.device) - 1
        else:
            choice, _ = self.policy.sample(self.encoder(observation))
        return choice, self.policy.to_env(choice)

    @torch.no_grad()
    def targets(self, batch: Tree) -> Tensor:
        """reward + discount * (the lower Q_target(next, a) - temperature * log-prob of a), for a fresh sample a."""
        following = self.encoder.prepare(batch["next_observation"])
        choice, logprob = self.policy.sample(self.encoder.embed(following))
        soft_value = self.target(following, choice).amin(1) - self.log_temperature.exp() * logprob
        return torch.addcmul(batch["reward"], batch["discount"], soft_value)

    def update(self, batch: Tree, weights: Tensor | float) -> tuple[dict[str, Tensor], Tensor]:
        features, temperature = self.encoder(batch["observation"]), self.log_temperature.detach().exp()
        values = self.critics.judge(features, batch["action"])
        errors = values - self.targets(batch)[:, None]
        value_loss = (weights * errors.square().mean(1)).mean()
        critic_norm = self.optimizers["critics"].step(value_loss)
        self.target.follow()

        choice, logprob = self.policy.sample(features.detach())
        policy_loss = (temperature * logprob - self.critics.judge(features.detach(), choice).amin(1)).mean()
        actor_norm = self.optimizers["actor"].step(policy_loss)
        entropy = -logprob.detach().mean()
        self.optimizers["temperature"].step(self.log_temperature * (entropy - self.target_entropy))

        metrics = {
            "loss/policy": policy_loss.detach(),
            "loss/value": value_loss.detach(),
            "grad_norm": critic_norm.hypot(actor_norm),
            "critic/value": values.detach().mean(),
            "entropy": entropy,
            "temperature": temperature,
        }
        return metrics, errors.detach().abs().mean(1)


def _checked(space: Space[Any], mask: Space[Any] | None) -> spaces.Box:
    if not isinstance(space, spaces.Box) or not np.issubdtype(space.dtype, np.floating):
        raise InputError(
            f"algorithm.name=sac needs an action that is one Box of floats, but this environment's is {space!s:.80}. "
            f"Use algorithm.name={'dqn or ppo' if isinstance(space, spaces.Discrete) else 'ppo'}."
        )
    if not is_bounded(space).all():
        raise InputError(
            "algorithm.name=sac keeps actions within their bounds, but this environment's are unbounded. "
            "Give its Box bounds, or use algorithm.name=ppo."
        )
    if mask is not None:
        raise InputError(f"env.id: the observation has an {MASK}, which a Box action cannot follow. Drop or rename it.")
    return space
