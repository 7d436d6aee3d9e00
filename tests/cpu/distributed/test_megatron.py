"""Real Megatron-Core workers on Ray, against transformers and against the FSDP backend in this process."""

import functools
import json
import math
import os
import shutil
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from statistics import fmean

import pytest
import tiny
import torch
import warm
from failing_code import failing_loss
from parity import EXACT, assert_passes_add_up, assert_same_training, assert_saved_step_two, save_rollouts, stored
from reference_models import Mimo, assert_every_expert_was_used, make_checkpoint, make_fine_routers
from routing_oracle import own_experts, replayed_scores, routed_trajectories
from safetensors.torch import load_file, save_file
from user_code import Total

import rltrain
from rltrain import InputError, RunStoppedError
from rltrain.backends.megatron import kernels
from rltrain.backends.model_specs import ModelSpecs
from rltrain.backends.protocol import Compute
from rltrain.cli import main
from rltrain.config.load import load_config
from rltrain.distributed.cluster import Cluster
from rltrain.models.routing import inspect_routing
from rltrain.runs import rollout_files
from rltrain.types import Segment, StopReason, Trajectory

pytestmark = [pytest.mark.ray, pytest.mark.megatron, pytest.mark.usefixtures("cluster")]

LLAMA_3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 16}
MODELS = {
    "llama": {"num_hidden_layers": 5, "rope_parameters": {**LLAMA_3, "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "qwen2": {},
    "qwen3": {"num_key_value_heads": 1, "rope_parameters": tiny.YARN},
    "glm4": {},
    "qwen3_moe": {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": True},
    "deepseek_v3": {"drafts": 1},
    "moonlight": {},
    "mimo": {"drafts": 1},
}
RECIPES = {
    "grpo": {"algorithm.entropy_coef": 0.1},
    "lora": {"model.lora.rank": 4, "algorithm.kl.coef": 0.5, "algorithm.loss": "gspo"},
    "some lora": {"model.lora": {"rank": 2, "target_modules": ["v_proj", "q_proj", "up_proj", "down_proj"]}},
    "ppo": {"algorithm.advantage": "gae", "critic.lr": 0.02, "algorithm.kl.coef": 0.5},
    "ppo with lora": {"algorithm.advantage": "gae", "critic.lr": 0.02, "model.lora.rank": 2},
    "frozen embeddings": {"model.freeze_embeddings": True, "optim.weight_decay": 0.1, "optim.max_grad_norm": 0.05},
}
LAYOUTS = {
    "alone": {},
    "data": {"workers": 2},
    "tensor": {"workers": 2, "parallel.tp": 2, "megatron.sequence_parallel": False},
    "sequence": {"workers": 2, "parallel.tp": 2},
    "pipeline": {"workers": 2, "parallel.pp": 2},
    "uneven pipeline": {"workers": 3, "parallel.pp": 3, "megatron.stage_layers": [1, 3, 1]},
    "interleaved": {"workers": 2, "parallel.pp": 2, "megatron.virtual_stages": 2},
    "context": {"workers": 2, "parallel.cp": 2},
    "expert": {"workers": 2, "parallel.ep": 2},
    "divided experts": {"workers": 2, "parallel.tp": 2, "megatron.expert_tp": 2},
    "tensor, pipeline and expert": {"workers": 4, "parallel": {"tp": 2, "pp": 2, "ep": 2}},
    "tensor, context and expert": {"workers": 4, "parallel": {"tp": 2, "cp": 2, "ep": 2}, "megatron.expert_tp": 2},
    "tensor, context": {"workers": 4, "parallel": {"tp": 2, "cp": 2}},
    "pipeline and data": {"workers": 4, "parallel.pp": 2, "megatron.args": {"overlap_grad_reduce": True}},
    "offloaded": {"workers": 2, "megatron": {"offload": True, "cpu_adam": True}},
}
# The others exchange tensors in each layer of each micro-batch, which is most of their time. They get three to five.
SMALL_MICRO_BATCHES = {None, "alone", "data", "pipeline", "uneven pipeline", "interleaved", "pipeline and data"}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    @functools.cache
    def build(family):
        return make_checkpoint(tmp_path_factory.mktemp(family), family, **MODELS[family])

    return build


@pytest.fixture(scope="module")
def replay(checkpoints, tmp_path_factory):
    """`replay(family, recipe, layout)` trains on saved rollouts. Without a layout, FSDP does, in this process."""
    finished, saved = {}, save_rollouts(tmp_path_factory.mktemp("rollouts"), 0.6, masked=True)

    def run(family, recipe="grpo", layout=None, **changes):
        if (key := repr((family, recipe, layout, changes))) not in finished:
            settings = {"model.path": checkpoints(family), "rollout": {"load": saved, "temperature": 0.6}}
            backend = {"backend": "megatron", **LAYOUTS[layout]} if layout else {}
            settings["trainer"] = {"micro_batch_tokens": 40 if layout in SMALL_MICRO_BATCHES else 100, **backend}
            settings["cluster.timeout_s"] = 200
            settings["run"] = {"dir": tmp_path_factory.mktemp("run"), "save_every": 1}
            with nullcontext() if layout else warm.off_cluster():
                finished[key] = rltrain.train({**EXACT, **settings, **RECIPES[recipe], **changes})
        return finished[key]

    return run


@pytest.fixture
def workers(base, cluster, tmp_path):
    """`workers(path, layout)` gives a run's models by role, and a function that calls its argument in every worker."""
    with ExitStack() as stack:

        def build(path, layout, **changes):
            stack.close()
            trainer = {"backend": "megatron", "micro_batch_tokens": 60, **LAYOUTS[layout]}
            config = load_config({**base, "model.path": path, "trainer": trainer, "cluster.timeout_s": 200, **changes})
            site, rollout = Cluster(config, stack), config.rollout
            site.reserve(tmp_path)
            dtype = site.dtype(config.model.dtype)
            compute = Compute(torch.device("cpu"), dtype, rollout.temperature, 60, False, rollout.routing_replay)
            models = site.build_models(ModelSpecs.of(config, compute))
            links = models["policy"].workers.clients
            return models, lambda call: warm.in_actors(links, call)

        build.close = stack.close
        yield build


@contextmanager
def lowered(in_workers, module, limit):
    """Makes a tiny model count as large."""

    def lower(actor):
        actor.patch = pytest.MonkeyPatch()
        actor.patch.setattr(f"rltrain.backends.megatron.{module}.{limit}", 0)

    in_workers(lower)
    try:
        yield
    finally:
        in_workers(lambda actor: actor.patch.undo())


def assert_scores(scores, expected, tolerance=1e-5):
    for row, wanted in zip(scores, expected, strict=True):
        torch.testing.assert_close(row[: len(wanted)], wanted, atol=tolerance, rtol=0)


def gradients(folder, step, role="policy"):
    state = stored(folder / f"checkpoints/step_{step}" / role, "optimizer")
    return {name.removesuffix("/exp_avg"): tensor for name, tensor in state.items() if name.endswith("/exp_avg")}


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        assert gradient.any(), name
        assert (actual[name] - gradient).norm() < 1e-4 * gradient.norm(), name


@pytest.mark.parametrize("family", MODELS)
def test_log_probs_are_transformers_own_and_weights_come_back_exactly(workers, checkpoints, tmp_path, family):
    path, trajectories = checkpoints(family), tiny.make_trajectories(0, agents=True)
    layout = "tensor, pipeline and expert" if family in ("qwen3_moe", "deepseek_v3", "moonlight") else "sequence"
    drafts = {"trainer.megatron.train_mtp": True} if MODELS[family].get("drafts") else {}
    policy, oracle = (
        workers(path, layout, **drafts, **{"rollout.temperature": 0.7})[0]["policy"],
        tiny.load_oracle(path),
    )
    expected = [tiny.oracle_scores(oracle, trajectory, 0.7)[0] for trajectory in trajectories]
    if family == "mimo":
        expected = [torch.cat([Mimo(path).logprobs(s, 0.7) for s in t.segments]) for t in trajectories]
    assert_scores(policy.score(trajectories), expected)
    sent = policy.send_weights(lambda weights: {name: t.clone() for name, t in weights})
    torch.testing.assert_close(sent, dict(oracle.named_parameters()), rtol=0, atol=0)
    policy.export(tmp_path / "model")
    torch.testing.assert_close(tiny.read_weights(tmp_path), load_file(f"{path}/model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize("kept", [["lm_head"], ["lm_head", "model.embed_tokens"]])
def test_a_tied_config_is_read_as_transformers_reads_it_whatever_its_file_holds(workers, checkpoints, tmp_path, kept):
    path = shutil.copytree(checkpoints("qwen2"), tmp_path / "tied")
    tensors = {name: tensor.clone() for name, tensor in load_file(path / "model.safetensors").items()}
    embedding = tensors.pop("model.embed_tokens.weight")
    tensors |= {f"{name}.weight": torch.randn_like(embedding) / 10 for name in kept}
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    policy, trajectories = workers(path, "pipeline")[0]["policy"], tiny.make_trajectories(0)
    policy.export(tmp_path / "model")
    for oracle in map(tiny.load_oracle, (path, tmp_path / "model")):
        assert_scores(policy.score(trajectories), [tiny.oracle_scores(oracle, t)[0] for t in trajectories])


def test_a_large_model_is_written_and_read_as_a_file_from_each_worker(workers, checkpoints, tmp_path):
    path, folder = checkpoints("qwen3_moe"), tmp_path / "model"
    models, in_workers = workers(path, "expert")
    with lowered(in_workers, "export", "_ONE_FILE_BYTES"):
        models["policy"].export(folder)
    assert len(set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values())) == 2
    torch.testing.assert_close(*(tiny.load_oracle(p).state_dict() for p in (folder, path)), rtol=0, atol=0)
    trajectories, oracle = tiny.make_trajectories(0), tiny.load_oracle(path)
    scores = workers(folder, "pipeline")[0]["policy"].score(trajectories)
    assert_scores(scores, [tiny.oracle_scores(oracle, trajectory)[0] for trajectory in trajectories])


@pytest.mark.parametrize(
    ("family", "recipe", "layout"),
    [
        *(("llama", "grpo", layout) for layout in ("alone", "data", "tensor", "sequence", "pipeline", "context")),
        ("llama", "grpo", "uneven pipeline"),
        ("llama", "grpo", "interleaved"),
        ("qwen2", "grpo", "pipeline and data"),
        ("qwen2", "frozen embeddings", "pipeline"),
        ("qwen3", "grpo", "sequence"),
        ("qwen3", "grpo", "tensor"),
        ("glm4", "grpo", "sequence"),
        ("qwen3_moe", "grpo", "expert"),
        ("qwen3_moe", "grpo", "divided experts"),
        ("deepseek_v3", "grpo", "sequence"),
        ("moonlight", "grpo", "sequence"),
        ("deepseek_v3", "grpo", "tensor, pipeline and expert"),
        ("moonlight", "grpo", "tensor, context and expert"),
        ("llama", "ppo", "offloaded"),
        ("llama", "ppo", "interleaved"),
        ("qwen3_moe", "ppo", "tensor, context and expert"),
        ("qwen2", "ppo with lora", "tensor"),
        ("qwen2", "some lora", "sequence"),
        ("glm4", "lora", "tensor"),
        ("deepseek_v3", "lora", "tensor, pipeline and expert"),
        ("qwen3_moe", "lora", "tensor, context and expert"),
    ],
)
def test_gradients_are_those_of_fsdp(replay, family, recipe, layout):
    folder, expected = replay(family, recipe, layout), replay(family, recipe)
    step = 3 if recipe == "ppo with lora" else 2  # A new value head, and then a new adapter, each take a step to wake.
    for role in (path.name for path in expected.glob("checkpoints/step_2/*/")):
        assert_same_gradients(gradients(folder, step, role), gradients(expected, step, role))
    # Half of an adapter starts at 0, so its error is that of its gradients, which is largest in this model.
    tolerance = 1e-4 if (family, recipe) == ("deepseek_v3", "lora") else 1e-5
    assert_same_training(folder, expected, steps=[3], tolerance=tolerance)
    for file in expected.glob("critic/*.safetensors"):
        tiny.assert_same_tensors(load_file(folder / "critic" / file.name), load_file(file), 1e-5)


@pytest.mark.parametrize(
    ("family", "recipe", "layout", "setting"),
    [
        ("llama", "lora", "interleaved", {"model.gradient_checkpointing": True}),
        ("moonlight", "grpo", "context", {"trainer.megatron.args": {"recompute_granularity": "selective"}}),
        (
            "qwen3_moe",
            "grpo",
            "expert",
            {"trainer.megatron.args": {"moe_router_dtype": "fp64", "bias_activation_fusion": True}},
        ),
    ],
)
def test_recomputation_and_megatrons_own_settings_change_no_gradient(replay, family, recipe, layout, setting):
    assert_same_gradients(gradients(replay(family, recipe, layout, **setting), 2), gradients(replay(family, recipe), 2))


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen2", "pipeline and data"), ("qwen3_moe", "tensor, context and expert"), ("llama", "offloaded")],
)
def test_gradients_accumulate_over_passes(workers, checkpoints, tmp_path, family, layout):
    second_model = {"algorithm.kl.coef": 0.5} if layout == "offloaded" else {}
    policy = workers(checkpoints(family), layout, optim=EXACT["optim"], **second_model)[0]["policy"]
    assert_passes_add_up(policy, checkpoints(family), tmp_path, policy.offload)


def test_settings_reach_megatron_and_recomputation_runs_a_layer_twice(workers, checkpoints):
    args = {"recompute_method": "block", "overlap_grad_reduce": True, "bucket_size": 1000}
    settings = {"model.gradient_checkpointing": True, "trainer.megatron.args": args}
    models, in_workers = workers(checkpoints("qwen2"), "alone", **settings)

    def count_calls(actor):
        actor.calls, policy = [], actor._worker._models["policy"]
        for index, layer in enumerate(policy.stages[0].decoder.layers):
            layer.mlp.register_forward_pre_hook(lambda *_, index=index: actor.calls.append(index))
        return len(policy._optimizer.wrapped[0].bucket_groups)

    assert in_workers(count_calls)[0] > 1
    tiny.step(models["policy"], tiny.make_trajectories(0, 1, 1), Total(), 0.0)
    assert in_workers(lambda actor: actor.calls) == [[0, 1, 0]]


def test_a_groups_prompt_is_computed_once(workers, checkpoints):
    models, in_workers = workers(checkpoints("qwen2"), "alone")

    def count_tokens(actor):
        actor.tokens, layer = [], actor._worker._models["policy"].stages[0].decoder.layers[0]
        layer.mlp.register_forward_pre_hook(lambda _, inputs: actor.tokens.append(len(inputs[0])))

    in_workers(count_tokens)
    answers = [Segment.from_turn([7] * 20, [token, 1], [0.0] * 2, [0] * 2) for token in range(8, 12)]
    models["policy"].score([Trajectory([answer], 0.0, StopReason.STOP, 0, 0) for answer in answers])
    assert in_workers(lambda actor: actor.tokens) == [[20 + 4]]


def test_each_worker_keeps_its_share_of_the_optimizer_and_one_model_at_a_time(workers, checkpoints):
    path = checkpoints("llama")
    models, in_workers = workers(path, "offloaded", **RECIPES["ppo"])

    def resident(actor):
        held = actor._worker._models.items()
        return [role for role, model in held if any(p.untyped_storage().size() for p in model.stages[0].parameters())]

    for role, model in models.items():
        model.score(tiny.make_trajectories(0, 1, 1))
        assert in_workers(resident) == [[role]] * 2
    shares = in_workers(lambda actor: sum(map(len, actor._worker._models["policy"]._optimizer.tensors())))
    assert sum(shares) == tiny.load_oracle(path).num_parameters() and max(shares) < 0.55 * sum(shares)


@pytest.mark.parametrize(("family", "recipe"), [("llama", "ppo"), ("qwen2", "some lora")])
def test_bf16_keeps_fp32_masters_and_agrees_with_fp32(replay, family, recipe):
    folder, exact = replay(family, recipe, "sequence", **{"model.dtype": "bfloat16"}), replay(family, recipe)
    weights = stored(folder / "checkpoints/step_1/policy", "weights")
    assert all(t.dtype == torch.float32 and not torch.equal(t, t.bfloat16().float()) for t in weights.values())
    tiny.assert_same_tensors(gradients(folder, 1), gradients(exact, 1), 0.15)


def test_in_bf16_a_router_that_transformers_keeps_in_fp32_stays_so(replay, tmp_path):
    settings = {"model.path": make_fine_routers(tmp_path), "model.dtype": "bfloat16", "trainer.steps": 1}
    assert_every_expert_was_used(replay("deepseek_v3", "grpo", "data", **settings))


@pytest.mark.parametrize(("family", "layout"), [("llama", "sequence"), ("qwen2", "pipeline")])
def test_the_pad_token_s_embedding_trains_as_in_transformers(replay, models, family, layout):
    """Only as a row of a tied head, which Qwen2 has."""
    settings = {"model.path": models(family, pad_token_id=tiny.END), "trainer.steps": 1}
    assert_same_gradients(*(gradients(replay(family, "grpo", where, **settings), 1) for where in (layout, None)))


def resumed(replay, source, folder, *given, **changes):
    """Goes on from a run's first checkpoint."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("step_2", "step_3", "model", "critic*.json"))
    shutil.rmtree(folder / "critic", ignore_errors=True)
    return replay(*given, **changes, **{"run.dir": folder})


MOMENTUM = {"optim.betas": [0.9, 0.99]}


@pytest.mark.parametrize(
    ("family", "recipe", "layout", "setting"),
    [
        ("deepseek_v3", "grpo", "tensor, pipeline and expert", {"trainer.megatron.train_mtp": True}),
        ("qwen2", "ppo", "offloaded", {"model.dtype": "bfloat16", "run.save_in_background": True}),
    ],
)
def test_a_resumed_run_is_bit_identical(replay, tmp_path, family, recipe, layout, setting):
    whole = replay(family, recipe, layout, **MOMENTUM, **setting)
    folder = resumed(replay, whole, tmp_path / "run", family, recipe, layout, **MOMENTUM, **setting)
    tiny.assert_same_run(folder, whole)
    for file in whole.glob("checkpoints/step_3/*/*.safetensors"):
        torch.testing.assert_close(load_file(folder / file.relative_to(whole)), load_file(file), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "recipe", "before", "after"),
    [
        ("qwen2", "ppo", "sequence", "pipeline"),
        ("qwen3_moe", "grpo", "expert", "data"),
        ("qwen3_moe", "lora", "expert", None),
        ("qwen2", "ppo with lora", None, "sequence"),
    ],
)
def test_a_checkpoint_resumes_under_another_layout_or_backend(replay, tmp_path, family, recipe, before, after):
    whole = replay(family, recipe, before, **MOMENTUM)
    assert_same_training(resumed(replay, whole, tmp_path / "run", family, recipe, after, **MOMENTUM), whole, steps=[3])


@pytest.mark.parametrize(
    ("family", "recipe", "layout", "setting"),
    [
        ("deepseek_v3", "grpo", "tensor, pipeline and expert", {**MOMENTUM, "trainer.megatron.train_mtp": True}),
        ("deepseek_v3", "grpo", "sequence", {}),
        ("qwen2", "frozen embeddings", "pipeline", {}),
        ("qwen3_moe", "lora", "expert", MOMENTUM),
    ],
)
def test_the_export_command_writes_in_one_process_what_the_workers_wrote(replay, family, recipe, layout, setting):
    run = replay(family, recipe, layout, **setting)
    assert main(["export", str(run / "checkpoints/step_3"), "--to", "model"]) == 0
    torch.testing.assert_close(tiny.read_weights("."), tiny.read_weights(run), rtol=0, atol=0)
    assert "megatron.core" not in sys.modules


def test_a_checkpoint_of_another_model_or_other_frozen_weights_is_refused(replay, checkpoints, models):
    start = {"run.resume": str(replay("qwen2", "some lora", "sequence") / "checkpoints/step_1")}
    with pytest.raises(InputError, match="other frozen weights"):
        replay("qwen2", "some lora", "alone", **start, **{"model.path": models("qwen2")})
    with pytest.raises(InputError, match="another model, or LoRA, freeze"):
        replay("qwen2", "grpo", "alone", **start)


@pytest.mark.parametrize(
    ("flash_attn", "shell", "expected"),
    [
        (True, {"NVTE_FUSED_ATTN": "1", "NVTE_FLASH_ATTN": "0", "NVTE_FLASH_ATTN_V2": "0"}, ["flash", "1", "0", "0"]),
        (False, {"NVTE_FUSED_ATTN": "1", "NVTE_FLASH_ATTN": "1"}, ["local", "0", "0", "0"]),
    ],
)
def test_flash_attn_wins_over_the_shell_for_every_model(
    workers, checkpoints, monkeypatch, caplog, flash_attn, shell, expected
):
    """Only whether flash-attn can be had is mocked. The variables are what TransformerEngine would go by."""
    obstacle = "rltrain.backends.megatron.kernels._flash_obstacle"

    def plant(actor):
        actor.patch = pytest.MonkeyPatch()
        actor.patch.setattr(obstacle, lambda *_: None)
        os.environ.update(shell)

    def chosen(actor):
        actor.patch.undo()
        variables = [os.environ.get(f"NVTE_{name}") for name in ("FLASH_ATTN", "FUSED_ATTN", "UNFUSED_ATTN")]
        assert "NVTE_FLASH_ATTN_V2" not in os.environ
        held = actor._worker._models.items()
        return {role: [model.stages[0].config.attention_backend.name, *variables] for role, model in held}

    path = checkpoints("llama")
    workers(path, "pipeline")[1](plant)
    monkeypatch.setattr(obstacle, lambda *_: None)
    caplog.clear()
    models, in_workers = workers(path, "pipeline", **RECIPES["ppo"], **{"model.flash_attn": flash_attn})
    trajectories, oracle = tiny.make_trajectories(0), tiny.load_oracle(path)  # Each choice has its own packing.
    assert_scores(models["reference"].score(trajectories), [tiny.oracle_scores(oracle, t)[0] for t in trajectories])
    roles = ("policy", "critic", "reference")
    assert in_workers(chosen) == [dict.fromkeys(roles, expected)] * 2
    choice = "flash-attn." if flash_attn else "PyTorch's attention, not flash-attn: model.flash_attn=false."
    assert all(f"The {role} runs on Megatron with local layers and {choice}" in caplog.text for role in roles)
    assert "model.flash_attn overrides" in caplog.text and "NVTE_FUSED_ATTN=1" in caplog.text


@pytest.mark.parametrize(
    ("family", "layout"), [("qwen3_moe", "pipeline"), ("deepseek_v3", "tensor, context and expert")]
)
def test_replay_keeps_the_samplers_experts_after_the_router_has_moved(workers, checkpoints, tmp_path, family, layout):
    sampler, trajectories = tiny.load_oracle(checkpoints(family)), tiny.make_trajectories(0)
    for segment in (trajectory.segments[0] for trajectory in trajectories):
        segment.experts = own_experts(sampler, segment.token_ids).astype("int16")
    moved = shutil.copytree(checkpoints(family), tmp_path / "moved")
    tensors = {name: t.clone() for name, t in load_file(moved / "model.safetensors").items()}
    routers = {name: t + torch.randn_like(t) / 10 for name, t in tensors.items() if name.endswith("mlp.gate.weight")}
    save_file(tensors | routers, moved / "model.safetensors", {"format": "pt"})
    oracle = tiny.load_oracle(moved)
    recorded = [replayed_scores(oracle, trajectory) for trajectory in trajectories]
    own = [tiny.oracle_scores(oracle, trajectory)[0] for trajectory in trajectories]
    assert (torch.cat(recorded) - torch.cat(own)).abs().mean() > 1e-3
    models = workers(moved, layout, **{"rollout.routing_replay": True, "algorithm.kl.coef": 0.1})[0]
    assert_scores(models["policy"].score(trajectories), recorded)
    assert_scores(models["reference"].score(trajectories), own)
    assert_scores(workers(moved, layout)[0]["policy"].score(trajectories), own)


def test_replayed_gradients_are_those_of_fsdp_though_layers_are_recomputed_out_of_order(replay, checkpoints, tmp_path):
    routing = inspect_routing(checkpoints("deepseek_v3"), False)
    (tmp_path / "saved").mkdir()
    trajectories = routed_trajectories(routing, gaps=False)
    rollout_files.write(rollout_files.path_for(tmp_path / "saved", 1), trajectories, None, 0.6)
    settings = {"rollout.load": tmp_path / "saved", "model.gradient_checkpointing": True}
    on = {**settings, "rollout.routing_replay": True}
    actual = gradients(replay("deepseek_v3", "grpo", "tensor, pipeline and expert", **on), 1)
    assert_same_gradients(actual, gradients(replay("deepseek_v3", **on), 1))
    with pytest.raises(AssertionError):
        assert_same_gradients(actual, gradients(replay("deepseek_v3", **settings), 1))


MTP = {"trainer.megatron.train_mtp": True}


@pytest.mark.parametrize("layout", ["pipeline", "tensor, context"])
def test_the_multi_token_loss_has_its_gradient_in_its_own_layers_alone(workers, checkpoints, tmp_path, layout):
    path, trajectories = checkpoints("mimo"), tiny.make_trajectories(0, agents=True)
    oracle = Mimo(path)
    drafts = [oracle.logprobs(segment, draft=True) for trajectory in trajectories for segment in trajectory.segments]
    loss = -torch.cat(drafts).sum() / sum(trajectory.sampled_count for trajectory in trajectories)
    loss.backward()
    assert oracle.tensors["model.layers.0.mlp.up_proj.weight"].grad.any()  # Where nothing stops it.
    policy = workers(path, layout, **MTP, optim=EXACT["optim"])[0]["policy"]
    parts = trajectories[:3], trajectories[3:]
    means = [policy.forward_backward(part, Total(0.0), weight=2.0).metrics["loss/mtp"] for part in parts]
    norms = policy.optim_step(0.0, grad_scale=0.3)
    policy.save(tmp_path / "checkpoints/step_1/policy")
    found = gradients(tmp_path, 1)
    own = {name: tensor.grad for name, tensor in oracle.tensors.items() if name.startswith("model.mtp_layers.")}
    assert_same_gradients({name: found.pop(name) for name in own}, own)
    assert found and not any(gradient.any() for gradient in found.values()) and norms["grad_norm"] == 0
    assert norms["mtp/grad_norm"] == pytest.approx(math.hypot(*(float(g.norm()) for g in own.values())), rel=1e-4)
    assert fmean(means, [sum(t.sampled_count for t in part) for part in parts]) == pytest.approx(loss.item(), rel=1e-5)


def test_a_tied_head_is_exported_as_trained_beside_multi_token_layers(replay, tmp_path):
    tied = {"model.path": make_checkpoint(tmp_path, "mimo", drafts=2, tie_word_embeddings=True)}
    weights = tiny.read_weights(replay("mimo", "grpo", "pipeline", **tied, **MTP))
    expected = {name: tensor for name, tensor in tiny.read_weights(replay("mimo", **tied)).items() if "mtp" not in name}
    tiny.assert_same_tensors({name: weights[name] for name in expected}, expected, 1e-5)


def test_training_the_multi_token_layers_leaves_the_policy_as_it_would_have_been(replay, checkpoints):
    clipped = {"optim.max_grad_norm": 0.01}
    beside, alone = (tiny.read_weights(replay("deepseek_v3", "grpo", "expert", **clipped, **on)) for on in (MTP, {}))
    start, last = load_file(f"{checkpoints('deepseek_v3')}/model.safetensors"), "model.layers.3."
    trunk = [name for name in start if not name.startswith(last)]
    torch.testing.assert_close(
        *({name: weights[name] for name in trunk} for weights in (beside, alone)), rtol=0, atol=1e-6
    )
    assert not torch.equal(beside[f"{last}eh_proj.weight"], start[f"{last}eh_proj.weight"])
    assert torch.equal(alone[f"{last}eh_proj.weight"], start[f"{last}eh_proj.weight"])
    assert torch.equal(beside[f"{last}shared_head.head.weight"], beside["lm_head.weight"])
    assert not torch.equal(beside["lm_head.weight"], start["lm_head.weight"])


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("family", "layout", "setting"),
    [("llama", "sequence", {}), ("qwen3_moe", "expert", {"rollout.routing_replay": True})],
)
def test_a_tiny_model_learns_with_vllm_under_the_sampler_check(train, models, tmp_path, family, layout, setting):
    settings = {"trainer": {"backend": "megatron", "steps": 25, **LAYOUTS[layout]}, "rollout.engine": "vllm"}
    settings = {**tiny.digits_task(tmp_path), **settings, **setting, "model.path": models(family), "optim.lr": 4e-3}
    before, *steps = tiny.read_metrics(train(callbacks=tiny.once_learnt(), **settings))
    assert before["eval/all/reward"] <= 0.25 and steps[0]["reward/mean"] < 0.15
    assert steps[-1]["eval/all/reward"] == 1 and sum(row["reward/mean"] for row in steps[-3:]) / 3 > 0.8
    assert max(row[gap] for row in steps for gap in ("logprob_gap", "probe_gap")) < 1e-4


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_large_layers_of_experts_reach_an_engine_an_expert_at_a_time(train, workers, checkpoints, engine):
    path, layout = checkpoints("moonlight"), "tensor, pipeline and expert" if engine == "torch" else "expert"
    models, in_workers = workers(path, layout)
    with lowered(in_workers, "weights", "_FUSED_BYTES"):
        sent = models["policy"].send_weights(lambda weights: {name: t.clone() for name, t in weights})
        stored = {name: t for name, t in load_file(f"{path}/model.safetensors").items() if "correction" not in name}
        torch.testing.assert_close(sent, stored, rtol=0, atol=0)
        workers.close()
        trainer = {"backend": "megatron", "steps": 2, "workers": 2, "parallel.ep": 2}
        rows = tiny.read_metrics(
            train(trainer=trainer, **{"model.path": path, "rollout.engine": engine, "optim.lr": 0.02})
        )
    assert rows[0]["grad_norm"] and max(row["logprob_gap"] for row in rows) < 1e-4


def test_an_adapter_reaches_the_torch_engine_and_can_be_trained_further(train, checkpoints):
    settings = {"trainer": {"backend": "megatron", **LAYOUTS["pipeline"]}, "optim.lr": 0.02, "algorithm.kl.coef": 1e-6}
    first = train("first", **settings, **{"model.path": checkpoints("glm4"), "model.lora.rank": 2})
    rows = tiny.read_metrics(first)
    assert rows[-1]["kl"] > 1e-3 and max(row["logprob_gap"] for row in rows) < 1e-5
    rows = tiny.read_metrics(train("second", **settings, **{"model.path": str(first / "model")}))
    assert rows[0]["kl"] < 1e-9 < rows[-1]["kl"] and max(row["logprob_gap"] for row in rows) < 1e-5


def test_what_only_a_worker_can_find_is_refused_by_name(replay, checkpoints, models, tmp_path):
    damaged = shutil.copytree(checkpoints("qwen2"), tmp_path / "damaged")
    tensors = {
        name: t.clone() for name, t in load_file(damaged / "model.safetensors").items() if "1.mlp.up" not in name
    }
    save_file(tensors, damaged / "model.safetensors")
    for setting, message in [
        ({"model.path": str(damaged)}, r"layers\.1\.mlp\.up_proj\.weight is missing"),
        ({"model.path": models("llama", mlp_bias=True)}, r"no place for model\.layers\.0\.mlp\.down_proj\.bias"),
        ({"model.lora": {"rank": 2, "target_modules": "embed_tokens"}}, "cannot adapt model.embed_tokens"),
        ({"trainer.megatron.args": {"overlap_grad_reduce": "no"}}, "overlap_grad_reduce: Input should be a valid bool"),
        ({"trainer.megatron.args": {"recompute_granularity": "some"}}, "'full' or 'selective'"),
    ]:
        with pytest.raises(InputError, match=message):
            replay("qwen2", "grpo", "alone", **setting)
    with pytest.raises(RunStoppedError, match="loss or gradient is not finite"):
        replay("qwen2", "grpo", "pipeline", **{"algorithm.loss": f"{tiny.REWARDS}:infinite"})


def test_every_setting_that_is_passed_on_is_one_of_megatrons(workers, checkpoints):
    def unknown(_):
        from megatron.core.distributed import DistributedDataParallelConfig
        from megatron.core.transformer import TransformerConfig

        from rltrain.backends.megatron.arguments import OF_BUFFERS, OF_MODEL

        pairs = [(OF_MODEL, TransformerConfig), (OF_BUFFERS, DistributedDataParallelConfig)]
        return [name for names, config in pairs for name in names if name not in config.__dataclass_fields__]

    in_workers = workers(checkpoints("qwen2"), "alone")[1]
    assert in_workers(unknown) == [[]]
    assert "deep_ep package is missing" in in_workers(lambda _: kernels._deepep_obstacle())[0]
    assert "megatron.core" not in sys.modules  # Not even through what the workers have sent back.


def test_when_one_worker_raises_the_step_before_is_saved_though_the_other_is_in_a_collective(replay, tmp_path):
    whole = replay("qwen2", "grpo", "data", **{"algorithm.loss": f"{tiny.REWARDS}:reinforce"})
    with pytest.raises(InputError, match=r"(?s)algorithm.loss: KeyError.*step_2"):
        replay("qwen2", "grpo", "data", **failing_loss(tmp_path, "raise"))
    assert_saved_step_two(tmp_path / "run", whole)
