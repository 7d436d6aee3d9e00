"""What control runs share, whatever the algorithm: settings, counting, evaluation, stopping and resuming."""

import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from safetensors.torch import load_file

import rltrain
from rltrain import ControlConfig, InputError, RunInterruptedError, RunStoppedError
from rltrain.cli import main
from rltrain.config.load import load_config
from rltrain.control.replay import ReplayBuffer

ROOT = Path(__file__).parents[3]
CARTPOLE = "env.id=gymnasium:CartPole-v1"
CORRIDOR = {"kind": "control", "env.id": f"{tiny.SUPPORT / 'control_code.py'}:Corridor"}
SHORT = {
    "env.id": "gymnasium:CartPole-v1",
    "env.num_envs": 2,
    "rollout.steps_per_env": 16,
    "algorithm.minibatch_size": 16,
    "algorithm.update_epochs": 2,
    "trainer.total_env_steps": 96,
    "eval.episodes": 2,
}


@pytest.fixture
def control(tmp_path):
    return lambda name="run", **changes: rltrain.train({**SHORT, "run.dir": tmp_path / name, **changes})


def state(run, step):
    return load_file(run / f"checkpoints/step_{step}/policy/state.safetensors")


def same(ours, theirs):
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["kind=control"], "env.id is not set"),
        (["env.id=CartPole-v1"], "set kind=control, or give env.id a library's prefix"),
        (["kind=language", CARTPOLE], "needs kind=control"),
        ([CARTPOLE, "model.path=gpt2"], "model.path is a setting of kind=language only"),
        (["model.path=gpt2", "env.num_envs=2"], "env.num_envs is a setting of kind=control only"),
        ([CARTPOLE, "algorithm.gama=0.9"], "Did you mean algorithm.gamma?"),
        ([CARTPOLE, "algorithm.gamma=1.5"], "algorithm.gamma"),
        ([CARTPOLE, "buffer.capacity=9"], "no effect with algorithm.name=ppo. It is for dqn and sac"),
        ([CARTPOLE, "algorithm.name=dqn", "algorithm.clip=0.1"], "It is for ppo"),
        ([CARTPOLE, "algorithm.name=dqn", "buffer.alpha=0.1"], "without buffer.prioritized"),
        ([CARTPOLE, "algorithm.name=dqn", "trainer.total_env_steps=10"], "before its first update"),
        ([CARTPOLE, "eval.episodes=0", "eval.every=2"], "with eval.episodes=0"),
        ([CARTPOLE, "algorithm.name=dqn", "model.hidden=[]", "model.activation=tanh"], "without a layer"),
        (["kind=control", "algorithm.name=bc"], "data.train is not set"),
        (["env.id=gymnasium:CartPol-v1"], "CartPole"),
        ([CARTPOLE, "env.args={speed: 2}"], "speed"),
        ([CARTPOLE, "trainer.device=cuda"], "no GPU"),
        (["kind=control", "env.id=gsm8k"], "gsm8k"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing_behind(overrides, message, capsys, tmp_path):
    assert main(["train", *overrides]) == 2
    error = capsys.readouterr().err
    assert message in error and "Traceback" not in error
    assert list(tmp_path.iterdir()) == []


def test_a_logger_that_is_not_installed_is_refused(monkeypatch):
    monkeypatch.setattr("rltrain.config.schema.run.find_spec", lambda name: None)
    with pytest.raises(InputError, match="needs the tensorboard extra"):
        load_config(None, [CARTPOLE, "log.tensorboard=true"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env.args.key": "action_mask"}, r"move observation\.inner\.action_mask to the top level"),
        ({"model.normalize_observations": False}, "normalize_observations has no effect"),
    ],
)
def test_what_the_observations_make_idle_is_refused(control, changes, message):
    with pytest.raises(InputError, match=message):
        control(**CORRIDOR | {"env.id": CORRIDOR["env.id"].replace(":Corridor", ":Flags")}, **changes)


def test_defaults_follow_the_algorithm_in_every_form_of_config():
    given = {"env": {"id": "gymnasium:Pendulum-v1"}, "algorithm": {"name": "sac"}}
    config = load_config(given)
    assert load_config(ControlConfig(**given)) == load_config(config) == config
    assert config.algorithm.tau and config.algorithm.clip is None
    ppo = {"env": given["env"]}
    assert load_config(ControlConfig(**ppo)).optim.max_grad_norm == load_config(ppo).optim.max_grad_norm == 0.5
    assert load_config(ControlConfig(**ppo).model_dump()) == load_config(ppo)
    assert load_config(ControlConfig(**ppo, optim={"max_grad_norm": None})).optim.max_grad_norm is None


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/control/*.yaml")), ids=lambda path: path.name)
def test_every_example_is_a_valid_config(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert load_config(path).kind == "control"


def test_steps_and_episodes_are_counted_across_the_steps_of_a_run(control):
    rows = tiny.read_metrics(control(**CORRIDOR, **{"env.args": {"length": 20}, "trainer.total_env_steps": 65}))
    assert [(row["step"], row["env_steps"]) for row in rows] == [(1, 32), (2, 64), (3, 96)]
    assert [(row["episode/count"], row["episode/return"]) for row in rows] == [(0, None), (2, 20), (2, 20)]
    assert (rows[-1]["eval/return"], rows[-1]["eval/count"]) == (20, 2) and "eval/return" not in rows[0]


def test_evaluation_plays_the_episodes_asked_for_and_cuts_off_endless_ones(control):
    last = tiny.read_metrics(
        control(**CORRIDOR, **{"env.args": {"length": -1}, "eval": {"episodes": 5, "max_steps": 7}})
    )
    assert (last[-1]["eval/count"], last[-1]["eval/length"]) == (5, 7)


def test_the_stored_config_repeats_the_run_and_evaluating_changes_nothing(control, tmp_path):
    first = control()
    settings = yaml.safe_load((first / "config.yaml").read_text())
    again = rltrain.train({**settings, "run.dir": tmp_path / "again", "eval.every": 1})
    assert same(state(first, 3), state(again, 3))
    assert all(row["eval/return"] for row in tiny.read_metrics(again))
    assert not same(state(first, 3), state(control("other", seed=1), 3))


def test_the_rate_follows_its_schedule(control):
    rows = tiny.read_metrics(control(optim={"lr": 1e-3, "warmup_steps": 2}))
    assert [row["lr"] for row in rows] == pytest.approx([5e-4, 1e-3, 1e-3])


def test_a_resumed_run_ends_with_the_same_bits_where_episodes_end_with_the_steps(control):
    changes = {**CORRIDOR, "env.args": {"length": 8}, "run.save_every": 1}
    whole, parts = control("whole", **changes), control("parts", **changes, **{"trainer.total_env_steps": 32})
    assert main(["train", f"run.dir={parts}", "trainer.total_env_steps=96"]) == 0
    assert same(state(whole, 3), state(parts, 3)) and not same(state(parts, 1), state(parts, 3))
    assert [row["env_steps"] for row in tiny.read_metrics(parts)] == [32, 64, 96]


def test_a_finished_run_is_left_alone_and_another_is_refused_its_folder(control, capsys):
    before = (control() / "metrics.jsonl").read_bytes()
    assert (control() / "metrics.jsonl").read_bytes() == before and "has finished" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"algorithm\.clip"):
        control(**{"algorithm.clip": 0.1})


@pytest.mark.parametrize("change", [{"model.hidden": [8]}, {"model.activation": "relu"}])
def test_a_fork_that_does_not_fit_is_refused(control, change):
    checkpoint = control() / "checkpoints/step_3"
    with pytest.raises(InputError, match="does not fit this run"):
        control("other", **{"run.resume": checkpoint, "trainer.total_env_steps": 200, **change})


def test_a_fork_into_another_environment_keeps_the_other_settings(control):
    first = control(**{"model.activation": "relu", "env.args": {"sutton_barto_reward": True}})
    fork = [f"run.resume={first}/checkpoints/step_3"]
    moved, same_one = (load_config(None, [*fork, f"env.id=gymnasium:CartPole-v{n}"]) for n in (0, 1))
    assert (moved.model.activation, moved.env.num_envs, moved.env.args) == ("relu", 2, {})
    assert same_one.env.args == {"sutton_barto_reward": True}


@pytest.mark.parametrize(
    ("change", "size", "updates"),
    [("optim.lr=0.01", 96, 8), ("env.args.length=7", 32, 0), ("buffer.capacity=500", 32, 0)],
)
def test_a_fork_keeps_the_replay_buffer_only_where_it_still_applies(tmp_path, change, size, updates):
    dqn = {"algorithm": {"name": "dqn", "warmup_env_steps": 40}, "env.num_envs": 2, "rollout.steps_per_env": 16}
    first = rltrain.train({**CORRIDOR, **dqn, "trainer.total_env_steps": 64, "run.dir": tmp_path / "first"})
    fork = [f"run.resume={first}/checkpoints/step_2", f"run.dir={tmp_path}/fork", "trainer.total_env_steps=160"]
    assert main(["train", *fork, change]) == 0
    rows = tiny.read_metrics(tmp_path / "fork")
    assert (rows[0]["buffer/size"], rows[0]["updates"], rows[-1]["updates"]) == (size, updates, 8)


@pytest.mark.posix
def test_a_signal_saves_the_step_under_way(control, tmp_path):
    with pytest.raises(RunInterruptedError, match="step_2"):
        control(**CORRIDOR, **{"env.args": {"fault": "signal", "at": 20}})
    assert state(tmp_path / "run", 2) and not (tmp_path / "run/model").exists()


@pytest.mark.posix
def test_a_signal_to_the_whole_job_spares_the_environments_processes(tmp_path):
    args = {"vectorize": "async", "fault": "group signal", "at": 20}
    settings = SHORT | {"env.id": "gymnasium:control_code:Corridor-v0", "env.args": args, "run.dir": str(tmp_path)}
    command = [sys.executable, "-c", f"import rltrain; rltrain.train({settings})"]
    here = tiny.SUPPORT
    done = subprocess.run(command, cwd=here, start_new_session=True, capture_output=True, text=True, timeout=120)
    assert "Stopped after step 2" in done.stderr and state(tmp_path, 2)


@pytest.mark.posix
def test_a_signal_abandons_an_evaluation_and_the_resumed_run_makes_up_for_it(control, tmp_path):
    # Training moves each copy 48 times, so only the evaluation gets to the signal.
    changes = {**CORRIDOR, "env.args": {"length": 80, "fault": "signal", "at": 60}}
    with pytest.raises(RunInterruptedError, match="step_3"):
        control(**changes)
    assert "eval/return" not in tiny.read_metrics(tmp_path / "run")[-1]
    rows = tiny.read_metrics(control(**changes, **{"eval.max_steps": 50}))
    assert [row.get("eval/return") for row in rows] == [None, None, 50] and (tmp_path / "run/model").is_dir()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("reward", "step 2, the environment's reward was NaN or infinite"),
        ("observation", "step 2, the environment's observation was NaN or infinite"),
        ("infinity", "step 2, the environment's observation was NaN or infinite"),
        ("reset", "step 2, the environment's observation was NaN or infinite"),
        ("raise", r"no such door.*control_code\.py|control_code\.py.*no such door"),
    ],
)
def test_a_faulty_environment_stops_the_run_which_saves_the_step_before(control, tmp_path, fault, message):
    with pytest.raises(RunStoppedError, match=f"({message}).*step_1"):
        control(**CORRIDOR, **{"env.args": {"fault": fault, "at": 22}})
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step_1"]
    whole = control("whole", **CORRIDOR, **{"run.save_every": 1, "eval.episodes": 0})
    assert same(state(tmp_path / "run", 1), state(whole, 1))


@pytest.mark.parametrize("fault", ["reward", "observation", "reset"])
def test_what_is_not_finite_stays_out_of_the_buffer_that_a_stopped_run_saves(tmp_path, fault):
    settings = {**CORRIDOR, "env.num_envs": 2, "rollout.steps_per_env": 16, "trainer.total_env_steps": 96}
    settings |= {"algorithm": {"name": "dqn", "warmup_env_steps": 8, "minibatch_size": 4}, "buffer.capacity": 100}
    with pytest.raises(RunStoppedError, match=r"step 2, the environment's.*step_1"):
        rltrain.train({**settings, "run.dir": "run", "env.args": {"fault": fault, "at": 22}})
    buffer = ReplayBuffer.load("run/checkpoints/step_1/policy/replay")
    assert len(buffer) >= 32 and all(column.isfinite().all() for column in buffer.sample(5000).values())


def test_a_control_run_loads_nothing_of_the_language_stack():
    code = f"import rltrain, sys; rltrain.train({SHORT}); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"torch", "transformers", "ray", "datasets"} & set(loaded) == {"torch"}
