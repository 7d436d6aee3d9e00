"""OpenSpiel's games: turn-based or simultaneous, with chance played by the environment."""

from importlib import import_module
from typing import Any

import numpy as np
import pyspiel
from gymnasium import spaces

from rlgym.control.adapters import check_known
from rlgym.control.copies import Copies, SingleEnv, SingleStep
from rlgym.control.env import MASK, BatchedEnv
from rlgym.control.usage import Usage
from rlgym.trees import Tree

_VIEWS = ("information_state", "observation")


class Game(SingleEnv):
    """One OpenSpiel game. One for a single player has no agents, so that any algorithm can train on it."""

    def __init__(self, name: str, parameters: dict[str, Any], view: str | None) -> None:
        self._name, self._parameters, self._rng = name, parameters, np.random.default_rng()
        game = self._game = pyspiel.load_game(name, parameters)
        kind, self._players = game.get_type(), range(game.num_players())
        if kind.dynamics == pyspiel.GameType.Dynamics.MEAN_FIELD:
            raise ValueError(f"{name} is a mean-field game, which needs a distribution of players at every step.")
        if not game.num_distinct_actions():
            raise ValueError(f"{name} does not number its actions.")
        offered = [one for one in _VIEWS if getattr(kind, f"provides_{one}_tensor")]
        if not offered or view not in (None, *offered):
            raise ValueError(f"{name} has no {view or 'observation'} tensor. It has: {', '.join(offered) or 'none'}.")
        self._tensor = f"{view or offered[0]}_tensor"
        # Such a game draws from a generator of its own, which only a parameter seeds.
        is_sampled = kind.chance_mode == pyspiel.GameType.ChanceMode.SAMPLED_STOCHASTIC
        self._seeds = {"seed", "rng_seed"} & kind.parameter_specification.keys() if is_sampled else set()

        self.action_space = spaces.Discrete(game.num_distinct_actions())
        seen = spaces.Box(-np.inf, np.inf, (getattr(game, f"{self._tensor}_size")(),))
        self.observation_space = spaces.Dict({"observation": seen, MASK: spaces.MultiBinary(int(self.action_space.n))})
        if len(self._players) > 1:
            self.agents = tuple(f"player_{player}" for player in self._players)
            self.observation_space = spaces.Dict([(agent, self.observation_space) for agent in self.agents])
            self.action_space = spaces.Dict([(agent, self.action_space) for agent in self.agents])

    def reset(self, seed: int | None) -> tuple[Tree, Any]:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
            if self._seeds:
                self._game = pyspiel.load_game(self._name, dict.fromkeys(self._seeds, seed) | self._parameters)
        for _ in range(1000):  # Chance may end a game before anybody has moved, as a natural does in blackjack.
            self._state, self._returns = self._game.new_initial_state(), np.zeros(len(self._players))
            self._play_chance()
            if not self._state.is_terminal():
                return self._observe()
        raise ValueError(f"{self._name} ends before anybody can move.")

    def step(self, action: Tree) -> SingleStep:
        actions = [action[agent] for agent in self.agents] if self.agents else [action]
        moves = [int(move) if legal else 0 for move, legal in zip(actions, self._legal, strict=True)]
        for player, legal in enumerate(self._legal):
            if legal and moves[player] not in legal:  # Many games would apply it unchecked.
                raise ValueError(f"{self._name}: player {player} chose {moves[player]}, which its {MASK} forbids.")
        if self._state.is_simultaneous_node():
            self._state.apply_actions(moves)
        else:
            self._state.apply_action(moves[self._state.current_player()])
        self._play_chance()
        # `rewards()` would cover only the last of the moves, which may be chance's.
        before, self._returns = self._returns, np.array(self._state.returns())
        observation, active = self._observe()
        reward, over = self._returns - before, self._state.is_terminal()
        if not self.agents:
            return SingleStep(observation, reward[0], over, False, active)
        return SingleStep(observation, reward, [over] * len(active), [False] * len(active), active)

    def _play_chance(self) -> None:
        while self._state.is_chance_node():
            outcomes, chances = zip(*self._state.chance_outcomes(), strict=True)
            edges = np.cumsum(chances)
            self._state.apply_action(outcomes[edges.searchsorted(self._rng.random() * edges[-1], "right")])

    def _observe(self) -> tuple[Tree, Any]:
        state = self._state
        movers = self._players if state.is_simultaneous_node() else [state.current_player()]
        self._legal: list[list[int]] = [state.legal_actions(one) if one in movers else [] for one in self._players]
        masks = np.zeros((len(self._players), self._game.num_distinct_actions()), np.int8)
        for player, legal in enumerate(self._legal):
            masks[player, legal] = 1
        seen = [{"observation": getattr(state, self._tensor)(player), MASK: masks[player]} for player in self._players]
        active = [bool(legal) for legal in self._legal]
        return (dict(zip(self.agents, seen, strict=True)), active) if self.agents else (seen[0], active[0])


def make(name: str, num_envs: int, device: str, render: bool, args: dict[str, Any], usage: Usage) -> BatchedEnv:
    if render:
        raise ValueError(f"openspiel:{name} cannot be drawn: OpenSpiel shows its games as text.")
    if name.startswith("python_"):
        import_module("open_spiel.python.games")
    parameters = pyspiel.game_parameters_from_string(name) | args
    name, view = parameters.pop("name", name), parameters.pop("view", None)
    kinds = {kind.short_name: kind for kind in pyspiel.registered_games()}
    check_known("openspiel", [name], kinds, "game")
    check_known(name, parameters, [*kinds[name].parameter_specification, "view"], "argument")
    return Copies(lambda: Game(name, parameters, view), num_envs)
