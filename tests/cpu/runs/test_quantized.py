"""Checkpoints that are stored quantised, against the same weights dequantised by hand."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from parity import EXACT, save_rollouts
from safetensors.torch import load_file, save_file

import rltrain
from rltrain import InputError
from rltrain.cli import main

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
ROWS = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False}
CONFIGS = {
    "compressed-tensors": {
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": ROWS}},
        "ignore": ["lm_head"],
    },
    "fp8": {"activation_scheme": "dynamic", "weight_block_size": [16, 16]},
    "mxfp4": {"modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]},
}


def quantize(method, name, weight):
    """What a file holds for the tensor, and the values that this stands for."""
    if method == "mxfp4" and name.endswith(("gate_up_proj", "down_proj")):
        experts, inputs, outputs = weight.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-6, -3, codes.shape[:3])
        files = {"_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), "_scales": (exponents + 127).byte()}
        return files, (FP4[codes] * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous()
    if method == "mxfp4" or not name.endswith("_proj.weight"):
        return {"": weight}, weight
    shape = (len(weight), 1) if method == "compressed-tensors" else tuple(size // 16 for size in weight.shape)
    scale = 2.0 ** torch.randint(-9, -6, shape)
    spread = torch.kron(scale, torch.ones(len(weight) // shape[0], weight.shape[1] // shape[1]))
    values = (weight / spread).to(torch.float8_e4m3fn)
    return {"": values, "_scale" if method == "compressed-tensors" else "_scale_inv": scale}, values.float() * spread


def declare(folder, quantization):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": quantization}))


def make_pair(source, method):
    """The folders `quantized` and `plain`."""
    torch.manual_seed(0)
    stored, plain = {}, {}
    for name, weight in load_file(Path(source, "model.safetensors")).items():
        parts, plain[name] = quantize(method, name, weight)
        stored |= {name + suffix: part for suffix, part in parts.items()}
    for folder, tensors in [("quantized", stored), ("plain", plain)]:
        save_file(tensors, shutil.copytree(source, Path(folder)) / "model.safetensors", {"format": "pt"})
    declare("quantized", {"quant_method": method, **CONFIGS[method]})


@pytest.fixture
def replay(tmp_path):
    settings = {**EXACT, "rollout.load": save_rollouts(tmp_path), "trainer.steps": 2, "trainer.device": "cpu"}
    return lambda path, **changes: rltrain.train({**settings, "model.path": path, "run.dir": f"{path}_run", **changes})


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Without one, transformers dequantises these two methods unasked."""
    for quantizer in ("finegrained_fp8.FineGrainedFP8HfQuantizer", "mxfp4.Mxfp4HfQuantizer"):
        monkeypatch.setattr(
            f"transformers.quantizers.quantizer_{quantizer}.validate_environment", lambda *_, **__: None
        )


@pytest.mark.parametrize(
    ("method", "family", "rank"),
    [
        ("compressed-tensors", "llama", 0),
        ("compressed-tensors", "llama", 2),
        ("fp8", "qwen3_moe", 0),
        ("mxfp4", "gpt_oss", 0),
    ],
)
def test_a_quantised_checkpoint_trains_and_exports_as_its_values_do(models, replay, as_on_a_gpu, method, family, rank):
    make_pair(models(family), method)
    written = []
    for path in ("quantized", "plain"):
        folder = replay(path, **{"model.lora.rank": rank}) / "model"
        if rank:
            assert main(["export", str(folder), "--merge", "--to", f"{path}_merged"]) == 0
            folder = Path(f"{path}_merged")
        assert "quantization_config" not in json.loads((folder / "config.json").read_text())
        written.append(dict(tiny.load_oracle(folder).named_parameters()))
    torch.testing.assert_close(*written, rtol=0, atol=1e-6)
    untrained = dict(tiny.load_oracle("plain").named_parameters())
    assert not any(torch.equal(untrained[name], written[0][name]) for name in untrained if "_proj" in name)


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quantised with gptq"),
        ({"quant_method": "next-year"}, "quantised with next-year"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "with transforms"),
    ],
)
def test_what_cannot_be_dequantised_is_refused_before_a_run_begins(models, replay, quantization, message):
    declare(shutil.copytree(models(), "quantized"), quantization)
    with pytest.raises(InputError, match=message):
        replay("quantized")
    assert not Path("quantized_run").exists()


def test_scales_that_no_config_explains_are_not_dropped(models, replay):
    make_pair(models(), "fp8")
    declare("quantized", None)
    with pytest.raises(InputError, match=r"would ignore \S+weight_scale_inv"):
        replay("quantized")


@pytest.mark.vllm
def test_a_full_update_that_vllm_cannot_take_is_refused_before_a_run_begins(models, train):
    make_pair(models(), "fp8")
    with pytest.raises(InputError, match=r"stored as fp8\. Set rollout\.engine=torch"):
        train(**{"model.path": "quantized", "rollout.engine": "vllm"})
    assert not Path("run").exists()
