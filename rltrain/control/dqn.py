"""Deep Q-learning (Mnih et al., 2015), with the double estimate of arXiv:1509.06461."""

import math
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rlgym.control.env import MASK
from rlgym.trees import Tree
from rltrain.config.control import ControlConfig
from rltrain.config.control.sections import ControlModelConfig
from rltrain.control.distributions import Categorical
from rltrain.control.networks import Encoder, mlp
from rltrain.control.off_policy import OffPolicy, TargetNetwork
from rltrain.control.optimizer import Optimizer
from rltrain.control.stream import Stream
from rltrain.errors import InputError, RunStoppedError
from rltrain.types import Metrics


class QNetwork(nn.Module):
    """The network from prepared observations to the value of each action."""

    def __init__(self, space: Space[Any], actions: int, model: ControlModelConfig) -> None:
        super().__init__()
        self.encoder = Encoder(space, model)
        self.layers = mlp(self.encoder.width, actions, model)

    def forward(self, prepared: tuple[Tensor, ...]) -> Tensor:
        values: Tensor = self.layers(self.encoder.embed(prepared))
        return values


class GreedyPolicy(nn.Module):
    """The policy that takes the allowed action with the highest value."""

    def __init__(self, space: Space[Any], choices: Categorical, is_masked: bool, model: ControlModelConfig) -> None:
        super().__init__()
        self.choices, self.is_masked = choices, is_masked
        self.values = QNetwork(space, choices.size, model)

    def forward(self, observation: Tree) -> Tensor:
        return self.choices.to_env(self.best(self.values(self.values.encoder.prepare(observation)), observation))

    def best(self, scores: Tensor, observation: Tree) -> Tensor:
        """[batch, 1]: of the actions that are allowed."""
        if self.is_masked:
            scores = scores.where(observation[MASK].reshape(-1, self.choices.size).bool(), -math.inf)
        return scores.argmax(1, keepdim=True)


class Dqn(OffPolicy):
    """Double DQN, with epsilon-greedy exploration."""

    policy: GreedyPolicy
    reported = ("loss/value", "grad_norm", "critic/value")

    def __init__(self, config: ControlConfig, stream: Stream, device: torch.device, scratch: Path) -> None:
        super().__init__(config, stream, device, scratch)
        choices = Categorical(_checked(self.action_space, self.mask_space))
        self.policy = GreedyPolicy(self.observation_space, choices, self.mask_space is not None, config.model)
        self.encoder, self.target = self.policy.values.encoder, TargetNetwork(self.policy.values, self.config.tau)
        self.networks = nn.ModuleDict({"policy": self.policy, "target": self.target}).to(device)
        self.optimizers = {"critic": Optimizer(self.policy.parameters(), config.optim)}

    @property
    def epsilon(self) -> float:
        plan = self.config.epsilon
        return plan.start + (plan.end - plan.start) * min(self.collected / plan.env_steps, 1)

    def step(self) -> Metrics:
        return super().step() | {"epsilon": self.epsilon}

    def explore(self, observation: Tree, at_random: bool) -> tuple[Tensor, Tensor]:
        policy, active = self.policy, self.stream.current.active
        if policy.is_masked and (active & ~observation[MASK].reshape(len(active), -1).bool().any(1)).any():
            raise RunStoppedError(f"The environment's {MASK} allows no action. Allow one, or end the episode.")
        scores = torch.rand(len(active), policy.choices.size, device=active.device)
        if not at_random:
            is_greedy = torch.rand(len(active), 1, device=active.device) >= self.epsilon
            scores = policy.values(self.encoder.prepare(observation)).where(is_greedy, scores)
        choice = policy.best(scores, observation)
        return choice, policy.choices.to_env(choice)

    @torch.no_grad()
    def targets(self, batch: Tree) -> Tensor:
        """reward + discount * Q_target(next, a), where a is the allowed action that the trained network values most."""
        following = self.encoder.prepare(batch["next_observation"])
        choice = self.policy.best(self.policy.values(following), batch["next_observation"])
        return torch.addcmul(batch["reward"], batch["discount"], self.target(following).gather(1, choice)[:, 0])

    def update(self, batch: Tree, weights: Tensor | float) -> tuple[dict[str, Tensor], Tensor]:
        values = self.policy.values(self.encoder.prepare(batch["observation"])).gather(1, batch["action"])[:, 0]
        errors = values - self.targets(batch)
        loss = (weights * errors.square()).mean()
        norm = self.optimizers["critic"].step(loss)
        self.target.follow()
        metrics = {"loss/value": loss.detach(), "grad_norm": norm, "critic/value": values.detach().mean()}
        return metrics, errors.detach().abs()


def _checked(space: Space[Any], mask: Space[Any] | None) -> "spaces.Discrete[Any]":
    if not isinstance(space, spaces.Discrete):
        raise InputError(
            f"algorithm.name=dqn needs a Discrete action, but this environment's is a {type(space).__name__}. "
            f"Use algorithm.name={'sac or ppo' if isinstance(space, spaces.Box) else 'ppo'}."
        )
    if mask is not None and math.prod(mask.shape or [0]) != space.n:
        raise InputError(f"env.id: the observation's {MASK} needs one entry for each of the {space.n} choices.")
    return space
