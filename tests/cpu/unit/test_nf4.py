"""A base in NF4 under LoRA, against transformers and PEFT on bitsandbytes' own layers."""

import shutil
import subprocess
from pathlib import Path

import fork_server
import graph_stand_in
import nf4_oracle
import pytest
import tiny
import tiny_vision
import torch
from torch_engine import assert_sampled_from, generate, requests
from transformers import AutoModelForImageTextToText
from user_code import Total

from rltrain.config.schema.model import ModelConfig
from rltrain.engines.torch import TorchEngine
from rltrain.models.cpu import matmul
from rltrain.models.cpu_offload import CpuOffload
from rltrain.models.export import load_untrained, write_trained
from rltrain.models.kernels.cpu import library, operators, projection
from rltrain.models.loading import load_network
from rltrain.models.nf4 import conversion, weights
from rltrain.types import Sampling, Segment, StopReason, Trajectory

TRAJECTORIES = tiny.make_trajectories(0, groups=2, size=2, longest=5)
BATCH = requests(Sampling(5, 1.0), samples=2)
WIDE = {"hidden_size": 128, "intermediate_size": 704, "head_dim": 16, "mlp_bias": True}
CPU = torch.device("cpu")


def adapted(path, targets=(), **settings):
    """A backend whose adapter changes its output. It is exported to the folder `adapter`."""
    lora = {"rank": 3, "target_modules": list(targets)}
    backend = tiny.make_backend(path, quantization="nf4", lora=lora, optim={"max_grad_norm": None}, **settings)
    torch.manual_seed(0)
    for name, weight in backend.network.model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.05)
    backend.export(Path("adapter"))
    return backend


def scores(model, trajectories=TRAJECTORIES):
    return torch.cat([tiny.oracle_scores(model, trajectory)[0] for trajectory in trajectories])


def flat(padded, trajectories=TRAJECTORIES):
    return torch.cat([row[: t.sampled_count] for row, t in zip(padded, trajectories, strict=True)])


def assert_trains_as(backend, oracle, expected, trajectories=TRAJECTORIES, tolerance=1e-4):
    torch.testing.assert_close(flat(backend.score(trajectories), trajectories), expected, atol=tolerance, rtol=0)
    expected.sum().backward()
    gradients = {name: p.grad for name, p in oracle.base_model.model.named_parameters() if p.requires_grad}
    actual = tiny.take_gradients(backend, lambda: tiny.step(backend, trajectories, Total(), 0.0), Path("saved"))
    tiny.assert_same_tensors(actual, gradients, tolerance)


def merged(path):
    config = ModelConfig(quantization="nf4", lora={"init": "adapter"})
    write_trained(load_untrained(path, config, True), path, config, (), Path("merged"), True)
    return tiny.load_oracle("merged")


@pytest.mark.parametrize(
    ("family", "recomputation"),
    [("qwen2", False), ("gpt2", True), ("qwen3_moe", "selective"), ("gpt_oss", True), ("qwen3_5", False)],
)
def test_scores_gradients_samples_and_the_merge_are_pefts(models, family, recomputation):
    path = models(family)
    backend = adapted(path, gradient_checkpointing=recomputation, forward="tuned")
    oracle = nf4_oracle.load(path, "adapter")
    expected = scores(oracle)
    assert_trains_as(backend, oracle, expected)
    assert_sampled_from(oracle, BATCH, generate(TorchEngine(backend.network, str), BATCH))
    with torch.no_grad(), oracle.disable_adapter():
        base = scores(oracle)
    torch.testing.assert_close(flat(backend.without_adapter().score(TRAJECTORIES)), base, atol=1e-4, rtol=0)
    torch.testing.assert_close(scores(merged(path)), expected, atol=1e-4, rtol=0)
    assert (base - scores(tiny.load_oracle(path))).abs().max() > 0.01 < (base - expected).abs().max()


def test_a_model_that_reads_a_layers_weight_gets_its_values(models):
    path = models("mamba")
    backend, oracle = adapted(path, ["in_proj"]), tiny.load_oracle(path)
    for name, weight in oracle.named_parameters():
        if name.endswith("_proj.weight"):
            weight.data = nf4_oracle.rounded(weight.data)
    torch.testing.assert_close(flat(backend.without_adapter().score(TRAJECTORIES)), scores(oracle), atol=1e-4, rtol=0)


def test_a_vision_language_model_trains_on_images_as_peft_does():
    tiny_vision.make_model(Path("model"), "idefics3")
    backend, oracle, images = adapted("model"), tiny_vision.Oracle("model"), (tiny_vision.picture(1),)
    oracle.model = nf4_oracle.load("model", "adapter", AutoModelForImageTextToText)
    segment = Segment.from_turn(oracle.prompt("a@", images), [7, 8, 9], [0.0] * 3, [0] * 3, images=images)
    shown = [Trajectory([segment], 0.0, StopReason.STOP, 0, 0)]
    expected = oracle.logits(segment.token_ids.tolist(), images)[-4:-1].log_softmax(-1)[range(3), [7, 8, 9]]
    assert_trains_as(backend, oracle.model, expected, shown)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_files_in_nf4_keep_their_codes_and_their_16_bit_layers(models, monkeypatch, family):
    skipped = ["lm_head", "o_proj", "c_fc"]
    nf4_oracle.load(models(family), bnb_4bit_use_double_quant=True, llm_int8_skip_modules=skipped).save_pretrained(
        "nf4"
    )
    # Where bitsandbytes' layers would repack their weights at the first pass.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    backend, oracle = adapted("nf4"), nf4_oracle.load("nf4", "adapter", stored=True)
    assert_trains_as(backend, oracle, expected := scores(oracle))
    torch.testing.assert_close(scores(merged("nf4")), expected, atol=1e-4, rtol=0)


def test_the_base_is_the_same_whatever_it_computes_in(models):
    """Gemma computes its embedding's scale in the dtype that it is loaded in."""
    tiny.load_oracle(models("gemma2")).bfloat16().save_pretrained(shutil.copytree(models("gemma2"), "bf16"))
    network = load_network("bf16", ModelConfig(quantization="nf4"), CPU, torch.float32)
    network.model.set_attn_implementation("eager")
    torch.testing.assert_close(scores(network.model), scores(nf4_oracle.load("bf16")), atol=1e-5, rtol=0)

    backend = adapted(models(), dtype=torch.bfloat16)
    oracle, own = nf4_oracle.load(models(), "adapter"), backend.network.model.model.layers[0].mlp.up_proj.base_layer
    assert own.weight_codes.flatten().equal(oracle.model.model.layers[0].mlp.up_proj.base_layer.weight.data.flatten())
    assert backend.network.dtype == torch.bfloat16
    assert_trains_as(backend, oracle, scores(oracle), tolerance=0.06)


def test_no_layers_experts_wait_in_16_bits_for_the_next_to_load(models, monkeypatch):
    seen, whole = [], []

    def quantize(weight):
        whole.append(sum(earlier.untyped_storage().nbytes() >= earlier.nbytes for earlier in seen))
        seen.extend([weight] * (weight.ndim == 3))
        return weights.quantize(weight, CPU)

    load_network(models("qwen3_moe"), ModelConfig(quantization="nf4"), CPU, torch.float32, quantize)
    assert len(seen) == 4 and not any(whole)


def test_the_backward_pass_keeps_no_weight_and_offloading_takes_the_scales_too(models):
    backend, saved = adapted(path := models(**WIDE)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        backend.network.logprobs(TRAJECTORIES[0].segments, 1.0)
    assert saved and not any(x.is_floating_point() and x.numel() == 128 * 704 for x in saved)
    places = conversion.nf4_places(tiny.load_oracle(path), {})
    stored = [x for x in backend._tensors() if not x.is_floating_point()]
    assert sum(x.nbytes for x in stored) == 4.5 / 8 * sum(module.weight.numel() for module, _ in places)
    before, offload = backend.score(TRAJECTORIES), CpuOffload()
    offload.offload(stored)
    assert not any(x.untyped_storage().nbytes() for x in stored)
    offload.restore()
    torch.testing.assert_close(backend.score(TRAJECTORIES), before, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(3, 5), (7, 33), (40, 192)])
def test_products_equal_those_of_the_dequantised_weight_at_any_shape(monkeypatch, shape):
    """The product that a GPU takes, the CPU's, and oneDNN's."""
    monkeypatch.setattr(weights, "_PIECE", 128)
    monkeypatch.setattr(matmul, "_suits", lambda a, b: torch.backends.mkldnn.is_available())
    plain, bias, x = torch.randn(shape), torch.randn(shape[0]), torch.randn(2, 3, shape[1], requires_grad=True)
    padded = torch.cat([plain.flatten(), torch.zeros(-plain.numel() % 64)])
    expected = x @ nf4_oracle.rounded(padded)[: plain.numel()].view(shape).T + bias
    weight = weights.quantize(plain, CPU)
    actual = weights.linear(x, weight, bias).mul_(1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), x) for y in (actual, expected)), atol=1e-2, rtol=1e-4
    )
    assert weights.scales_only(plain).absmax.equal(weight.absmax)
    if shape[1] % 2 == 0:  # On a CPU, bitsandbytes would compile for any other.
        torch.testing.assert_close(weight.fused_product(x.detach(), bias), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "granite"])  # A whole layer at once, and module by module.
def test_the_cpus_kernels_sample_from_the_codes(models, monkeypatch, caplog, family):
    launched = set()
    monkeypatch.setattr(operators, "LEAST_WIDTH", 1)
    monkeypatch.setattr(projection, "kernel", lambda name: launched.add(name) or library.kernel(name))
    backend = adapted(path := models(family, **WIDE), ["q_proj", "down_proj"])
    engine, oracle = TorchEngine(backend.network, str), nf4_oracle.load(path, "adapter")
    assert_sampled_from(oracle, BATCH, generate(engine, BATCH))
    assert backend.network.fused and "linear_nf4" in launched and "CPU's kernels" not in caplog.text


def test_cuda_graphs_replay_it(models, monkeypatch):
    backend, pool = adapted(models()), graph_stand_in.decode_as_on_a_gpu(monkeypatch)
    assert_sampled_from(nf4_oracle.load(models(), "adapter"), BATCH, generate(TorchEngine(backend.network, str), BATCH))
    assert pool.replays > pool.captures > 0


@pytest.mark.vllm  # It brings the package `kernels`.
@pytest.mark.parametrize(
    ("use", "downloads"), [("import bitsandbytes", 1), ("tiny.make_backend(path, lora={'rank': 2})", 0)]
)
def test_any_adapter_imports_bitsandbytes_without_its_download(models, use, downloads):
    code = f"""
import ctypes, sys, kernels, tiny
path, asked, look_up = {models()!r}, [], ctypes.CDLL.__getattr__
kernels.get_kernel = lambda *args, **named: asked.append(args)
ctypes.CDLL.__getattr__ = lambda dll, name: (lambda: True) if name == "has_avx512bf16_cpu" else look_up(dll, name)
{use}
assert "bitsandbytes" in sys.modules and sys.modules["kernels"] is kernels
print(len(asked))
"""
    done = subprocess.run(fork_server.python(code), capture_output=True, text=True)
    assert done.stdout == f"{downloads}\n", done.stderr
    assert downloads or "kernels" not in done.stderr
