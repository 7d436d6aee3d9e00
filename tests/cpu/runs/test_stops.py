"""Whatever ends a run that can still act, the last good step is saved. The oracle is a run that nothing disturbed."""

import errno
import io
import json
import os
import pickle
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import tiny
from failing_code import arrange
from parity import assert_saved_step_two, save_rollouts

import rltrain
from rltrain import RunInterruptedError, RunStoppedError
from rltrain.cli import main

SEVERAL = {"algorithm.minibatch_size": 3, "algorithm.update_epochs": 2}
RECIPES = {
    "one update": {"algorithm.advantage": "advantage", "algorithm.loss": "loss"},
    "mini-batches": {"algorithm.loss": "loss", **SEVERAL},
    "background": {"algorithm.loss": "loss", "run.save_in_background": True, "model.lora.rank": 2, **SEVERAL},
    "sampled": {"reward.function": "reward", "rollout.filter": "keep"},
    "critic": {"reward.function": "reward", "algorithm.advantage": "gae"},
}


@pytest.fixture(scope="module")
def settings(base, tmp_path_factory):
    """`settings(recipe, folder, *fault)` are those of a run of three steps in `folder`/run."""
    saved = save_rollouts(tmp_path_factory.mktemp("rollouts"))

    def make(recipe, folder, *fault):
        code, own = arrange(folder, *fault), RECIPES[recipe]
        own = {key: f"{code}:{v}" if v in ("advantage", "loss", "reward", "keep") else v for key, v in own.items()}
        if "reward.function" in own:
            return {**base, **own, "run.dir": str(folder / "run")}
        replay = {"model.path": base["model.path"], "rollout.load": str(saved), "check.on_breach": "warn"}
        return {**replay, "optim.lr": 1e-3, **own, "run.dir": str(folder / "run")}

    return make


@pytest.fixture(scope="module")
def undisturbed(settings, tmp_path_factory):
    runs = {}

    def run(recipe):
        if recipe not in runs:
            runs[recipe] = rltrain.train({**settings(recipe, tmp_path_factory.mktemp("whole")), "run.save_every": 1})
        return runs[recipe]

    return run


def command(settings):
    Path("config.json").write_text(json.dumps(settings))
    return main(["train", "config.json"])


def recorded_stop(run):
    [row] = [row for row in map(json.loads, (run / "warnings.jsonl").read_text().splitlines()) if row["stopped"]]
    return row["step"], row["message"]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("recipe", "fault", "status", "cause"),
    [
        ("one update", ("loss", "nan gradient"), 1, "loss or gradient is not finite"),
        ("one update", ("loss", "memory"), 1, "ran out of memory. Lower rollout.max_new_tokens"),
        ("one update", ("advantage", "raise"), 2, "algorithm.advantage: KeyError: 'no such thing'"),
        ("one update", ("advantage", float("nan")), 1, "algorithm.advantage: its result for row 0 is nan"),
        ("one update", ("loss", "exit"), 2, "algorithm.loss: SystemExit: 3"),
        ("sampled", ("reward", -1e39), 1, "is -1e+39, which is not finite in float32"),
        # The policy has taken its update by the time that the critic's loss overflows.
        ("critic", ("reward", 1e30), 1, "The critic's loss or gradient is not finite"),
    ],
)
def test_a_failure_saves_the_step_before_it(settings, undisturbed, tmp_path, capsys, recipe, fault, status, cause):
    assert command(settings(recipe, tmp_path, *fault)) == status
    run, error = tmp_path / "run", capsys.readouterr().err.rpartition("error: ")[2]
    assert cause in error and f"{run / 'checkpoints/step_2'}; the same command continues" in error
    step, message = recorded_stop(run)
    assert step == 2 and cause in message
    assert_saved_step_two(run, undisturbed(recipe))
    tiny.assert_same_run(rltrain.train(settings(recipe, tmp_path)), undisturbed(recipe))


@pytest.mark.parametrize(("recipe", "copy_on_disk"), [("mini-batches", False), ("background", True)])
def test_updates_that_came_before_the_failure_in_its_step_are_not_saved(
    settings, undisturbed, tmp_path, monkeypatch, capsys, recipe, copy_on_disk
):
    whole = undisturbed(recipe)
    if copy_on_disk:
        monkeypatch.setattr("rltrain.learning.rollback._SMALL_BYTES", 0)
    with pytest.raises(RunStoppedError, match=r"not finite.*step_2"):
        rltrain.train(settings(recipe, tmp_path, "loss", "nan gradient", 2))
    assert ("are copied to" in capsys.readouterr().out) == copy_on_disk
    assert_saved_step_two(tmp_path / "run", whole)


@pytest.mark.posix
@pytest.mark.parametrize(
    ("recipe", "who", "key"), [("one update", "loss", "algorithm.loss"), ("sampled", "keep", "rollout.filter")]
)
@pytest.mark.cold
def test_a_function_that_hangs_is_ended_with_its_children(settings, undisturbed, tmp_path, recipe, who, key):
    message = rf"(?s){key}: it took longer than 2 s \(.*failing_code.py line.*timeout_s"
    with pytest.raises(RunStoppedError, match=message):
        rltrain.train({**settings(recipe, tmp_path, who, "backtrack"), "algorithm.timeout_s": 2})
    assert_saved_step_two(tmp_path / "run", undisturbed(recipe))
    assert is_gone(int((tmp_path / "child").read_text()))


def test_the_deadline_holds_where_a_program_trains_in_a_thread(settings, undisturbed, tmp_path):
    given = {**settings("one update", tmp_path, "advantage", "sleep"), "algorithm.timeout_s": 2}
    with ThreadPoolExecutor(1) as pool, pytest.raises(RunStoppedError, match="advantage: it took longer than 2 s"):
        pool.submit(rltrain.train, given).result()
    assert_saved_step_two(tmp_path / "run", undisturbed("one update"))


@pytest.mark.posix
def test_a_signal_does_not_wait_for_a_loss_that_hangs(settings, undisturbed, tmp_path):
    assert command(settings("mini-batches", tmp_path, "loss", "terminate and spin", 2)) == 143
    assert recorded_stop(tmp_path / "run") == (2, "Stopped after step 2. The run received SIGTERM.")
    assert_saved_step_two(tmp_path / "run", undisturbed("mini-batches"))


@pytest.mark.posix
def test_sighup_saves_and_the_error_passes_through_pickle(settings, tmp_path):
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(RunInterruptedError, match=r"after step ([23])\..*SIGHUP.*step_\1") as caught:
            rltrain.train({**settings("sampled", tmp_path, "keep", "hang up"), "trainer.steps": 4})
    finally:
        signal.signal(signal.SIGHUP, previous)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.exit_status) == (RunInterruptedError, str(caught.value), 129)


@pytest.mark.posix
def test_a_run_whose_terminal_closes_saves_and_exits_with_129(tmp_path):
    ours, terminal = os.openpty()
    # It takes the terminal as its own, so that the system sends the signal and fails its writes.
    code = "import os, signal, sys; signal.signal(signal.SIGHUP, signal.SIG_DFL); os.login_tty(0); "
    code += "from rltrain.cli import main; sys.exit(main())"
    arguments = ["train", "env.id=gymnasium:CartPole-v1", "run.dir=run", "run.save_every=0", "rollout.steps_per_env=8"]
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    with subprocess.Popen([sys.executable, "-c", code, *arguments], stdin=terminal, env=environment) as process:
        os.close(terminal)
        metrics = tmp_path / "run/metrics.jsonl"
        while not (metrics.exists() and metrics.read_text().count("\n") > 1):
            os.read(ours, 4096)
        os.close(ours)
    assert process.returncode == 129
    step, message = recorded_stop(tmp_path / "run")
    assert "SIGHUP" in message and os.listdir(tmp_path / "run/checkpoints") == [f"step_{step}"]


def test_a_terminal_that_fails_every_write_does_not_fail_the_run(settings, tmp_path, monkeypatch):
    class Closed(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", Closed())
    assert (rltrain.train(settings("one update", tmp_path)) / "model").is_dir()


def test_a_run_leaves_the_programs_own_random_numbers_alone(settings, tmp_path):
    random.seed(7)
    rltrain.train(settings("one update", tmp_path))
    assert random.random() == random.Random(7).random()
