"""What `run.keep` deletes, and what a run says of its disk before it starts."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tiny

from rltrain import InputError

# A step's scores are what the script says, whatever the model answers.
SCRIPTED = """
import json, pathlib

def score(response, level):
    folder = pathlib.Path(__file__).parent
    done = (folder / "run/metrics.jsonl").read_text().count("\\n") if (folder / "run/metrics.jsonl").exists() else 0
    return json.loads((folder / "scores.json").read_text())[done] if level >= 100 else len(response)

def advantage(rewards):
    if (pathlib.Path(__file__).parent / "run/metrics.jsonl").read_text().count("\\n") > 3:
        raise ValueError("at step 4")
    return rewards.sum(1)
"""


@pytest.fixture
def scripted(train, tmp_path):
    """`scripted(scores)` trains with the evaluation of step n scoring `scores[n]`, and returns the steps left."""
    (tmp_path / "scripted.py").write_text(SCRIPTED)
    data = tiny.write_jsonl(tmp_path / "test.jsonl", [{"prompt": letter, "level": 100} for letter in "ab"])

    def run(scores, limit=None, **changes):
        (tmp_path / "scores.json").write_text(json.dumps(scores))
        settings = {"reward.function": "scripted.py:score", "trainer.steps": len(scores) - 1, "run.keep": 1}
        settings |= {"eval.datasets": [{"name": "e", "path": data, "limit": limit}], "run.save_every": 1}
        train(**settings | changes)
        return steps_left()

    return run


def steps_left():
    return sorted(int(path.name[5:]) for path in Path("run/checkpoints").iterdir())


def test_the_best_is_kept_though_no_evaluation_was_due_at_its_step(scripted):
    assert scripted([0, 0.2, 0.9, 0.5, 0.1], **{"eval.every": 3}) == [2, 4]


def test_a_score_on_other_questions_pushes_out_no_earlier_best(scripted):
    assert scripted([0, 0.6, 0.1], **{"eval.every": 1}) == [1, 2]
    assert scripted([0, 0, 0, 0.9, 0.7, 0.8], limit=1, **{"eval.every": 1}) == [1, 3, 5]


def test_a_failures_checkpoint_pushes_out_no_earlier_one(scripted):
    with pytest.raises(InputError, match=r"at step 4.*step_3"):
        scripted([0] * 6, **{"run.save_every": 2, "algorithm.advantage": "scripted.py:advantage"})
    assert steps_left() == [2, 3]


def test_a_run_says_at_the_start_that_its_checkpoints_will_not_fit(train, monkeypatch, capsys):
    def leave(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=free))

    settings = {"trainer.steps": 8, "run.save_every": 1}
    [checkpoint] = train("measured", **{"trainer.steps": 1}).glob("checkpoints/*")
    size = sum(path.stat().st_size for path in checkpoint.glob("policy/*"))
    assert "will not fit" not in capsys.readouterr().err

    leave(size // 2)
    with pytest.raises(InputError, match="One checkpoint takes"):
        train("refused", **settings)
    leave(5 * size)
    rows = (train("warned", **settings) / "warnings.jsonl").read_text().splitlines()
    [warning] = [row for row in map(json.loads, rows) if "will not fit" in row["message"]]
    found = re.search(r"8 checkpoints of ([\d.]+) kB.*Set run.keep=(\d+)", warning["message"])
    assert warning["step"] == 0 and float(found[1]) * 1000 == pytest.approx(size, rel=0.1)
    capsys.readouterr()
    train("advised", **settings, **{"run.keep": int(found[2])})
    leave(size // 2)
    train("warned", **settings | {"trainer.steps": 9, "run.keep": 1})  # Deleting the others makes room.
    assert "will not fit" not in capsys.readouterr().err
