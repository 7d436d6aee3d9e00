"""Sampling without training, the on-policy mode, and starting from an adapter."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import tiny
import torch

from rltrain import InputError, RunInterruptedError, RunStoppedError
from rltrain.engines.torch import TorchEngine
from rltrain.runs import rollout_files
from rltrain.runs.recorder import Recorder


def test_a_sample_only_run_resumes_and_a_train_only_run_reads_it(train, monkeypatch):
    real = Recorder.save

    def save_and_stop(self, **options):
        real(self, **options)
        raise RunInterruptedError("", 15)

    with monkeypatch.context() as patch, pytest.raises(RunInterruptedError):
        patch.setattr(Recorder, "save", save_and_stop)
        train("samples", **{"rollout.only": True})
    samples = train("samples", **{"rollout.only": True})
    unmoved = train("unmoved", **{"optim.lr": 0, "rollout.save": True})
    assert not (samples / "model").exists() and not list(samples.rglob("*.safetensors"))
    for step in (1, 2, 3):
        ours, theirs = (rollout_files.read(run / f"rollouts/step_{step}.parquet") for run in (samples, unmoved))
        assert [([*t.sampled_ids], t.reward, t.row) for t in ours] == [
            ([*t.sampled_ids], t.reward, t.row) for t in theirs
        ]
        assert {version for trajectory in ours for version in trajectory.sampled_versions} == {0}
    rows = tiny.read_metrics(train("trained", **{"rollout.load": samples / "rollouts"}))
    assert rows[0]["logprob_gap"] < 1e-4 and all(row["grad_norm"] > 0 for row in rows)
    assert [row["staleness/max"] for row in rows] == [0, 1, 2]
    before = (samples / "metrics.jsonl").stat().st_mtime_ns
    train("samples", **{"rollout.only": True})
    assert (samples / "metrics.jsonl").stat().st_mtime_ns == before


def test_each_half_names_the_settings_that_it_leaves_to_the_other(train, capsys):
    shared = {"rollout.replicas": 1, "algorithm.clip": 0.3, "trainer.steps": 1}
    samples = train("samples", **shared, **{"rollout.only": True})
    assert "With rollout.only, these have no effect: algorithm.clip, optim.lr." in capsys.readouterr().err
    train("trained", **shared, **{"rollout.load": samples / "rollouts"})
    assert "With rollout.load, these have no effect: rollout.replicas." in capsys.readouterr().err


def test_on_policy_mode_stops_at_once_on_a_gap_that_an_ordinary_run_allows(train, monkeypatch):
    real, deterministic = TorchEngine.generate, []

    def generate(self, request):
        deterministic.append(torch.are_deterministic_algorithms_enabled())
        return real(self, replace(request, sampling=replace(request.sampling, temperature=1.001)))

    monkeypatch.setattr(TorchEngine, "generate", generate)
    with pytest.raises(RunStoppedError, match=r"failed at step 1: logprob_gap is 0\.000\d+, and has been over 0\.0001"):
        train(**{"rollout.on_policy": True})
    assert all(deterministic) and not torch.are_deterministic_algorithms_enabled()
    assert len(tiny.read_metrics(train("ordinary"))) == 3


@pytest.mark.parametrize("forward", ["tuned", "plain"])
def test_on_policy_mode_applies_a_bf16_models_head_in_fp32(train, models, tmp_path, forward):
    """The layers add nothing here, since how they round depends on the CPU and on the batch's shape."""
    path = shutil.copytree(models(), tmp_path / "model")
    model = tiny.AutoModelForCausalLM.from_pretrained(models(), dtype=torch.bfloat16).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.save_pretrained(path)
    settings = {"model.path": path, "model.dtype": "bfloat16", "model.forward": forward, "trainer.steps": 1}
    folder = train(**settings, **{"rollout.save": True, "rollout.on_policy": True, "rollout.max_new_tokens": 1})
    errors = []
    for trajectory in rollout_files.read(folder / "rollouts/step_1.parquet"):
        ids = torch.tensor(trajectory.segments[0].token_ids)
        hidden = model.model(ids[None, :-1]).last_hidden_state[0, -1]
        heads = hidden.float() @ model.lm_head.weight.float().T, model.lm_head(hidden).float()
        errors.append(
            [abs(logits.log_softmax(-1)[ids[-1]].item() - trajectory.sampled_logprobs[0]) for logits in heads]
        )
    exact, rounded = torch.tensor(errors).median(0).values
    assert exact < 1e-5 < rounded


@pytest.fixture
def adapter(models, tmp_path):
    def make(**settings):
        torch.manual_seed(0)
        shape = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **settings)
        model = peft.get_peft_model(tiny.load_oracle(models()), shape).eval()
        model.save_pretrained(tmp_path / "adapter")
        return model

    return make


@pytest.mark.parametrize("rslora", [False, True])
def test_a_run_starts_from_an_adapter_which_is_also_its_reference(train, models, adapter, rslora):
    oracle = adapter(use_rslora=rslora)
    folder = train(**{"model.lora.init": "adapter", "algorithm.kl.coef": 0.1, "rollout.save": True})
    for trajectory in rollout_files.read(folder / "rollouts/step_1.parquet"):
        assert trajectory.sampled_logprobs == pytest.approx(
            tiny.oracle_scores(oracle, trajectory)[0].tolist(), abs=1e-4
        )
    first, *_, last = tiny.read_metrics(folder)
    assert first["kl"] < 1e-9 < last["kl"]
    assert tiny.read_weights(folder).keys() == tiny.load_file("adapter/adapter_model.safetensors").keys()
    again = train("again", **{"model.path": folder / "model", "optim.lr": 0})
    torch.testing.assert_close(tiny.read_weights(again), tiny.read_weights(folder), atol=0, rtol=0)
    assert json.loads((again / "model/adapter_config.json").read_text())["base_model_name_or_path"] == models()


def test_an_adapter_that_cannot_be_continued_is_refused(train, models, adapter):
    adapter()
    with pytest.raises(InputError, match=r"model\.lora\.rank is 8, but that of adapter is 3"):
        train(**{"model.lora": {"init": "adapter", "rank": 8}})
    with pytest.raises(InputError, match=r"rank=0 trains all weights.*export adapter --merge"):
        train(**{"model.path": "adapter", "model.lora.rank": 0})
    with pytest.raises(InputError, match="does not fit the model"):
        train(**{"model.lora.init": "adapter", "model.path": models(hidden_size=64)})
    adapter(use_dora=True)
    with pytest.raises(InputError, match="use_dora"):
        train(**{"model.lora.init": "adapter"})
