"""The memory estimate, against the bytes that the real backends and engine hold for small models on a CPU."""

import asyncio
import random
import weakref
from statistics import fmean
from unittest.mock import patch

import pytest
import tiny
import tiny_vision
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig
from user_code import Total

from rltrain.backends.fsdp.shard_group import ShardGroup
from rltrain.backends.model_specs import ModelSpecs
from rltrain.backends.protocol import Compute
from rltrain.config.load import load_config
from rltrain.distributed.hardware import AvailableMemory, Hardware
from rltrain.engines.torch import TorchEngine
from rltrain.memory.estimate import assumed_gpus, estimate
from rltrain.memory.run_models import RunModels
from rltrain.memory.terms import Workload
from rltrain.memory.workers import WorkerEstimator
from rltrain.models import head
from rltrain.tools.rehearsal.catalogue import write_outline
from rltrain.types import Request, Sampling, Segment, StopReason, Trajectory

PROMPT, ANSWER, ANSWERS = 1, 15, 16
RUN = {
    "env.id": "compare",
    "model.dtype": "float32",
    "rollout": {"prompts_per_step": ANSWERS // 2, "group_size": 2, "max_new_tokens": ANSWER},
}
BF16, LORA, CHECKPOINTS = {"model.dtype": "bfloat16"}, {"model.lora.rank": 4}, {"model.gradient_checkpointing": True}
PPO = {"algorithm.advantage": "gae", "algorithm.kl.coef": 0.1}


class Allocations(TorchDispatchMode):
    """Follows every storage that an operator returns, but for the `known` ones, until it is freed."""

    def __init__(self, known=()):
        super().__init__()
        self.seen, self.now, self.peak = {tensor.untyped_storage() for tensor in known}, 0, 0
        self.alive = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        dense = (leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf) and not leaf.is_sparse)
        for storage in (leaf.untyped_storage() for leaf in dense):
            if storage not in self.seen and storage not in self.alive:
                self.alive.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


def size_of(tensors):
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})


def configured(path, **changes):
    return load_config({**RUN, "model.path": path, **changes})


def on_cpu(config):
    """The estimate for the device that `built` uses."""
    width = getattr(torch, config.model.dtype).itemsize
    return estimate(config, PROMPT, Hardware("cpu", width, False, AvailableMemory(*[2**40] * 3)))


def stages_of(config):
    return WorkerEstimator(config, RunModels.of(config).by_role, assumed_gpus(config), Workload(1, 1000)).each()


def terms(phase):
    return {term.name: term.bytes for term in phase.terms}


def built(config):
    compute = Compute(torch.device("cpu"), getattr(torch, config.model.dtype), 0.7, config.trainer.micro_batch_tokens)
    return ModelSpecs.of(config, compute).build(ShardGroup())


def unshared(answers=ANSWERS, length=PROMPT + ANSWER):
    """Sequences without a common beginning, each of which has the model read `length` tokens."""
    draw, made = random.Random(0), []
    for first in range(answers):
        answer = [draw.randrange(len(tiny.TOKENS)) for _ in range(length)]
        segment = Segment.from_turn([first], answer, [0.0] * length, [0] * length)
        made.append(Trajectory([segment], 1.0, StopReason.STOP, first, first))
    return made


def state_of(model):
    """All that it would move off a GPU, but for AdamW's step counts."""
    return [tensor for tensor in model._tensors() if tensor.ndim]


def saved_for_backward(policy):
    """By the layers: the head keeps no logits."""
    saved = []
    with (
        patch.dict(head.KEPT_LOGITS, cpu=0),
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), lambda _: None),
    ):
        policy.network.logprobs([trajectory.segments[0] for trajectory in unshared()], 1.0)
    return size_of([*saved, *state_of(policy)]) - size_of(state_of(policy))


@pytest.fixture(scope="module")
def small(models):
    """Wide enough for the layers to outweigh what the estimate leaves out."""
    shape = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "num_key_value_heads": 2, "vocab_size": 2000}
    experts = {"num_experts": 8, "moe_intermediate_size": 64}
    return lambda family="qwen3": models(family, num_hidden_layers=4, **shape, **experts if "moe" in family else {})


@pytest.fixture(scope="module")
def outline(tmp_path_factory):
    return lambda name: write_outline(name, tmp_path_factory.mktemp("outline"))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", PPO),
        ("qwen2", PPO | BF16),
        ("qwen3", PPO | LORA | BF16),
        ("qwen3_moe", LORA),
        ("qwen3_moe", PPO | LORA | BF16 | {"model.quantization": "nf4"}),
        ("deepseek_v3", BF16 | {"model.freeze_embeddings": True}),
        ("qwen3", BF16 | {"algorithm.advantage": "gae", "critic.only": True}),
        ("gpt2", {}),
    ],
)
def test_weights_optimizer_and_gradients_are_those_that_the_backend_holds(models, family, changes):
    config, held, gradients = configured(models(family), **changes), {}, []

    def note_gradients(optimizer, *unused):
        gradients.append(size_of(p.grad for group in optimizer.param_groups for p in group["params"]))

    with register_optimizer_step_pre_hook(note_gradients):
        for role, model in built(config).items():
            if role == "critic" or (role == "policy" and not config.critic.only):
                tiny.step(model, unshared(2), Total(), 0.0)
            if hasattr(model, "network"):  # A LoRA run's reference is the policy without its adapter.
                held[role] = size_of(state_of(model))
    estimated = terms(on_cpu(config).worker)
    assert estimated.keys() & {"policy", "critic", "reference"} == held.keys()
    for name, size in {**held, "gradients": gradients[0]}.items():
        assert estimated[name] == pytest.approx(size, rel=0.01), name


def test_a_teacher_counts_with_its_own_size_and_no_adapter_or_optimizer(models, small):
    config = configured(models("qwen3"), **LORA, **BF16, **{"distill.teacher": small()})
    held = size_of(state_of(built(config)["teacher"]))
    assert terms(on_cpu(config).worker)["teacher"] == pytest.approx(held, rel=0.01)


def test_a_vision_tower_counts_among_the_weights(tmp_path):
    config = configured(tiny_vision.make_model(tmp_path))
    policy = built(config)["policy"]
    weights = sum(parameter.numel() for parameter in policy.network.model.parameters())
    assert terms(on_cpu(config).worker)["policy"] == 12 * weights


@pytest.mark.parametrize("changes", [{}, BF16, LORA, LORA | BF16], ids=["full", "bf16", "lora", "lora in bf16"])
@pytest.mark.parametrize("family", ["qwen3", "glm4", "qwen3_moe"])
def test_activations_are_what_autograd_saves(small, family, changes):
    config = configured(small(family), **changes)
    saved = saved_for_backward(built(config)["policy"])
    # Most of the shortfall is what is outside the layers, which 4 of them do not outweigh.
    assert 0.88 < terms(on_cpu(config).worker)["activations"] / saved < 1.02


def test_checkpointing_keeps_each_layers_input_and_recomputes_one_layer(small):
    config = configured(small(), **CHECKPOINTS)
    kept, one_layer = (
        saved_for_backward(built(config)["policy"]),
        saved_for_backward(built(configured(small()))["policy"]) / 4,
    )
    assert kept < one_layer / 2
    assert 0.8 < terms(on_cpu(config).worker)["activations"] / (kept + one_layer) < 1.02


@pytest.mark.parametrize(
    "changes",
    [{}, BF16, LORA, CHECKPOINTS, {"model.forward": "plain"}],
    ids=["full", "bf16", "lora", "checkpoints", "plain"],
)
def test_the_peak_of_an_update_is_close_to_what_it_allocates(small, monkeypatch, changes):
    for device in ("cpu", "cuda"):
        monkeypatch.setitem(head.CHUNK_LOGITS, device, 2**17)
    config = configured(small(), **changes, **{"trainer.micro_batch_tokens": 256, "rollout.prompts_per_step": 16})
    policy = built(config)["policy"]
    tiny.step(policy, unshared(2), Total(), 0.0)
    with Allocations(state_of(policy)) as allocations:
        tiny.step(policy, unshared(32), Total(), 0.0)
    ratio = on_cpu(config).worker.bytes / (size_of(state_of(policy)) + allocations.peak)
    assert 0.95 < ratio < 1.1


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_the_torch_engines_cache_is_the_one_that_it_allocates(models, family):
    config = configured(models(family), **{"rollout.engine": "torch", "rollout.cache_tokens": 10_000})
    engine = TorchEngine(built(config)["policy"].network, str, 10_000)

    async def sample():
        await asyncio.gather(*(engine.generate(Request([3], Sampling(ANSWER), i // 2, i)) for i in range(ANSWERS)))
        return engine._scheduler._cache.layers.values()

    per_token = sum(layer.keys[0].nbytes + layer.values[0].nbytes for layer in asyncio.run(sample()))
    result = on_cpu(config)
    assert terms(result.engines["main"])["cache"] == ANSWERS * (PROMPT + ANSWER) * per_token
    assert result.weight_sync is None and not result.host


@pytest.mark.parametrize(
    ("name", "billions", "cached"),
    [
        ("Qwen/Qwen2.5-0.5B-Instruct", 0.49, 24 * 2 * 2 * 64),
        ("Qwen/Qwen3-30B-A3B", 30.5, 48 * 2 * 4 * 128),
        ("moonshotai/Moonlight-16B-A3B-Instruct", 16, 27 * (512 + 64)),
    ],
)
def test_vllm_needs_the_published_size_and_one_sequences_cache_within_its_share(outline, name, billions, cached):
    result = estimate(configured(outline(name), **BF16, **{"rollout.only": True}), 985)
    engine = terms(result.engines["main"])
    assert engine["weights"] == pytest.approx(2e9 * billions, rel=0.01)
    assert engine["cache"] == 1000 * cached * 2
    assert result.worker is None
    assert 0.85 * result.peak_bytes == pytest.approx(engine["weights"] + engine["cache"] + engine["forward pass"])


def test_engine_groups_have_their_own_size_precision_and_share(outline):
    groups = [
        {"name": "whole"},
        {"name": "divided", "tp": 8, "vllm": {"gpu_memory_utilization": 0.5}},
        {"name": "quantised", "fp8": True},
        {"name": "baseline", "model": outline("Qwen/Qwen3-0.6B"), "frozen": True},
    ]
    sets = [{"name": "theirs", "engine_group": "baseline"}]
    config = configured(
        outline("Qwen/Qwen3-30B-A3B"), **BF16, **{"rollout.engine_groups": groups, "eval.datasets": sets}
    )
    phases = estimate(config, PROMPT).engines
    whole, divided, quantised, baseline = map(terms, phases.values())
    assert (whole["weights"] / divided["weights"], whole["cache"] / divided["cache"]) == (8, 4)  # It has 4 key heads.
    assert quantised["weights"] == pytest.approx(30.5e9 + 2 * 151936 * 2048, rel=0.01)
    assert baseline["weights"] == pytest.approx(2 * 0.6e9, rel=0.01)
    outside = [terms(phase)["outside its share"] / phase.bytes for phase in phases.values()]
    assert outside == pytest.approx([0.3, 0.5, 0.3, 0.15])


def test_fsdp_divides_the_state_among_its_shards_and_offloading_moves_it_to_the_host(outline):
    path, parameters = outline("Qwen/Qwen3-4B"), 4.02e9

    def on(**fsdp):
        return estimate(configured(path, **BF16, trainer={"workers": 8, "fsdp": fsdp}), PROMPT)

    assert terms(on().worker)["policy"] == pytest.approx(parameters * 12 / 8, rel=0.01)
    assert terms(on(shard_size=2).worker)["gradients"] == pytest.approx(parameters * 4 / 2, rel=0.01)
    assert terms(on(reshard=False).worker)["gathered"] == pytest.approx(parameters * 6, rel=0.01)
    offloaded = on(cpu_offload=True)
    assert offloaded.host[0].bytes == pytest.approx(parameters * 16 / 8, rel=0.01)
    assert offloaded.worker.bytes + offloaded.host[0].bytes == pytest.approx(on().worker.bytes)


@pytest.mark.parametrize(
    "layout",
    [
        {"parallel": {"pp": 2, "ep": 8}},
        {"parallel": {"tp": 2, "pp": 4, "cp": 2, "ep": 2}, "megatron": {"expert_tp": 2, "virtual_stages": 2}},
        {"parallel": {"tp": 4, "pp": 2, "ep": 4}, "megatron": {"stage_layers": [30, 18]}},
    ],
)
@pytest.mark.megatron
def test_megatrons_workers_have_one_optimizer_between_them_under_any_layout(outline, layout):
    trainer = {"backend": "megatron", "workers": 16, "megatron.cpu_adam": True, **layout}
    stages = stages_of(configured(outline("Qwen/Qwen3-30B-A3B"), **BF16, trainer=trainer))
    assert 16 * fmean(worker.offloaded[0].bytes for worker in stages) == pytest.approx(12 * 30.5e9, rel=0.01)


@pytest.mark.megatron
def test_megatrons_first_stage_waits_with_most_activations_and_its_last_has_the_head_and_the_drafts(outline):
    def stages(**own):
        trainer = {"backend": "megatron", "workers": 4, "parallel.pp": 4, "megatron": own}
        return list(map(terms, stages_of(configured(path, **BF16, trainer=trainer))))

    path = outline("XiaomiMiMo/MiMo-7B-RL")
    plain, drafting = stages(), stages(train_mtp=True)
    assert [stage["activations"] / plain[3]["activations"] for stage in plain] == pytest.approx([4, 3, 2, 1])
    assert ["logits" in stage for stage in plain] == [False, False, False, True]
    layer, embedding, projection = plain[1]["gradients"] / 4 / 9, 151680 * 4096, 2 * 4096**2
    assert drafting[:3] == plain[:3]
    assert drafting[3]["gradients"] - plain[3]["gradients"] == pytest.approx(4 * (layer + embedding + projection))


@pytest.mark.megatron
def test_megatrons_offload_keeps_one_model_on_the_gpu(outline):
    path, trainer = outline("Qwen/Qwen3-4B"), {"backend": "megatron", "workers": 2}
    together = terms(estimate(configured(path, **BF16, **PPO, trainer=trainer), PROMPT).worker)
    apart = estimate(configured(path, **BF16, **PPO, trainer=trainer | {"megatron.offload": True}), PROMPT)
    assert terms(apart.worker) == {name: size for name, size in together.items() if name not in ("critic", "reference")}
    assert apart.host[0].bytes == pytest.approx(together["policy"] + together["critic"] + together["reference"])


def test_taking_turns_needs_the_largest_phase_and_separate_devices_need_no_host_memory(outline):
    path = outline("Qwen/Qwen3-4B")
    shared, apart = (estimate(configured(path, **BF16, **{"rollout.max_staleness": n}), PROMPT) for n in (0, 1))
    assert shared.peak_bytes == round(shared.worker.bytes) > shared.engines["main"].bytes
    assert shared.weight_sync.bytes == pytest.approx(2 * 2 * 4.02e9 + 2**29, rel=0.01)
    assert sum(term.bytes for term in shared.host) == pytest.approx((14 + 2) * 4.02e9, rel=0.01)
    assert apart.weight_sync is None and not apart.host


def test_a_run_from_saved_rollouts_has_no_engines_and_fills_its_micro_batches(models, tmp_path):
    result = estimate(load_config({"model.path": models(), "rollout.load": str(tmp_path)}), 0)
    assert not result.engines and "8192 tokens" in result.render()


@pytest.mark.parametrize(("changes", "width"), [({}, 4), (LORA, 2), (LORA | {"rollout.engine": "torch"}, 4)])
def test_on_policy_mode_is_float32_but_for_lora_in_vllm(outline, changes, width):
    changes = {**changes, "model.dtype": "auto", "rollout.on_policy": True, "trainer.workers": 2}
    result = estimate(configured(outline("Qwen/Qwen3-0.6B"), **changes), PROMPT)
    assert terms(result.engines["main"])["weights"] == pytest.approx(0.6e9 * width, rel=0.01)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_any_family_has_its_files_size_and_a_table_that_fits_a_screen(models, family):
    result = estimate(configured(models(family), **PPO, **{"trainer.workers": 2}), PROMPT)
    parameters = sum(parameter.nbytes for parameter in tiny.load_oracle(models(family)).parameters())
    assert terms(result.engines["main"])["weights"] == parameters
    lines = result.render().splitlines()
    assert len(lines) <= 25 and max(map(len, lines)) <= 120
    assert lines[-1].split()[:2] == ["Peak", f"{result.peak_bytes / 2**30:.1f}"]


def test_a_model_whose_layers_have_their_own_configs_has_an_estimate(tmp_path):
    AutoConfig.for_model("gemma4_text").save_pretrained(tmp_path)
    assert "tokens in a chunk x 262144 logits" in estimate(configured(str(tmp_path)), PROMPT).render()
