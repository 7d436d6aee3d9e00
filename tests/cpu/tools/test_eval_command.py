"""`rltrain eval`, against what runs logged, and against transformers and Gymnasium alone."""

import json
import shutil
from pathlib import Path
from statistics import fmean, stdev

import gymnasium
import numpy as np
import pytest
import tiny
import torch
from demonstrations import COUNTED, record
from off_policy_code import settings as off_policy

import rltrain
from rltrain.cli import main
from rltrain.config.load import given_settings
from rltrain.data.order import derive_seed
from rltrain.tools.eval import evaluate
from rltrain.tools.export import export

ECHO = f"{tiny.REWARDS}:Echo"


@pytest.fixture(scope="module")
def runs(base, tmp_path_factory):
    """A run of each kind. Their answers change at every step, and their training data is gone."""
    folder = tmp_path_factory.mktemp("runs")
    sampled = {"name": "sampled", "path": base["data.train"], "samples": 4, "temperature": 0.9, "pass_score": 0.3}
    settings = {**base, "data.train": shutil.copy(base["data.train"], folder), "optim.lr": 0.01, "seed": 3}
    settings |= {"eval": {"every": 1, "datasets": [{"name": "greedy", "path": base["data.train"]}, sampled]}}
    settings |= {"run.save_every": 1, "trainer.steps": 2, "chat.system_prompt": "bad", "reward.noise": 0.1}
    kinds = {"full": {"model.dtype": "bfloat16"}, "lora": {"model.lora.rank": 2}}
    made = {name: rltrain.train({**settings, **own, "run.dir": folder / name}) for name, own in kinds.items()}
    Path(settings["data.train"]).unlink()
    return made


def score(*arguments):
    Path("scores.json").unlink(missing_ok=True)
    assert main(["eval", *map(str, arguments), "--to", "scores.json"]) == 0
    return json.loads(Path("scores.json").read_text())


def logged(run, step):
    [row] = [row for row in tiny.read_metrics(run) if row["step"] == step]
    return {key: value for key, value in row.items() if key.startswith("eval/")}


def answers(run, step):
    return [json.loads(line) for line in (run / f"answers/step_{step}.jsonl").read_text().splitlines()]


def state(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [folder, *folder.rglob("*")]}


@pytest.mark.parametrize(
    ("kind", "part", "step"),
    [("full", "checkpoints/step_1", 1), ("full", "", 2), ("lora", "checkpoints/step_1", 1), ("lora", "model", 2)],
)
def test_it_gives_what_the_run_logged_and_changes_nothing(runs, monkeypatch, tmp_path, kind, part, step):
    run, before = runs[kind], state(runs[kind])
    monkeypatch.setattr(torch.optim, "AdamW", None)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    result = score(run / part)
    assert (result["step"], result["metrics"], result["answers"]) == (step, logged(run, step), answers(run, step))
    assert answers(run, step) != answers(run, step - 1)
    assert state(run) == before
    assert [path.name for path in tmp_path.iterdir()] == ["scores.json"]


def test_python_can_export_a_checkpoint_and_score_the_export(runs):
    run = runs["lora"]
    path, form, step = export(run / "checkpoints/step_1", "exported")
    scores = evaluate(path, run / "config.yaml")
    assert (form, step, scores.metrics, scores.rows) == ("adapter", 1, logged(run, 1), answers(run, 1))
    assert scores.sets["greedy"]["reward"] == logged(run, 1)["eval/greedy/reward"]


def test_a_run_s_config_scores_the_untrained_model_and_the_table_has_the_figures(runs, capsys):
    run, figures = runs["lora"], logged(runs["lora"], 0)
    capsys.readouterr()
    assert score(run / "config.yaml")["metrics"] == figures
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    for metric in ("reward", "pass@1", "pass@4"):
        value, low, high = (f"{figures[f'eval/sampled/{metric}{end}']:.3f}" for end in ("", "_low", "_high"))
        counts = ["12", "48", "0", f"{figures['eval/sampled/tokens']:.1f}"] if metric == "reward" else []
        assert ["sampled", metric, value, low, "to", high, *counts] in rows


def test_a_plain_model_answers_an_environment_s_test_tasks_as_transformers_does(models):
    result = score(models(), f"env.id={ECHO}", "env.args.worth=3", "rollout.max_new_tokens=20", "reward.workers=1")
    oracle, tokenizer, expected = tiny.load_oracle(models()), tiny.make_tokenizer(), []
    for letter in "abcd":
        ids = tokenizer(f"<s><user>{letter}?<end><assistant>", add_special_tokens=False, return_tensors="pt").input_ids
        said = oracle.generate(ids, max_new_tokens=20, do_sample=False)[0, ids.shape[1] :]
        expected.append(tokenizer.decode(said).removesuffix("<end>"))
    assert [answer["response"] for answer in result["answers"]] == expected
    assert result["metrics"]["eval/test/reward"] == fmean(3 * (a in b) for a, b in zip("abcd", expected, strict=True))


def test_typed_settings_replace_the_stored_ones_and_those_of_a_lost_cluster_are_dropped(runs, base):
    run = shutil.copytree(runs["lora"], Path("run"), ignore=shutil.ignore_patterns("model"))
    stored = given_settings(run / "config.yaml")
    stored["trainer"] |= {"backend": "megatron", "workers": 8}
    stored["cluster"]["address"], stored["distill"]["engine_group"] = "not an address", "teacher"
    stored["rollout"]["engine_groups"] = [
        {"name": "main", "frozen": False, "model": "gone"},
        {"name": "teacher", "frozen": True, "model": "gone"},
    ]
    (run / "config.yaml").write_text(json.dumps(stored))
    sets = f"eval.datasets=[{{name: few, path: {base['data.train']}, limit: 2}}]"
    result = score(run, sets, f"reward.function={tiny.REWARDS}:constant", "reward.args.value=7")
    assert [answer["response"] for answer in result["answers"]] == [one["response"] for one in answers(run, 2)[:2]]
    assert result["metrics"]["eval/few/reward"] == 7


def test_a_reward_that_always_fails_is_an_error_and_the_answers_are_kept(runs, capsys):
    failing = [f"reward.function={tiny.REWARDS}:fails_from_row", "reward.args.first=0"]
    assert main(["eval", str(runs["full"]), *failing, "--to", "scores.json"]) == 1
    assert "No response to greedy was scored" in capsys.readouterr().err
    assert len(json.loads(Path("scores.json").read_text())["answers"]) == 60


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("", "Name a model"),
        ("{run} {model}", "one name too many"),
        ("{run} --seed 1", "unrecognized arguments"),
        ("{run} optim.lr=1", "optim.lr has no effect on an evaluation."),
        ("{run} rollout.temperature=0.5", "Use eval.temperature."),
        ("{run} data.train=a.jsonl", "data.test="),
        ("{run} eval.temprature=1", "Did you mean eval.temperature?"),
        ("{run} eval.datasets=3", "eval.datasets: should be a valid list"),
        ("{run} kind=control", "does not fit"),
        ("{run} --to {run}/metrics.jsonl", "already exists"),
        ("{run} missing.yaml", "missing.yaml"),
        ("{run} model.path={model}", "is neither"),
        ("{model}", "There is nothing to score"),
        ("runs/missing", "does not exist"),
    ],
)
def test_bad_input_is_refused_by_name(runs, models, capsys, given, message):
    assert main(["eval", *(word.format(run=runs["full"], model=models()) for word in given.split())]) == 2
    assert message in capsys.readouterr().err


PPO = {"env.num_envs": 2, "rollout.steps_per_env": 16, "algorithm.minibatch_size": 16, "trainer.total_env_steps": 64}
EVERY_STEP = {"eval": {"episodes": 5, "every": 1}, "run.save_every": 1, "optim.lr": 0.01}


def assert_logged(run, part, step):
    before, result = state(run), score(run / part)
    assert {key: result["metrics"][key] for key in logged(run, step)} == logged(run, step)
    assert result["step"] == step and state(run) == before
    return result


def test_a_control_checkpoint_gives_the_logged_return_and_exports_the_policy_that_earns_it(capsys):
    run = rltrain.train({"env.id": "gymnasium:CartPole-v1", **PPO, **EVERY_STEP})
    assert logged(run, 1) != logged(run, 2)
    result = assert_logged(run, "checkpoints/step_1", 1)
    assert_logged(run, "", 2)
    returns = [episode["return"] for episode in result["episodes"]]
    assert result["metrics"]["eval/return_high"] == pytest.approx(fmean(returns) + 2.776 * stdev(returns) / 5**0.5)

    assert main(["export", str(run / "checkpoints/step_1"), "--to", "policy"]) == 0
    policy, env = torch.export.load("policy/policy.pt2").module(), gymnasium.make("CartPole-v1")
    observation, total, over = env.reset(seed=derive_seed(0, "eval") % 2**31)[0], 0, False
    while not over:
        observation, reward, over, _, _ = env.step(policy(torch.from_numpy(observation)[None])[0].numpy())
        total += reward
    assert total == returns[0]
    assert score("policy", "env.id=gymnasium:CartPole-v1", "eval.episodes=1")["metrics"]["eval/return"] == total

    for given, message in [
        ([], "env.id is not set"),
        (["env.id=gymnasium:Acrobot-v1"], "the observation_space of gymnasium:Acrobot-v1"),
        (["algorithm.gamma=0.5"], "no effect on an evaluation"),
    ]:
        assert main(["eval", "policy", *given]) == 2
        assert message in capsys.readouterr().err


def test_the_agents_of_an_episode_count_as_one_in_the_interval():
    relay = {"kind": "control", "env": {"id": f"{tiny.SUPPORT / 'ppo_code.py'}:Relay", "args": {"bonus": 5}}}
    result = assert_logged(rltrain.train({**relay, **PPO, **EVERY_STEP}), "checkpoints/step_1", 1)
    rows = result["episodes"]
    assert [(row["episode"], row["agent"]) for row in rows] == [(i, a) for i in range(5) for a in ("first", "second")]
    means = np.reshape([row["return"] for row in rows], (5, 2)).mean(1)
    assert result["metrics"]["eval/return_low"] == pytest.approx(fmean(means) - 2.776 * stdev(means) / 5**0.5)


@pytest.mark.parametrize("name", ["dqn", "sac", "bc"])
def test_every_other_algorithm_s_checkpoint_exports_what_its_run_did(name):
    if name == "bc":
        changes = off_policy(name, None, {"data.train": record("data", COUNTED), "data.epochs": 2})
    else:
        changes = off_policy(name, "Counter", {"trainer.total_env_steps": 24, "buffer.on_disk": True})
    run = rltrain.train({**changes, "run.dir": "run"})
    assert main(["export", str(max(run.glob("checkpoints/step_*"))), "--to", "policy"]) == 0
    for file in ("policy.safetensors", "policy.json"):
        assert Path("policy", file).read_bytes() == (run / "model" / file).read_bytes()
