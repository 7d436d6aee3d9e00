"""The torch engine on the CPU's kernels, against eager transformers."""

import peft
import pytest
import tiny
import torch
from torch_engine import generate, make_engine, requests

from rltrain.engines.torch import TorchEngine
from rltrain.models.decoding import cpu_kernels as cpu_decoding
from rltrain.models.kernels.cpu import library, llama_layer, operators, projection
from rltrain.types import Sampling, Segment, StopReason, Trajectory


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that have run."""
    names = set()
    for module in (operators, projection, llama_layer):
        monkeypatch.setattr(module, "kernel", lambda name: names.add(name) or library.kernel(name))
    return names


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(operators, "LEAST_WIDTH", 1)
    monkeypatch.setattr(operators, "LEAST_VOCABULARY", 1)


def assert_samples_as(engine, oracle):
    batch = requests(Sampling(9, 0.7), samples=3)
    for request, made in zip(batch, generate(engine, batch), strict=True):
        segment = Segment.from_turn(request.token_ids, made.token_ids, made.logprobs, made.versions)
        expected, _ = tiny.oracle_scores(oracle, Trajectory([segment], 0.0, StopReason.STOP, 0, 0), 0.7)
        assert made.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_wide_model_takes_every_kernel_and_sees_new_weights(tmp_path, launched):
    shape = {"hidden_size": 256, "intermediate_size": 70, "vocab_size": 2**14, "mlp_bias": True}
    path = tiny.make_model(tmp_path, **shape, initializer_range=0.05)
    (engine, backend), oracle = make_engine(path), tiny.load_oracle(path)
    assert_samples_as(engine, oracle)
    assert launched == {"linear", "rms_norm", "gated_activation", "rotary", "write_slots", "paged_attention", "sample"}
    for model in (backend.network.model, oracle):
        model.model.layers[0].mlp.up_proj.bias.data = torch.linspace(-1, 1, 70)
        model.model.layers[1].self_attn.q_proj.weight.data.mul_(3)
        model.model.norm.weight.data.copy_(torch.linspace(0.5, 1.5, 256))
    assert_samples_as(engine, oracle)

    launched.clear()
    backend.score(tiny.make_trajectories(0, groups=1, size=1))
    assert "linear" not in launched  # It has no gradient.


@pytest.mark.parametrize("family", tiny.TUNED)
def test_each_family_samples_as_transformers_does(models, family, any_size, launched, caplog):
    engine, _ = make_engine(models(family))
    launched.clear()
    assert_samples_as(engine, tiny.load_oracle(models(family)))
    assert {"linear", "paged_attention"} <= launched
    assert "CPU's kernels" not in caplog.text


@pytest.mark.parametrize("family", ["qwen3", "granite"])  # A whole layer at once, and module by module.
def test_an_adapter_is_applied_until_it_is_switched_off(models, family, tmp_path, any_size, monkeypatch):
    path = models(family)
    engine, backend = make_engine(path, lora={"rank": 5, "alpha": 15})
    for name, weight in backend.network.model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.1)
    backend.network.adapter.save_pretrained(tmp_path)
    assert_samples_as(engine, peft.PeftModel.from_pretrained(tiny.load_oracle(path), tmp_path).merge_and_unload())
    with backend.network.adapter.disable_adapter():
        assert_samples_as(engine, tiny.load_oracle(path))
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", None)
    assert generate(engine, requests(Sampling(2), samples=1))


def test_a_layer_that_computes_something_else_turns_the_kernels_off(models, any_size, caplog):
    network, oracle = tiny.make_backend(models()).network, tiny.load_oracle(models())
    for model in (network.model, oracle):
        layer = model.model.layers[0].mlp.down_proj
        layer.forward = lambda x, weight=layer.weight: 2 * x @ weight.T
    assert_samples_as(TorchEngine(network, str), oracle)
    assert "Sampling without the CPU's kernels, which is slower: they give other logits." in caplog.text


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_llama_layer_calls_none_of_its_modules(models, family, any_size, monkeypatch):
    engine, backend = make_engine(models(family))
    monkeypatch.setattr(type(backend.network.model.model.layers[0].mlp), "__call__", None)
    assert generate(engine, requests(Sampling(2), samples=1))


def test_a_hook_within_a_layer_still_runs(models, any_size, caplog):
    network, oracle = tiny.make_backend(models()).network, tiny.load_oracle(models())
    for model in (network.model, oracle):
        model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, x, output: 2 * output)
    assert_samples_as(TorchEngine(network, str), oracle)
    assert "CPU's kernels" not in caplog.text


def test_a_failed_step_leaves_the_model_as_it_was(models, any_size, monkeypatch):
    engine, backend = make_engine(models())
    before = [vars(module).get("forward") for module in backend.network.model.modules()]
    monkeypatch.setattr(llama_layer, "kernel", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        generate(engine, requests(Sampling(2)))
    assert [vars(module).get("forward") for module in backend.network.model.modules()] == before


@pytest.mark.parametrize(("width", "dtype"), [(32, torch.float32), (256, torch.bfloat16)])
def test_a_narrow_or_bf16_model_loads_no_kernel(tmp_path, monkeypatch, width, dtype):
    for module in ("models.capabilities", "engines.sampling"):
        monkeypatch.setattr(f"rltrain.{module}.kernels_load", None)
    engine, _ = make_engine(tiny.make_model(tmp_path, hidden_size=width), dtype=dtype)
    assert all(made.token_ids for made in generate(engine, requests(Sampling(2), samples=1)))


@pytest.mark.parametrize(("rows", "width", "is_kernel"), [(64, 256, True), (65, 256, False), (3, 32, False)])
def test_vllm_s_products_take_the_kernel_if_they_are_short_and_wide(launched, rows, width, is_kernel):
    x, weight, bias = torch.randn(rows, width), torch.randn(19, width), torch.randn(19)
    torch.testing.assert_close(cpu_decoding.linear(x, weight, bias), x @ weight.T + bias, atol=1e-4, rtol=0)
    assert bool(launched) == is_kernel
