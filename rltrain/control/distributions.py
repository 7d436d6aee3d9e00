"""The distribution of one part of an action. `torch.distributions` costs more per call than a small network does.

A choice is [batch, numbers], in the distribution's own units. `to_env` and `from_env` convert it.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn import functional

_FORBIDDEN = -1e30
"""A masked logit. It is finite, so that no entropy or gradient is NaN, even under a mask that allows nothing."""

_PADDING = 2 * _FORBIDDEN


def is_bounded(space: spaces.Box) -> Any:
    """For each entry. Many environments write float32's largest number for infinity."""
    half_width = space.high.astype(np.float64) / 2 - space.low.astype(np.float64) / 2
    return space.bounded_below & space.bounded_above & (half_width < np.finfo(np.float32).max / 2)


class Distribution(nn.Module, ABC):
    """The distribution of one head's choices, given a network's outputs."""

    size: int
    """How many outputs of a network it takes, and how many numbers `features` gives."""

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        self.shape, self.dtype = space.shape or (), torch.from_numpy(np.zeros(0, space.dtype)).dtype
        self.numbers = math.prod(self.shape)

    @abstractmethod
    def mode(self, outputs: Tensor) -> Tensor:
        """The most likely choice."""

    @abstractmethod
    def noise(self, into: Tensor) -> Tensor:
        """May overwrite `into`, which is [..., size]. The mode of outputs plus this noise is a sample."""

    @abstractmethod
    def log_prob(self, outputs: Tensor, choice: Tensor) -> Tensor:
        """[batch, 1]: summed over the numbers, as is `entropy`."""

    @abstractmethod
    def entropy(self, outputs: Tensor) -> Tensor: ...

    def features(self, choice: Tensor) -> Tensor:
        """What a later head sees of it."""
        return choice

    def to_env(self, choice: Tensor) -> Tensor:
        action = choice.reshape(-1, *self.shape)
        return action if action.dtype == self.dtype else action.to(self.dtype)

    def from_env(self, action: Tensor) -> Tensor:
        return action.reshape(-1, self.numbers).float()


class Categorical(Distribution):
    """For a Discrete or a MultiDiscrete, whose parts are padded to one length so that they take one call."""

    def __init__(self, space: "spaces.Discrete[Any] | spaces.MultiDiscrete") -> None:
        super().__init__(space)
        sizes = torch.tensor(np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist())
        self.size, self.longest = int(sizes.sum()), int(sizes.max())
        self.is_ragged, self.is_shifted = self.size != self.numbers * self.longest, bool(np.any(space.start))
        real = torch.arange(self.longest) < sizes[:, None]
        self.start = nn.Buffer(torch.tensor(np.ravel(space.start).tolist()), persistent=False)
        self.padding = nn.Buffer(~real, persistent=False)
        self.sources = nn.Buffer(real.flatten().cumsum(0) - 1, persistent=False)
        self.places = nn.Buffer(real.flatten().nonzero().flatten(), persistent=False)

    def _by_part(self, values: Tensor, filler: float) -> Tensor:
        if not self.is_ragged:
            return values.view(-1, self.numbers, self.longest)
        return values.index_select(1, self.sources).view(-1, *self.padding.shape).masked_fill(self.padding, filler)

    @staticmethod
    def masked(outputs: Tensor, mask: Tensor) -> Tensor:
        return outputs.where(mask, _FORBIDDEN)

    def allows_nothing(self, mask: Tensor) -> Tensor:
        """[batch]: whether some part has no choice left."""
        return ~self._by_part(mask, False).any(2).all(1)

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1, True) if self.numbers == 1 else self._by_part(outputs, _PADDING).argmax(2)

    def noise(self, into: Tensor) -> Tensor:
        return into.exponential_().log_().neg_()  # Gumbel's.

    def log_prob(self, outputs: Tensor, choice: Tensor) -> Tensor:
        if self.numbers == 1:
            return outputs.log_softmax(1).gather(1, choice)
        return self._by_part(outputs, _PADDING).log_softmax(2).gather(2, choice[..., None]).sum(1)

    def entropy(self, outputs: Tensor) -> Tensor:
        logprobs = self._by_part(outputs, _PADDING).log_softmax(2).flatten(1)
        return -(logprobs.exp() * logprobs).sum(1, True)

    def features(self, choice: Tensor) -> Tensor:
        chosen = choice[..., None] == torch.arange(self.longest, device=choice.device)
        return chosen.flatten(1).index_select(1, self.places).float()

    def to_env(self, choice: Tensor) -> Tensor:
        return super().to_env(choice + self.start if self.is_shifted else choice)

    def from_env(self, action: Tensor) -> Tensor:
        return action.reshape(-1, self.numbers).long() - self.start


class Bernoulli(Distribution):
    """For a MultiBinary: an independent flag for each entry."""

    def __init__(self, space: Space[Any]) -> None:
        super().__init__(space)
        self.size = self.numbers

    def mode(self, outputs: Tensor) -> Tensor:
        return (outputs > 0).float()

    def noise(self, into: Tensor) -> Tensor:
        return into.uniform_().logit_()

    def log_prob(self, outputs: Tensor, choice: Tensor) -> Tensor:
        return (choice * outputs - functional.softplus(outputs)).sum(1, True)

    def entropy(self, outputs: Tensor) -> Tensor:
        return -self.log_prob(outputs, outputs.sigmoid())


class Gaussian(Distribution):
    """For a Box, with its bounds as -1 and 1. Only the environment's action is clipped, so log-probs stay exact."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        self.size = self.numbers
        low, high = (torch.tensor(bound.astype(np.float64)).flatten() for bound in (space.low, space.high))
        self.low, self.high = nn.Buffer(low, persistent=False), nn.Buffer(high, persistent=False)
        self.centre = nn.Buffer(torch.zeros_like(low).clamp(low, high))
        self.radius = nn.Buffer(torch.ones_like(low))
        self.log_std = nn.Parameter(torch.zeros(self.size))
        self.span(low, high, torch.tensor(is_bounded(space)).flatten())

    def span(self, low: Tensor, high: Tensor, where: Tensor | bool = True) -> None:
        """Makes these two -1 and 1, in the entries in which they differ."""
        scaled = (low < high) & where
        self.centre.copy_(((low + high) / 2).where(scaled, self.centre))
        self.radius.copy_(((high - low) / 2).where(scaled, self.radius))

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs

    def noise(self, into: Tensor) -> Tensor:
        return into.normal_().mul_(self.log_std.detach().exp())

    def log_prob(self, outputs: Tensor, choice: Tensor) -> Tensor:
        distance = ((choice - outputs) / self.log_std.exp()).square().sum(1, True)
        return -0.5 * distance - (self.log_std.sum() + self.size * math.log(2 * math.pi) / 2)

    def entropy(self, outputs: Tensor) -> Tensor:
        return (self.log_std.sum() + self.size * math.log(2 * math.pi * math.e) / 2).expand(len(outputs), 1)

    def features(self, choice: Tensor) -> Tensor:
        return self.from_env(self.to_env(choice))

    def to_env(self, choice: Tensor) -> Tensor:
        action = self.centre.addcmul(choice, self.radius).clamp(self.low, self.high)
        return super().to_env(action if self.dtype.is_floating_point else action.round())

    def from_env(self, action: Tensor) -> Tensor:
        return ((action.reshape(-1, self.numbers).double() - self.centre) / self.radius).float()


def distribution_of(space: Space[Any]) -> Distribution | None:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return Categorical(space)
    if isinstance(space, spaces.MultiBinary):
        return Bernoulli(space)
    return Gaussian(space) if isinstance(space, spaces.Box) else None
