"""A stochastic policy with a head for each part of a composite action."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rlgym.control.env import MASK
from rlgym.control.spaces import leaf_spaces
from rlgym.trees import Tree, map_leaves
from rltrain.config.control.sections import ControlModelConfig, HeadConfig
from rltrain.control.distributions import Categorical, Distribution, Gaussian, distribution_of
from rltrain.control.networks import (
    Encoder,
    Function,
    Path,
    at,
    dotted,
    frozen,
    hidden_layers,
    orthogonalized,
    parts,
    side_by_side,
)
from rltrain.errors import InputError

ByHead = dict[str, Tensor]


class HeadScores(NamedTuple):
    """Log-probs and entropies as [batch, heads], in the order of `names`, and 0 where `when` switches a head off."""

    logprobs: Tensor
    entropies: Tensor | None


def head_names(action_space: Space[Any]) -> list[str]:
    return [_name(path) for path, _ in parts(action_space)]


def check_head_names(key: str, given: Iterable[str], names: Collection[str]) -> None:
    for name in given:
        if name not in names:
            raise InputError(f"{key}: the action has no head {name!r}. It has: {', '.join(names)}.")


def _name(path: Path) -> str:
    return dotted(path) or "action"


class _Head(NamedTuple):
    name: str
    distribution: Distribution
    after: list[str]
    when: dict[str, list[int]]

    def is_on(self, choices: ByHead, switches: ByHead) -> Tensor:
        """[batch]. A head that is off has made no choice, so it switches nothing on."""
        conditions = [switches[other] for other in self.when if other in switches]
        for other, wanted in self.when.items():
            conditions.append(torch.stack([choices[other][:, 0] == choice for choice in wanted]).any(0))
        return torch.stack(conditions).all(0)


class StochasticPolicy(nn.Module):
    """A policy network. Called on observations, it gives the most likely actions as the environment takes them."""

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], model: ControlModelConfig) -> None:
        super().__init__()
        self._paths = {_name(path): path for path, _ in parts(action_space)}
        leaves = {_name(path): part for path, part in parts(action_space)}
        if not leaves:
            raise InputError("env.id: the action space is empty, so there is nothing to learn.")
        self._distributions = {name: _distribution(name, space) for name, space in leaves.items()}
        names = (_name(path) for path, _ in parts(action_space))
        self._layout = map_leaves(lambda _: next(names), leaf_spaces(action_space))
        """The action's tree, with heads' names for leaves."""
        self._masks = _find_masks(observation_space, self._distributions)
        self.names = _in_order(model.heads, leaves)
        """Each comes after those that it depends on."""

        self.encoder = Encoder(observation_space, model)
        self.trunk = hidden_layers(self.encoder.width, model.hidden, model.activation)
        self._heads = [self._head(name, model.heads.get(name, HeadConfig()), leaves) for name in self.names]
        self._layers = [self.trunk, *(self._layers_of(head, model) for head in self._heads)]
        self.heads = nn.ModuleList(self._layers[1:])
        self.distributions = nn.ModuleList(head.distribution for head in self._heads)

    def _head(self, name: str, config: HeadConfig, leaves: Mapping[str, Any]) -> _Head:
        when = {other: [choice - int(leaves[other].start) for choice in on] for other, on in config.when.items()}
        return _Head(name, self._distributions[name], list(dict.fromkeys([*config.after, *when])), when)

    def _layers_of(self, head: _Head, model: ControlModelConfig) -> nn.Sequential:
        width = [self.encoder.width, *model.hidden][-1] + sum(self._distributions[other].size for other in head.after)
        # Without a layer of its own, an earlier choice could only add a constant to this head's outputs.
        own = model.hidden[-1:] if head.after else []
        last = orthogonalized(nn.Linear([width, *own][-1], head.distribution.size), 0.01)
        return hidden_layers(width, own, model.activation).append(last)

    def forward(self, observation: Tree) -> Tree:
        features, masks = self.encoder(observation), self.masks(observation)
        return self.to_env(self._walk(features, masks, lambda head, outputs: head.distribution.mode(outputs)))

    def log_prob(self, observation: Tree, action: Tree) -> Tensor:
        """[batch], of actions as the environment took them."""
        features, masks = self.encoder(observation), self.masks(observation)
        return self.score(features, masks, self.from_env(action), with_entropy=False).logprobs.sum(1)

    def masks(self, observation: Tree) -> ByHead:
        return {name: at(observation, path).reshape(-1, size).bool() for name, (path, size) in self._masks.items()}

    def sampler(self, batches: int, rows: int) -> Callable[[Tree], ByHead]:
        """Samples for so many batches of observations, while the weights stay as they are. Draws all noise at once."""
        encoder, like = self.encoder, next(self.heads.parameters())
        layers = [frozen(layers) for layers in self._layers]
        noise = {
            name: iter(distribution.noise(like.new_empty(batches, rows, distribution.size)).unbind())
            for name, distribution in self._distributions.items()
        }

        def choose(head: _Head, outputs: Tensor) -> Tensor:
            return head.distribution.mode(outputs.add_(next(noise[head.name])))

        return lambda observation: self._walk(encoder.forward(observation), self.masks(observation), choose, layers)

    def score(self, features: Tensor, masks: ByHead, choices: ByHead, with_entropy: bool = True) -> HeadScores:
        """`features` are those of `encoder`, which a critic may share."""
        logprobs, entropies = [], []

        def replay(head: _Head, outputs: Tensor) -> Tensor:
            logprobs.append(head.distribution.log_prob(outputs, choices[head.name]))
            if with_entropy:
                entropies.append(head.distribution.entropy(outputs))
            return choices[head.name]

        self._walk(features, masks, replay)
        on = self.heads_on(choices) if any(head.when for head in self._heads) else None

        def table(columns: list[Tensor]) -> Tensor:
            return side_by_side(columns) if on is None else side_by_side(columns).where(on, 0)

        return HeadScores(table(logprobs), table(entropies) if with_entropy else None)

    def heads_on(self, choices: ByHead) -> Tensor:
        """[batch, heads]: false where `when` switches a head off."""
        switches, always = self._switches(choices), torch.ones_like(choices[self.names[0]][:, 0], dtype=torch.bool)
        return torch.stack([switches.get(name, always) for name in self.names], 1)

    def stuck(self, masks: ByHead, choices: ByHead) -> ByHead:
        """[batch] for each masked head: whether it had to choose although its mask allowed nothing."""
        switches, stuck = self._switches(choices), {}
        for name, mask in masks.items():
            distribution = self._distributions[name]
            assert isinstance(distribution, Categorical)
            stuck[name] = distribution.allows_nothing(mask) & switches.get(name, True)
        return stuck

    def to_env(self, choices: ByHead) -> Tree:
        return map_leaves(lambda name: self._distributions[name].to_env(choices[name]), self._layout)

    def from_env(self, action: Tree) -> ByHead:
        return {name: self._distributions[name].from_env(at(action, path)) for name, path in self._paths.items()}

    def span(self, low: Tree, high: Tree) -> None:
        """Takes the units of each Box from its least and largest action, instead of from its bounds."""
        for name, path in self._paths.items():
            if isinstance(distribution := self._distributions[name], Gaussian):
                distribution.span(*(at(side, path).flatten().to(distribution.centre) for side in (low, high)))

    def _switches(self, choices: ByHead) -> ByHead:
        switches: ByHead = {}
        for head in self._heads:
            if head.when:
                switches[head.name] = head.is_on(choices, switches)
        return switches

    def _walk(
        self,
        features: Tensor,
        masks: ByHead,
        choose: Callable[[_Head, Tensor], Tensor],
        layers: Sequence[Function] = (),
    ) -> ByHead:
        """Gives each head in turn its outputs, which may depend on what `choose` returned for those before.

        `layers` stand in for the trunk and then for each head's own.
        """
        functions: Sequence[Function] = layers or self._layers
        hidden = functions[0](features)
        choices: ByHead = {}
        switches: ByHead = {}
        for head, own in zip(self._heads, functions[1:], strict=True):
            outputs = own(side_by_side([hidden, *[self._seen(other, choices, switches) for other in head.after]]))
            if head.name in masks:
                outputs = Categorical.masked(outputs, masks[head.name])
            choices[head.name] = choose(head, outputs)
            if head.when:
                switches[head.name] = head.is_on(choices, switches)
        return choices

    def _seen(self, name: str, choices: ByHead, switches: ByHead) -> Tensor:
        """A choice that is in no log-prob must not steer another head."""
        features = self._distributions[name].features(choices[name])
        return features.where(switches[name][:, None], 0) if name in switches else features


def _distribution(name: str, space: Space[Any]) -> Distribution:
    if (distribution := distribution_of(space)) is None:
        raise InputError(
            f"env.id: the action's head {name!r} is a {type(space).__name__}, which no policy here can choose. "
            "Wrap the environment to make it a Box, Discrete, MultiDiscrete or MultiBinary."
        )
    return distribution


def _find_masks(space: Space[Any], distributions: Mapping[str, Distribution]) -> dict[str, tuple[Path, int]]:
    """By head: where its mask is in an observation, and how long."""
    masks = {}
    for path, part in parts(space):
        if path[:1] != (MASK,):
            continue
        name, size = _name(path[1:]), math.prod(part.shape or ())
        if not isinstance(distribution := distributions.get(name), Categorical):
            able = ", ".join(name for name, other in distributions.items() if isinstance(other, Categorical))
            raise InputError(
                f"env.id: the observation's {dotted(path)} fits no Discrete or MultiDiscrete head. A composite "
                f"action's mask is a dict by head. Heads that can have one: {able or 'none'}."
            )
        if size != distribution.size:
            raise InputError(
                f"env.id: the observation's {dotted(path)} has {size} entries, for {distribution.size} choices. "
                "Give it one for each."
            )
        masks[name] = path, size
    return masks


def _in_order(heads: Mapping[str, HeadConfig], leaves: Mapping[str, Space[Any]]) -> list[str]:
    check_head_names("model.heads", heads, leaves)
    order = TopologicalSorter[str]({name: [] for name in leaves})
    for name, head in heads.items():
        check_head_names(f"model.heads.{name}.after", head.after, leaves)
        check_head_names(key := f"model.heads.{name}.when", head.when, leaves)
        for other, wanted in head.when.items():
            if not isinstance(space := leaves[other], spaces.Discrete):
                raise InputError(f"{key}: {other} is a {type(space).__name__}. Only a Discrete head switches others.")
            first, last = space.start, space.start + space.n - 1
            if not wanted or not all(first <= choice <= last for choice in wanted):
                raise InputError(f"{key}.{other} is {wanted}. List some of its choices, from {first} to {last}.")
        order.add(name, *head.after, *head.when)
    try:
        return list(order.static_order())
    except CycleError as error:
        raise InputError(f"model.heads: {' -> '.join(error.args[1])} is a cycle. Let one of them go first.") from None
