"""A control run goes by what its environment returns, and by what its wrappers hide."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import wrapped_code
from safetensors.torch import load_file

import rlgym
import rltrain
from rlgym import registry
from rltrain import InputError, PrioritizedReplayBuffer, RunInterruptedError, RunStoppedError
from rltrain.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")

SHORT = {"kind": "control", "env.num_envs": 2, "rollout.steps_per_env": 16, "trainer.total_env_steps": 64}
SHORT |= {"model.hidden": [16], "eval.episodes": 4, "eval.max_steps": 20}
LEARNS = {"env.num_envs": 8, "trainer.total_env_steps": 1024, "optim.lr": 0.01, "algorithm.update_epochs": 4}
LEARNS |= {"eval.episodes": 16}
DQN = {"algorithm.name": "dqn", "algorithm.warmup_env_steps": 8, "algorithm.minibatch_size": 8}
CLIP = {"ClipReward": {"min_reward": -1, "max_reward": 1}}


def own(name):
    return f"gymnasium:wrapped_code:{name}" if name.endswith("-v0") else f"wrapped_code:{name}"


def train(name, args=None, folder="run", **changes):
    env = {"env.id": name if ":" in name else own(name), "env.args": args or {}}
    return rltrain.train({**SHORT, **env, "run.dir": folder, **changes})


def last(run):
    return tiny.read_metrics(run)[-1]


def exported(run):
    return torch.export.load(run / "model/policy.pt2").module()


def evaluated(source):
    (output := Path("scores.json")).unlink(missing_ok=True)
    assert main(["eval", str(source), "--to", str(output)]) == 0
    return json.loads(output.read_text())["metrics"]


def state(run, step):
    return load_file(Path(run) / f"checkpoints/step_{step}/policy/state.safetensors")


@pytest.mark.parametrize("high", [12_000, 1e12])
def test_an_action_is_learnt_in_any_finite_bounds(high):
    longer = {"rollout.steps_per_env": 64, "trainer.total_env_steps": 6144, "optim.schedule": "linear"}
    run = train("Dial", {"high": high}, **LEARNS | longer)
    assert (exported(run)(torch.tensor([[-1.0], [1.0]])) / high).flatten().tolist() == pytest.approx([0.7] * 2, abs=0.1)


def test_sac_takes_any_finite_bounds_and_normalises_its_observations():
    run = train("Dial", {"high": 1e12}, **DQN | {"algorithm.name": "sac"})
    assert 0 < exported(run)(torch.ones(1, 1)).item() < 1e12
    assert state(run, 2)["networks.critics.encoder.vectors.0.moments.count"] == 64


@pytest.mark.parametrize(
    "args", [{"size": 1e-9}, {"size": 1, "pays": 1e-14}, {"size": 1e-4, "shape": [32, 32, 1], "high": 60_000}], ids=str
)
def test_observations_and_rewards_are_scaled_by_what_is_seen(args):
    changes = {"optim.lr": 0.001, "trainer.total_env_steps": 512} if "shape" in args else {}
    assert last(train("Faint", args, **LEARNS | changes))["eval/return"] == pytest.approx(
        args.get("pays", 1), rel=1e-6, abs=0
    )


def test_a_target_network_scales_pictures_as_the_trained_one_does():
    saved = state(train("Faint", {"size": 1e-4, "shape": [32, 32, 1]}, **DQN), 2)
    scales = [value.item() for name, value in saved.items() if name.endswith("range.scale")]
    assert scales == pytest.approx([1 / 2e-4] * 2)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("Liar", {"lie": "choice"}, r"holds 5, but its space is Discrete\(2\)"),
        ("Liar", {"lie": "picture"}, "holds 0.5, but its space is of type uint8"),
        ("liar", {"lie": "picture", "form": "batched"}, "holds 0.5, but its space is of type uint8"),
        ("liar", {"lie": "shape", "form": "batched"}, r"has shape \(2, 4\)"),
        ("liar", {"lie": "choice", "form": "flattened"}, "holds 5"),
        ("Liar", {"lie": "mask"}, "a mask holds only 0 and 1"),
    ],
)
def test_a_first_observation_outside_its_space_is_refused(name, args, message):
    with pytest.raises(InputError, match=message):
        train(name, args)


@pytest.mark.parametrize(
    ("name", "args", "message", "changes"),
    [
        ("Liar", {"lie": "choice"}, "holds 5", {}),
        ("Liar", {"lie": "byte"}, "holds 300", {}),
        ("Liar", {"lie": "shape"}, r"has shape \(2, 4\)", {}),
        ("liar", {"lie": "choice", "form": "batched"}, "holds 5", DQN),
    ],
)
def test_a_later_one_stops_the_run_which_saves_the_step_before(name, args, message, changes):
    with pytest.raises(RunStoppedError, match=f"{message}.*step_1"):
        train(name, args | {"after": 20}, **changes)


@pytest.mark.parametrize(
    ("name", "args", "changes"),
    [
        ("Doors", {}, DQN),
        ("Doors-v0", {"wrappers": [{"FrameStackObservation": {"stack_size": 2}}]}, {}),
        ("Doors-v0", {"where": "observation", "wrappers": ["FlattenObservation"]}, {}),
        ("Doors-v0", {"where": "observation", "wrappers": [{"FrameStackObservation": {"stack_size": 3}}]}, {}),
        ("doors", {"form": "sync"}, {}),
        ("doors", {"form": "batched"}, {}),
        ("doors", {"form": "flattened vector"}, {}),
        pytest.param("doors", {"form": "async"}, {}, marks=pytest.mark.posix),
    ],
)
def test_no_forbidden_action_is_taken_wherever_the_mask_is(name, args, changes):
    run = train(name, args, **changes)
    assert last(run)["eval/return"] == 5
    parts = json.loads((run / "model/policy.json").read_text())["observation_space"]["spaces"]
    seen = {key: torch.zeros(4, *part["shape"]) for key, part in parts.items()}
    assert exported(run)(seen | {"action_mask": torch.eye(4, dtype=torch.int8)}).tolist() == [0, 1, 2, 3]


def test_an_evaluation_takes_no_action_that_its_mask_forbids():
    changes = {"env.num_envs": 1, "trainer.total_env_steps": 16, "eval.episodes": 6}
    with pytest.raises(RunStoppedError, match=r"In an evaluation, action_mask allowed no action.*step_1"):
        train("Doors", {"where": "observation", "shuts_after": 22}, **changes)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Game-v0", {"wrappers": [CLIP]}),
        pytest.param(
            "Game-v0", {"wrappers": [own("EpisodicLife"), CLIP], "vectorize": "async"}, marks=pytest.mark.posix
        ),
        ("Game-v0", {"wrappers": [own("EpisodicLife"), CLIP]}),
        ("games", {}),
        ("games", {"mode": "SameStep"}),
    ],
)
def test_returns_are_the_game_s_own_while_training_gets_the_wrappers_rewards(name, args):
    run = train(name, args)
    row = last(run)
    assert (row["episode/return"], row["episode/wrapped_return"], row["episode/length"]) == (75, 3, 3)
    assert row["eval/return"] == 75
    if not args:
        assert evaluated(run)["eval/return"] == 75


def test_an_environment_that_reuses_its_arrays_trains_to_the_same_bits():
    plain, reusing = train("gymnasium:CartPole-v1", {"max_episode_steps": 12}, "plain"), train("Reusing")
    torch.testing.assert_close(state(reusing, 2), state(plain, 2), rtol=0, atol=0)


def test_an_evaluation_is_refused_the_environment_that_is_still_training(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))
    env = wrapped_code.Dial(1.0)
    rlgym.register("shared", lambda: env)
    settings = SHORT | DQN | {"env.id": "shared", "algorithm.name": "sac", "env.num_envs": 1}
    with pytest.raises(InputError, match="same object"):
        rltrain.train(settings | {"eval.every": 1})
    assert last(rltrain.train(settings | {"run.dir": "run"}))["eval/count"] == 4  # Training is over by then.


@pytest.mark.parametrize("mode", [None, "NextStep"])
def test_a_vector_environment_s_reset_mode_is_what_it_shows(mode):
    env = rlgym.make(own("Undeclared"), num_envs=1, mode=mode)
    env.reset(0)
    steps = [env.step(np.zeros(1, int)) for _ in range(4)]
    seen = [(step.observation.item(), step.final_observation.item(), step.active.item()) for step in steps]
    assert seen == [(1, 1, True), (2, 2, True), (0, 3, True), (1, 1, True)]
    with pytest.raises(RunStoppedError, match="autoreset_mode"):
        train("Undeclared", {"gives_last": False, "mode": mode})


def test_the_policy_takes_over_from_normalize_observation():
    run = train("Offset-v0", {"wrappers": ["NormalizeObservation"]}, **LEARNS | {"model.normalize_observations": False})
    assert exported(run)(torch.tensor([[999.0], [1001.0]])).tolist() == [0, 1]
    assert last(run)["eval/return"] == evaluated(run)["eval/return"] == 1
    assert json.loads((run / "model/policy.json").read_text())["replaces_wrappers"] == ["NormalizeObservation"]


@pytest.mark.parametrize("wrappers", [[own("Centre")], ["NormalizeObservation", own("Centre")]], ids=["own", "both"])
def test_a_wrapper_s_state_reaches_evaluation_export_and_the_resumed_run(wrappers):
    def counts(folder):
        return [copy["Centre"]["count"] for copy in json.loads((folder / "env.json").read_text())["state"]["copies"]]

    run = train("Offset-v0", {"wrappers": wrappers}, **LEARNS | {"eval.episodes": 8})
    assert last(run)["eval/return"] == evaluated(run)["eval/return"] == 1
    assert evaluated(run / "checkpoints/step_8")["eval/return"] == 1
    before = counts(run / "model")
    assert main(["train", f"run.dir={run}", "trainer.total_env_steps=1025"]) == 0
    # A reset, and then 16 moves that each end an episode.
    assert counts(run / "checkpoints/step_9/env") == [count + 1 + 2 * 16 for count in before]


def test_normalize_reward_goes_on_with_its_statistics():
    run = train("Game-v0", {"wrappers": ["NormalizeReward"]})
    assert main(["train", f"run.dir={run}", "trainer.total_env_steps=96"]) == 0
    copies = json.loads((run / "model/env.json").read_text())["state"]["copies"]
    assert [copy["NormalizeReward"]["return_rms.count"] for copy in copies] == pytest.approx([48, 48], abs=0.01)


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm.normalize_rewards": False},
        DQN | {"buffer.prioritized": True, "buffer.capacity": 80, "algorithm.updates_per_env_step": 1},
    ],
    ids=["ppo", "dqn"],
)
def test_a_gradient_that_is_not_finite_leaves_the_step_before_with_its_buffer(changes):
    with pytest.raises(RunStoppedError, match=r"step 3, the gradient was NaN.*step_2"):
        train("Steep", {"at": 42}, "failed", **changes | {"trainer.total_env_steps": 96})
    whole = train("Steep", {"at": 42}, **changes)
    ours, theirs = (run / "checkpoints/step_2/policy" for run in (Path("failed"), whole))
    torch.testing.assert_close(state("failed", 2), state(whole, 2), rtol=0, atol=0)
    assert "buffer.capacity" not in changes or len(PrioritizedReplayBuffer.load(ours / "replay")) == 64
    for file in theirs.glob("replay/*"):
        assert (ours / "replay" / file.name).read_bytes() == file.read_bytes(), file.name


def test_copies_do_not_share_a_list_from_the_settings():
    row = last(train("OnABoard", {"marks": []}))
    assert (row["episode/return"], row["eval/return"]) == (1, 1)


@pytest.mark.posix
def test_a_stop_does_not_wait_for_an_environment_that_hangs_and_saves_the_step_before():
    with pytest.raises(RunInterruptedError, match="Stopped after step 2"):
        train("Hangs", **{"trainer.total_env_steps": 320})
    assert Path("run/checkpoints/step_2").is_dir() and not Path("waited").exists()
