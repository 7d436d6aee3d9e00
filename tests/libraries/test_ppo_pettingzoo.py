"""PPO on PettingZoo's own tasks: one where all move at once, and one with turns and masks."""

import json
from pathlib import Path

import numpy as np
import pettingzoo
import pytest
import torch
from env_contract import stack

import rltrain
from rlgym.trees import map_leaves
from rltrain.config.load import load_config
from rltrain.control import export

pytestmark = pytest.mark.library("pettingzoo")


def test_agents_learn_to_spread_out():
    example = Path(__file__).parents[2] / "examples/control/ppo_spread.yaml"
    run = rltrain.train(load_config(example, ["trainer.total_env_steps=40000"]))
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    before, after = (np.mean([row["episode/return"] for row in part]) for part in (rows[:4], rows[-4:]))
    assert after > before + 4 and rows[-1]["eval/return"] > before + 4


def test_self_play_learns_to_beat_a_random_player_from_either_seat():
    settings = {"optim.lr": 2e-3, "algorithm.entropy_coef": 0.05, "trainer.total_env_steps": 30000}
    policy, _ = export.load(rltrain.train({"env.id": "pettingzoo:tictactoe_v3", **settings}) / "model")
    env, random = pettingzoo.make("aec", "classic/tictactoe-v3"), np.random.default_rng(0)

    def result(seat):
        env.reset()
        while not any(env.terminations.values()):
            seen = {agent: env.observe(agent) for agent in env.agents}
            if env.agent_selection == seat:
                env.step(int(policy(map_leaves(torch.from_numpy, stack([seen])))[seat]))
            else:
                env.step(random.choice(np.flatnonzero(seen[env.agent_selection]["action_mask"])))
        return env.rewards[seat]

    # Between two random players, the first averages 0.3.
    first, second = (np.mean([result(seat) for _ in range(200)]) for seat in env.possible_agents)
    assert first > 0.7 and second > 0.2
