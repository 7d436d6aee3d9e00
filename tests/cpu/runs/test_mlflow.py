"""`log.mlflow`, against a real SQLite store. Each run's uploader imports MLflow anew, so there are few of them."""

import json
import signal
import time
from pathlib import Path

import pytest
import tiny
from mlflow import MlflowClient
from mlflow.utils.validation import _validate_metric_name

import rltrain
from rltrain import InputError, RunInterruptedError
from rltrain.runs.mlflow_tracker import MLflow
from rltrain.runs.mlflow_upload import accepted_name

KEY = "q7Lm2Xw9Zr4Tb8Nc5Vd1"
CONTROL = {
    "env": {"id": "gymnasium:CartPole-v1", "num_envs": 2},
    "rollout.steps_per_env": 8,
    "algorithm": {"name": "dqn", "warmup_env_steps": 8, "minibatch_size": 4},
    "model.hidden": [4],
    "buffer.capacity": 32,
    "trainer.total_env_steps": 64,
    "eval.episodes": 1,
    "run.dir": "run",
    "log.mlflow": "control",
}


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    path = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path.parent)
        MlflowClient(f"sqlite:///{path}")
    return path


@pytest.fixture
def client(database, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database}")
    return MlflowClient()


def only_run(client, experiment):
    [run] = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return run


def rows_of(client, run):
    rows = {}
    for name in run.data.metrics:
        for point in client.get_metric_history(run.info.run_id, name):
            assert name not in rows.setdefault(point.step, {"step": point.step}), "it was sent twice"
            rows[point.step][name] = point.value
    return [rows[step] for step in sorted(rows)]


def expected_rows(folder):
    rows = tiny.read_metrics(folder, times=True)
    return [{name.replace("@", "_at_"): value for name, value in row.items() if value is not None} for row in rows]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.posix
def test_a_stopped_and_resumed_run_is_one_mlflow_run_with_its_settings_and_every_step(
    train, base, client, database, monkeypatch
):
    monkeypatch.setenv("SCORER_KEY", KEY)
    Path("reward.py").write_text("def score(response, api_key, note):\n    return len(response)\n")
    settings = {
        "reward": {"function": "reward.py:score", "args": {"api_key": "env:SCORER_KEY", "note": "é" * 7000}},
        "eval.datasets": [{"name": "held", "path": base["data.train"], "limit": 2, "samples": 2, "temperature": 1}],
        "log.mlflow": "language",
    }
    with pytest.raises(RunInterruptedError):
        train(callbacks=[lambda step: signal.raise_signal(signal.SIGTERM) if step == 2 else None], **settings)
    assert only_run(client, "language").info.status == "KILLED"

    folder = train(**settings, **{"trainer.steps": 4})
    run = only_run(client, "language")
    assert (run.info.status, run.info.run_name) == ("FINISHED", "run")
    assert rows_of(client, run) == expected_rows(folder) and "eval/held/pass_at_2" in run.data.metrics
    params = run.data.params
    assert (params["optim.lr"], params["trainer.steps"], params["reward.args.note"]) == ("0.001", "3", "é" * 6000)
    assert {key: value for key, value in run.data.tags.items() if "changed" in key} == {"changed.trainer.steps": "4"}
    assert params["reward.args.api_key"] == "env:SCORER_KEY" and KEY.encode() not in database.read_bytes()


def test_a_server_that_is_down_stops_nothing_and_the_resumed_run_sends_what_it_missed(
    client, closed_port, monkeypatch, capsys
):
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", closed_port.replace("//", "//me:hunter@"))
        patch.setenv("no_proxy", "127.0.0.1")
        folder = rltrain.train(CONTROL)
    said = capsys.readouterr().err
    assert "MLflow has not received the whole run" in said and "127.0.0.1" in said and "hunter" not in said
    assert (folder / "model/policy.pt2").exists() and "hunter" not in (folder / "warnings.jsonl").read_text()

    with pytest.raises(Exception, match="division by zero"):
        rltrain.train(CONTROL | {"trainer.total_env_steps": 128}, callbacks=[lambda step: 1 / (6 - step) < 0])
    run = only_run(client, "control")
    assert run.info.status == "FAILED" and run.data.params["algorithm.name"] == "dqn"
    assert rows_of(client, run) == expected_rows(folder) and len(expected_rows(folder)) >= 6


@pytest.mark.posix
def test_steps_wait_for_a_store_that_comes_back_and_a_run_that_dies_is_marked_killed(
    client, database, tmp_path, monkeypatch, caplog
):
    (mount := tmp_path / "mount").write_text("not yet a folder")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{mount / database.name}")
    tracker = MLflow("outage", tmp_path, "1", 0, {"seed": 1})
    tracker.log(1, {"a": 1, "b": float("nan")})
    wait_until(lambda: "MLflow is not available" in caplog.text)
    tracker.log(2, {"a": 2})
    mount.unlink()
    mount.symlink_to(database.parent)
    tracker._process.stdin.close()  # As the system does when the run is killed.
    assert tracker._process.wait(120) == 0
    run = only_run(client, "outage")
    assert run.info.status == "KILLED" and rows_of(client, run) == [{"step": 1, "a": 1}, {"step": 2, "a": 2}]


def test_mlflow_is_imported_with_its_telemetry_off_and_a_call_that_hangs_holds_nothing_up(
    tmp_path, monkeypatch, caplog
):
    """A stand-in, since the real one would call its makers if this failed."""
    (tmp_path / "mlflow.py").write_text(
        "import json, os, pathlib, time\n"
        "pathlib.Path('.new').write_text(json.dumps({k: v for k, v in os.environ.items() if 'MLFLOW' in k}))\n"
        "os.rename('.new', 'seen.json')\n"
        "time.sleep(600)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "false")
    monkeypatch.setattr("rltrain.runs.mlflow_tracker._UPLOAD_S", 1)
    tracker = MLflow("hung", tmp_path, "1", 0, {})
    wait_until(Path("seen.json").exists)
    for step in range(2000):  # Far more than a pipe holds.
        tracker.log(step, {f"metric_{number}": 0.5 for number in range(20)})
    tracker.close()
    assert json.loads(Path("seen.json").read_text())["MLFLOW_DISABLE_TELEMETRY"] == "true"
    assert "MLflow has not received the whole run" in caplog.text and tracker._process.poll() == 1


def test_any_name_becomes_one_that_mlflow_accepts_and_no_two_become_the_same():
    names = ["reward/a+b", "reward/a*b", "reward/a_b", "reward//a", "/a", "a/", "../a", "a/./b", ".", "a:b", "a\nb"]
    names += ["reward/正确", "reward/👍", "reward/a. ", "x" * 300, "x" * 301, "eval/test/pass@4"]
    accepted = list(map(accepted_name, names))
    for name in accepted:
        _validate_metric_name(name)
    assert len(set(accepted)) == len(names) and max(map(len, accepted)) == 250
    assert {"reward/a_b", "reward/正确", "eval/test/pass_at_4"} <= set(accepted)


@pytest.mark.parametrize("value", ["true", f"https://me:{KEY}@localhost"])
def test_an_address_or_a_switch_in_place_of_the_experiment_is_refused(value):
    with pytest.raises(InputError, match="name of an experiment") as caught:
        rltrain.train(CONTROL | {"log.mlflow": value})
    assert KEY not in str(caught.value)
