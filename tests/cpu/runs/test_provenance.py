"""A run holds to the code and data that it began with, and records any change."""

import json
import shutil
from pathlib import Path

import datasets
import huggingface_hub.constants
import pytest
import tiny
import yaml

from rlgym import registry
from rltrain import InputError

REWARD = "import {helper}\n\ndef score(response):\n    return {helper}.BONUS + sum(map(str.isdigit, response)) / 100\n"


def record(folder):
    return json.loads((folder / "run.json").read_text())


def changed(folder):
    return {change["what"]: change for change in record(folder)["changes"]}


def test_edited_code_is_named_recorded_and_used_on_a_resume_and_the_folder_keeps_both(train, tmp_path, capsys):
    Path("reward.py").write_text(REWARD.format(helper="bonus_of_resume"))
    (helper := tmp_path / "bonus_of_resume.py").write_text("BONUS = 1\n")
    train(**{"reward.function": "reward.py:score", "trainer.steps": 1})
    helper.write_text("BONUS = 2\n")
    for steps in (2, 3):
        folder = train(**{"reward.function": "reward.py:score", "trainer.steps": steps})
    assert [int(row["reward/mean"]) for row in tiny.read_metrics(folder)] == [1, 2, 2]
    assert "".join(capsys.readouterr()).count("has changed") == 1
    assert f"{helper} has changed" in (folder / "warnings.jsonl").read_text()
    assert changed(folder)[str(helper)]["step"] == 1
    copies = {path.parent.name: path.read_text() for path in folder.glob("code/*/bonus_of_resume.py")}
    assert copies == {"step_0": "BONUS = 1\n", "step_1": "BONUS = 2\n"}
    assert (folder / "code/step_0/reward.py").read_text() == Path("reward.py").read_text()


def test_the_module_of_a_registered_environment_is_kept_and_its_change_recorded(train, tmp_path, monkeypatch):
    source = "import rlgym\nclass Env(rlgym.TextEnv):\n    def score(self, response, task): return {}\n"
    (module := tmp_path / "registered_env.py").write_text(source.format(1))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))
    registry.register("mine", "registered_env:Env")
    train(**{"env.id": "mine", "reward.function": None, "trainer.steps": 1})
    module.write_text(source.format(20))
    folder = train(**{"env.id": "mine", "reward.function": None, "trainer.steps": 2})
    assert str(module) in changed(folder) and (folder / "code/step_0/registered_env.py").read_text() == source.format(1)


def test_an_edited_column_is_refused_and_the_same_rows_saved_another_way_are_not(base, train, tmp_path):
    data = Path(shutil.copy(base["data.train"], tmp_path / "mine.jsonl"))
    rows = list(map(json.loads, data.read_text().splitlines()))
    train(**{"data.train": data, "trainer.steps": 1})
    tiny.write_jsonl(data, [{**rows[0], "level": 99}, *rows[1:]])
    with pytest.raises(InputError, match="have changed"):
        train(**{"data.train": data})
    data.write_text("".join(json.dumps(dict(reversed(row.items())), separators=",:") + "\r\n" for row in rows))
    assert len(tiny.read_metrics(train(**{"data.train": data}))) == 3


def test_an_edited_evaluation_set_is_named_since_its_curve_is_then_of_two_sets(base, train, tmp_path):
    data = Path(shutil.copy(base["data.train"], tmp_path / "test.jsonl"))
    train(**{"data.test": data, "trainer.steps": 1})
    data.write_text(data.read_text().replace('"answer": "3"', '"answer": "4"'))
    assert "The evaluation set test" in changed(train(**{"data.test": data}))


def test_a_model_on_the_hub_is_recorded_by_its_revision_and_named_when_that_moves(train, models, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--tests--teacher"
    (repository / "refs").mkdir(parents=True)
    for steps, commit, model in [(1, "a" * 40, models()), (2, "b" * 40, models(initializer_range=0.2))]:
        shutil.copytree(model, repository / "snapshots" / commit)
        (repository / "refs/main").write_text(commit)
        folder = train(**{"distill.teacher": "tests/teacher", "trainer.steps": steps})
        assert record(folder)["provenance"]["tests/teacher"] == commit
    assert changed(folder)["tests/teacher"] == {"step": 1, "what": "tests/teacher", "before": "a" * 40, "after": commit}
    assert "tests/teacher has changed" in (folder / "warnings.jsonl").read_text()


def test_a_data_set_on_the_hub_is_recorded_by_its_revision(base, train, tmp_path, monkeypatch):
    """datasets caches a repository under the name of its commit. Only that download is stood in for."""
    (cached := tmp_path / "cache" / ("c" * 40)).parent.mkdir()
    datasets.Dataset.from_json(base["data.train"], cache_dir=str(tmp_path / "json")).save_to_disk(cached)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.load_from_disk(cached))
    assert record(train(**{"data.train": "tests/rows"}))["provenance"]["tests/rows"] == "c" * 40


def test_another_served_teacher_is_another_run(train, models, tmp_path):
    def served(teacher):
        groups = [{"name": "main"}, {"name": "large", "model": teacher, "frozen": True}]
        return {"rollout.engine_groups": groups, "distill.engine_group": "large"}

    # The first run's engines would need a cluster, so its teacher is written into the folder of one that had none.
    config = train(**{"trainer.steps": 1}) / "config.yaml"
    settings = yaml.safe_load(config.read_text())
    settings["rollout"]["engine_groups"] = served(models())["rollout.engine_groups"]
    settings["distill"]["engine_group"] = "large"
    config.write_text(yaml.safe_dump(settings))
    with pytest.raises(InputError, match="holds another run: its served teacher"):
        train(**served(models(initializer_range=0.2)))
