"""The experts' load, against a count of what transformers' routers choose."""

import pytest
import tiny
import torch
from routing_oracle import routed_trajectories
from weighted_loss import Weighted

from rltrain.backends.fsdp import Compute, FsdpBackend
from rltrain.config.schema.algorithm import OptimConfig
from rltrain.config.schema.model import ModelConfig
from rltrain.types import Routing

MANY = {"qwen3_moe": {"num_experts": 48}, "deepseek_v3": {}} | {
    family: {"num_local_experts": 48} for family in ("gpt_oss", "phimoe", "llama4_text")
}


def load_of(choices, experts):
    """`choices` are [tokens, layers, top-k]."""
    counts = torch.stack([layer.flatten().bincount(minlength=experts) for layer in choices.unbind(1)]).double()
    busiest = (counts.amax(1) / counts.mean(1)).mean()
    return {"experts/max_load": float(busiest), "experts/idle": float((counts == 0).double().mean())}


def reported(metrics):
    return {name: value for name, value in metrics.items() if name.startswith("experts/")}


@torch.no_grad()
def own_load(path, trajectories):
    model, chosen, choices = tiny.load_oracle(path), [], []
    top_k = model.config.num_experts_per_tok
    for name, router in model.named_modules():
        if name.endswith((".gate", ".router")):
            experts = len(router.weight)
            router.register_forward_hook(lambda _, x, y: chosen.append(y[2] if len(y) > 2 else y[1].topk(top_k)[1]))
    for segment in (segment for trajectory in trajectories for segment in trajectory.segments):
        model(torch.tensor(segment.token_ids)[None])
        choices.append(torch.stack(chosen, 1)[:-1][segment.loss_mask[1:]])
        chosen.clear()
    return load_of(torch.cat(choices), experts)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in MANY),
        ("qwen3_moe", {"tokens": 16, "gradient_checkpointing": True}),
        ("qwen3_moe", {"tokens": 90, "forward": "plain"}),
        ("qwen3_moe", {"lora": {"rank": 2}}),
    ],
    ids=str,
)
def test_each_sampled_token_of_a_step_s_passes_counts_once(models, monkeypatch, family, settings):
    monkeypatch.setattr("rltrain.backends.fsdp.scorer.pass_overhead", lambda _: 0)  # So that prompts are held.
    path, trajectories = models(family, **MANY[family]), tiny.make_trajectories(1, groups=2, agents=True)
    backend = tiny.make_backend(path, **settings)
    backend.forward_backward(trajectories[:3], Weighted())
    backend.zero_grad()
    backend.score(trajectories[:3])
    for part in (trajectories[:5], [], trajectories[5:]):
        backend.forward_backward(part, Weighted())
    assert reported(backend.optim_step(0.0)) == pytest.approx(own_load(path, trajectories))
    assert not reported(backend.optim_step(0.0))


def test_replayed_experts_are_the_ones_that_count(models):
    compute = Compute(torch.device("cpu"), torch.float32, routing_replay=True)
    backend = FsdpBackend("policy", models("qwen3_moe"), ModelConfig(), OptimConfig(), compute, seed=0)
    trajectories = routed_trajectories(Routing(layers=2, top_k=2, experts=4))
    for segment in (segment for trajectory in trajectories for segment in trajectory.segments):
        segment.experts = torch.tensor([3, 1]).short().repeat(segment.context_length, 2, 1).numpy()
    metrics = tiny.step(backend, trajectories, Weighted(), 0.0).metrics
    assert reported(metrics) == {"experts/max_load": 2.0, "experts/idle": 0.5}


def test_a_run_reports_it_only_for_a_mixture_of_experts(train, models):
    dense, sparse = (
        tiny.read_metrics(train(family, **{"model.path": models(family), "trainer.steps": 1}))[0]
        for family in ("llama", "gpt_oss")
    )
    assert not reported(dense) and 1 < sparse["experts/max_load"] <= 2 and 0 <= sparse["experts/idle"] <= 0.5
