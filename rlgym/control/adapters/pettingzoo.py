"""PettingZoo's environments, where agents act all at once or in turn, and those of MPE2."""

import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import pettingzoo
from gymnasium import spaces
from numpy.typing import NDArray

from rlgym.control.adapters import naming_arguments, parameters_of, unknown
from rlgym.control.adapters.gymnasium import require_rendering
from rlgym.control.copies import Copies, SingleEnv, SingleStep
from rlgym.control.env import MASK, BatchedEnv
from rlgym.control.layers import layers
from rlgym.control.masks import InfoMask
from rlgym.control.spaces import blank
from rlgym.control.usage import Usage
from rlgym.control.wrapper_state import WrapperState
from rlgym.trees import Tree


class _Rewards:
    """Adds up what the game itself pays each agent, beneath wrappers such as SuperSuit's."""

    def __init__(self, game: Any) -> None:
        self._game, self._step, self._totals = game, game.step, defaultdict[Any, float](float)
        game.step = self.step

    def step(self, action: Any) -> Any:
        result = self._step(action)
        rewards = result[1] if isinstance(self._game, pettingzoo.ParallelEnv) else self._game.rewards
        for agent, reward in rewards.items():
            self._totals[agent] += np.asarray(reward).item()
        return result

    def take(self) -> Mapping[Any, float]:
        totals, self._totals = self._totals, defaultdict(float)
        return totals


class _Agents(SingleEnv):
    """Keeps a place for every possible agent, while PettingZoo lists only those that are there."""

    def __init__(self, env: Any, usage: Usage) -> None:
        if not hasattr(env, "possible_agents"):
            raise ValueError(f"{type(env.unwrapped).__name__} needs possible_agents, since a batch has a fixed shape.")
        self.env, self._names = env, {agent: str(agent) for agent in env.possible_agents}
        self.agents = tuple(self._names.values())
        is_wrapped = any(not type(layer).__module__.startswith("pettingzoo.") for layer in layers(env)[:-1])
        self._rewards = _Rewards(layers(env)[-1]) if is_wrapped else None
        self._state = WrapperState(layers(env)[:-1], freezes=usage.evaluation)
        self.frames_per_second = getattr(env, "metadata", {}).get("render_fps") or self.frames_per_second
        self.action_space = spaces.Dict([(name, env.action_space(agent)) for agent, name in self._names.items()])
        # At a reset, only the agent that moves first may have a mask. It stands for all with the same actions.
        infos = self._start(None)[1]
        masked = [(env.action_space(one), infos[one]) for one in self._names if MASK in infos.get(one, {})]
        self._masks = {}
        for agent in self._names:
            info: Any = next((info for space, info in masked if space == env.action_space(agent)), {})
            own = env.observation_space(agent), env.action_space(agent)
            self._masks[agent] = InfoMask(*own, info, expects_none=not usage.is_original)
        self.observation_space = spaces.Dict([(name, self._masks[agent].space) for agent, name in self._names.items()])
        self._blank = blank(self.observation_space)

    @abstractmethod
    def _start(self, seed: int | None) -> tuple[Mapping[Any, Tree], Mapping[Any, Any]]:
        """Resets, and returns the observations and infos."""

    @abstractmethod
    def _movers(self) -> list[Any]: ...

    def reset(self, seed: int | None) -> tuple[Tree, Any]:
        self._seen, self._out = dict(self._blank), set[Any]()
        self._see(*self._start(seed))
        return dict(self._seen), self._active()

    def _see(self, observations: Mapping[Any, Tree], infos: Mapping[Any, Any]) -> None:
        for agent, name in self._names.items():
            if agent in observations and agent not in self._out:
                self._seen[name] = self._masks[agent].add(observations[agent], infos.get(agent, {}))

    def _active(self) -> list[bool]:
        movers = set(self._movers()) - self._out
        return [agent in movers for agent in self._names]

    def _outcome(self, rewards: Mapping[Any, Any], ends: dict[Any, bool]) -> SingleStep:
        """`ends` says of each agent that has just ended whether it terminated."""
        reward = [0.0 if agent in self._out else np.asarray(rewards.get(agent, 0)).item() for agent in self._names]
        if self._rewards:
            unwrapped = self._rewards.take()
            self.unwrapped_reward = [0.0 if agent in self._out else unwrapped[agent] for agent in self._names]
        ends = {agent: terminated for agent, terminated in ends.items() if agent not in self._out}
        for agent in ends:  # It stays in view, and the environment may reuse its arrays.
            self._seen[self._names[agent]] = deepcopy(self._seen[self._names[agent]])
        self._out.update(ends)
        if not any(active := self._active()):  # Those that never came, or left without a word, end with the episode.
            ends |= dict.fromkeys(self._names.keys() - self._out, True)
        terminated, truncated = ([ends.get(agent) is value for agent in self._names] for value in (True, False))
        return SingleStep(dict(self._seen), reward, terminated, truncated, active)

    def simulator(self) -> Any:
        return layers(self.env)[-1]

    def state_dict(self) -> dict[str, Any]:
        return self._state.read()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state.write(state)

    def render(self) -> NDArray[np.uint8] | None:
        return np.array(self.env.render(), np.uint8) if getattr(self.env, "render_mode", None) == "rgb_array" else None

    def close(self) -> None:
        self.env.close()


class ParallelAgents(_Agents):
    """A `ParallelEnv`, in which all agents act at once."""

    def _start(self, seed: int | None) -> Any:
        return self.env.reset(seed=seed)

    def _movers(self) -> list[Any]:
        return [agent for agent in self.env.agents if agent not in self._out]

    def step(self, action: Tree) -> SingleStep:
        actions = {agent: action[self._names[agent]] for agent in self._movers()}
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        self._see(observations, infos)
        ended = [agent for agent in self._names if terminations.get(agent) or truncations.get(agent)]
        return self._outcome(rewards, {agent: bool(terminations.get(agent)) for agent in ended})


class AecAgents(_Agents):
    """An `AECEnv`, in which agents act in turn."""

    def _start(self, seed: int | None) -> Any:
        self.env.reset(seed=seed)
        return {agent: self.env.observe(agent) for agent in self.env.agents}, self.env.infos

    def _movers(self) -> list[Any]:
        return [self.env.agent_selection] if self.env.agents else []

    def step(self, action: Tree) -> SingleStep:
        env, ends = self.env, {}
        env.step(action[self._names[env.agent_selection]])
        rewards = dict(env.rewards)
        # An agent that has ended gets one more turn, to see its last observation and leave.
        while env.agents and (env.terminations[agent := env.agent_selection] or env.truncations[agent]):
            if agent in ends:
                raise ValueError(f"{agent} has ended, but keeps getting turns. Let step call _was_dead_step for it.")
            self._see({agent: deepcopy(env.observe(agent))}, env.infos)
            ends[agent] = bool(env.terminations[agent])
            env.step(None)
            rewards |= {other: rewards.get(other, 0) + reward for other, reward in env.rewards.items()}
        self._see({agent: env.observe(agent) for agent in env.agents}, env.infos)
        return self._outcome(rewards, ends)


def instance(env: Any, usage: Usage) -> SingleEnv:
    return ParallelAgents(env, usage) if isinstance(env, pettingzoo.ParallelEnv) else AecAgents(env, usage)


def make(name: str, num_envs: int, device: str, render: bool, args: dict[str, Any], usage: Usage) -> BatchedEnv:
    env_id, args = _registered(name), args | ({"render_mode": "rgb_array"} if render else {})
    kind = "parallel" if env_id in pettingzoo.parallel_registry else "aec"

    def build() -> SingleEnv:
        env = pettingzoo.make(kind, env_id, **args)
        if render:
            require_rendering(name, env)
        return instance(env, usage)

    with naming_arguments(name, args, lambda: parameters_of(type(pettingzoo.make(kind, env_id).unwrapped))):
        return Copies(build, num_envs, usage)


def _registered(name: str) -> str:
    """`classic/chess-v6` is also known by its module's name, `chess_v6`, with or without the family."""
    module, _, name = name.rpartition(":")
    if module:
        import_module(module)
    if find_spec("mpe2"):
        import_module("mpe2")

    def short(env_id: str) -> str:
        return re.split("[./]", env_id)[-1].replace("-v", "_v")

    ids = [*pettingzoo.aec_registry, *pettingzoo.parallel_registry]
    by_short = {short(env_id): env_id for env_id in ids}
    if name not in ids and short(name) not in by_short:
        raise unknown("pettingzoo", short(name), by_short)
    return name if name in ids else by_short[short(name)]
