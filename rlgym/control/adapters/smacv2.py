"""SMACv2's battles in StarCraft II. Each copy runs a game of its own."""

import re
from collections.abc import Iterable
from copy import deepcopy
from importlib import import_module
from inspect import signature
from typing import Any
from unittest.mock import patch

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rlgym.control.adapters import check_known, unknown
from rlgym.control.copies import Copies, SingleEnv, SingleStep
from rlgym.control.env import MASK, BatchedEnv
from rlgym.control.global_random import drawing_from
from rlgym.control.usage import Usage
from rlgym.trees import Tree

# PySC2 4.0.0 shuffles a palette on import with an argument that Python 3.11 removed. SMACv2 does not use that palette.
with patch("random.shuffle"):
    import_module("pysc2.lib.features")

from pysc2 import maps, run_configs
from smacv2.env import StarCraft2Env, StarCraftCapabilityEnvWrapper
from smacv2.env.starcraft2.distributions import Distribution

_TEAMS: dict[str, tuple[dict[str, float], list[str]]] = {
    "protoss": ({"stalker": 0.45, "zealot": 0.45, "colossus": 0.1}, []),
    "terran": ({"marine": 0.45, "marauder": 0.45, "medivac": 0.1}, ["medivac"]),
    "zerg": ({"zergling": 0.45, "baneling": 0.1, "hydralisk": 0.45}, ["baneling"]),
}
"""The chance of each unit, and those that cannot make a team alone (Ellis et al., 2023)."""


class Battle(SingleEnv):
    """One SMACv2 battle. Fallen units stay active with only the no-op, since later rewards are theirs too."""

    def __init__(self, settings: dict[str, Any], render: bool) -> None:
        self._settings, self._draws, self._rng = settings, render, np.random.default_rng()
        self._build()
        info = self._env.get_env_info()
        self.agents = tuple(f"unit_{i}" for i in range(info["n_agents"]))
        seen = spaces.Box(-np.inf, np.inf, (info["obs_shape"],), np.float32)
        own = spaces.Dict({"observation": seen, MASK: spaces.MultiBinary(info["n_actions"])})
        self.observation_space = spaces.Dict(dict.fromkeys(self.agents, own))
        self.action_space = spaces.Dict(dict.fromkeys(self.agents, spaces.Discrete(info["n_actions"])))
        self.frames_per_second = 22.4 / settings.get("step_mul", 8)

    def _build(self) -> None:
        """The game starts at the first reset."""
        seed = int(self._rng.integers(2**31))
        self._env = StarCraftCapabilityEnvWrapper(**deepcopy(self._settings), seed=seed, continuing_episode=True)
        _share(self._rng, self._env.env_key_to_distribution_map.values())

    def reset(self, seed: int | None) -> tuple[Tree, Any]:
        # A game takes its seed as it starts. And until a battle has ended, SMACv2 starts another game at each reset.
        if seed is not None or not self._env.battles_game:
            self._env.close()
            self._rng = self._rng if seed is None else np.random.default_rng(seed)
            self._build()
        with drawing_from(self._rng):
            self._env.reset()
            return self._observation(), np.ones(len(self.agents), bool)

    def step(self, action: Tree) -> SingleStep:
        with drawing_from(self._rng):
            reward, done, info = self._env.step([int(action[agent]) for agent in self.agents])
            observation = self._observation()
        # `info` is empty after the game has crashed.
        ended, cut = np.full(len(self.agents), done), not info or "episode_limit" in info
        return SingleStep(observation, np.full(len(ended), reward), ended & (not cut), ended & cut, ~ended)

    def _observation(self) -> Tree:
        return {
            agent: {"observation": np.asarray(seen, np.float32), MASK: np.array(allowed, np.int8)}
            for agent, seen, allowed in zip(
                self.agents, self._env.get_obs(), self._env.get_avail_actions(), strict=True
            )
        }

    def render(self) -> NDArray[np.uint8] | None:
        return np.ascontiguousarray(self._env.render("rgb_array")) if self._draws else None

    def close(self) -> None:
        self._env.close()


def _share(rng: np.random.Generator, parts: Iterable[Any]) -> None:
    """Teams and start positions come from nested distributions, which each make an unseeded generator."""
    for part in parts:
        if isinstance(part, Distribution):
            part.rng = rng
            _share(rng, vars(part).values())


def scenario(name: str) -> dict[str, Any]:
    """The benchmark's settings, where they differ from StarCraft2Env's defaults."""
    if not (match := re.fullmatch(rf"({'|'.join(_TEAMS)})_([1-9]\d*)_vs_([1-9]\d*)", name)):
        sizes = "5_vs_5", "10_vs_10", "10_vs_11", "20_vs_20", "20_vs_23"
        raise unknown("smacv2", name, [f"{race}_{size}" for race in _TEAMS for size in sizes], "scenario")
    chances, never_alone = _TEAMS[match[1]]
    team = {"dist_type": "weighted_teams", "unit_types": [*chances], "weights": [*chances.values()], "observe": True}
    capabilities = {
        "n_units": int(match[2]),
        "n_enemies": int(match[3]),
        "team_gen": team | ({"exception_unit_types": never_alone} if never_alone else {}),
        "start_positions": {"dist_type": "surrounded_and_reflect", "p": 0.5, "map_x": 32, "map_y": 32},
    }
    return {
        "map_name": f"10gen_{match[1]}",
        "use_unit_ranges": True,
        "obs_own_pos": True,
        "capability_config": capabilities,
    }


def _check_game(settings: dict[str, Any]) -> None:
    try:
        game = run_configs.get(version=settings.get("game_version"))
    except FileNotFoundError as error:
        raise ValueError(
            f"StarCraft II is missing {error.filename}. Install it, and set SC2PATH to its folder."
        ) from None
    path = maps.get(settings["map_name"]).path
    try:
        game.map_data(path)
    except ValueError:
        raise ValueError(f"{game.data_dir}/Maps/{path} is missing. Copy SMACv2's SMAC_Maps folder there.") from None


def make(name: str, num_envs: int, device: str, render: bool, args: dict[str, Any], usage: Usage) -> BatchedEnv:
    settings = scenario(name)
    known = signature(StarCraft2Env).parameters.keys() - {"seed", "continuing_episode"}
    check_known("smacv2", args, known, "argument")
    settings |= args | {"capability_config": settings["capability_config"] | args.get("capability_config", {})}
    _check_game(settings)
    if render:
        import_module("smacv2.env.starcraft2.render")  # So that a package that it lacks is reported at the start.
    return Copies(lambda: Battle(settings, render), num_envs)
