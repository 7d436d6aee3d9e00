"""What a run writes is the whole of the model that it was given, and behaves as the trained one did."""

import json
import shutil
from io import BytesIO
from pathlib import Path

import peft
import pytest
import tiny
import tiny_vision
import torch
from parity import EXACT, save_rollouts, stored
from PIL import Image
from reference_models import make_checkpoint
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

import rltrain
from rltrain.cli import main
from rltrain.runs import rollout_files

IDS = torch.tensor([[0, 2, 7, 17, 9, 1, 3, 8]])


@pytest.fixture
def replay(tmp_path):
    settings = {**EXACT, "rollout.load": save_rollouts(tmp_path), "trainer.steps": 2}
    return lambda path, name="run", **changes: rltrain.train(
        {**settings, "model.path": path, "run.dir": name, **changes}
    )


def export(source, *arguments, to="out"):
    assert main(["export", str(source), "--to", to, *arguments]) == 0
    return Path(to)


def read(folder):
    return load_file(Path(folder, "model.safetensors"))


def load_multimodal(folder):
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def test_qwen3_5_is_exported_with_its_vision_tower_its_processor_and_its_draft_layers(replay):
    base = tiny_vision.make_text_only("base", "qwen3_5")
    config = Path(base, "config.json")
    config.write_text(config.read_text().replace("float32", "bfloat16"))
    tensors = {name: tensor.bfloat16().float() for name, tensor in read(base).items()} | {
        "mtp.fc.weight": torch.randn(32, 64)
    }
    save_file(tensors, Path(base, "model.safetensors"), {"format": "pt"})
    run = replay(base)
    trained = stored(run / "checkpoints/step_2/policy", "weights")
    expected = tensors | {name.replace("model.", "model.language_model.", 1): t for name, t in trained.items()}
    assert not any(torch.equal(expected[name], tensors[name]) for name in tensors if "language_model" in name)
    for folder in (run / "model", export(run / "checkpoints/step_2")):
        assert json.loads((folder / "config.json").read_text())["architectures"] == ["Qwen3_5ForConditionalGeneration"]
        torch.testing.assert_close(read(folder), expected, rtol=0, atol=0)
        assert AutoProcessor.from_pretrained(folder).image_processor.patch_size == 4
        assert AutoModelForCausalLM.from_pretrained(folder).dtype == torch.float32
        torch.testing.assert_close(load_multimodal(folder)(IDS).logits, tiny.load_oracle(folder)(IDS).logits)


@pytest.mark.parametrize("load", [load_multimodal, tiny.load_oracle])
def test_an_adapter_of_qwen3_5_is_continued_and_merged_whichever_class_it_was_trained_on(replay, load):
    base = tiny_vision.make_text_only(Path("base").absolute(), "qwen3_5")
    options = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj", "lm_head"], init_lora_weights=False)
    peft.get_peft_model(load(base), options).save_pretrained("adapter", save_embedding_layers=False)
    run = replay("adapter")
    adapted, before = (peft.PeftModel.from_pretrained(load(base), f)(IDS).logits for f in (run / "model", "adapter"))
    assert 0 < (adapted - before).abs().max() < (adapted - load(base)(IDS).logits).abs().max()
    torch.testing.assert_close(load_multimodal(export(run, "--merge"))(IDS).logits, adapted, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("family", "prefix"), [("deepseek_v3", "model.layers.3."), ("mimo", "model.mtp_layers.")])
def test_multi_token_prediction_layers_and_a_model_s_own_code_are_kept(replay, tmp_path, family, prefix):
    base = Path(make_checkpoint(tmp_path / "base", family, drafts=1))
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "modeling_own.Own"}}))
    (base / "modeling_own.py").write_text("raise SystemExit")
    run = replay(str(base))
    for folder in (run / "model", export(run / "checkpoints/step_2")):
        before, after = read(base), read(folder)
        assert after.keys() == before.keys() and (folder / "modeling_own.py").exists()
        copies = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}
        for name in (name for name in before if name.startswith(prefix)):
            original = copies.get(name.removeprefix(prefix))
            assert torch.equal(after[name], after[original] if original else before[name])


def test_transformers_ends_an_exported_model_s_turn_where_the_run_did(replay, models):
    """No config names the template's end token, and transformers would refuse to write this generation config."""
    base = shutil.copytree(models(), Path("base"))
    tiny.make_tokenizer(tiny.TEMPLATE.replace("<end>", "<system>")).save_pretrained(base)
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.END, "temperature": 0.6}))
    run, end = replay(str(base)), tiny.TOKENS.index("<system>")
    for folder in (run / "model", export(run / "checkpoints/step_2")):
        model = tiny.load_oracle(folder)
        assert model.generation_config.temperature == 0.6
        generated = model.generate(IDS, max_new_tokens=5, sequence_bias=[[[end], 100.0]])
        assert generated[0, IDS.shape[1] :].tolist() == [end]


def test_an_export_has_the_template_that_trained_though_its_file_was_edited(replay, models):
    (file := Path("own.jinja")).write_text(template := tiny.TEMPLATE + "#")
    run = replay(models(), **{"chat.template": str(file), "model.lora.rank": 2})
    file.write_text(tiny.TEMPLATE + "?")
    for to, source in [("of_checkpoint", run / "checkpoints/step_2"), ("of_adapter", run / "model")]:
        assert AutoTokenizer.from_pretrained(export(source, "--merge", to=to)).chat_template == template


@pytest.mark.parametrize(
    ("family", "side", "sizes"),
    [
        ("qwen3_vl", 24, [(90, 60), (60, 90), (16, 8)]),
        ("qwen3_vl", None, [(8, 8), (40, 24), (200, 120)]),
        ("idefics3", 32, [(90, 40), (70, 70)]),
        ("idefics3", None, [(16, 16), (48, 20)]),
    ],
)
def test_the_exported_processor_shows_pictures_as_the_run_did(train, family, side, sizes):
    base, pictures = tiny_vision.make_model(Path("base"), family), [tiny_vision.picture(1, *size) for size in sizes]
    for index, picture in enumerate(pictures):
        Path(f"{index}.png").write_bytes(picture)
    rows = [{"prompt": "<image>a", "images": [f"{index}.png"], "answer": "1"} for index in range(len(sizes))]
    settings = {"model.path": base, "data.train": tiny.write_jsonl(Path("rows.jsonl"), rows), "trainer.steps": 1}
    settings |= {"data.max_image_side": side, "rollout.prompts_per_step": len(rows), "rollout.save": True}
    run = train(**settings, **{"rollout.group_size": 2, "rollout.max_new_tokens": 1})
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}
    for folder in (run / "model", export(run / "checkpoints/step_1")):
        processor = AutoProcessor.from_pretrained(folder)
        text = processor.apply_chat_template([message], add_generation_prompt=True)
        for trajectory in rollout_files.read(run / "rollouts/step_1.parquet"):
            shown = processor(text=text, images=[Image.open(BytesIO(pictures[trajectory.row]))])
            assert list(shown["input_ids"][0]) == trajectory.segments[0].token_ids[:-1].tolist()
