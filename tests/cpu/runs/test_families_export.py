"""Today's families from their files, through a run, to what transformers and PEFT load."""

import json
from importlib.resources import files
from pathlib import Path

import peft
import pytest
import tiny
import tiny_vision
import torch
from parity import EXACT, save_rollouts
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

import rltrain
from rltrain.cli import main
from rltrain.models.loading import inspect_model

IDS = torch.tensor([[0, 2, 7, 17, 9, 1, 3, 8, 20, 11, 6, 14]])
MULTIMODAL = ["gemma4", "mistral3"]


def load(folder, family):
    if family not in MULTIMODAL:
        return tiny.load_oracle(folder)
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def train(path, **changes):
    settings = {**EXACT, "rollout.load": save_rollouts(Path()), "trainer.steps": 1, "model.forward": "tuned"}
    return rltrain.train({**settings, "model.path": path, "run.dir": "run", **changes})


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_model_trains_on_text_and_is_exported_with_its_tower(tmp_path, family):
    base = tiny_vision.make_text_only(tmp_path / "base", family)
    trajectories = tiny.make_trajectories(1, groups=1)
    for scores, trajectory in zip(tiny.make_backend(base).score(trajectories), trajectories, strict=True):
        expected = tiny.oracle_scores(load(base, family), trajectory)[0]
        torch.testing.assert_close(scores[: len(expected)], expected, atol=2e-5, rtol=1e-5)
    folder = train(base) / "model"
    assert load_file(folder / "model.safetensors").keys() == load_file(Path(base, "model.safetensors")).keys()
    before, after = (dict(load(path, family).named_parameters()) for path in (base, folder))
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved == {name for name in before if "language_model" in name or "lm_head" in name}
    assert family != "mistral3" or AutoProcessor.from_pretrained(folder).spatial_merge_size == 2


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", *MULTIMODAL])
def test_an_adapter_leaves_towers_alone_and_merges_to_what_peft_makes_of_it(models, tmp_path, family):
    base = tiny_vision.make_text_only(tmp_path / "base", family) if family in MULTIMODAL else models(family)
    run = train(base, **{"model.lora.rank": 2, "optim.lr": 0.2})
    adapter = load_file(run / "model/adapter_model.safetensors")
    assert all(tensor.any() for tensor in adapter.values())
    adapted = peft.PeftModel.from_pretrained(load(base, family), run / "model")(IDS).logits
    assert (adapted - load(base, family)(IDS).logits).abs().max() > 0.01
    assert main(["export", str(run), "--to", "merged", "--merge"]) == 0
    torch.testing.assert_close(load("merged", family)(IDS).logits, adapted, atol=1e-4, rtol=0)
    assert tiny.make_backend(base, lora={"rank": 2, "init": str(run / "model")}).network.packed


def test_a_checkpoint_with_idle_adapters_on_a_tower_still_loads(tmp_path):
    base, name = tiny_vision.make_text_only(tmp_path / "base", "gemma3"), "model.vision_tower.fc.lora_B.default.weight"
    policy = train(base, **{"model.lora.rank": 2}) / "checkpoints/step_1/policy"
    weights = {key: tensor.clone() for key, tensor in load_file(policy / "weights.safetensors").items()}
    save_file(weights | {name: torch.zeros(4, 2)}, policy / "weights.safetensors")
    (backend := tiny.make_backend(base, lora={"rank": 2})).load(policy)
    torch.testing.assert_close(backend.send_weights(dict), weights, atol=0, rtol=0)


def test_mistral_s_chat_template_is_found_beside_its_own_tokenizer_format(tmp_path):
    base = Path(tiny_vision.make_text_only(tmp_path / "base", "mistral3"))
    (base / "tekken.json").write_text("{}")
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    tokenizer = inspect_model(str(base), False).tokenizer
    assert tokenizer.chat_template == tiny.TEMPLATE and tokenizer.encode("a1") == [16, 7]


@pytest.mark.vllm  # Which installs mistral-common.
def test_with_only_mistral_s_own_tokenizer_format_a_chat_has_the_tokens_that_mistral_gives_it(tmp_path):
    from transformers import MistralCommonBackend

    base = Path(tiny_vision.make_text_only(tmp_path / "base", "mistral3"))
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (base / name).unlink()
    tekken = json.loads((files("mistral_common") / "data/tekken_240911.json").read_bytes())
    tekken["vocab"], tekken["config"]["default_vocab_size"] = tekken["vocab"][:1000], 2000
    (base / "tekken.json").write_text(json.dumps(tekken))
    messages = [{"role": "user", "content": "'The' HelloWorld 12345"}]
    ours, theirs = inspect_model(str(base), False).tokenizer, MistralCommonBackend.from_pretrained(base)
    assert ours.apply_chat_template(messages)["input_ids"] == theirs.apply_chat_template(messages)["input_ids"]
    assert ours.eos_token_id == theirs.eos_token_id
