"""FSDP workers on Ray. They train from saved rollouts, so that any difference is their own."""

import shutil
import threading
from contextlib import ExitStack, nullcontext
from functools import partial

import pytest
import tiny
import tiny_vision
import torch
import warm
from failing_code import failing_loss
from parity import EXACT, assert_passes_add_up, assert_same_training, assert_saved_step_two, save_rollouts, stored
from reference_models import assert_every_expert_was_used, make_fine_routers
from user_code import Total

import rltrain
from rltrain import InputError, RunStoppedError
from rltrain.backends.model_specs import ModelSpecs
from rltrain.backends.protocol import Compute
from rltrain.cli import main
from rltrain.config.load import load_config
from rltrain.distributed.cluster import Cluster

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]

RECIPES = {
    "grpo": {"algorithm.entropy_coef": 0.1, "rollout.temperature": 0.6},
    "lora with a reference": {"model.lora.rank": 4, "algorithm.kl.coef": 0.5, "algorithm.loss": "gspo"},
    "ppo with a reference": {"algorithm.advantage": "gae", "critic.lr": 0.02, "algorithm.kl.coef": 0.5},
    "experts": {"family": "qwen3_moe"},
    "a tied head and a loss from a file": {"family": "qwen2", "algorithm.loss": f"{tiny.REWARDS}:reinforce"},
    "the plain path": {"family": "gemma2", "model.forward": "plain"},
    "a path that fails in a layer": {"family": "doge"},
    "sinks": {"family": "gpt_oss"},
    # Its sharp attention amplifies rounding from one update to the next.
    "shared keys": {"family": "gemma4_text", "model.gradient_checkpointing": True, "optim.lr": 1e-3},
    "linear attention": {"family": "qwen3_5", "model.gradient_checkpointing": True, "optim.lr": 1e-3},
    "a sliding window": {"family": "mistral", "model.gradient_checkpointing": True},
}
LAYOUTS = {
    "2": {"workers": 2},
    "3": {"workers": 3},
    "2 in sequence": {"workers": 2, "parallel.cp": 2},
    "3 in sequence": {"workers": 3, "parallel.cp": 3},  # Three does not divide the heads.
    "4 in sequence": {"workers": 4, "parallel.cp": 4},  # More than the key heads.
    "hybrid in sequence": {"workers": 4, "fsdp.shard_size": 2, "parallel.cp": 2},
    "replicated": {"workers": 2, "fsdp.shard_size": 1},
    "gathered once": {"workers": 2, "fsdp.reshard": False},
    "offloaded": {"workers": 2, "fsdp.cpu_offload": True},
    "offloaded alone": {"workers": 1, "fsdp.cpu_offload": True},
}


@pytest.fixture(scope="module")
def replay(models, tmp_path_factory):
    """`replay(recipe, layout)` trains on ragged groups."""
    finished = {}
    saved = {t: save_rollouts(tmp_path_factory.mktemp("rollouts"), t, masked=True) for t in (1.0, 0.6)}

    def run(recipe, layout=None, **changes):
        if (key := repr((recipe, layout, changes))) not in finished:
            settings = dict(RECIPES[recipe])
            settings["model.path"] = models(settings.pop("family", "llama"), **settings.pop("shape", {}))
            settings["rollout.load"] = saved[settings.get("rollout.temperature", 1.0)]
            settings["trainer"] = {"micro_batch_tokens": 40, **LAYOUTS.get(layout, {})}
            settings["run"] = {"dir": tmp_path_factory.mktemp("run"), "save_every": 1}
            with nullcontext() if layout else warm.off_cluster():
                finished[key] = rltrain.train({**EXACT, **settings, **changes})
        return finished[key]

    return run


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [
        *(("grpo", layout) for layout in LAYOUTS),
        ("lora with a reference", "3"),
        ("lora with a reference", "2 in sequence"),
        ("ppo with a reference", "hybrid in sequence"),
        ("experts", "3"),
        ("a tied head and a loss from a file", "2"),
        ("the plain path", "2"),
        ("a path that fails in a layer", "gathered once"),
        ("a sliding window", "2 in sequence"),
        ("linear attention", "2 in sequence"),  # It has three key heads.
        ("sinks", "3 in sequence"),
        ("shared keys", "2"),
    ],
)
def test_gradients_do_not_depend_on_the_layout(replay, recipe, layout):
    folder, alone = replay(recipe, layout), replay(recipe)
    shards = LAYOUTS[layout].get("fsdp.shard_size", LAYOUTS[layout]["workers"])
    assert len(list(folder.glob("checkpoints/step_3/policy/weights*"))) == shards
    assert_same_training(folder, alone)


@pytest.mark.parametrize("layout", ["hybrid in sequence", "gathered once", "offloaded"])
def test_gradients_accumulate_over_passes(base, tmp_path, layout):
    def offload(actor):
        policy = actor._worker._models["policy"]
        policy._offload.offload(policy._tensors())  # `offload` does this for those that are on a GPU.

    config = load_config({**base, "optim": EXACT["optim"], "trainer": LAYOUTS[layout]})
    with ExitStack() as stack:
        cluster = Cluster(config, stack)
        cluster.reserve(tmp_path)
        specs = ModelSpecs.of(config, Compute(torch.device("cpu"), torch.float32, micro_batch_tokens=40))
        policy = cluster.build_models(specs)["policy"]
        links = policy.workers.clients
        policy.forward_backward(tiny.make_trajectories(0), Total(float("inf")))
        with pytest.raises(RunStoppedError, match="not finite"):  # The workers go on, with their weights as they were.
            policy.optim_step(0.1)
        assert_passes_add_up(policy, config.model.path, tmp_path, partial(warm.in_actors, links, offload))


@pytest.mark.parametrize("layout", [None, "3"])
def test_a_checkpoint_of_two_workers_resumes_on_one_and_on_three(replay, tmp_path, layout):
    recipe, momentum = "ppo with a reference", {"optim.betas": [0.9, 0.99]}
    two = replay(recipe, "2", **momentum)
    shutil.copytree(two, tmp_path / "run", ignore=shutil.ignore_patterns("step_2", "step_3", "model"))
    assert_same_training(replay(recipe, layout, **momentum, **{"run.dir": tmp_path / "run"}), two)


@pytest.mark.parametrize("recipe", ["grpo", "experts", "lora with a reference"])
def test_the_export_command_puts_the_shards_together(replay, recipe):
    run = replay(recipe, "3")
    assert main(["export", str(run / "checkpoints/step_3"), "--to", "model"]) == 0
    torch.testing.assert_close(tiny.read_weights("."), tiny.read_weights(run), rtol=0, atol=0)


def test_a_background_save_holds_the_step_at_which_it_began(replay, monkeypatch):
    from rltrain.runs.checkpoints import Checkpoints
    from rltrain.trainer import Trainer

    trained, overtaken, update, save = threading.Event(), [], Trainer.update, Checkpoints.save

    def update_and_tell(self, batch, step):
        metrics = update(self, batch, step)
        if step == 2:
            trained.set()
        return metrics

    def save_late(self, manifest, write):
        overtaken.append(trained.wait(60))
        save(self, manifest, write)

    direct = replay("grpo", "2")
    monkeypatch.setattr(Trainer, "update", update_and_tell)
    monkeypatch.setattr(Checkpoints, "save", save_late)
    background = replay("grpo", "2", **{"run.save_in_background": True})
    assert overtaken == [True] * 3
    for path in direct.glob("checkpoints/*/policy/*"):
        assert (background / path.relative_to(direct)).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("recipe", ["lora with a reference", "ppo with a reference"])
def test_bf16_shards_keep_fp32_masters_and_agree_with_fp32(replay, recipe):
    folders = replay(recipe, "2", **{"model.dtype": "bfloat16"}), replay(recipe)
    reduced, exact = (stored(folder / "checkpoints/step_1/policy", "optimizer") for folder in folders)
    assert {tensor.dtype for tensor in reduced.values()} == {torch.float32}
    tiny.assert_same_tensors(reduced, exact, 0.15)


@pytest.mark.parametrize("layout", [None, "2"])
def test_in_bf16_a_router_that_transformers_keeps_in_fp32_stays_so(replay, tmp_path, layout):
    settings = {"model.path": make_fine_routers(tmp_path), "model.dtype": "bfloat16", "trainer.steps": 1}
    assert_every_expert_was_used(replay("a sliding window", layout, **settings))


def test_sharded_gemma_3_takes_the_tuned_path_in_bf16(replay, tmp_path):
    """Its first parameter is its vision tower's, whose shards stay in fp32."""
    settings = {"model.path": tiny_vision.make_text_only(tmp_path, "gemma3"), "trainer.steps": 1}
    run = replay("experts", "2", **settings, **{"model.dtype": "bfloat16", "model.forward": "tuned"})
    [reduced], [exact] = map(tiny.read_metrics, (run, replay("experts", **settings, **{"model.forward": "plain"})))
    assert reduced["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.05)


def test_shards_that_are_parked_between_calls_train_the_same(replay, monkeypatch):
    from rltrain.distributed.workers import Workers

    def park(actor):
        for model in actor._worker._models.values():
            model._offload.offload(model._tensors())  # `offload` does this for those that are on a GPU.

    def park_and_run(self, *given):
        warm.in_actors(self.clients, park)
        return real(self, *given)

    real = Workers._send
    monkeypatch.setattr(Workers, "_send", park_and_run)
    assert_same_training(replay("ppo with a reference", "3", seed=0), replay("ppo with a reference"))


def test_a_layout_that_does_not_fit_is_refused_with_what_is_missing(replay, tmp_path):
    with pytest.raises(InputError, match=r"needs 6 CPUs \(6 for workers\).* missing"):
        replay("grpo", "2", **{"trainer.workers": 6, "run.dir": tmp_path / "run"})
    assert not (tmp_path / "run").exists()


def test_a_workers_error_reaches_the_user_as_it_would_in_one_process(replay):
    with pytest.raises(InputError, match="needs packed attention"):
        replay("the plain path", "2 in sequence")
    with pytest.raises(RunStoppedError, match="loss or gradient is not finite"):
        replay("grpo", "2", **{"algorithm.loss": f"{tiny.REWARDS}:infinite"})


def test_a_closure_is_the_workers_loss_as_the_same_function_in_a_file_is(replay):
    recipe, sign = "a tied head and a loss from a file", -1
    closure = {"algorithm.loss": lambda logprobs, advantages: sign * logprobs * advantages}
    assert_same_training(replay(recipe, "2", **closure), replay(recipe, "2"))


def test_workers_save_the_last_whole_step_of_a_policy_and_its_critic(replay, tmp_path):
    run = partial(replay, "ppo with a reference", "2", **{"algorithm.update_epochs": 2})
    with pytest.raises(RunStoppedError, match=r"loss or gradient is not finite.*step_2"):
        run(**failing_loss(tmp_path, "nan gradient", call=2))
    assert_saved_step_two(tmp_path / "run", run(**{"algorithm.loss": f"{tiny.REWARDS}:reinforce"}))


def test_a_worker_that_hangs_ends_the_run_at_the_deadline_and_the_step_before_is_saved(replay, tmp_path):
    """The other worker is left waiting in a collective."""
    recipe = "a tied head and a loss from a file"
    whole = replay(recipe, "2")
    with pytest.raises(
        RunStoppedError, match=r"did not finish the policy's forward_backward within 6 s.*cluster\.timeout_s"
    ):
        replay(recipe, "2", **failing_loss(tmp_path, "sleep"), **{"cluster.timeout_s": 6})
    assert_saved_step_two(tmp_path / "run", whole)
