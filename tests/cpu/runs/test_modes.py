"""Sampling without training, the on-policy mode, flash-attn's layout, and starting from an adapter."""

import json
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import peft
import pytest
import tiny
import torch
from weighted_loss import Weighted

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


def varlen_attention(q, k, v, q_bounds, k_bounds, longest_q, longest_k, *, softmax_scale, causal, window_size, **_):
    """`flash_attn_varlen_func` as flash-attn 2.8 documents it. Its kernels need a GPU."""
    assert causal and q_bounds.dtype == k_bounds.dtype == torch.int32
    assert (longest_q, longest_k) == (q_bounds.diff().max(), k_bounds.diff().max())
    k, v, outputs = (
        k.repeat_interleave(q.shape[1] // k.shape[1], 1),
        v.repeat_interleave(q.shape[1] // v.shape[1], 1),
        [],
    )
    for queries, keys, values in zip(
        q.split(q_bounds.diff().tolist()), *(x.split(k_bounds.diff().tolist()) for x in (k, v)), strict=True
    ):
        behind = (torch.arange(len(queries)) + len(keys) - len(queries))[:, None] - torch.arange(len(keys))
        hidden = (behind < 0) | ((behind > window_size[0]) & (window_size[0] >= 0))
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * (softmax_scale or q.shape[-1] ** -0.5)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values))
    return torch.cat(outputs)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_flash_attn_gets_packed_sequences_that_give_the_same_gradients(models, tmp_path, monkeypatch, caplog, family):
    trajectories, results = tiny.make_trajectories(3, agents=True), []
    backends = [tiny.make_backend(models(family), flash_attn=setting) for setting in (False, "auto")]
    monkeypatch.setattr("rltrain.models.capabilities.flash_obstacle", lambda *_: None)
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=varlen_attention))
    backends[1] = tiny.make_backend(models(family), flash_attn=True)
    assert [backend.network.flash for backend in backends] == [False, True] and "with flash-attn" in caplog.text
    for index, backend in enumerate(backends):
        step = lambda backend=backend: tiny.step(backend, trajectories, Weighted(), 0.0)  # noqa: E731
        results.append(tiny.take_gradients(backend, step, tmp_path / str(index)))
    tiny.assert_same_tensors(*results)
    with pytest.raises(InputError, match=r"model\.flash_attn=true.*model\.forward=plain"):
        tiny.make_backend(models(family), flash_attn=True, forward="plain")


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
    with pytest.raises(InputError, match="does not fit the model"):
        train(**{"model.lora.init": "adapter", "model.path": models(hidden_size=64)})
    adapter(use_dora=True)
    with pytest.raises(InputError, match="use_dora"):
        train(**{"model.lora.init": "adapter"})
