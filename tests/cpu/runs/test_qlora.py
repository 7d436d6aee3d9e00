"""Runs with `model.quantization=nf4`, and what the commands and the next stage make of their results."""

import json
import shutil
from pathlib import Path

import nf4_oracle
import numpy as np
import pytest
import tiny
import torch
from own_loop import PROMPTS, flat

import rltrain
from rltrain import InputError
from rltrain.cli import main
from rltrain.config.load import load_config
from rltrain.tools.eval import evaluate

QLORA = {"model.quantization": "nf4", "model.lora.rank": 4}
PPO = {**QLORA, "algorithm.advantage": "gae", "algorithm.kl.coef": 0.1, "critic.warmup_steps": 0, "optim.lr": 1e-2}


@pytest.fixture(scope="module")
def settings(base):
    return {**base, **PPO, "data.test": base["data.train"], "run.save_every": 1, "run.keep": None}


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    return rltrain.train({**settings, "run.dir": tmp_path_factory.mktemp("qlora") / "run"})


def assert_samples_as(settings, oracle):
    with rltrain.Session({"rollout.max_new_tokens": 5, **settings}) as session:
        trajectories = flat(session.sample(PROMPTS, n=2))
    for trajectory in trajectories:
        expected = tiny.oracle_scores(oracle, trajectory)[0].detach()
        np.testing.assert_allclose(trajectory.sampled_logprobs, expected, atol=1e-4)


def test_the_sampler_the_reference_and_the_critic_share_the_base_and_a_resume_is_exact(run, settings, models):
    rows = [row for row in tiny.read_metrics(run) if "grad_norm" in row]
    assert max(row["logprob_gap"] for row in rows) < 1e-5 and abs(rows[0]["kl"]) < 1e-6 < abs(rows[-1]["kl"])
    critic, base = tiny.load_oracle(run / "critic"), tiny.load_oracle(models())
    weight, start = (model.model.layers[0].mlp.up_proj.weight.data for model in (critic, base))
    assert 0 < torch.linalg.matrix_rank(weight - nf4_oracle.rounded(start), atol=1e-5) <= 4
    rltrain.train({**settings, "run.dir": "again", "trainer.steps": 2})
    torch.testing.assert_close(
        tiny.read_weights(rltrain.train({**settings, "run.dir": "again"})), tiny.read_weights(run), atol=0, rtol=0
    )


def test_the_adapter_its_merge_and_its_checkpoint_all_compute_what_was_trained(run, models):
    recorded = json.loads((run / "model/base_quantization.json").read_text())
    oracle = nf4_oracle.load(models(), run / "model", **recorded)
    assert_samples_as({"model.path": run / "model"}, oracle)
    for name, source in {"of_run": run, "of_adapter": shutil.copytree(run / "model", "moved")}.items():
        assert main(["export", str(source), "--merge", "--to", name]) == 0
        assert_samples_as({"model.path": name}, oracle)
    last = {key: value for key, value in tiny.read_metrics(run)[-1].items() if key.startswith("eval/")}
    scores = [evaluate(source) for source in (run, run / "model")]
    assert last and last.items() <= scores[0].metrics.items() and scores[0].rows == scores[1].rows
    assert evaluate(run, None, ["model.quantization=none"]).rows != scores[0].rows
    with pytest.raises(InputError, match="would round away what the adapter learnt"):
        load_config({"model.path": "of_run", **QLORA}, needs_data=False)


def test_sft_goes_on_from_the_adapter_on_the_same_base(run, models):
    rows = tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": "abc", "completion": "12"}])
    stage = rltrain.train({"kind": "sft", "model.path": run / "model", "data.train": rows, "trainer.steps": 1})
    ids = torch.tensor(
        [[tiny.TOKENS.index(t) for t in ["<s>", "<user>", *"abc", "<end>", "<assistant>", *"12", "<end>"]]]
    )
    expected = nf4_oracle.load(models(), run / "model")(ids, labels=ids.masked_fill(torch.arange(10) < 7, -100)).loss
    assert tiny.read_metrics(stage)[-1]["loss/sft"] == pytest.approx(expected.item(), abs=1e-5)
    assert (stage / "model/base_quantization.json").is_file()


def test_the_original_base_is_used_only_when_it_is_asked_for(run, models, capsys):
    import peft

    oracle = peft.PeftModel.from_pretrained(tiny.load_oracle(models()), run / "model")
    assert main(["export", str(run / "model"), "--merge", "--to", "merged", "model.quantization=none"]) == 0
    assert_samples_as({"model.path": "merged"}, oracle)
    with rltrain.Session({"model.path": run / "model", "model.quantization": "none"}) as session:
        assert "was trained on a base in nf4" in capsys.readouterr().err
        with pytest.raises(InputError, match=r"other frozen weights.*model\.quantization"):
            session.load(run / "checkpoints/step_3")
        assert not (session.export(shutil.copytree(run / "model", "over")) / "base_quantization.json").exists()


def test_a_teacher_and_an_earlier_critic_are_loaded_as_they_are(run, models):
    from rltrain.backends.model_specs import critic_model

    trajectories = tiny.make_trajectories(0, groups=1, size=1)
    with rltrain.Session({"model.path": models(), **QLORA, "distill.teacher": models()}) as session:
        expected = tiny.oracle_scores(tiny.load_oracle(models()), trajectories[0])[0].detach()
        np.testing.assert_allclose(session.logprobs(trajectories, "teacher")[0], expected, atol=1e-5)
        assert critic_model(session.config.model, str(run / "critic")).quantization is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.lora.rank": 0}, "needs model.lora.rank"),
        ({"rollout.engine": "vllm"}, "needs rollout.engine=torch"),
        ({"trainer.backend": "megatron"}, "needs trainer.backend=fsdp"),
        ({"model.quantization": "int8"}, "should be 'nf4' or 'none'"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_begins(train, changes, message):
    with pytest.raises(InputError, match=message):
        train(**QLORA | changes)
    assert not Path("run").exists()


def test_without_bitsandbytes_the_extra_is_named(train, models, monkeypatch):
    nf4_oracle.load(models()).save_pretrained(shutil.copytree(models(), "stored"))
    for module in ("config.schema.model", "models.quantization"):
        monkeypatch.setattr(f"rltrain.{module}.find_spec", lambda name: None)
    with pytest.raises(InputError, match="--extra bitsandbytes"):
        train(**QLORA)
    with pytest.raises(InputError, match="Install the package bitsandbytes"):
        train(**{"model.path": "stored"})


@pytest.mark.vllm
def test_vllm_is_not_given_a_frozen_adapter_whose_base_is_in_nf4(train, run):
    groups = [{"name": "main"}, {"name": "old", "frozen": True, "model": run / "model"}]
    with pytest.raises(InputError, match=r"needs rollout\.engine=torch.*--merge"):
        train(**{"rollout.engine": "vllm", "rollout.engine_groups": groups, "distill.engine_group": "old"})
