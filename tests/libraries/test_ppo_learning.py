"""PPO solves tasks through the real run."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from env_contract import stack

import rltrain
from rlgym.trees import map_leaves
from rltrain.config.load import load_config
from rltrain.control import export

pytestmark = pytest.mark.library("learning")

ROOT = Path(__file__).parents[2]


def evaluated(run):
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["eval/return"]


@pytest.mark.parametrize("seed", range(3))
def test_the_defaults_solve_cartpole(seed, device):
    assert evaluated(rltrain.train({"env.id": "gymnasium:CartPole-v1", "seed": seed, "trainer.device": device})) >= 475


@pytest.mark.parametrize("ratio", ["joint", "per_head"])
def test_the_workshop_is_solved_and_needs_every_head(ratio, device, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    overrides = [f"algorithm.ratio={ratio}", f"trainer.device={device}", f"run.dir={tmp_path / 'run'}"]
    policy, _ = export.load(rltrain.train(load_config("examples/control/ppo_workshop.yaml", overrides)) / "model")
    env = runpy.run_path("examples/control/workshop.py")["Workshop"]()

    def pay(blind):
        """For a job, where the head `blind` answers another job that has the same tools at hand."""
        total = 0.0
        for seed in range(300):
            other, job = env.reset(seed=1000 + seed)[0], env.reset(seed=seed)[0]
            actions = policy(map_leaves(torch.from_numpy, stack([job, other | {"action_mask": job["action_mask"]}])))
            settings = {name: leaf[int(name == blind)].numpy() for name, leaf in actions["settings"].items()}
            total += env.step({"tool": int(actions["tool"][int(blind == "tool")]), "settings": settings})[1]
        return total / 300

    assert pay(None) > 0.9 and np.max([pay(head) for head in ("tool", "depth", "switches")]) < 0.75


def test_it_swings_a_pendulum_up(device):
    settings = {"algorithm.gamma": 0.9, "optim.lr": 1e-3, "trainer.device": device, "eval.episodes": 24}
    assert evaluated(rltrain.train({"env.id": "gymnasium:Pendulum-v1", **settings})) > -250


def test_it_learns_from_large_pictures(device):
    settings = {"rollout.steps_per_env": 32, "algorithm.update_epochs": 4, "algorithm.minibatch_size": 64}
    env = {"id": f"{ROOT / 'tests/cpu/support/ppo_code.py'}:Glance", "args": {"side": 42}}
    trainer = {"total_env_steps": 2000, "device": device}
    run = rltrain.train({"kind": "control", "env": env, "trainer": trainer, "eval.episodes": 40, **settings})
    assert evaluated(run) > 0.9
