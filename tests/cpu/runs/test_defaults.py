"""What a run takes when it is given no rate, length or evaluation settings, and what the package says of itself."""

import json
import re
import tomllib
from importlib.metadata import metadata
from pathlib import Path

import pytest
import tiny

import rltrain
from rltrain import cli
from rltrain.config.derived import default_lr
from rltrain.config.load import load_config

ROOT = Path(__file__).parents[3]


def test_a_small_file_is_repeated_for_thirty_steps_at_a_rate_at_which_an_adapter_learns(models, tmp_path):
    task = tiny.digits_task(tmp_path)
    del task["eval.datasets"]
    folder = rltrain.train({**task, "model.path": models(), "model.lora.rank": 16, "data.test": task["data.train"]})
    before, *steps = tiny.read_metrics(folder)
    assert len(steps) == 30 and {row["lr"] for row in steps} == {3.3e-4}
    assert "eval/test/reward" in before and "eval/test/reward" in steps[-1]
    assert cli.main(["train", f"run.dir={folder}", "trainer.steps=31"]) == 0
    assert tiny.read_metrics(folder)[-1]["lr"] == 3.3e-4


def test_a_file_that_is_long_enough_is_read_once(train, tmp_path):
    data = tiny.write_jsonl(tmp_path / "long.jsonl", [{"prompt": f"a {i}", "answer": "1"} for i in range(31)])
    settings = {"trainer.steps": None, "rollout.prompts_per_step": 1, "rollout.max_new_tokens": 1}
    assert len(tiny.read_metrics(train(**settings, **{"data.train": data}))) == 31


@pytest.mark.parametrize(
    ("width", "steps", "rank", "rate"),
    [(4096, 500, 0, 1e-6), (8192, 5000, 0, 1e-6), (4096, 500, 16, 1e-5), (576, 30, 16, 2.9e-4), (576, 30, 0, 2.9e-5)],
)
def test_large_runs_keep_the_usual_rate_and_small_ones_get_the_documented_one(base, width, steps, rank, rate):
    alpha = load_config({**base, "model.lora.rank": rank}).model.lora.alpha
    assert default_lr(width, steps, alpha) == rate


def test_eval_scores_the_file_that_data_test_names(base, tmp_path):
    given = [f"data.test={base['data.train']}", f"reward.function={base['reward.function']}"]
    assert cli.main(["eval", base["model.path"], *given, "rollout.max_new_tokens=4", "--to", "scores.json"]) == 0
    scores = json.loads(Path("scores.json").read_text())
    assert len(scores["answers"]) == 12 and "eval/test/reward" in scores["metrics"]


def test_the_package_states_its_version_and_licence(capsys):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert cli.main(["--version"]) == 0 and capsys.readouterr().out == f"rltrain {project['version']}\n"
    assert rltrain.__version__ == project["version"]
    assert (
        metadata("rltrain")["License-Expression"] == "Apache-2.0" and "Apache-2.0" in (ROOT / "README.md").read_text()
    )


def test_nothing_says_to_install_rltrain_from_an_index():
    files = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    files += [path for package in ("rltrain", "rlgym") for path in (ROOT / package).rglob("*.py")]
    advice = re.compile(r"(pip install|uv add)( --?[\w-]+)* \\?['\"]?rltrain\b")
    assert len(files) > 100 and [path.name for path in files if advice.search(path.read_text())] == []
