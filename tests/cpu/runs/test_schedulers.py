"""What a batch system does to a run: time limits, warnings, and a requeue on another host."""

import os
import signal
import socket
import time

import filelock
import pytest
import tiny

from rltrain import InputError, RunInterruptedError, RunStoppedError
from rltrain.runs import run_lock, signals
from rltrain.trainer import Trainer

SETTINGS = {"reward.function": f"{tiny.REWARDS}:noisy", "trainer.steps": 6}


@pytest.fixture
def during_update(monkeypatch):
    def call(act):
        real = Trainer.update
        monkeypatch.setattr(Trainer, "update", lambda self, batch, step: (act(step), real(self, batch, step))[1])

    return call


@pytest.fixture(autouse=True)
def quick_lease(monkeypatch):
    monkeypatch.setattr(run_lock, "BEAT_S", 0.05)
    monkeypatch.setattr(run_lock, "EXPIRY_S", 1.0)


@pytest.mark.posix
@pytest.mark.parametrize("background", [False, True])
def test_sigusr1_saves_and_stops_and_the_run_continues_exactly(train, during_update, background):
    settings = {**SETTINGS, "run.save_in_background": background, "run.save_every": 2}
    alone = train("alone", **settings)
    during_update(lambda step: step == 3 and signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(RunInterruptedError, match=r"after step 3\..*step_3") as caught:
        train(**settings)
    assert caught.value.exit_status == 128 + signal.SIGUSR1
    tiny.assert_same_run(train(**settings), alone)


@pytest.mark.posix
@pytest.mark.parametrize("when", [2, 4])
def test_a_stop_does_not_wait_for_an_evaluation_and_the_resumed_run_makes_up_for_it(base, train, during_update, when):
    settings = {
        **SETTINGS,
        "trainer.steps": 4,
        "eval": {"every": 2, "datasets": [{"name": "e", "path": base["data.train"]}]},
    }
    alone = train("alone", **settings)
    during_update(lambda step: step == when and signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(RunInterruptedError, match=rf"after step {when}\..*step_{when}"):
        train(**settings)
    assert "eval/e/reward" not in tiny.read_metrics("run")[-1]
    tiny.assert_same_run(train(**settings), alone)


def test_a_run_stops_before_a_step_that_would_cross_its_time_limit(train, during_update, monkeypatch):
    alone, passed = train("alone", **SETTINGS), []
    monkeypatch.setattr(signals, "monotonic", lambda: time.monotonic() + sum(passed))
    during_update(lambda step: passed.append(1000))
    with pytest.raises(RunInterruptedError, match=r"after step 3, ahead of run\.time_limit_s.*step_3") as caught:
        train(**SETTINGS, **{"run.time_limit_s": 4000})
    assert caught.value.exit_status == 138
    tiny.assert_same_run(train(**SETTINGS), alone)


def test_a_time_limit_that_allows_no_step_is_a_failure_so_that_no_job_requeues_for_ever(train):
    with pytest.raises(RunStoppedError, match="too short"):
        train(**{"run.time_limit_s": 1e-3})


@pytest.mark.posix
@pytest.mark.parametrize("target", ["distributed.deployment.Deployment.start", "weight_sync.sync.WeightSync.sync"])
def test_so_is_a_warning_that_comes_before_any_step(train, monkeypatch, target):
    monkeypatch.setattr(f"rltrain.{target}", lambda *_: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(RunStoppedError, match="SIGUSR1 arrived before a step had finished"):
        train()


def test_a_background_save_that_fails_stops_the_run(train, monkeypatch, tmp_path):
    def full(*given):
        raise OSError("No space left on device")

    monkeypatch.setattr("rltrain.backends.tensor_files.save_file", full)
    with pytest.raises(RunStoppedError, match=r"No space left.*no checkpoint yet"):
        train(**SETTINGS, **{"run.save_in_background": True, "run.save_every": 1})
    assert len(tiny.read_metrics(tmp_path / "run")) <= 2


@pytest.mark.parametrize("silent_s", [0, 3600])
def test_a_requeued_job_resumes_past_a_dead_hosts_lock_into_the_same_tracker_run(train, monkeypatch, capsys, silent_s):
    opened = []
    monkeypatch.setattr(
        "rltrain.runs.trackers.WandB", lambda project, folder, run_id, _: opened.append(run_id) or 1 / 0
    )
    folder = train(**{"log.wandb": "project"})
    (folder / ".owner").write_text("dead-host 1234")
    os.utime(folder / ".owner", (time.time() - silent_s,) * 2)
    with filelock.FileLock(folder / ".lock"):  # As a network file system keeps it.
        train(**{"log.wandb": "project", "trainer.steps": 4})
    output = capsys.readouterr()
    assert "dead-host held" in output.err and ("Waiting" in output.out) == (silent_s == 0)
    assert len(opened) == 2 and opened[0] == opened[1] and len(tiny.read_metrics(folder)) == 4


def test_a_folder_that_a_live_host_holds_is_refused_even_where_locks_are_not_shared(train, monkeypatch):
    folder = train()
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "live-host")
        other = run_lock.RunLock(folder)
        other.acquire()
    other._lock.release()
    with pytest.raises(InputError, match="a process on live-host is training"):
        train(**{"trainer.steps": 4})
    other.release()
    assert len(tiny.read_metrics(train(**{"trainer.steps": 4}))) == 4


def test_a_host_that_was_replaced_writes_nothing_more(train, during_update, tmp_path):
    during_update(lambda step: step == 2 and (tmp_path / "run/.owner").write_text("new-host 1234"))
    with pytest.raises(RunStoppedError, match="new-host has taken over"):
        train(**{"run.save_every": 2})
    assert len(tiny.read_metrics(tmp_path / "run")) == 1 and not list(tmp_path.glob("run/checkpoints/*"))
    assert (tmp_path / "run/.owner").read_text() == "new-host 1234"


def test_a_job_that_ray_uploads_anew_continues_its_run_and_keeps_nothing_in_the_upload(train, tmp_path, monkeypatch):
    for steps, session in enumerate(["first", "second"], 1):
        (upload := tmp_path / session / "runtime_resources/working_dir_files/package").mkdir(parents=True)
        (upload / "reward.py").write_text("def score(response): return len(response)")
        monkeypatch.chdir(upload)
        folder = train(**{"reward.function": "reward.py:score", "trainer.steps": steps})
    assert len(tiny.read_metrics(folder)) == 2
    with pytest.raises(InputError, match="which Ray deletes"):
        train(**{"run.dir": None})
