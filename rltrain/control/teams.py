"""Sorts an environment's agents into teams, each of which one policy acts for."""

from collections.abc import Callable
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rlgym.control.env import MASK, BatchedEnv
from rlgym.trees import Tree, map_leaves, named_leaves
from rltrain.config.control.sections import ControlModelConfig
from rltrain.control.policy import ByHead, StochasticPolicy, check_head_names, head_names
from rltrain.errors import RunStoppedError


class Team(nn.Module):
    """Agents that share a policy, with a row for each member in each copy. A single agent is a team without names."""

    def __init__(self, env: BatchedEnv, members: list[str], model: ControlModelConfig) -> None:
        super().__init__()
        self.members, self.size = members, len(members) or 1
        self.columns = [env.agents.index(member) for member in members]
        observation, action = _spaces_of(env, members[0] if members else None)
        self._has_mask = isinstance(observation, spaces.Dict) and MASK in observation.spaces
        if members:
            seen = {"own": observation} | ({"member": spaces.Discrete(self.size)} if self.size > 1 else {})
            observation = spaces.Dict(seen | ({MASK: observation[MASK]} if self._has_mask else {}))
        self.central_space = spaces.Dict({**observation, "all": env.observation_space}) if members else observation
        """Of `view(..., central=True)`."""
        heads = {name: head for name, head in model.heads.items() if name in head_names(action)}
        self.policy = StochasticPolicy(observation, action, model.model_copy(update={"heads": heads}))

    def view(self, observation: Tree, central: bool = False) -> Tree:
        """What its policy sees of a batch of the environment's observations and, if `central`, what all agents see."""
        if not self.members:
            return observation
        own = map_leaves(lambda *leaves: torch.stack(leaves, 1).flatten(0, 1), *[observation[m] for m in self.members])
        seen = {"own": own} | ({MASK: own[MASK]} if self._has_mask else {})
        if self.size > 1:
            _, leaf = next(named_leaves(own))
            seen["member"] = torch.arange(leaf.shape[0], device=leaf.device) % self.size
        if central:
            seen["all"] = map_leaves(lambda leaf: leaf.repeat_interleave(self.size, 0), observation)
        return seen

    def own(self, values: Tensor) -> Tensor:
        """Its rows of rewards or flags: from [steps, copies, agents] to [steps, rows]."""
        return values[..., self.columns].flatten(1) if self.members else values

    def check_masks(self, seen: Tree, choices: ByHead, active: Tensor) -> None:
        """`active` is [steps, rows], and the others have those two axes as one."""
        for head, stuck in self.policy.stuck(self.policy.masks(seen), choices).items():
            if found := (stuck.view_as(active) & active).nonzero().tolist():
                copy, member = divmod(found[0][1], self.size)
                whose = f" of agent {self.members[member]}" if self.members else ""
                raise RunStoppedError(
                    f"In copy {copy} of the environment, {MASK} allowed no choice for the head {head!r}{whose}. "
                    "Always allow one, such as doing nothing, or switch the head off with model.heads.*.when."
                )


class Teams(nn.Module):
    """The policy of all teams. Called on the environment's observations, it gives every agent's likeliest action."""

    def __init__(self, env: BatchedEnv, model: ControlModelConfig) -> None:
        super().__init__()
        self.agents = env.agents
        model.check_agents(len(env.agents))
        groups: list[list[str]] = []
        for agent in env.agents:
            alike = [group for group in groups if _spaces_of(env, group[0]) == _spaces_of(env, agent)]
            if alike and model.policies == "shared":
                alike[0].append(agent)
            else:
                groups.append([agent])
        actions = [_spaces_of(env, agent)[1] for agent in env.agents or [None]]
        self.head_names = list(dict.fromkeys(name for action in actions for name in head_names(action)))
        check_head_names("model.heads", model.heads, self.head_names)
        self.all = [Team(env, members, model) for members in groups or [[]]]
        self.teams = nn.ModuleList(self.all)

    def forward(self, observation: Tree) -> Tree:
        return self._by_agent([team.policy(team.view(observation)) for team in self.all])

    def sampler(self, steps: int, copies: int) -> Callable[[Tree], tuple[Tree, list[ByHead]]]:
        """For one rollout. From the environment's observation to its action, and each team's choices."""
        parts = [(team.view, team.policy.sampler(steps, copies * team.size), team.policy.to_env) for team in self.all]

        def act(observation: Tree) -> tuple[Tree, list[ByHead]]:
            choices, actions = [], []
            for view, sample, to_env in parts:
                choices.append(sample(view(observation)))
                actions.append(to_env(choices[-1]))
            return self._by_agent(actions), choices

        return act

    def _by_agent(self, actions: list[Tree]) -> Tree:
        if not self.agents:
            return actions[0]
        found = {
            member: _every(team.size, i, action)
            for team, action in zip(self.all, actions, strict=True)
            for i, member in enumerate(team.members)
        }
        return {agent: found[agent] for agent in self.agents}


def _every(count: int, first: int, tree: Tree) -> Tree:
    return map_leaves(lambda leaf: leaf.unflatten(0, (-1, count))[:, first].contiguous(), tree)


def _spaces_of(env: BatchedEnv, agent: str | None) -> tuple[Any, Space[Any]]:
    if agent is None:
        return env.observation_space, env.action_space
    assert isinstance(env.observation_space, spaces.Dict) and isinstance(env.action_space, spaces.Dict)
    return env.observation_space[agent], env.action_space[agent]
