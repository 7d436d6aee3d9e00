"""`rltrain report`: the page's data, and what a run keeps for it."""

import errno
import json
import logging
import random
import re
import shutil
import string
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from xml.etree import ElementTree

import pytest
import tiny
from reports import CALL, control_run, episode, long_rows, report, shown, stored_run

import rltrain
from rltrain.cli import main
from rltrain.errors import RunStoppedError
from rltrain.runs import answers, rollout_files, warning_file
from rltrain.runs.warning_file import Entry
from rltrain.tools.report import page

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    """A real run, whose model is gone. Its rewards tie, and most of its answers are cut off."""
    folder = tmp_path_factory.mktemp("trained")
    model = shutil.copytree(base["model.path"], folder / "start")
    settings = {
        "model.path": str(model),
        "reward.function": f"{tiny.REWARDS}:by_row",
        "rollout.save": True,
        "rollout.stop": ["\\n"],
        "eval.datasets": [{"name": "own", "path": base["data.train"]}],
    }
    run = rltrain.train({**base, **settings, "run.dir": folder / "language"})
    shutil.rmtree(model)
    (run / "model/tokenizer.json").unlink()
    return run


def test_a_run_is_reported_without_its_model(trained):
    [run], rows = report(trained), tiny.read_metrics(trained, times=True)
    assert run["state"]["word"] == "finished" and run["samples"]["notes"] == []
    assert run["series"]["entropy"]["points"] == [pytest.approx([r["step"], r["entropy"]], rel=1e-4) for r in rows[1:]]
    keys = ["step", "eval/own/reward", "eval/own/reward_low", "eval/own/reward_high"]
    assert run["series"][keys[1]]["points"] == [pytest.approx([rows[n][key] for key in keys], rel=1e-4) for n in (0, 3)]
    assert run["time"]["Training"] == pytest.approx(sum(row["time/train"] for row in rows[1:]))
    total = sum(row.get("time/step", 0) + row.get("time/eval", 0) for row in rows)
    assert sum(run["time"].values()) == pytest.approx(total, abs=1e-3)

    def text(segment, sampled):
        return "".join(
            tiny.TOKENS[i] for i, on in zip(segment.token_ids, segment.loss_mask, strict=True) if on == sampled
        )

    saved = rollout_files.read(trained / "rollouts/step_2.parquet")
    expected = [
        (t.group, t.reward, [("prompt", text(s, False)), ("policy", text(s, True))]) for t in saved for s in t.segments
    ]
    assert sorted((one["group"], one["reward"], one["turns"]) for one in shown(run, step=1)) == sorted(expected)
    said = answers.read(trained / "answers", 3)
    assert sorted(one["turns"][1][1] for one in shown(run, 1, -1)) == sorted(answer.response for answer in said)


def test_a_run_keeps_its_warnings_even_from_before_it_had_a_folder(trained):
    early, *later = report(trained)[0]["warnings"]
    assert early["first"] == 0 and early["what"] == "rollout.stop holds a backslash and an n."
    [ties] = [warning for warning in later if warning["what"].startswith("all groups tie")]
    assert ties["first"] == 1 and "rollout.temperature" in ties["more"]


def test_a_run_that_a_check_stopped_says_why_and_its_repeated_warning_is_shown_once(train, tmp_path):
    Path("broken.py").write_text("def score(response):\n    raise KeyError('no table')\n")
    with pytest.raises(RunStoppedError) as stop:
        train(**{"reward.function": "broken.py:score", "reward.patience": 2})
    [run] = report(tmp_path / "run")
    assert run["state"]["word"] == "stopped" and run["state"]["text"].startswith("Stopped after step 1. The reward has")
    assert run["state"]["text"].partition(". ")[2] in str(stop.value)
    [failed] = [warning for warning in run["warnings"] if "no table" in warning["more"]]
    assert (failed["first"], failed["last"], failed["count"]) == (1, 2, 2) and "reward.on_error" in failed["advice"]
    assert run["state"]["next"].endswith("Mend the cause, then run:")
    assert {one["failure"] for one in shown(run)} == {"error"}


def test_a_resumed_run_drops_the_warnings_of_the_steps_that_it_repeats(tmp_path):
    log, ended = logging.getLogger("rltrain.any"), [0]
    with pytest.raises(ValueError, match="bad"), warning_file.recording(tmp_path, lambda: ended[0]):
        for step in (1, 2):
            log.warning(f"in {step}")
            ended[0] = step
        raise ValueError("bad")
    assert warning_file.read(tmp_path) == [Entry(1, "in 1"), Entry(2, "in 2"), Entry(2, "ValueError: bad.", True)]
    with warning_file.recording(tmp_path, lambda: 1):
        log.warning("again")
    assert warning_file.read(tmp_path) == [Entry(1, "in 1"), Entry(2, "again")]


def test_a_control_run_is_reported_beside_a_language_run(trained):
    _, run = report(trained, control := control_run("cart"))
    rows = tiny.read_metrics(control, times=True)
    assert [steps for _, steps in run["clock"].values()] == [row["env_steps"] for row in rows]
    mean, deviation = rows[-1]["eval/return"], rows[-1]["eval/return_std"]
    assert run["series"]["eval/return"]["last"] == [rows[-1]["step"], mean, mean - deviation, mean + deviation]
    assert run["time"]["Environment"] == pytest.approx(sum(row["time/env"] for row in rows))


def test_a_run_that_is_going_or_was_killed_is_reported_and_left_as_it_is(trained):
    folder = Path(shutil.copytree(trained, "run", ignore=shutil.ignore_patterns("model", "checkpoints", "tokenizer.*")))
    for name in ("metrics.jsonl", "warnings.jsonl", "rollouts/step_3.parquet"):
        (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    (folder / "run.json").write_text(json.dumps(json.loads((folder / "run.json").read_text()) | {"finished_at": None}))
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    [run] = report(folder)
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before
    assert run["state"]["word"] == "unfinished" and run["series"]["entropy"]["last"][0] == 2
    as_ids, damaged = run["samples"]["notes"]
    assert "tokenizer.json" in as_ids and "step 3 could not be read" in damaged
    assert all(re.fullmatch(r"[\d ]+", text) for one in shown(run) for _, text in one["turns"])
    (folder / ".owner").touch()
    assert report(folder)[0]["state"]["word"] == "running"


def test_the_stopped_runs_of_an_earlier_release_say_once_that_they_stopped_and_how_to_go_on():
    folders = sorted((ROOT / "tests/cpu/unfinished/runs").iterdir())
    for folder, run in zip(folders, report(*folders), strict=True):
        state = run["state"]
        assert state["text"].count("Stopped after") == 1 and "by a signal" in state["text"]
        assert str(folder / "checkpoints/step_1") in state["next"] and str(folder) in state["command"]


def test_a_run_whose_model_could_not_be_written_says_why(train, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device", "model/tokenizer.json")

    monkeypatch.setattr("transformers.PreTrainedTokenizerBase.save_pretrained", refuse)
    with pytest.raises(RunStoppedError):
        train(**{"trainer.steps": 1})
    state = report(tmp_path / "run")[0]["state"]
    assert state["word"] == "stopped" and "No space left on device" in state["text"] and "step_1" in state["next"]


def test_a_reward_that_was_edited_before_a_resume_is_named_with_its_step(train):
    for steps, worth in [(1, 1), (2, 100)]:
        Path("reward.py").write_text(f"def score(response):\n    return {worth} * len(response)\n")
        folder = train(**{"reward.function": "reward.py:score", "trainer.steps": steps})
    length, code = report(folder)[0]["changes"]
    assert length == "After step 1: trainer.steps changed from 1 to 2."
    assert code.startswith(f"After step 1: {Path('reward.py').absolute()} changed")


def test_a_secret_that_a_folder_holds_stays_off_the_page():
    key = 'Zk4"p9Qw7Lr2Vb8x'
    folder = stored_run("run", [{"step": 1}], {1: [episode(["?", "a", f"401: {key}", "b"])]}, **{"env.args.a": "HERE"})
    judge = "terms: [{judge: {base_url: 'http://localhost/v1?api-key=Hy62mQx9Lw'}}]"
    config = (folder / "config.yaml").read_text().replace("a: HERE", f"password: {key}").replace("terms: []", judge)
    (folder / "config.yaml").write_text(config)
    entries = [{"step": 1, "message": f"Refused {key}.", "stopped": stopped} for stopped in (False, True)]
    tiny.write_jsonl(folder / "warnings.jsonl", entries)
    [run] = report(folder)
    assert run["settings"]["env.args.password"] == "env:PASSWORD"
    assert shown(run)[0]["turns"][2][1] == "401: env:PASSWORD"
    assert "env:BASE_URL" in run["settings"]["reward.terms"] and "Hy62" not in json.dumps(run)
    assert key[4:] not in Path("page.html").read_text(encoding="utf-8")


def test_turns_tool_calls_and_rewritten_contexts_are_told_apart():
    played = episode(["Add.", CALL, "4", "Four?", "Sure?", "Yes."], ["In short:", "<tool_call>{"])
    [run] = report(stored_run("run", [{"step": 1, "tools/calls": 1}], {1: [played]}))
    roles = ["prompt", "policy", "tool", "policy", "environment", "policy", "rewritten", "policy"]
    assert [role for role, _ in shown(run)[0]["turns"]] == roles
    turns = run["samples"]["sources"][0]["steps"][0]["attempts"][0]["turns"]
    assert turns[1]["calls"] == ['add({"a": "<b>2</b>"})'] and "not valid JSON" in turns[-1]["calls"][0]


def test_a_long_run_fits_its_budget_and_keeps_its_extremes(monkeypatch):
    monkeypatch.setattr(page, "SAMPLE_BYTES", 200_000)
    draw, rows = random.Random(0), long_rows()
    rewards = [draw.random() for _ in range(12)]

    def batch():
        texts = ("".join(draw.choices(string.ascii_letters, k=500)) for _ in rewards)
        return [episode(["?", text], reward=rewards[n], group=n // 3) for n, text in enumerate(texts)]

    folder = stored_run("run", rows, {step: batch() for step in range(20, 2001, 20)})
    tiny.write_jsonl(folder / "warnings.jsonl", [{"step": 60, "message": "Look here."}])
    [run] = report(folder)
    assert len(json.dumps(run["samples"])) < 250_000 and Path("page.html").stat().st_size < 350_000
    [source] = run["samples"]["sources"]
    assert (len(source["steps"]), source["saved"]) == (50, 100) and {20, 60, 2000} < {
        s["step"] for s in source["steps"]
    }
    assert len(shown(run)) < source["steps"][0]["total"] == 12
    kept = [one["reward"] for one in shown(run)]
    assert [min(kept), max(kept)] == pytest.approx([min(rewards), max(rewards)], rel=1e-5)
    assert fmean(kept) <= fmean(rewards)
    points = run["series"]["grad_norm"]["points"]
    assert len(points) == 500 and [point for point in points if point[1] != 1] == [[1236, 125.75, 1, 500]]


def test_a_huge_episode_loses_its_middle_and_says_so():
    played = [episode(["?", "a" * 50_000 + "z"]), episode(["q", "a"] * 200, group=1)]
    long, many = shown(report(stored_run("run", [], {1: played}))[0])
    head, count, tail = re.fullmatch(
        r"(a+)\n\[\.\.\. ([\d,]+) characters left out \.\.\.\]\n(.+)", long["turns"][1][1]
    ).groups()
    assert head + "a" * int(count.replace(",", "")) + tail == "a" * 50_000 + "z<|end|>" and len(head + tail) <= 24_000
    assert len(many["turns"]) == 121 and ("gap", "280 turns left out") in many["turns"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Usage: rltrain report RUN"),
        (["nowhere"], "nowhere does not exist"),
        (["runs"], "Name the runs inside it, such as"),
        (["runs/damaged"], "config.yaml can take its place"),
        (["runs/newer"], "Upgrade"),
        (["runs/good", "--step", "7"], "step 7 has no saved responses"),
        (["runs/good", "--to", "runs/good/metrics.jsonl"], "ends in .html"),
        (["runs/good", "--to", "runs/good/config.yaml/page.html"], "Cannot write"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(capsys, arguments, message):
    stored_run("runs/good", [{"step": 1}])
    (stored_run("runs/damaged", []) / "config.yaml").write_text("kind: [")
    (stored_run("runs/newer", []) / "run.json").write_text('{"rltrain_format_version": 99, "id": "a"}')
    assert main(["report", *arguments]) == 2 and message in capsys.readouterr().err
    assert not list(Path().rglob("*.html")) and tiny.read_metrics("runs/good") == [{"step": 1}]


def test_the_command_loads_no_torch_and_writes_into_the_runs_folder():
    folder = stored_run("run", [{"step": 1}], {1: [episode(["?", "!"])]})
    code = "import sys, rltrain.cli; rltrain.cli.main(['report', 'run']); print('torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output.endswith("False\n") and (folder / "report.html").is_file()


def test_the_readme_curve_has_a_point_for_each_step_and_evaluation(trained):
    subprocess.run(
        [sys.executable, ROOT / "benchmarks/curve_svg.py", trained, "curve.svg", "--title", "a < b"], check=True
    )
    svg, rewards = ElementTree.parse("curve.svg"), [row["reward/mean"] for row in tiny.read_metrics(trained)[1:]]
    heights = [-float(point.split(",")[1]) for point in svg.find("{*}polyline").get("points").split()]
    assert sorted(range(3), key=heights.__getitem__) == sorted(range(3), key=rewards.__getitem__)
    assert len(heights) == 3 and len(svg.findall("{*}circle")) == 2 and svg.find("{*}title").text == "a < b"
