"""Runs that are given Python objects: they train as files do, resume as themselves, and keep no secret."""

import functools
import json
import subprocess
from pathlib import Path

import datasets
import fork_server
import gymnasium
import pandas as pd
import pytest
import tiny

import rlgym
import rltrain
from rltrain import RunStoppedError
from rltrain.cli import main

FILE = """
def reward(response, level):
    return 0.5 * len(set(response)) + level

def advantage(rewards):
    return rewards - rewards.mean()

def loss(logprobs, advantages):
    return -2 * logprobs * advantages

def keep(row):
    return row["level"] != 3
"""


def rows_of(base):
    return [json.loads(line) for line in Path(base["data.train"]).read_text().splitlines()]


def test_objects_train_the_same_weights_as_the_same_code_and_rows_in_files(train, base):
    Path("mine.py").write_text(FILE)
    keys = {"reward.function": "reward", "algorithm.advantage": "advantage", "algorithm.loss": "loss"}
    files = {key: f"mine.py:{name}" for key, name in (keys | {"rollout.filter": "keep"}).items()}
    weight, factor, rows = 0.5, -2, rows_of(base)

    async def reward(response, level):
        return weight * len(set(response)) + level

    objects = {
        "reward.function": reward,
        "algorithm.advantage": lambda rewards: rewards - rewards.mean(),
        "algorithm.loss": lambda logprobs, advantages: factor * logprobs * advantages,
        "rollout.filter": lambda row: row["level"] != 3,
        "data.train": [pd.DataFrame(rows[:6]), datasets.Dataset.from_list(rows[6:])],
        "data.test": datasets.DatasetDict(test=datasets.Dataset.from_list(rows)),
    }
    tiny.assert_same_run(train("objects", **objects), train("files", **files, **{"data.test": base["data.train"]}))


def test_a_control_run_takes_a_lambda_and_resumes(tmp_path):
    def run(steps):
        env = {"id": lambda wrap: wrap(gymnasium.make("CartPole-v1")), "num_envs": 2}
        env["args"] = {"wrap": functools.partial(gymnasium.wrappers.TimeLimit, max_episode_steps=3)}
        settings = {"kind": "control", "env": env, "rollout.steps_per_env": 8, "algorithm.minibatch_size": 16}
        return rltrain.train(settings | {"trainer.total_env_steps": steps, "run.dir": tmp_path / "run"})

    run(16)
    assert [row["episode/return"] for row in tiny.read_metrics(run(32)) if row["step"]] == [3, 3]


def test_an_episodes_objects_reach_its_worker_and_still_share_what_they_shared(train, capfd):
    store = {}

    def put(value: int):
        store["value"] = value

    def get():
        return store["other"]

    class Sum(rlgym.TextEnv):
        def __init__(self, bonus):
            self.bonus = bonus

        def tools(self, task):
            return [get]

        def score(self, response, task):
            return store["value"] + self.bonus

    def parse(text):
        return [rlgym.ToolCall("put", {"value": 4}), rlgym.ToolCall("get", {})]

    settings = {"env.id": Sum(0.5), "agent": {"tools": [put], "call_format": parse, "max_turns": 2}}
    settings |= {"trainer.steps": 1, "reward.function": None, "rollout.stop": tiny.TOKENS}
    metrics = tiny.read_metrics(train(**settings))[-1]
    assert (metrics["reward/mean"], metrics["tools/errors"]) == (4.5, 1) and not store
    assert capfd.readouterr().err.count('in get: return store["other"]') == 1


SCRIPT = """
import os
from pathlib import Path
import rltrain

def run(base, factor):
    words = set("abcdefgh")

    def keep(rewards):
        if os.environ.get("BREAK") and any(path.stat().st_size for path in Path("runs").glob("*/metrics.jsonl")):
            raise OSError
        return True

    reward = lambda response: factor * len(words & set(response))
    rows = [f"abc {i}?" for i in range(6)]
    return rltrain.train(base | {"reward.function": reward, "rollout.filter": keep, "data.train": rows})
"""


def interrupted(monkeypatch, call):
    """Ends a run after its first step, and gives its folder."""
    before = set(Path("runs").glob("*"))
    with monkeypatch.context() as patch, pytest.raises(RunStoppedError):
        patch.setenv("BREAK", "yes")
        call()
    [folder] = set(Path("runs").glob("*")) - before
    return folder.absolute()


def test_a_run_without_a_folder_is_continued_only_by_the_same_objects_from_any_process(base, monkeypatch, capsys):
    settings, scope = {k: str(v) if isinstance(v, Path) else v for k, v in base.items()}, {"__name__": "__main__"}
    exec(compile(SCRIPT, "script.py", "exec"), scope)
    first = interrupted(monkeypatch, lambda: scope["run"](settings, 1))
    other = scope["run"](settings, 2)
    assert other != first and f"its reward.function differs from that of {first}" in capsys.readouterr().out

    command = fork_server.python(f"{SCRIPT}\nprint(run({settings}, 1))")
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == str(first) and "Resuming" in done.stdout + done.stderr
    assert [row["step"] for row in tiny.read_metrics(first)] == [1, 2, 3]
    assert json.loads((first / "run.json").read_text())["changes"] == []


def test_in_a_named_folder_other_code_goes_on_with_a_warning_and_other_rows_are_refused(train, base, capsys):
    def run(steps, reward, rows=None):
        return train(**{"trainer.steps": steps, "reward.function": reward, "data.train": rows or rows_of(base)})

    run(1, lambda response: 1.0)
    folder = run(2, lambda response: 2.0)
    assert [row["reward/mean"] for row in tiny.read_metrics(folder)] == [1, 2]
    warned = capsys.readouterr().err
    assert "reward.function has changed since the run last started" in warned
    assert "was trained to step 1 with another reward.function" in warned
    kept = [(folder / f"code/step_{step}/reward.function.py").read_text().splitlines()[1] for step in (0, 1)]
    assert kept == ["lambda response: 1.0", "lambda response: 2.0"]
    assert [one["what"] for one in json.loads((folder / "run.json").read_text())["changes"]] == [
        "trainer.steps",
        "reward.function",
    ]
    with pytest.raises(rltrain.InputError, match=r"holds another run: its data.train is"):
        run(3, lambda response: 2.0, rows_of(base)[1:])

    for command in (["train", f"run.dir={folder}"], ["eval", str(folder), f"data.test={base['data.train']}"]):
        assert main(command) == 2
        said = capsys.readouterr().err.splitlines()[-1]
        assert "reward.function w" in said and "Python object" in said and "file.py:name" in said
    assert main(["report", str(folder)]) == 0
    assert main(["export", str(folder / "checkpoints/step_2"), "--to", "exported"]) == 0
    assert Path("exported/config.json").exists()


def test_a_workers_error_shows_the_users_frames_and_a_closures_key_reaches_no_file(train, capsys):
    api_key = "".join(reversed("drowssap-gnol-a-si-siht"))

    def ask(response):
        raise PermissionError(f"{'x' * 290}{api_key}" if len(response) % 2 else f"refused {api_key}")

    with pytest.raises(RunStoppedError):
        train(**{"reward.function": lambda response: ask(response), "reward.patience": 1})
    warned = capsys.readouterr().err
    assert 'in <lambda>: train(**{"reward.function": lambda response: ask(response)' in warned
    assert f"{__file__} line {ask.__code__.co_firstlineno + 1}, in ask: raise PermissionError(" in warned
    assert "REDACTED" in warned and "rewards/worker.py" not in warned
    assert not [path for path in Path("run").rglob("*") if path.is_file() and api_key[:9].encode() in path.read_bytes()]
