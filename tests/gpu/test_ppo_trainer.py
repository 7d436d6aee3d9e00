"""From `rltrain prepare` to a trained model: with a reward function written for verl, a reward model, or pictures."""

import io
from statistics import fmean, stdev

import checks
import pytest
import torch
from checks import VISIBLE_UPDATES, WITH_LORA
from PIL import Image, ImageStat
from scenarios import scenario
from stage import REWARDS
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rltrain.cli import main

FUNCTION = {"reward.function": f"{REWARDS}:compute_score", "env.id": None}


def said(tokenizer, line):
    ids = line["token_ids"][line["loss_mask"].index(True) :]
    return tokenizer.decode(ids[:-1] if line["stop_reason"] == "stop" else ids, clean_up_tokenization_spaces=False)


def train(stage, settings):
    data = stage.prepare()
    run = stage.train("run", {**VISIBLE_UPDATES, **FUNCTION, **settings})
    tokenizer = AutoTokenizer.from_pretrained(run.config.model.path)
    for line in run.rollouts(run.steps[-1]):
        start, parts = line["loss_mask"].index(True), dict(line["reward_parts"])
        assert data[line["row"]]["prompt"][-1]["content"] in tokenizer.decode(line["token_ids"][:start])
        assert parts["index"] == line["row"], "the reward was given another row"
        assert parts["length"] == len(said(tokenizer, line)), "the reward was given another text"
    checks.assert_sampled_by_trained_weights(run)
    checks.assert_kl_grows_from_zero(run)
    return run


def assert_group_advantages(run):
    lines = run.rollouts(1, ["group", "reward", "advantage"])
    for line in lines:
        group = [other["reward"] for other in lines if other["group"] == line["group"]]
        assert line["advantage"] == pytest.approx((line["reward"] - fmean(group)) / stdev(group), abs=1e-3)


def assert_whitened_advantages(run):
    lines = run.rollouts(1, ["loss_mask", "advantage"])
    mean = fmean([line["advantage"] for line in lines], [sum(line["loss_mask"]) for line in lines])
    assert mean == pytest.approx(0, abs=1e-3) and any(line["advantage"] for line in lines)
    assert run.gradients("critic")


@scenario("e2e", gpus=2, recipe="gsm8k_ppo", prepared="gsm8k")
def test_ppo_with_a_function_reward(stage):
    assert_whitened_advantages(train(stage, {"trainer.workers": 2}))


@scenario("e2e", gpus=1, recipe="gsm8k_ppo", prepared="gsm8k")
def test_ppo_with_lora(stage):
    assert_whitened_advantages(train(stage, WITH_LORA))


@scenario("e2e", gpus=1, recipe="gsm8k_grpo", prepared="gsm8k")
def test_grpo_with_a_function_reward(stage):
    assert_group_advantages(train(stage, {}))


@scenario("e2e", gpus=2, recipe="gsm8k_grpo_lora", prepared="gsm8k")
def test_grpo_with_lora(stage):
    assert_group_advantages(train(stage, {**WITH_LORA, "trainer.workers": 2}))


@scenario("e2e", gpus=1, recipe="gsm8k_grpo_lora", prepared="gsm8k")
def test_grpo_with_qlora(stage):
    """The oracle quantises on the CPU, as an export does."""
    run = train(stage, {**WITH_LORA, "model.quantization": "nf4", "rollout.engine": "torch"})
    assert "with the base in nf4" in run.log and "without CUDA graphs" not in run.log
    assert_group_advantages(run)
    assert main(["export", str(run.folder), "--to", str(stage.folder / "adapter")]) == 0
    stage.on_gpus("bitsandbytes' CUDA kernels, and their capture in CUDA graphs")


@scenario("e2e", gpus=1, recipe="gsm8k_ppo_reward_model", prepared="gsm8k")
def test_ppo_with_a_reward_model(stage):
    data, exact = stage.prepare(), {"reward.noise": 0.0}
    run = stage.train("run", {**VISIBLE_UPDATES, **exact}, in_rehearsal=exact)
    _, term = run.config.reward.terms
    model = AutoModelForSequenceClassification.from_pretrained(term.model, dtype=torch.float32).eval()
    policys, own = (AutoTokenizer.from_pretrained(path) for path in (run.config.model.path, term.model))
    scores = []
    for line in checks.some(run.rollouts(run.steps[-1])):
        text, parts = said(policys, line), dict(line["reward_parts"])
        if own.encode(text) != own.encode(text, split_special_tokens=True):
            continue  # The reward model reads such a spelling as text, and the oracle below would not.
        chat = [*data[line["row"]]["prompt"], {"role": "assistant", "content": text}]
        with torch.no_grad():
            scores.append(float(model(**own.apply_chat_template(chat, return_tensors="pt")).logits))
        # On a GPU it scores in bf16.
        assert parts[term.name] == pytest.approx(scores[-1], abs=1e-4 if run.device == "cpu" else 0.25)
        assert line["reward"] == pytest.approx(parts["correct"] + term.weight * parts[term.name])
    assert stdev(scores) > 0.01, "the reward model does not tell the answers apart"
    assert_whitened_advantages(run)
    checks.assert_sampled_by_trained_weights(run)


@scenario("e2e", gpus=2, recipe="geo3k_qwen3_vl_4b", minutes=60, prepared="geo3k")
def test_grpo_with_lora_on_geo3k(stage):
    """The data_source column chooses the environment."""
    data = stage.prepare()
    run = stage.train("run", {**VISIBLE_UPDATES, **WITH_LORA, "env.id": None, "trainer.workers": 2})
    for line in run.rollouts(run.steps[-1]):
        assert dict(line["reward_parts"]).keys() >= {"accuracy", "format"}
        # Those that are too large are scaled down, so only their shape and their mean colour stay.
        [used], [stored] = line["images"], data[line["row"]]["images"]
        assert outline(used) == pytest.approx(outline(stored["bytes"]), rel=0.01), "it saw another row's picture"
    assert_group_advantages(run)
    checks.assert_pictures_were_seen(run)
    checks.assert_sampled_by_trained_weights(run)


def outline(content):
    picture = Image.open(io.BytesIO(content))
    return [picture.width / picture.height, *ImageStat.Stat(picture).mean]
