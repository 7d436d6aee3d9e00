import itertools
import json
import os
import shutil
import signal
import subprocess
import time

import filelock
import fork_server
import pytest
import tiny
import torch

from rltrain import InputError, RunInterruptedError, cli
from rltrain.engines.continuous_batching import ContinuousScheduler
from rltrain.trainer import Trainer

NOISY = {"reward.function": f"{tiny.REWARDS}:noisy", "run.save_every": 1}
RECIPES = {
    "grpo": {"run.keep": 1, "run.save_every": 2, "trainer.steps": 5, "optim.schedule": "cosine"},
    "ppo_lora": {
        "algorithm.advantage": "gae",
        "algorithm.minibatch_size": 2,
        "algorithm.kl.coef": 0.1,
        "model.lora.rank": 2,
        "trainer.steps": 2,
    },
}


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").glob("step_*"))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.posix
@pytest.mark.parametrize(("recipe", "stride"), [("grpo", 13), ("ppo_lora", 19)])
def test_a_run_killed_at_any_moment_ends_as_if_it_was_left_alone(base, train, tmp_path, recipe, stride):
    evaluation = {"eval.datasets": [{"name": "e", "path": base["data.train"], "limit": 3}], "eval.every": 2}
    settings = {**NOISY, **RECIPES[recipe], **evaluation, "rollout.save": True}
    alone = train("alone", **settings)
    left_mid_save = 0
    for moment in itertools.count(0, stride):
        folder = tmp_path / str(moment)
        given = {**base, **settings, "run.dir": str(folder)}
        code = f"import killed_run; killed_run.train_until_killed({given}, {moment})"
        if not (status := subprocess.run(fork_server.python(code)).returncode):
            break
        assert status == -signal.SIGKILL
        left_mid_save += any(folder.glob("checkpoints/.*.partial"))
        train(str(moment), **settings)
        tiny.assert_same_run(folder, alone)
        assert contents(folder).keys() == contents(alone).keys()
        assert contents(folder / "rollouts") == contents(alone / "rollouts")
    assert moment > 50 and left_mid_save > 1


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-40])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "file"),
    [
        (os.remove, "manifest.json"),
        (cut_short, "manifest.json"),
        (os.remove, "policy/optimizer.safetensors"),
        (cut_short, "policy/weights.safetensors"),
        (flip_a_bit, "policy/optimizer.safetensors"),
    ],
)
def test_a_half_written_checkpoint_is_passed_over_with_a_notice_and_kept(train, capsys, damage, file):
    folder = train(**NOISY, **{"trainer.steps": 2})
    damage(folder / "checkpoints/step_2" / file)
    with (folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 3, "rew')
    train(**NOISY)
    output = capsys.readouterr()
    assert "step_2 is incomplete" in output.err and "Resuming from step 1" in output.out
    assert list(folder.glob("checkpoints/damaged/*/step_2"))
    tiny.assert_same_run(folder, train("alone", **NOISY))


def test_a_checkpoint_from_a_newer_version_is_refused_and_left_as_it_is(train):
    folder = train(**NOISY)
    manifest = folder / "checkpoints/step_3/manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        train(**NOISY, **{"trainer.steps": 4})
    assert manifest.exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("phase", ["sampling", "update"])
def test_a_signal_saves_and_stops_and_the_run_continues_exactly(train, tmp_path, monkeypatch, number, phase):
    settings, updates = {**NOISY, "run.save_every": 0, "trainer.steps": 4, "rollout.max_new_tokens": 20}, []
    real_update, real_step, handler = Trainer.update, ContinuousScheduler.step, signal.getsignal(number)

    def update(self, batch, step):
        updates.append(step)
        if phase == "update" and step == 2:
            signal.raise_signal(number)
        return real_update(self, batch, step)

    def step(self):
        if phase == "sampling" and updates == [1, 2]:
            updates.append("signalled")
            signal.raise_signal(number)
            time.sleep(0.2)
        return real_step(self)

    with monkeypatch.context() as patch, pytest.raises(RunInterruptedError, match=r"after step 2\..*step_2") as caught:
        patch.setattr(Trainer, "update", update)
        patch.setattr(ContinuousScheduler, "step", step)
        train(**settings)
    assert caught.value.exit_status == 128 + number and checkpoints(tmp_path / "run") == ["step_2"]
    assert signal.getsignal(number) is handler
    tiny.assert_same_run(train(**settings), train("alone", **settings))


def test_a_fork_continues_in_a_new_folder_under_new_settings(train, tmp_path):
    parent = train("parent", **NOISY)
    before, start = contents(parent), str(parent / "checkpoints/step_1")
    same = train("same", **NOISY, **{"run.resume": start})
    assert tiny.read_metrics(same) == tiny.read_metrics(parent)[1:]
    torch.testing.assert_close(tiny.read_weights(same), tiny.read_weights(parent), atol=0, rtol=0)
    # With no model named, the settings come from the checkpoint, and then from the fork's own folder.
    assert cli.main(["train", f"run.resume={start}", "run.dir=slow", "optim.lr=1e-5"]) == 0
    assert cli.main(["train", "run.dir=slow", "trainer.steps=4"]) == 0
    assert [(row["step"], row["lr"]) for row in tiny.read_metrics("slow")] == [(2, 1e-5), (3, 1e-5), (4, 1e-5)]
    assert contents(parent) == before
    with pytest.raises(InputError, match="another model, or LoRA, freeze"):
        train("lora", **NOISY, **{"run.resume": start, "model.lora.rank": 2})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optim.lr": 0.5}, "optim.lr is 0.001, not 0.5"),
        ({"seed": 1}, "holds another run"),
        ({"run.resume": "never"}, "already holds a run"),
        ({"run.resume": "run/checkpoints/step_1"}, "A fork needs a new folder"),
        ({"trainer.steps": 2}, "is at step 3"),
        ({"rollout.load": "run/rollouts"}, "holds another run"),
    ],
)
def test_another_runs_folder_is_never_overwritten(train, change, message):
    folder = train(**NOISY)
    before = contents(folder)
    with pytest.raises(InputError, match=message):
        train(**NOISY | change)
    train(**NOISY)  # Finished, so there is nothing to do.
    assert contents(folder) == before


def test_a_folder_in_use_is_refused_but_one_with_only_a_log_is_not(train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/slurm-1.out").touch()
    with filelock.FileLock(tmp_path / "run/.lock"), pytest.raises(InputError, match="another process is training"):
        train()
    assert checkpoints(train()) == ["step_3"]


def test_a_trained_model_is_not_retrained_when_its_checkpoints_are_gone(train):
    folder = train()
    shutil.rmtree(folder / "checkpoints")
    before = contents(folder)
    with pytest.raises(InputError, match="no checkpoint to continue from"):
        train(**{"trainer.steps": 5})
    assert contents(folder) == before


def test_an_adapter_is_not_continued_on_another_base(train, models):
    fork = {"model.lora.rank": 2, "trainer.steps": 4}
    fork["run.resume"] = train(**{"model.lora.rank": 2}) / "checkpoints/step_3"
    with pytest.raises(InputError, match="other frozen weights"):
        train("other", **fork, **{"model.path": models(initializer_range=0.2)})
    assert len(tiny.read_metrics(train("reduced", **fork, **{"model.dtype": "bfloat16"}))) == 1


def test_a_run_that_is_given_more_epochs_equals_one_that_had_them_from_the_start(train):
    settings = {"trainer.steps": None, "rollout.prompts_per_step": 5}
    settings["algorithm.advantage"] = f"{tiny.REWARDS}:random_advantage"
    train(**settings, **{"run.resume": "never", "data.epochs": 1})
    assert cli.main(["train", "run.dir=run", "data.epochs=2"]) == 0
    tiny.assert_same_run("run", train("alone", **settings, **{"data.epochs": 2}))


def test_changed_data_is_not_resumed_in_silence(base, train, tmp_path):
    data = shutil.copy(base["data.train"], tmp_path / "mine.jsonl")
    train(**{"data.train": data})
    data.write_text(data.read_text().replace('"answer": "3"', '"answer": "4"'))
    with pytest.raises(InputError, match="prompts have changed"):
        train(**{"data.train": data, "trainer.steps": 4})


def test_without_a_folder_the_same_command_finds_its_unfinished_run(train, monkeypatch, capsys):
    real = Trainer.update
    with monkeypatch.context() as patch, pytest.raises(RunInterruptedError):
        patch.setattr(Trainer, "update", lambda *given: signal.raise_signal(signal.SIGTERM) or real(*given))
        train(**{"run.dir": None})
    folder = train(**{"run.dir": None})
    assert "Resuming from step 1" in capsys.readouterr().out and list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("evaluated", [False, True])
def test_keep_leaves_the_last_checkpoints_and_the_best(base, train, evaluated):
    evaluation = {"eval.datasets": [{"name": "e", "path": base["data.train"]}], "eval.every": 1} if evaluated else {}
    settings = {**NOISY, **evaluation, "trainer.steps": 8, "optim.lr": 0.05}
    folder = train(**settings, **{"run.keep": 2})
    rows = [row for row in tiny.read_metrics(folder) if row["step"]]
    best = max(rows, key=lambda row: (row["eval/e/reward" if evaluated else "reward/mean"], row["step"]))["step"]
    assert checkpoints(folder) == sorted({f"step_{step}" for step in (best, 7, 8)})
    assert len(checkpoints(train("all", **settings))) == 8
