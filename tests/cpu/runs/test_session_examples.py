"""The programs in examples/session, on a tiny model."""

import json
import os
import runpy
import sys

import nbclient
import nbformat
import pytest
import tiny
import torch
from own_loop import DIGITS, EXAMPLES, assert_grpo_example_updates_as_a_run_does, example
from safetensors.torch import load_file

import rltrain


@pytest.mark.parametrize("name", ["grpo", "curriculum", "self_play"])
def test_a_program_is_short_and_runs_as_it_is(name, models, monkeypatch, capsys):
    path = EXAMPLES / f"{name}.py"
    assert len(path.read_text().splitlines()) < 60
    monkeypatch.setattr(
        sys, "argv", [str(path), f"model.path={models()}", "trainer.steps=6" if name == "grpo" else "trainer.steps=2"]
    )
    runpy.run_path(str(path), run_name="__main__")
    assert "step 2  " in capsys.readouterr().out


def test_the_grpo_loop_makes_the_updates_of_a_run(models, tmp_path):
    assert_grpo_example_updates_as_a_run_does(models(), tmp_path)


def test_the_grpo_loop_learns(models):
    settings = {"model.path": models(), "optim.lr": 2e-3, "rollout.max_new_tokens": 1, "trainer.steps": 25}
    with rltrain.Session(settings) as session:
        before, after = example("grpo")["train"](session, DIGITS * 50, DIGITS)
    assert before <= 0.25 and after == 1


def test_the_curriculum_moves_on_exactly_when_a_level_is_mastered(models):
    settings = {"model.path": models(), "optim.lr": 1e-2, "rollout.max_new_tokens": 1, "trainer.steps": 20}
    with rltrain.Session(settings) as session:
        history = example("curriculum")["train"](session, lambda level: ("a" * level, "7"))
    levels, rates = zip(*history, strict=True)
    assert rates[0] < 0.2 and levels[-1] > 3
    assert list(levels) == [2 + sum(rate >= 0.8 for rate in rates[:step]) for step in range(20)]


def test_in_self_play_each_side_trains_on_its_own_reward(models, tmp_path):
    settings, play = {"model.path": models(), "optim.lr": 1e-3}, example("self_play")["play"]
    with rltrain.Session(settings) as setter, rltrain.Session(settings, ["optim.lr=0"]) as solver:
        rewards = [play(setter, solver) for _ in range(6)]
        setter.export("setter/model"), solver.export("solver/model")
    assert any(0 < solved < challenge for challenge, solved in rewards)
    start = load_file(f"{models()}/model.safetensors")
    torch.testing.assert_close(tiny.read_weights("solver"), start, rtol=0, atol=0)
    assert not any(torch.equal(tensor, start[name]) for name, tensor in tiny.read_weights("setter").items())


@pytest.mark.posix
def test_the_notebook_runs_in_a_jupyter_kernel(models, tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", 4)
    [parameters] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    parameters.source += f"\nMODEL, STEPS = {models()!r}, 2"
    [reward] = [cell for cell in notebook.cells if "def reward" in cell.source]
    broken = (
        "def reward(response):\n    return {}[len(response)]\n\nrltrain.train({**settings, 'reward.function': reward})"
    )
    notebook.cells.append(nbformat.v4.new_code_cell(broken, metadata={"tags": ["raises-exception"]}))
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    trained = [run for run in (tmp_path / "runs").iterdir() if (run / "model").exists()]
    assert [[row["step"] for row in tiny.read_metrics(run) if "grad_norm" in row] for run in trained] == [[1, 2]]
    assert "grad_norm" in json.dumps(notebook.cells[-2].outputs) and reward.execution_count
    assert "return {}[len(response)]" in json.dumps(notebook.cells[-1].outputs)
