"""What saves memory in a CPU's update, and that it changes no gradient."""

import errno
import json
import mmap
import subprocess
import sys
from collections import Counter

import psutil
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM
from weighted_loss import Weighted

from rltrain.models import cpu_attention, export, recomputation, softmax
from rltrain.models.cpu import matmul as cpu_matmul
from rltrain.models.cpu.mapped_memory import mapped_zeros
from rltrain.models.kernels.cpu import operators

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere nothing is mapped.")


def assert_gradients_are_transformers_own(path, folder, **settings):
    trajectories, oracle = tiny.make_trajectories(1, longest=30), tiny.load_oracle(path)
    scores = [tiny.oracle_scores(oracle, trajectory) for trajectory in trajectories]
    sum(0.01 * (i - 4.5) * (logprobs + entropy).sum() for i, (logprobs, entropy) in enumerate(scores)).backward()
    backend = tiny.make_backend(path, optim={"max_grad_norm": None}, **settings)
    actual = tiny.take_gradients(backend, lambda: tiny.step(backend, trajectories, Weighted(True), 0.0), folder)
    tiny.assert_same_tensors(actual, {name: parameter.grad for name, parameter in oracle.named_parameters()})
    return backend


@pytest.mark.parametrize(("family", "skips"), [("qwen2", True), ("gpt_oss", True), ("gemma4_text", False)])
def test_recomputed_layers_build_no_graph_unless_they_share_tensors(models, tmp_path, monkeypatch, family, skips):
    checkpoint, reentrant = recomputation.checkpoint, []

    def noting(*args, **kwargs):
        reentrant.append(kwargs["use_reentrant"])
        return checkpoint(*args, **kwargs)

    monkeypatch.setattr(recomputation, "checkpoint", noting)
    assert_gradients_are_transformers_own(models(family), tmp_path, gradient_checkpointing=True, tokens=60)
    assert reentrant and any(reentrant) == skips


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This PyTorch lacks oneDNN.")
def test_a_whole_update_by_onednn_and_in_blocks_gives_transformers_gradients(models, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(cpu_matmul, "_LEAST_WEIGHT", 1)
    monkeypatch.setattr(cpu_matmul, "_BLOCK_VALUES", 1000)
    monkeypatch.setattr(softmax, "_CACHED_LOGITS", 1000)
    assert_gradients_are_transformers_own(models("qwen2"), tmp_path, tokens=100)


@pytest.mark.parametrize(("family", "mode"), [("llama", False), ("mistral", True), ("gemma4_text", "selective")])
def test_an_update_by_the_kernels_gives_transformers_gradients(models, tmp_path, monkeypatch, family, mode):
    run, calls = cpu_attention._run, Counter()

    def noting(name, *args):
        calls[name, torch._C._current_graph_task_id() >= 0] += 1
        run(name, *args)

    monkeypatch.setattr(operators, "LEAST_WIDTH", 1)
    monkeypatch.setattr(cpu_attention, "_run", noting)
    backend = assert_gradients_are_transformers_own(models(family), tmp_path, gradient_checkpointing=mode, tokens=60)
    assert backend.network.fused
    assert calls["tree_attention_backward", True] and bool(calls["tree_attention", True]) == (mode is True)


@pytest.mark.parametrize("tied", [False, True])
def test_a_pass_makes_no_second_gradient_of_the_embedding_or_the_head(models, monkeypatch, tied):
    monkeypatch.setattr(cpu_matmul, "_BLOCK_VALUES", 2**16)
    backend = tiny.make_backend(models(vocab_size=5000, tie_word_embeddings=tied), tokens=40)
    shape, addresses, kept = backend.network.head.weight.shape, set(), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape == shape and result.is_contiguous():
                addresses.add(result.data_ptr())
                kept.append(result)  # So that no address is used twice.
            return result

    with Watch():
        backend.forward_backward(tiny.make_trajectories(0), Weighted())
    own = [parameter for parameter in backend.network.model.parameters() if parameter.shape == shape]
    assert addresses - {parameter.data_ptr() for parameter in own} == {parameter.grad.data_ptr() for parameter in own}


def test_mapped_tensors_are_zero_and_apart():
    like = [torch.ones(3, 5), torch.ones(0, 4), torch.ones(()), torch.ones(7, dtype=torch.bfloat16), torch.ones(2, 9)]
    tensors = mapped_zeros(like)
    for number, tensor in enumerate(tensors):
        tensor += number
    torch.testing.assert_close(tensors, [number * ones for number, ones in enumerate(like)])


@on_linux
def test_mapped_memory_goes_back_to_the_system_with_its_last_tensor():
    first, second = mapped_zeros([torch.empty(2**24)] * 2)
    first += 1
    second += 1
    held = psutil.Process().memory_info().rss
    del first
    assert second.min() == 1
    del second
    assert held - psutil.Process().memory_info().rss > 0.9 * 2**27


@on_linux
def test_no_room_for_the_moments_leaves_the_model_as_it_was(models, monkeypatch):
    backend, trajectories = tiny.make_backend(models()), tiny.make_trajectories(0)
    before = backend.forward_backward(trajectories, Weighted()).scores

    def refuse(*args, **kwargs):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(mmap, "mmap", refuse)
        backend.optim_step(0.1)
    assert backend.halt() == 0
    torch.testing.assert_close(backend.score(trajectories), before)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_bf16_file_is_converted_for_an_export_only_if_some_of_it_stays(models, tmp_path, monkeypatch, frozen):
    tiny.load_oracle(models()).bfloat16().save_pretrained(tmp_path / "base")
    backend, load, types = tiny.make_backend(str(tmp_path / "base"), freeze_embeddings=frozen), export.load_network, []
    tiny.step(backend, tiny.make_trajectories(0), Weighted(), 1e-5)
    monkeypatch.setattr(export, "load_network", lambda *args: types.append(args[3]) or load(*args))
    backend.export(tmp_path / "out")
    assert types == [torch.float32 if frozen else None]
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="auto")
    torch.testing.assert_close(exported.state_dict(), backend.network.model.state_dict(), atol=0, rtol=0)


def test_an_export_gathers_each_tensor_only_when_it_can_replace_the_old_one(models, tmp_path, monkeypatch):
    backend, load, loaded = tiny.make_backend(models(), "critic"), export.load_network, []
    masters, gathered = backend._optimizer.whole_masters, []

    def gathering(device):
        for name, tensor in masters(device):
            held = {parameter.data_ptr() for parameter in loaded[-1].model.parameters()}
            assert all(address in held for own, address in gathered if not own.startswith("value_head"))
            gathered.append((name, tensor.data_ptr()))
            yield name, tensor

    monkeypatch.setattr(export, "load_network", lambda *args: loaded.append(load(*args)) or loaded[-1])
    monkeypatch.setattr(backend._optimizer, "whole_masters", gathering)
    backend.export(tmp_path)
    assert len(gathered) > 10


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="A GPU needs Triton.")
def test_a_run_without_a_gpu_never_loads_triton_which_stays_importable(models, tmp_path):
    pytest.importorskip("triton")
    settings = {**tiny.digits_task(tmp_path), "model.path": models(), "trainer.steps": 1, "run.dir": tmp_path / "run"}
    code = "import json, sys, rltrain; rltrain.train(json.loads(sys.argv[1])); assert 'triton' not in sys.modules"
    subprocess.run([sys.executable, "-c", f"{code}; import triton", json.dumps(settings, default=str)], check=True)
