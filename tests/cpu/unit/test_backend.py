"""The Backend contract, and the tuned and plain paths against transformers."""

import peft
import pytest
import tiny
import tiny_vision
import torch
from parity import EXACT, assert_passes_add_up
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from weighted_loss import Weighted

from rltrain import InputError, RunStoppedError
from rltrain.config.schema.model import ModelConfig
from rltrain.models import head
from rltrain.models.capabilities import choose_forward
from rltrain.models.loading import load_network
from rltrain.models.network import Network
from rltrain.types import Segment, StopReason, Trajectory

UNCLIPPED = {"max_grad_norm": None}


def gradients(backend, trajectories, folder, with_entropy=False):
    return tiny.take_gradients(backend, lambda: tiny.step(backend, trajectories, Weighted(with_entropy), 0.0), folder)


@pytest.mark.parametrize("forward", ["auto", "plain"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_log_probs_and_gradients_equal_transformers_own_on_either_path(models, tmp_path, monkeypatch, family, forward):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 17 * len(tiny.TOKENS))
    trajectories = tiny.make_trajectories(1, longest=40, agents=True)  # Several blocks of attention and of logits.
    oracle = tiny.load_oracle(models(family))
    scores = [tiny.oracle_scores(oracle, trajectory, 0.7) for trajectory in trajectories]
    sum(0.01 * (i - 4.5) * (logprobs + entropy).sum() for i, (logprobs, entropy) in enumerate(scores)).backward()

    backend = tiny.make_backend(models(family), temperature=0.7, forward=forward, optim=UNCLIPPED)
    assert backend.network.packed == (forward == "auto" and family in tiny.TUNED)
    expected = torch.nn.utils.rnn.pad_sequence([logprobs.detach() for logprobs, _ in scores], batch_first=True)
    torch.testing.assert_close(backend.score(trajectories), expected, atol=2e-5, rtol=1e-5)
    actual = gradients(backend, trajectories, tmp_path / "a", with_entropy=True)
    tiny.assert_same_tensors(actual, {name: parameter.grad for name, parameter in oracle.named_parameters()})


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("minicpm3", "before its output head"),
        ("lfm2", "conv layers"),
        ("bloom", "cannot be replaced"),
    ],
)
def test_the_log_says_why_packed_attention_is_off(models, caplog, family, reason):
    tiny.make_backend(models(family))
    assert "Packed attention: off" in caplog.text and reason in caplog.text
    with pytest.raises(InputError, match=reason):
        tiny.make_backend(models(family), forward="tuned")


def test_untrained_special_tokens_do_not_decide_the_path(models, tmp_path, caplog):
    """On SmolLM2's, bfloat16's rounding changes the result by half. Here they give no result at all."""
    model = tiny.load_oracle(models(vocab_size=256))
    model.get_input_embeddings().weight.data[3:17] = torch.nan
    model.save_pretrained(tmp_path)
    with caplog.at_level("INFO", "rltrain"):
        tiny.make_backend(str(tmp_path), dtype=torch.bfloat16)
    assert "Packed attention: on" in caplog.text


def test_a_tower_in_fp32_does_not_hold_a_bf16_model_to_fp32_s_rounding(tmp_path, monkeypatch):
    """Sharded Gemma 3 has one. A tiny model's two paths round alike, so the tuned one is moved by a last bit."""
    packed, config = Network.packed_hidden, ModelConfig()
    monkeypatch.setattr(Network, "packed_hidden", lambda *args, **kwargs: packed(*args, **kwargs) * (1 + 2**-7))
    network = load_network(tiny_vision.make_text_only(tmp_path, "gemma3"), config, torch.device("cpu"), torch.bfloat16)
    network.model.model.vision_tower.float()
    choose_forward(network, config, "policy")
    assert network.packed


@pytest.mark.parametrize("role", ["policy", "critic"])
@pytest.mark.parametrize("lora", [0, 4])
@pytest.mark.parametrize(
    "change", [{"tokens": 1}, {"tokens": 30}, {"forward": "plain"}, {"gradient_checkpointing": True}], ids=str
)
def test_gradient_does_not_depend_on_how_it_is_computed(models, tmp_path, role, lora, change):
    trajectories, results = tiny.make_trajectories(2, agents=True), []
    # A value head and an adapter start at zero, where they would hide the gradient of all that lies beneath.
    moved = tiny.make_backend(models(), role, lora={"rank": lora}, optim={"betas": (0, 0)})
    for _ in range(2):
        tiny.step(moved, trajectories, Weighted(), 0.01)
    moved.save(tmp_path / "start")
    for index, settings in enumerate([{}, change]):
        backend = tiny.make_backend(models(), role, lora={"rank": lora}, optim={"betas": (0, 0)}, **settings)
        backend.load(tmp_path / "start")
        results.append(gradients(backend, trajectories, tmp_path / str(index)))
    assert all(gradient.any() for gradient in results[0].values())
    tiny.assert_same_tensors(*results)


class PeakMemory(TorchDispatchMode):
    """The most bytes held at once by tensors that were made inside."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else [result]:
            is_dense = isinstance(tensor, torch.Tensor) and not tensor.is_sparse
            if is_dense and (size := tensor.untyped_storage().nbytes()) > 10_000:
                self.alive = {storage: size for storage, size in self.alive.items() if not storage.expired()}
                self.alive[StorageWeakRef(tensor.untyped_storage())] = size
                self.peak = max(self.peak, sum(self.alive.values()))
        return result


def peak_memory(path, length, **settings):
    backend = tiny.make_backend(path, tokens=10**6, **settings)
    segments = [Segment.from_turn([3, 4], [5 + i] * length, [0.0] * length, [0] * length) for i in range(4)]
    with PeakMemory() as memory:
        tiny.step(backend, [Trajectory([s], 1.0, StopReason.STOP, 0, 0) for s in segments], Weighted(True), 0.0)
    return memory.peak


def test_memory_does_not_grow_as_length_times_vocabulary(models):
    path, added_logits = models(vocab_size=50_000), 4 * (480 - 48) * 50_000 * 4
    for forward in ("tuned", "plain"):
        assert (
            0 < peak_memory(path, 480, forward=forward) - peak_memory(path, 48, forward=forward) < 0.15 * added_logits
        )


def test_gradient_checkpointing_saves_memory(models):
    path = models(num_hidden_layers=8)
    assert peak_memory(path, 200, gradient_checkpointing=True) < peak_memory(path, 200) / 2


def test_a_shared_prompt_is_computed_once_and_padding_never(models):
    backend, seen = tiny.make_backend(models()), []
    backend.network.model.get_input_embeddings().register_forward_hook(lambda _, x, y: seen.append(x[0].numel()))
    segments = [Segment.from_turn([3] * 20, [5 + n] * n, [0.0] * n, [0] * n) for n in (2, 3, 9)]
    tiny.step(backend, [Trajectory([segment], 1.0, StopReason.STOP, 0, 0) for segment in segments], Weighted(), 0.0)
    assert seen == [20 + 1 + 2 + 8]


def test_steps_equal_adamw_with_clipping_and_go_on_through_an_empty_batch(models, tmp_path):
    settings = {"betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.1}
    backend, oracle = tiny.make_backend(models(), optim={**settings, "max_grad_norm": 0.5}), tiny.load_oracle(models())
    start = {name: tensor.clone() for name, tensor in oracle.state_dict().items()}
    adam = torch.optim.AdamW(oracle.parameters(), lr=0.01, **settings)
    for trajectories in (tiny.make_trajectories(1), [], tiny.make_trajectories(2)):
        adam.zero_grad(set_to_none=False)
        for i, trajectory in enumerate(trajectories):
            (0.01 * (i - 4.5) * tiny.oracle_scores(oracle, trajectory)[0].sum()).backward()
        norm = float(torch.nn.utils.clip_grad_norm_(oracle.parameters(), 0.5))
        adam.step()
        assert tiny.step(backend, trajectories, Weighted(), 0.01).grad_norm == pytest.approx(norm, rel=1e-4)
        assert norm > 0.5 or not trajectories
    backend.export(tmp_path / "model")
    tiny.assert_same_tensors(
        {name: tensor - start[name] for name, tensor in tiny.read_weights(tmp_path).items()},
        {name: tensor - start[name] for name, tensor in oracle.state_dict().items()},
        1e-3,
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_gradients_accumulate_over_passes_and_leave_the_device_with_the_weights(
    models, tmp_path, monkeypatch, dtype, tolerance
):
    monkeypatch.setattr("rltrain.backends.fsdp.optimizer.mapped_zeros", lambda like: [*map(torch.zeros_like, like)])
    backend = tiny.make_backend(models(), dtype=dtype, tokens=40, optim=EXACT["optim"])

    def offload():
        backend._offload.offload(backend._tensors())  # `offload` does this for those that are on a GPU.
        gradients = backend._optimizer._gradients()
        assert gradients and not any(gradient.untyped_storage().nbytes() for gradient in gradients)

    assert_passes_add_up(backend, models(), tmp_path, offload, tolerance)


def test_a_pass_that_raises_drops_what_had_accumulated(models):
    backend, trajectories = tiny.make_backend(models()), tiny.make_trajectories(0)
    backend.forward_backward(trajectories, Weighted())
    with pytest.raises(TypeError):
        backend.forward_backward(trajectories, Weighted(scale=None))
    assert backend.optim_step(0.1) == {"grad_norm": 0}


@pytest.mark.parametrize("scale", [float("nan"), float("inf")])
def test_a_non_finite_loss_changes_nothing(models, scale):
    backend, trajectories = tiny.make_backend(models()), tiny.make_trajectories(0)
    before = backend.score(trajectories)
    with pytest.raises(RunStoppedError, match="not finite"):
        tiny.step(backend, trajectories, Weighted(scale=scale), 0.1)
    assert torch.equal(tiny.step(backend, trajectories, Weighted(), 0.1).scores, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lora", [0, 4])
def test_a_loaded_backend_continues_exactly(models, tmp_path, dtype, lora):
    first, second = (tiny.make_backend(models(), dtype=dtype, lora={"rank": lora}) for _ in range(2))
    trajectories = tiny.make_trajectories(0)
    start = tiny.step(first, trajectories, Weighted(), 0.01).scores
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    for backend in (first, second):
        tiny.step(backend, trajectories, Weighted(), 0.01)
    assert torch.equal(first.score(trajectories), second.score(trajectories))
    assert not torch.equal(first.score(trajectories), start)


def test_bf16_computes_in_bf16_and_keeps_updates_too_small_for_it(models, tmp_path):
    trajectories = tiny.make_trajectories(0)
    backend = tiny.make_backend(models(), dtype=torch.bfloat16, tokens=20, optim=UNCLIPPED)
    assert backend.network.packed and {p.dtype for p in backend.network.model.parameters()} == {torch.bfloat16}
    exact = gradients(tiny.make_backend(models(), optim=UNCLIPPED), trajectories, tmp_path / "exact")
    tiny.assert_same_tensors(gradients(backend, trajectories, tmp_path / "reduced"), exact, 0.05)
    tiny.step(backend, trajectories, Weighted(), 1e-5)
    backend.export(tmp_path / "model")
    moved = tiny.read_weights(tmp_path)["model.norm.weight"] - 1
    assert moved.abs().median() == pytest.approx(1e-5, rel=0.05)
    assert backend.network.model.dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_exported_adapter_loads_in_peft_and_the_reference_is_the_adapter_off(models, tmp_path, family):
    backend, trajectories = tiny.make_backend(models(family), lora={"rank": 4}), tiny.make_trajectories(0)[:1]
    reference = backend.without_adapter()
    base = tiny.oracle_scores(tiny.load_oracle(models(family)), trajectories[0])[0]
    for _ in range(2):
        assert tiny.step(backend, trajectories, Weighted(), 0.02).grad_norm > 0
        torch.testing.assert_close(reference.score(trajectories)[0], base)
    backend.export(tmp_path / "model")
    adapted = peft.PeftModel.from_pretrained(tiny.load_oracle(models(family)), tmp_path / "model").eval()
    torch.testing.assert_close(backend.score(trajectories)[0], tiny.oracle_scores(adapted, trajectories[0])[0])
    assert (backend.score(trajectories)[0] - base).abs().mean() > 0.05


def test_lora_trains_fp32_adapters_on_the_named_layers_of_a_bf16_base(models):
    backend = tiny.make_backend(models(), dtype=torch.bfloat16, lora={"rank": 2, "target_modules": ["v_proj"]})
    for name, parameter in backend.network.model.named_parameters():
        trained = "v_proj.lora_" in name
        assert (parameter.requires_grad, parameter.dtype) == (trained, torch.float32 if trained else torch.bfloat16)
    with pytest.raises(InputError, match=r'no "v_prj"\. Did you mean v_proj'):
        tiny.make_backend(models(), lora={"rank": 2, "target_modules": ["q_proj", "v_prj"]})


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize("lora", [0, 4])
def test_an_exported_critic_loads_with_its_values(models, tmp_path, family, lora):
    critic, trajectories = tiny.make_backend(models(family), "critic", lora={"rank": lora}), tiny.make_trajectories(0)
    for _ in range(3):
        tiny.step(critic, trajectories, Weighted(), 0.02)
    values = critic.score(trajectories)
    critic.export(tmp_path / "critic")
    assert values.std() > 0.01
    loaded = tiny.make_backend(str(tmp_path / "critic"), "critic")
    torch.testing.assert_close(loaded.score(trajectories), values, atol=1e-4, rtol=1e-4)


def test_a_value_depends_only_on_the_tokens_before_its_own(models):
    critic = tiny.make_backend(models(), "critic")
    tiny.step(critic, tiny.make_trajectories(0), Weighted(), 0.1)
    segments = [Segment.from_turn([3, 4], [5, token, 9], [0.0] * 3, [0] * 3) for token in (6, 7)]
    first, second = (critic.score([Trajectory([s], 0.0, StopReason.STOP, 0, 0)])[0] for s in segments)
    assert torch.isclose(first, second).tolist() == [True, True, False]
