"""What earlier versions have stored still opens, and what later ones store is refused. write_stored.py wrote it."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file

import rltrain
from rltrain import InputError, PrioritizedReplayBuffer, ReplayBuffer
from rltrain.cli import main
from rltrain.config.keys import flatten
from rltrain.config.load import load_config
from rltrain.control import export
from rltrain.runs import answers, rollout_files, warning_file
from rltrain.runs.checkpoints import open_checkpoint
from rltrain.runs.folder import RunFolder
from rltrain.types import Failure, Routing, Segment, StopReason, Trajectory

STORED = Path(__file__).parents[1] / "stored"
VERSIONS = sorted(path.name for path in STORED.iterdir() if path.is_dir())
RUNS = ["full", "lora", "ppo", "dqn", "sac"]


@pytest.fixture(params=VERSIONS)
def stored(request, tmp_path):
    """A copy, as if it had been written here. Checkpoints stay as they are."""
    folder = shutil.copytree(STORED / request.param, tmp_path / "stored")
    for path in [*folder.glob("*/config.yaml"), folder / "lora/model/adapter_config.json"]:
        path.write_text(path.read_text().replace("/stored", folder.as_posix()))
    return folder


def again(run, *overrides):
    return rltrain.train(load_config(run / "config.yaml", [f"run.dir={run}", *overrides]))


def tensors(folder):
    files = folder.rglob("*.safetensors")
    return {f"{file.relative_to(folder)}:{key}": value for file in files for key, value in load_file(file).items()}


@pytest.mark.parametrize("name", RUNS)
def test_a_runs_settings_record_metrics_and_checkpoints_open(stored, name):
    folder = RunFolder(stored / name)
    written, read = yaml.safe_load(folder.config.read_text()), load_config(folder.config).model_dump(mode="json")
    sets = [settings["eval"].pop("datasets", []) for settings in (written, read)]  # A set may have gained keys too.
    assert all(flatten(old).items() <= flatten(new).items() for old, new in [(written, read), *zip(*sets, strict=True)])
    assert (folder.finished_at, folder.id) == (2, json.loads(folder.record.read_text())["id"])
    assert folder.metrics.read() == tiny.read_metrics(folder.path, times=True) != []
    steps = [open_checkpoint(folder.checkpoints.path_for(step)).manifest.step for step in folder.checkpoints.steps()]
    assert steps == ([1, 2] if written["kind"] == "language" else [2])


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_language_run_goes_on_in_its_folder(stored, name):
    before = tiny.read_metrics(stored / name, times=True)
    *old, new = tiny.read_metrics(again(stored / name, "trainer.steps=3"), times=True)
    assert old == before and new["step"] == 3 and new["grad_norm"] > 0
    assert {v.item() for k, v in tensors(stored / name / "checkpoints/step_3").items() if k.endswith("/step")} == {3}


@pytest.mark.parametrize(
    ("name", "start"),
    [("full", "full/checkpoints/step_1"), ("full", "sharded/step_1"), ("lora", "lora/checkpoints/step_1")],
)
def test_a_checkpoint_and_the_next_steps_rollouts_give_the_next_checkpoint(stored, tmp_path, name, start):
    run = stored / name
    given = [f"run.dir={tmp_path / 'fork'}", f"run.resume={stored / start}", f"rollout.load={run / 'rollouts'}"]
    fork = rltrain.train(load_config(run / "config.yaml", [*given, "eval.datasets=[]"]))
    first, expected = (tensors(run / f"checkpoints/step_{step}") for step in (1, 2))
    actual = tensors(fork / "checkpoints/step_2")
    assert actual.keys() == expected.keys() and any(key.startswith("critic") for key in actual) == (name == "lora")
    for file in {key.partition(":")[0] for key in expected}:
        keys = [key for key in expected if key.startswith(file) and not key.endswith("/step")]
        changes = ({key: side[key] - first[key] for key in keys} for side in (actual, expected))
        tiny.assert_same_tensors(*changes, tolerance=1e-3)


def test_the_final_model_adapter_and_critic_hold_the_last_checkpoints_weights(stored):
    def last(name, role="policy"):
        return load_file(stored / name / f"checkpoints/step_2/{role}/weights.safetensors")

    torch.testing.assert_close(tiny.load_oracle(stored / "full/model").state_dict(), last("full"), rtol=0, atol=0)
    adapted = PeftModel.from_pretrained(tiny.load_oracle(stored / "base"), stored / "lora/model").base_model.model
    adapters = {key: value for key, value in adapted.state_dict().items() if "lora_" in key}
    torch.testing.assert_close(adapters, last("lora"), rtol=0, atol=0)

    trajectory = rollout_files.read(stored / "lora/rollouts/step_2.parquet")[0]
    [segment], head = trajectory.segments, last("lora", "critic")
    hidden = tiny.load_oracle(stored / "lora/critic").model(torch.tensor(segment.token_ids)[None]).last_hidden_state[0]
    values = (hidden @ head["value_head.weight"][0] + head["value_head.bias"])[:-1][segment.loss_mask[1:]]
    assert values.all()
    critic = tiny.make_backend(str(stored / "lora/critic"), "critic")
    torch.testing.assert_close(critic.score([trajectory])[0], values)


def test_answers_warnings_and_a_filters_metrics_open(stored):
    run = stored / "full"
    _, first, second = tiny.read_metrics(run)
    said = answers.read(run / "answers", 2)
    assert [answer[:3] for answer in said] == [("all", row, f"ab {row}?") for row in range(4)]
    assert [answer.reward for answer in said] == [sum(map(str.isdigit, answer.response)) / 4 for answer in said]
    assert np.mean([answer.reward for answer in said]) == second["eval/all/reward"]
    kept = rollout_files.read_metrics(run / "rollouts/step_1.parquet")
    assert "filter/kept" in kept and kept.items() <= first.items()
    assert any(entry.step in (1, 2) and "cut off" in entry.message for entry in warning_file.read(run))


def test_rollouts_with_segments_pictures_and_experts_open(stored):
    assert rollout_files.check_folder(stored / "rollouts", None, temperature=0.7) == range(5, 6)
    experts = [np.array(ids).reshape(-1, 1, 2) for ids in ([0, 1, 2, 3, -1, -1], [1, 0, 3, 1, -1, -1], [2, 0, -1, -1])]
    segments = [
        Segment([0, 2, 7], [False, False, True], [0, 0, -0.5], [-1, -1, 3], None, experts[0], (b"one", b"two")),
        Segment([0, 8, 1], [False, True, True], [0, -1, -2], [-1, 3, 4], [0, 0.25, 0], experts[1]),
        Segment([0, 9], [False, True], [0, -0.25], [-1, 4], None, experts[2], (b"one",)),
    ]
    assert rollout_files.read(stored / "rollouts/step_5.parquet", Routing(layers=1, top_k=2, experts=4)) == [
        Trajectory(segments[:2], 1.5, StopReason.TURNS, 0, 11, None, {"format": 1.0}),
        Trajectory(segments[2:], None, StopReason.TIME, 1, 12, Failure.TIMEOUT),
    ]


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_rollouts_with_sampling_masks_open(version):
    [segment] = rollout_files.read(STORED / version / "masked/step_1.parquet")[0].segments
    allowed = [None if ids is None else ids.tolist() for ids in map(segment.allowed_ids, range(4))]
    assert allowed == [None, [7, 300], None, [1, 2, 9]]


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_a_control_run_goes_on_with_its_weights_optimizer_and_buffer(stored, name):
    run = stored / name
    before = tiny.read_metrics(run, times=True)
    *old, new = tiny.read_metrics(again(run, "trainer.total_env_steps=48"), times=True)
    assert old == before and new["env_steps"] == 48
    assert name == "ppo" or (new["buffer/size"], new["updates"] > 0) == (48, True)

    # A fork that all but stands still shows which weights were loaded. Its own seed would start from others.
    given = [f"run.resume={run / 'checkpoints/step_2'}", "optim.lr=1e-12", "seed=1", f"run.dir={stored / 'fork'}"]
    saved = load_file(run / "checkpoints/step_2/policy/state.safetensors")
    fork = rltrain.train(load_config(run / "config.yaml", given))
    now = load_file(fork / "checkpoints/step_3/policy/state.safetensors")
    weights = [key for key in saved if key.endswith("weight") and "target" not in key]
    torch.testing.assert_close([now[key] for key in weights], [saved[key] for key in weights])
    counts = [key for key in saved if key.endswith(".step")]
    assert weights and counts and all(now[key] > saved[key] > 0 for key in counts)


@pytest.mark.parametrize("stored", VERSIONS[1:], indirect=True)
def test_a_control_run_goes_on_with_its_wrappers_state(stored):
    run = again(stored / "ppo", "trainer.total_env_steps=48")
    copies = json.loads((run / "checkpoints/step_3/env/env.json").read_text())["state"]["copies"]
    assert [copy["NormalizeReward"]["return_rms.count"] for copy in copies] == pytest.approx([24, 24], abs=0.01)


@pytest.mark.parametrize("stored", VERSIONS[1:], indirect=True)
def test_the_report_shows_the_stored_samples(stored):
    shutil.rmtree(stored / "lora/rollouts")
    assert main(["report", str(stored / "lora"), "--to", str(page := stored / "page.html")]) == 0
    prompts = set(re.findall(r"ab \d\?", (stored / "lora/samples/step_2.json").read_text()))
    assert prompts and all(prompt in page.read_text() for prompt in prompts)


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_an_exported_policy_acts_as_it_did(stored, name):
    played = json.loads((stored / "actions.json").read_text())[name]
    policy, description = export.load(stored / name / "model")
    assert description["action_space"]["type"] == ("Discrete" if name == "dqn" else "Box")
    expected = torch.tensor(played["actions"])
    assert len(expected.unique()) > 1
    torch.testing.assert_close(policy(torch.tensor(played["observations"])), expected)


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_a_control_checkpoint_is_exported_as_its_run_exported_it(stored, name):
    assert main(["export", str(stored / name / "checkpoints/step_2"), "--to", str(stored / "again")]) == 0
    played = json.loads((stored / "actions.json").read_text())[name]
    (policy, description), (_, then) = export.load(stored / "again"), export.load(stored / name / "model")
    assert description["rltrain_format_version"] == then["rltrain_format_version"]
    torch.testing.assert_close(policy(torch.tensor(played["observations"])), torch.tensor(played["actions"]))


def test_replay_buffers_open_with_their_rows_order_and_priorities(stored):
    torch.manual_seed(0)
    uniform = ReplayBuffer.load(stored / "replay/uniform")
    drawn, _, weights = PrioritizedReplayBuffer.load(stored / "replay/prioritized").sample(200)
    for batch in (uniform.sample(200), drawn):
        number = batch["id"]
        assert set(number.tolist()) == {2, 3, 4, 5}
        expected = {"half": (number / 2).bfloat16(), "pair": (number.byte(), number % 2 == 0)}
        torch.testing.assert_close(batch["seen"], expected, rtol=0, atol=0)
    torch.testing.assert_close(weights, 2 / drawn["id"])  # A priority is the square of the id, and alpha is a half.
    one = torch.tensor([6])
    uniform.extend({"id": one, "seen": {"half": one.bfloat16(), "pair": (one.byte(), one.bool())}})
    assert set(uniform.sample(200)["id"].tolist()) == {3, 4, 5, 6}


@pytest.mark.parametrize(
    ("file", "opens"),
    [
        ("ppo/run.json", lambda file: again(file.parent)),
        ("ppo/checkpoints/step_2/manifest.json", lambda file: again(file.parents[2])),
        ("ppo/model/policy.json", lambda file: export.load(file.parent)),
        ("replay/uniform/replay.json", lambda file: ReplayBuffer.load(file.parent)),
        ("rollouts/step_5.parquet", lambda file: rollout_files.check_folder(file.parent, None, 0.7)),
        ("rollouts/step_5.parquet", rollout_files.read),
    ],
)
def test_a_newer_format_is_refused_by_name_and_left_as_it_is(stored, file, opens):
    path = stored / file
    if path.suffix == ".parquet":
        pq.write_table(pq.read_table(path).replace_schema_metadata({"format_version": "99"}), path)
    else:
        path.write_text(re.sub(r'(format_version": )\d+', r"\g<1>99", path.read_text()))
    before = path.read_bytes()
    with pytest.raises(InputError, match=rf"{re.escape(str(path.parent))}.* has format version 99.*Upgrade"):
        opens(path)
    assert path.read_bytes() == before


def test_nothing_names_the_machine_that_wrote_it():
    files = [path for path in STORED.rglob("*") if path.is_file()]
    texts = {str(path): path.read_bytes() for path in files}
    for path in (path for path in files if path.suffix == ".pt2"):
        with zipfile.ZipFile(path) as archive:
            texts |= {f"{path}:{name}": archive.read(name) for name in archive.namelist()}
    place = re.compile(rb"/(tmp|home|root|work|Users|var)/|site-packages")
    assert len(texts) > len(files) and [name for name, text in texts.items() if place.search(text)] == []
