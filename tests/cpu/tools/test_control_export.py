"""The exported policy, and what `rltrain video` refuses."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from off_policy_code import advance, build, settings
from safetensors.torch import load_file

import rltrain
from rlgym.control.spaces import stacker
from rlgym.trees import map_leaves
from rltrain.cli import main
from rltrain.config.control.sections import ControlModelConfig
from rltrain.control import export
from rltrain.control.policy import StochasticPolicy

NESTED = spaces.Dict(
    action_mask=spaces.Dict(tool=spaces.MultiBinary(3)),
    camera=spaces.Box(0, 255, (8, 8, 3), np.uint8),
    joints=spaces.Tuple([spaces.Box(np.array([0, -np.inf]), 90, dtype=np.float64), spaces.Discrete(4, start=1)]),
)
COMPOSITE = spaces.Dict(
    tool=spaces.Discrete(3),
    rest=spaces.Tuple([spaces.Box(-1, 3, (2,)), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
)

ALONE = """
import sys
sys.modules.update(rltrain=None, rlgym=None, gymnasium=None)
import torch
for name, cases in torch.load("cases.pt").items():
    policy = torch.export.load(f"{name}/policy.pt2").module()
    for observation, action in cases:
        torch.testing.assert_close(policy(observation), action)
        print(name)
"""


def observations(space, count):
    space.seed(count)
    return map_leaves(torch.from_numpy, stacker(space)([space.sample() for _ in range(count)]))


def composite_policy():
    torch.manual_seed(0)
    heads = {"rest.0": {"when": {"tool": [1]}}}
    policy = StochasticPolicy(
        NESTED, COMPOSITE, ControlModelConfig(hidden=[8], activation="tanh", normalize_observations=True, heads=heads)
    )
    for weight in policy.heads.parameters():
        torch.nn.init.normal_(weight)
    return policy


def test_a_policy_runs_without_rltrain_on_any_batch_size_with_its_statistics():
    composite, seen = composite_policy(), observations(NESTED, 40)
    before = composite(seen)["rest"][0]
    composite.encoder.observe(seen)
    assert not torch.allclose(composite(seen)["rest"][0], before, atol=0.1)
    policies = {"composite": (composite, NESTED, COMPOSITE)}
    for name, env in ("dqn", "Doors"), ("sac", "Lamp"):
        advance(algorithm := build(name, env, **{"model.normalize_observations": True}))
        policies[name] = algorithm.policy, algorithm.observation_space, algorithm.action_space

    cases = {}
    for name, (policy, observation_space, action_space) in policies.items():
        export.export(policy, observation_space, action_space, Path(name))
        assert all(weight.requires_grad for weight in policy.parameters())
        torch.testing.assert_close(load_file(f"{name}/policy.safetensors"), policy.state_dict(), rtol=0, atol=0)
        batches = [observations(observation_space, count) for count in (1, 2, 40)]
        with torch.no_grad():
            cases[name] = [(batch, policy(batch)) for batch in batches]
    shuffled = dict(reversed(seen.items()))  # As an environment may give them.
    torch.testing.assert_close(export.load(Path("composite"))[0](shuffled), composite(seen))
    torch.save(cases, "cases.pt")
    result = subprocess.run([sys.executable, "-c", ALONE], capture_output=True, text=True, timeout=600)
    assert result.stdout.split() == [name for name in policies for _ in range(3)], result.stderr

    assert json.loads(Path("composite/policy.json").read_text()) == {
        "rltrain_format_version": 2,
        "torch_version": torch.__version__,
        "observation_space": {
            "type": "Dict",
            "spaces": {
                "action_mask": {"type": "Dict", "spaces": {"tool": array("MultiBinary", [3], "int8")}},
                "camera": array("Box", [8, 8, 3], "uint8", low=0, high=255),
                "joints": {
                    "type": "Tuple",
                    "spaces": [
                        array("Box", [2], "float64", low=[0, None], high=90),
                        array("Discrete", [], "int64", n=4, start=1),
                    ],
                },
            },
        },
        "action_space": {
            "type": "Dict",
            "spaces": {
                "tool": array("Discrete", [], "int64", n=3, start=0),
                "rest": {
                    "type": "Tuple",
                    "spaces": [
                        array("Box", [2], "float32", low=-1, high=3),
                        array("MultiDiscrete", [2], "int64", n=[2, 3], start=[0, 0]),
                        array("MultiBinary", [2], "int8"),
                    ],
                },
            },
        },
    }


def array(kind, shape, dtype, **more):
    return {"type": kind, "shape": shape, "dtype": dtype, **more}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    changes = {"trainer.total_env_steps": 24, "eval.episodes": 1, "run.dir": tmp_path_factory.mktemp("run")}
    return rltrain.train(settings("dqn", "gymnasium:CartPole-v1", changes))


@pytest.fixture
def run(finished):
    return shutil.copytree(finished, Path("run"))


def test_the_docs_snippet_plays_the_run_s_policy(finished, capsys):
    page = (Path(__file__).parents[3] / "docs/control-export.md").read_text(encoding="utf-8")
    shutil.copytree(finished, "runs/cartpole")
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    assert float(capsys.readouterr().out) >= 8


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "arguments", "message"),
    [
        (None, [], "Usage: rltrain video RUN"),
        (None, ["run", "--seed", "x"], "--seed"),
        (None, ["elsewhere"], "elsewhere is not a run's folder"),
        (None, ["run", "--to", "film.avi"], "ends in .gif or .mp4"),
        (None, ["run", "--to", "run/config.yaml/film.gif"], "Cannot write run/config.yaml/film.gif"),
        (lambda run: (run / "video.gif").mkdir(), ["run"], "name a file"),
        (lambda run: shutil.rmtree(run / "model"), ["run"], "has not finished"),
        (lambda run: edit(run / "config.yaml", "kind: control", "kind: language"), ["run"], "a language model"),
        (lambda run: edit(run / "config.yaml", "CartPole-v1", "Acrobot-v1"), ["run"], "observation_space of gymnasium"),
        (lambda run: edit(run / "model/policy.json", 'version": 2', 'version": 99'), ["run"], "a newer rltrain"),
        (lambda run: (run / "model/policy.pt2").write_text("cut"), ["run"], "Cannot open the policy in"),
        (lambda run: (run / "model/policy.json").unlink(), ["run"], "Cannot open the policy in"),
    ],
)
def test_video_refuses_in_one_line(run, capfd, damage, arguments, message):
    if damage:
        damage(run)
    capfd.readouterr()
    assert main(["video", *arguments]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line.replace("\\", "/")
    assert not (run / "video.gif").is_file()
