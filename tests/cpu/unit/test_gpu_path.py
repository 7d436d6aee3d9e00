"""What a GPU trains with, as far as a CPU can run it: all but flash attention's kernel, and Triton's interpreted."""

import os
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec

import flash_stand_in
import kernel_parity
import pytest
import tiny
import torch
from torch.distributed.fsdp import FSDPModule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from weighted_loss import Weighted

from rltrain import InputError
from rltrain.models import flash, head
from rltrain.models.fusion import as_gated_mlp, as_rms_norm
from rltrain.models.network import Network
from rltrain.models.recomputation import checkpoint_layers


@pytest.fixture
def torch_flash(monkeypatch):
    monkeypatch.setattr("rltrain.models.capabilities.has_flash_kernel", lambda *_: True)
    with flash_stand_in.on_the_cpu():
        yield


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.overloadpacket.__name__] += 1
        return function(*args, **kwargs or {})


def assert_gradients_are_transformers(backend, path, folder):
    trajectories, oracle = tiny.make_trajectories(3, agents=True), tiny.load_oracle(path)
    sum(0.01 * (i - 4.5) * tiny.oracle_scores(oracle, t)[0].sum() for i, t in enumerate(trajectories)).backward()
    found = tiny.take_gradients(backend, lambda: tiny.step(backend, trajectories, Weighted(), 0.0), folder)
    tiny.assert_same_tensors(found, {name: parameter.grad for name, parameter in oracle.named_parameters()})


@pytest.mark.parametrize("keys_per_call", [40, 2**17])
def test_flash_attention_follows_the_tree_with_windows_sinks_and_a_held_prefix(torch_flash, monkeypatch, keys_per_call):
    monkeypatch.setattr(flash, "KEYS_PER_CALL", keys_per_call)
    kernel_parity.check_flash_layout("cpu", torch.float32, length=12)


@pytest.mark.parametrize("package", [False, True])
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "gemma2", "gpt_oss"])
def test_either_flash_attention_gives_transformers_gradients(
    torch_flash, models, tmp_path, monkeypatch, caplog, family, package
):
    monkeypatch.setattr("rltrain.models.capabilities.flash_obstacle", lambda *_: None)
    monkeypatch.setitem(sys.modules, "flash_attn", flash_stand_in)
    backend = tiny.make_backend(models(family), tokens=40, flash_attn=package, optim={"max_grad_norm": None})
    assert ("with flash-attn" if package else "with PyTorch's flash attention") in caplog.text
    with Operators() as ran:
        assert_gradients_are_transformers(backend, models(family), tmp_path)
    # Only the package has caps, and only PyTorch's operators give what sinks need.
    assert bool(ran.counts["_flash_attention_backward"]) == (family == "gpt_oss" or not (package or family == "gemma2"))


def test_flash_attn_needs_packed_attention(models):
    with pytest.raises(InputError, match=r"model\.flash_attn=true.*model\.forward=plain"):
        tiny.make_backend(models(), flash_attn=True, forward="plain")


def test_a_wrong_flash_kernel_is_noticed_at_load(torch_flash, models, monkeypatch, caplog):
    monkeypatch.setattr(flash, "_window", lambda options: (0, 0))
    assert not tiny.make_backend(models()).network.varlen and "goes by masks" in caplog.text


@pytest.mark.parametrize("varlen", [False, True])
def test_selective_recomputation_repeats_all_but_attention(torch_flash, models, tmp_path, varlen):
    backend, counts = tiny.make_backend(models(), optim={"max_grad_norm": None}), {}
    backend.network.varlen = varlen
    for mode in (True, False, "selective"):
        checkpoint_layers(backend.network, mode)
        with Operators() as ran:
            backend.forward_backward(tiny.make_trajectories(3), Weighted())
        backend.zero_grad()
        attention = ran.counts["_flash_attention_forward"] + ran.counts["_scaled_dot_product_flash_attention_for_cpu"]
        counts[mode] = attention, ran.counts["mm"]
    assert counts[True][0] == 2 * counts["selective"][0] == 2 * counts[False][0] > 0
    assert counts[True][1] >= counts["selective"][1] > counts[False][1]
    assert_gradients_are_transformers(backend, models(), tmp_path)


def test_logits_are_made_once_as_far_as_they_may_be_kept(monkeypatch):
    torch.manual_seed(0)
    layer, hidden, rows = torch.nn.Linear(8, 50), torch.randn(30, 8, requires_grad=True), torch.arange(30)
    targets, weights, inputs = torch.randint(50, (30,)), torch.randn(30), (hidden, layer.weight, layer.bias)
    logits = 2 * (layer(hidden) * 3 / 2).tanh() / 0.7
    expected = torch.autograd.grad(logits.log_softmax(1)[rows, targets] @ weights, inputs)
    own = head.OutputHead(layer.weight, layer.bias, transform=head.LogitTransform(3.0, 2.0), keeps_logits=True)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 10 * 50)
    flops = []
    for kept_rows in (0, 10, 30):
        monkeypatch.setitem(head.KEPT_LOGITS, "cpu", kept_rows * 50)
        with FlopCounterMode(display=False) as counter:
            total = (head.chunked_logprobs(own, hidden, rows, targets, 0.7, False)[0] * weights).sum()
            total.backward(inputs=inputs)
        torch.testing.assert_close(tuple(x.grad for x in inputs), expected)
        hidden.grad = layer.weight.grad = layer.bias.grad = None
        flops.append(counter.get_total_flops())
    assert [(flops[0] - own) / (2 * 8 * 50) for own in flops] == [0, 10, 30]


def test_norms_and_mlps_are_recognised_by_what_they_compute(models):
    llama, gemma = (tiny.load_oracle(models(family)).model.layers[0] for family in ("llama", "gemma2"))
    assert (as_rms_norm(llama.input_layernorm), as_rms_norm(gemma.input_layernorm)) == ((1e-6, 0), (1e-6, 1))
    assert (as_gated_mlp(llama.mlp), as_gated_mlp(gemma.mlp)) == ("silu", "gelu_tanh")
    llama.mlp.act_fn = torch.nn.Sequential(torch.nn.Hardtanh(-1000, 30), torch.nn.SiLU())
    assert as_gated_mlp(llama.mlp) is as_rms_norm(llama.mlp) is as_rms_norm(torch.nn.LayerNorm(4)) is None


def test_a_norm_that_fsdp_gathers_apart_is_recognised(models):
    """As where a model keeps its norms in fp32. `fully_shard` changes the module's class like this."""
    norm = tiny.load_oracle(models()).model.norm
    norm.__class__ = type(f"FSDP{type(norm).__name__}", (FSDPModule, type(norm)), {})
    assert as_rms_norm(norm) == (1e-6, 0)


def test_inputs_go_where_the_model_computes_though_a_tower_is_offloaded(models):
    model = tiny.load_oracle(models())
    model.model._modules = {"tower": torch.nn.Linear(1, 1, device="meta"), **model.model._modules}
    assert model.device.type == "meta" and Network(model).tensor([1]).is_cpu


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
def test_a_gpus_bf16_head_has_fp32_logits_and_needs_no_ampere(monkeypatch, capability):
    class OnGpu(torch.Tensor):
        is_cuda = True

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            kwargs = dict(kwargs or {})
            if dtype := kwargs.pop("out_dtype", None):
                assert capability >= (8, 0)
                args = [x.to(dtype) for x in args]
            return super().__torch_function__(function, types, args, kwargs)

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(shape).bfloat16().as_subclass(OnGpu) for shape in [(5, 8), (50, 8), (50,)])
    exact, total = hidden.float() @ weight.float().T, torch.ones(5, 50)
    assert torch.allclose(head.raw_logits(hidden, weight, bias), exact + bias, atol=1e-5)
    head._add_product(total, hidden, weight.T)
    assert torch.allclose(total - 1, exact, rtol=1e-2, atol=1e-5)


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is for Linux")
def test_tritons_kernels_equal_their_formulas_and_leave_each_family_as_it_is(models):
    """In another process, since Triton decides at import whether to interpret."""
    paths = [models(family) for family in ("qwen3", "gemma2", "glm4")]
    command = [sys.executable, kernel_parity.__file__, *paths]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # GLM-4 pairs neighbours in its rotary embedding, and has one matrix for its gate and its up projection.
    assert done.stdout.splitlines() == ["Attention MLP RMSNorm", "Attention MLP RMSNorm", "RMSNorm"]
