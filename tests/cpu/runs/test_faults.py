"""Real faults of the disk, the network and other runs: each gets a message, loses nothing, and can be got over.

test_resume.py has kills, a language checkpoint's damaged files and other hosts' leases.
"""

import json
import os
import re
import shutil
import socket
import sys
from contextlib import closing
from pathlib import Path

import pytest
import tiny
import torch
from fake_servers import Hub, WandB, serving
from safetensors.torch import load_file
from small_disk import SmallDisk

import rltrain
from rltrain import InputError, RunStoppedError
from rltrain.backends.fsdp import FsdpBackend
from rltrain.runs import atomic
from rltrain.runs.checkpoints import Checkpoints, DamagedError, Manifest, open_checkpoint
from rltrain.runs.run_log import RunLog

needs_bubblewrap = pytest.mark.skipif(sys.platform != "linux", reason="a disk of its own needs Linux")

SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 2}
CONTROL = {
    "env.id": "gymnasium:CartPole-v1",
    "env.num_envs": 2,
    "rollout.steps_per_env": 8,
    "algorithm": {"name": "dqn", "warmup_env_steps": 8, "minibatch_size": 4},
    "model.hidden": [4],
    "buffer.capacity": 32,
    "trainer.total_env_steps": 32,
    "eval.episodes": 1,
    "run.save_every": 1,
}
LONGER = {"language": {"trainer.steps": 3}, "control": {"trainer.total_env_steps": 48}}


@pytest.fixture(scope="module")
def settings(base, models):
    """Of two steps, each saved, by kind of run."""
    language = {**base, "model.path": models(**SMALL), "trainer.steps": 2, "run.save_every": 1, "rollout.save": True}
    return {"language": language, "control": CONTROL}


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    """Undisturbed runs, by kind. Copy them before changing them."""
    return {kind: rltrain.train({**s, "run.dir": tmp_path_factory.mktemp(kind)}) for kind, s in settings.items()}


@pytest.fixture(scope="module")
def hub(models):
    with serving(Hub, folder=Path(models(**SMALL)), faults={}) as server:
        yield server


@pytest.fixture(scope="module")
def process(tmp_path_factory, hub):
    folder = tmp_path_factory.mktemp("faults")
    environment = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(folder / "disk/hub")}
    environment |= {"HF_HOME": str(folder / "home"), "HF_TOKEN": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment |= {"DISABLE_SAFETENSORS_CONVERSION": "1", "no_proxy": "127.0.0.1"}
    with closing(SmallDisk(folder, environment)) as disk:
        yield disk


@pytest.fixture
def disk(process, hub):
    """Empty, and with the Hub up."""
    for path in process.path.iterdir():
        atomic.erase(path)
    hub.faults.clear()
    return process


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def steps(folder):
    return [row["step"] for row in tiny.read_metrics(folder)]


def fill_until_it_fits(disk, settings, pages):
    """Runs the same command with more and more room. Returns the files that did not fit, with any step as N."""
    run, missed, saved = disk.path / "run", set(), {}
    for free in pages:
        disk.leave(free)
        outcome = disk.train({**settings, "run.dir": "run"})
        assert saved.items() <= contents(run / "checkpoints").items() and not list(run.rglob(".*.partial"))
        if outcome.status == 0:
            return missed
        saved, last = contents(run / "checkpoints"), max(run.glob("checkpoints/step_*"), default=None)
        named = re.match(rf"Cannot write {disk.mount}/run/(\S+): No space left on device. Free some", outcome.error)
        assert named, outcome.output
        if last and outcome.status == 1:
            assert outcome.error.endswith(f"checkpoints/{last.name}; the same command continues from it.")
        missed.add(re.sub(r"\d", "N", named[1]))
    raise AssertionError(outcome.output)


@needs_bubblewrap
def test_a_language_run_gets_over_a_full_disk_at_each_kind_of_file(disk, settings, finished):
    missed = fill_until_it_fits(disk, settings["language"], range(4, 30))
    assert missed >= {"checkpoints/step_N", "model"} and missed & {"samples/step_N.json", "rollouts/step_N.parquet"}
    tiny.assert_same_run(disk.path / "run", finished["language"])
    assert contents(disk.path / "run/rollouts") == contents(finished["language"] / "rollouts")


@needs_bubblewrap
def test_so_does_a_control_run(disk, settings):
    missed = fill_until_it_fits(disk, settings["control"], [0, 1, 3, *range(10, 60)])
    assert missed >= {".owner", "run.json", "checkpoints/step_N", "model"}
    run = disk.path / "run"
    assert steps(run) == [1, 2]
    state = load_file(run / "checkpoints/step_2/policy/state.safetensors")
    for tensor in load_file(run / "model/policy.safetensors").values():
        assert any(torch.equal(tensor, saved) for saved in state.values())


@needs_bubblewrap
def test_metrics_that_do_not_fit_are_written_again(disk):
    long = {**CONTROL, "trainer.total_env_steps": 16 * 20, "run.save_every": 0}
    assert "metrics.jsonl" in fill_until_it_fits(disk, long, [4, 100])
    assert steps(disk.path / "run") == list(range(1, 21))


@needs_bubblewrap
def test_a_background_save_that_does_not_fit_stops_the_run_at_the_last_one_that_did(disk, settings, finished):
    background = {**settings["language"], "run.save_in_background": True}
    assert "checkpoints/step_N" in fill_until_it_fits(disk, background, range(4, 40, 2))
    tiny.assert_same_run(disk.path / "run", finished["language"])


def test_a_failed_background_save_does_not_pass_later_weights_off_as_its_own(settings, finished, monkeypatch):
    def lost(folder):
        raise RunStoppedError("A worker did not finish its save.")

    def end_step_once_it_has_failed(self, *given, real=RunLog.end_step):
        self._writer.submit(int).result()
        real(self, *given)

    monkeypatch.setattr(FsdpBackend, "snapshot", lambda self: lost)
    monkeypatch.setattr(RunLog, "end_step", end_step_once_it_has_failed)
    with pytest.raises(RunStoppedError, match=r"did not finish its save.*step_2"):
        rltrain.train({**settings["language"], "run.dir": "run", "run.save_in_background": True})
    assert os.listdir("run/checkpoints") == ["step_2"]
    assert contents(Path("run/checkpoints/step_2/policy")) == contents(
        finished["language"] / "checkpoints/step_2/policy"
    )


@needs_bubblewrap
@pytest.mark.parametrize(("kind", "part"), [("language", ""), ("control", "model"), ("control", "checkpoints")])
def test_a_read_only_folder_is_refused_before_training_and_can_be_forked(disk, settings, finished, kind, part):
    run = shutil.copytree(finished[kind], disk.path / "run")
    before, longer = contents(run), {**settings[kind], **LONGER[kind], "run.dir": "run"}
    (run / part).chmod(0o555)
    refused = disk.train(longer)
    assert refused.status == 2 and f"{disk.mount / 'run' / part} is read-only. Make it writable" in refused.error
    if not part:
        fork = {"run.dir": "fork", "run.resume": refused.error.rpartition("run.resume=")[2].rstrip(".")}
        assert disk.train(longer | fork).status == 0 and steps(disk.path / "fork") == [3]
    assert contents(run) == before
    (run / part).chmod(0o755)
    assert disk.train(longer).status == 0 and steps(run) == [1, 2, 3]


@needs_bubblewrap
@pytest.mark.parametrize(
    ("part", "mode", "folder", "message"),
    [
        ("run", 0o555, "run/new", r"Cannot write \S+/run/new"),
        ("run", 0, "run", r"Cannot read \S+/run/run.json"),
        ("run/checkpoints/step_2/manifest.json", 0, "run", r"Cannot read \S+/manifest.json"),
        ("run/checkpoints/step_2/policy", 0, "run", r"Cannot read \S+/step_2/policy/"),
    ],
)
def test_what_permissions_forbid_is_named_and_not_taken_for_damage(disk, finished, part, mode, folder, message):
    before = contents(run := shutil.copytree(finished["control"], disk.path / "run"))
    (disk.path / part).chmod(mode)
    outcome = disk.train({**CONTROL, **LONGER["control"], "run.dir": folder})
    (disk.path / part).chmod(0o755)
    assert outcome.status == 2 and re.match(rf"{message}\S*: Permission denied. Change its", outcome.error)
    assert contents(run) == before


def test_no_flipped_bit_in_a_manifest_goes_unnoticed(tmp_path):
    manifest = Manifest(2, "abc", {"reward/mean": 0.5}, {"env_steps": 32})
    Checkpoints(tmp_path).save(manifest, lambda folder: (folder / "weights").write_text("1"))
    file, whole = tmp_path / "step_2/manifest.json", open_checkpoint(tmp_path / "step_2")
    data = file.read_bytes()
    flips = (data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :] for at in range(len(data)) for bit in range(8))
    for damaged in [*flips, b"", b"[]", b"null", b'{"format_version": 1, "step": 2}', b'{"format_version": "1"}']:
        file.write_bytes(damaged)
        with pytest.raises((DamagedError, InputError)):
            open_checkpoint(file.parent)
    file.write_text(json.dumps(json.loads(data), sort_keys=True))
    assert open_checkpoint(file.parent) == whole


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("policy/state.safetensors", lambda data: data[:-1]),
        ("policy/replay/field_0.bin", lambda data: bytes([data[0] ^ 1]) + data[1:]),
        ("policy/replay/replay.json", None),
        ("manifest.json", lambda data: data.replace(b'"env_steps": 32', b'"env_steps": 22')),
    ],
)
def test_a_control_run_passes_over_a_damaged_checkpoint(finished, tmp_path, capsys, file, damage):
    run = shutil.copytree(finished["control"], tmp_path / "run")
    path = run / "checkpoints/step_2" / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    rltrain.train({**CONTROL, "run.dir": run})
    output = capsys.readouterr()
    assert re.search(rf"step_2 is incomplete: (its )?{file}", output.err) and "Resuming from step 1" in output.out
    assert [row["env_steps"] for row in tiny.read_metrics(run)] == [16, 32]


def test_a_run_without_a_whole_checkpoint_starts_over_and_keeps_what_it_had_written(settings, finished, tmp_path):
    earlier, run = finished["language"], tmp_path / "run"
    shutil.copytree(earlier, run, ignore=shutil.ignore_patterns("model", "optimizer.safetensors"))
    rltrain.train({**settings["language"], "run.dir": run})
    tiny.assert_same_run(run, earlier)
    [rollouts] = run.glob("checkpoints/damaged/*/rollouts")
    assert contents(rollouts) == {Path(path.name): path.read_bytes() for path in earlier.glob("rollouts/step_*")}
    assert tiny.read_metrics(rollouts.parent, times=True) == tiny.read_metrics(earlier, times=True)
    assert len(list(run.glob("checkpoints/damaged/*/step_*/policy/weights.safetensors"))) == 2


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("run.json", r"run.json is missing or damaged. Restore it, or .*run.resume=.*step_2"),
        ("config.yaml", "config.yaml cannot be read. Each checkpoint has a copy"),
    ],
)
def test_a_damaged_record_is_named_and_nothing_is_touched(finished, tmp_path, file, message):
    run = shutil.copytree(finished["control"], tmp_path / "run")
    (run / file).write_bytes(b"\0" * 40)
    before = contents(run)
    with pytest.raises(InputError, match=message):
        rltrain.train({**CONTROL, **LONGER["control"], "run.dir": run})
    assert contents(run) == before


def test_lines_that_are_not_metrics_are_dropped(finished, tmp_path):
    run = shutil.copytree(finished["control"], tmp_path / "run")
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b'7\n{"stap": 1}\n{"step": 1, "lr": "x"}\n\xff\0\0\n{"step": 3, "lr')
    assert steps(rltrain.train({**CONTROL, **LONGER["control"], "run.dir": run})) == [1, 2, 3]


@needs_bubblewrap
@pytest.mark.parametrize("kind", ["language", "control"])
def test_a_second_run_is_turned_away_while_the_first_goes_on(disk, settings, tmp_path, monkeypatch, kind):
    given, outcomes = {**settings[kind], "run.dir": str(tmp_path / "run")}, []

    def end_step(self, step, *rest, real=RunLog.end_step):
        if step == 2:
            before = contents(tmp_path / "run")
            outcomes.append(disk.train(given))
            assert contents(tmp_path / "run") == before
        real(self, step, *rest)

    monkeypatch.setattr(RunLog, "end_step", end_step)
    assert steps(rltrain.train(given)) == [1, 2]
    [second] = outcomes
    assert second.status == 2 and re.search(r"another process is training in \S+ Wait for it to end", second.error)
    assert "has finished" in disk.train(given).output


@needs_bubblewrap
def test_tensorboard_on_a_full_disk_warns_once_and_the_run_goes_on(disk, tmp_path):
    (disk.path / "board").mkdir()
    disk.leave(1)
    run = tmp_path / "run"
    given = {**CONTROL, "run.dir": str(run), "log.tensorboard": True, "run.save_every": 0}
    run.mkdir()
    (run / "run.json").write_text('{"rltrain_format_version": 1, "id": "1"}')
    (run / "tensorboard").symlink_to(disk.mount / "board")
    outcome = disk.train({**given, "trainer.total_env_steps": 16 * 30})
    assert outcome.status == 0 and steps(run) == list(range(1, 31))
    assert len(re.findall("TensorBoard failed.*No space left", outcome.output)) == 1


@pytest.mark.parametrize("when", ["from the start", "once the run has begun"])
def test_wandb_that_is_down_neither_stops_nor_holds_up_the_run(tmp_path, monkeypatch, capsys, when):
    import wandb

    with serving(WandB) as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}" if when == "from the start" else server.url
        environment = {"MODE": "online", "BASE_URL": url, "API_KEY": "0" * 40, "INIT_TIMEOUT": "60"}
        environment |= dict.fromkeys(["CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], str(tmp_path / "home"))
        if when == "from the start":
            environment |= {
                "INIT_TIMEOUT": "0.5",
                "X_GRAPHQL_RETRY_MAX": "1",
                "X_GRAPHQL_RETRY_WAIT_MIN_SECONDS": "0.01",
            }
        for name, value in environment.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("rltrain.runs.trackers._UPLOAD_S", 0.5)
        try:
            run = rltrain.train({**CONTROL, "run.dir": "run", "log.wandb": "tests"})
        finally:
            wandb.teardown()
    errors = capsys.readouterr().err
    assert steps(run) == [1, 2] and (run / "model/policy.pt2").exists() and "Traceback" not in errors
    [kept] = re.findall(r"warning: W&B .* Upload later with `wandb sync (\S+)`", errors)
    [record] = Path(kept).glob("*.wandb")
    assert repr(tiny.read_metrics(run)[-1]["grad_norm"]).encode() in record.read_bytes()


@needs_bubblewrap
def test_a_download_that_fails_says_so_and_the_same_command_finishes_it(disk, hub, settings, finished):
    given = {**settings["language"], "model.path": "tests/tiny", "run.dir": "run"}
    for file, fault, cause in [
        ("generation_config.json", "unreachable", "503"),  # transformers alone would go on without these two.
        ("chat_template.jinja", "unreachable", "503"),
        ("tokenizer.json", "cut", "closed connection"),
        ("model.safetensors", "cut", "closed connection"),
    ]:
        hub.faults = {file: fault}
        outcome = disk.train(given)
        assert outcome.status == 2, outcome.output
        assert re.search(rf"{cause}.*run the same command again", outcome.error)
    hub.faults = {}
    disk.leave(0)
    assert re.search("No space left on device.*hub.*HF_HOME", disk.train({**given, "run.dir": os.getcwd()}).error)
    disk.leave()
    hub.faults = {"tokenizer.json": "cut"}  # It has arrived whole since.
    assert disk.train(given).status == 0
    tiny.assert_same_run(disk.path / "run", finished["language"])


@needs_bubblewrap
def test_a_mirrors_bare_404_for_an_optional_file_is_no_failure(disk, hub, settings):
    hub.faults = {"generation_config.json": "bare 404"}
    outcome = disk.train({**settings["language"], "model.path": "tests/mirrored", "run.dir": "run"})
    assert outcome.status == 0, outcome.output


def test_a_model_that_was_copied_in_part_is_named(train, models, tmp_path):
    weights = shutil.copytree(models(), tmp_path / "copy") / "model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-100])
    with pytest.raises(InputError, match=r"copy\. A file of its weights is cut short"):
        train(**{"model.path": "copy"})
    weights.write_bytes(whole)
    assert steps(train(**{"model.path": "copy"})) == [1, 2, 3]
