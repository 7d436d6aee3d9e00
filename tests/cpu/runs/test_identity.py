"""A run is what its user chose: it goes on after an upgrade or on another day, with the values that it began with.

The runs in `unfinished` were begun by format version 1's release, under `commands.json`, and stopped after a step.
`unbroken.json` has the rates and rows of the same commands, run to their end by that release.
"""

import json
import math
import shutil
import time
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import tiny
import yaml

from rltrain import InputError, cli

UNFINISHED = Path(__file__).parents[1] / "unfinished"
COMMANDS = json.loads((UNFINISHED / "commands.json").read_text())
FOLDERS = {"named": "mine", "unnamed": "base-748a88", "control": "Pendulum-v1-sac-a73507"}
RECORDER = """
def score(response, log, weights, cap, text):
    with open(log, "a") as file:
        print(ascii([weights, cap, text]), file=file)
    return sum(map(str.isdigit, response))
"""


def rows_by_step(folder):
    files = sorted(Path(folder).glob("rollouts/*.parquet"), key=lambda file: int(file.stem.removeprefix("step_")))
    tables = (pq.read_table(file, columns=["group", "row"]).to_pylist() for file in files)
    return [[row for _, row in sorted({(r["group"], r["row"]) for r in table})] for table in tables]


def stored_config(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


@pytest.fixture
def unfinished(tmp_path):
    shutil.copytree(UNFINISHED, tmp_path, dirs_exist_ok=True)
    shutil.copytree(UNFINISHED.with_name("stored") / "1/base", tmp_path / "base")
    for path in tmp_path.glob("runs/*/config.yaml"):
        path.write_text(path.read_text().replace("/stored", tmp_path.as_posix()))
    return tmp_path / "runs"


@pytest.mark.parametrize(("name", "by_folder"), [*((name, False) for name in COMMANDS), ("unnamed", True)])
def test_a_run_that_the_last_release_left_unfinished_goes_on_as_it_would_have(unfinished, name, by_folder):
    folder = unfinished / FOLDERS[name]
    [first] = tiny.read_metrics(folder, times=True)
    assert cli.main(["train", *([f"run.dir={folder}"] if by_folder else COMMANDS[name])]) == 0
    metrics = tiny.read_metrics(folder, times=True)
    assert metrics[0] == first and (folder / "model").is_dir()
    assert sorted(path.name for path in unfinished.iterdir()) == sorted(FOLDERS.values())
    unbroken = json.loads((UNFINISHED / "unbroken.json").read_text())[name]
    assert [row["lr"] for row in metrics] == unbroken["rates"]
    assert [sorted(rows) for rows in rows_by_step(folder)] == unbroken["rows"]


def test_an_upgraded_run_keeps_its_old_defaults_at_each_later_start_and_is_told_from_another(unfinished, capsys):
    assert cli.main(["train", *COMMANDS["named"]]) == 0
    assert cli.main(["train", *COMMANDS["named"], "data.epochs=2"]) == 0
    assert [row["lr"] for row in tiny.read_metrics(unfinished / "mine")] == [1e-6] * 6
    assert cli.main(["train", *COMMANDS["named"], "data.epochs=3", "rollout.group_size=2"]) == 2
    assert cli.main(["train", *(word for word in COMMANDS["named"] if "group_size" not in word)]) == 2
    assert capsys.readouterr().err.count("holds another run: its rollout.group_size is 4") == 2


def test_a_changed_default_does_not_reach_a_run_that_has_begun(train):
    """As after an upgrade: the folder holds a value that nobody chose, and that is no longer the default."""
    config = train(**{"trainer.steps": 1}) / "config.yaml"
    settings = stored_config("run")
    settings["optim"]["max_grad_norm"] = 0.125
    del settings["algorithm"]["update_epochs"]
    config.write_text(yaml.safe_dump(settings))
    assert stored_config(train())["optim"]["max_grad_norm"] == 0.125
    with pytest.raises(InputError, match=r"optim.max_grad_norm is 0.125, not 1"):
        train(**{"optim.max_grad_norm": 1.0, "trainer.steps": 4})


def test_a_default_that_is_typed_out_is_the_same_run_and_each_change_is_recorded(train):
    train(**{"trainer.steps": 1})
    folder = train(**{"trainer.steps": 2, "seed": 0, "reward.timeout_s": 7})
    changes = json.loads((folder / "run.json").read_text())["changes"]
    assert {(c["step"], c["what"], c["after"]) for c in changes} == {
        (1, "trainer.steps", 2),
        (1, "reward.timeout_s", 7),
    }


@pytest.mark.posix
def test_a_template_that_reads_the_clock_resumes_with_the_date_that_it_began_with(train, models, monkeypatch):
    settings = {"model.path": models(template="{{ strftime_now('%d') }}" + tiny.TEMPLATE), "rollout.save": True}
    try:
        for zone, steps in [("AAA+12", 1), ("BBB-13", 2)]:  # These are never on the same day.
            monkeypatch.setenv("TZ", zone)
            time.tzset()
            folder = train(**settings, **{"trainer.steps": steps})
        today = train("today", **settings, **{"trainer.steps": 1})
    finally:
        monkeypatch.undo()
        time.tzset()

    def days(run):
        return {tuple(ids[:2]) for ids in pq.read_table(run / "rollouts")["token_ids"].to_pylist()}

    assert len(tiny.read_metrics(folder)) == 2 and len(days(folder)) == len(days(today)) == 1
    assert days(folder) != days(today)


@pytest.mark.parametrize(
    ("first", "then"),
    [({"data.epochs": 2}, "trainer.steps=9"), ({"trainer.steps": 4}, "data.epochs=4")],
)
def test_a_run_that_is_given_its_length_another_way_skips_and_repeats_no_row(train, tmp_path, first, then):
    data = tiny.write_jsonl(tmp_path / "ten.jsonl", [{"prompt": f"ab {i}?", "answer": "1"} for i in range(10)])
    train(**{"data.train": data, "rollout.prompts_per_step": 4, "rollout.save": True, "trainer.steps": None} | first)
    assert cli.main(["train", "run.dir=run", then]) == 0
    seen = [row for rows in rows_by_step("run") for row in rows]
    assert Counter(seen) == dict.fromkeys(range(10), 3 if "steps" in then else 4)
    assert all(sorted(seen[start : start + 10]) == list(range(10)) for start in range(0, len(seen), 10))


def test_arguments_and_texts_reach_the_reward_as_typed_before_and_after_a_resume(base, tmp_path):
    text = "-\tfirst\n\N{NO-BREAK SPACE}second:\N{NO-BREAK SPACE}a\n\tthird\n"
    block = "".join(f"      {line}\n" for line in text.splitlines())
    Path("reward.py").write_text(RECORDER)
    Path("mine.yaml").write_text(
        f"reward:\n  function: reward.py:score\n  args:\n    log: {tmp_path / 'seen'}\n"
        f"    weights: {{1: 0.5}}\n    cap: .inf\n    text: |\n{block}",
        encoding="utf-8",
    )
    others = [f"{key}={value}" for key, value in base.items() if key != "reward.function"]
    assert cli.main(["train", "mine.yaml", *others, "trainer.steps=1", "run.dir=run"]) == 0
    assert cli.main(["train", "run.dir=run", "trainer.steps=2"]) == 0
    assert cli.main(["train", "mine.yaml", *others, "trainer.steps=3", "run.dir=run"]) == 0
    seen = Path("seen").read_text().splitlines()
    assert len(seen) >= 36 and set(seen) == {ascii([{1: 0.5}, math.inf, text])}
