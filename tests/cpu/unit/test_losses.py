import math
import random

import pytest
import torch

from rltrain.algorithms import losses
from rltrain.algorithms.registry import LOSSES, find_loss
from rltrain.algorithms.schedules import lr_factor
from rltrain.config.schema.algorithm import AlgorithmConfig


def inputs(seed):
    """Padding holds NaN, which must reach neither a loss nor a gradient."""
    generator = torch.Generator().manual_seed(seed)
    mask = torch.arange(7) < torch.randint(1, 8, (6, 1), generator=generator)
    new, noise, advantages = torch.randn(3, 6, 7, generator=generator, dtype=torch.float64).where(mask, torch.nan)
    return new.clone().requires_grad_(), new + 0.8 * noise, advantages, mask


def gradient(loss, of):
    return torch.autograd.grad(loss.sum(), of)[0]


@pytest.mark.parametrize("dual", [None, 1.5])
@pytest.mark.parametrize("seed", range(5))
def test_ppo_follows_its_formula_and_a_clipped_token_has_no_gradient(seed, dual):
    new, old, advantages, mask = inputs(seed)
    loss, metrics = losses.ppo(new, old, advantages, mask, 0.2, 0.28, dual)
    slopes, clipped = gradient(loss, new), metrics["clip_fraction"]
    for i, t in mask.nonzero().tolist():
        ratio, advantage = math.exp(new[i, t].item() - old[i, t].item()), advantages[i, t].item()
        used = min(ratio, 1.28) if advantage > 0 else min(max(ratio, 0.8), dual or math.inf)
        assert loss[i, t].item() == pytest.approx(-used * advantage)
        assert clipped[i, t] == (used != ratio)
        assert slopes[i, t].item() == pytest.approx(0 if used != ratio else -ratio * advantage)
    assert clipped.any() and not slopes[~mask].any()


@pytest.mark.parametrize("seed", range(5))
def test_gspo_equals_the_sequence_form_in_value_and_gradient(seed):
    new, old, advantages, mask = inputs(seed)
    per_token, _ = losses.gspo(new, old, advantages[:, :1].expand_as(mask), mask, 0.2, 0.3, None)
    loss = losses.Aggregation("sequence_mean", int(mask.sum()), len(mask), 7)(per_token, mask)
    ratios = torch.stack([(new[i, row] - old[i, row]).mean().exp() for i, row in enumerate(mask)])
    expected = -torch.minimum(ratios * advantages[:, 0], ratios.clamp(0.8, 1.3) * advantages[:, 0]).mean()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradient(loss, new), gradient(expected, new))


@pytest.mark.parametrize("seed", range(5))
def test_cispo_keeps_a_bounded_gradient_on_clipped_tokens(seed):
    new, old, advantages, mask = inputs(seed)
    loss, metrics = losses.cispo(new, old, advantages, mask, 0.2, 0.3)
    expected = -(new - old).exp().clamp(0.8, 1.3) * advantages
    torch.testing.assert_close(gradient(loss, new), expected.where(mask, 0))
    assert metrics["clip_fraction"].any()


@pytest.mark.parametrize("name", sorted(LOSSES.built_in))
def test_every_loss_is_the_policy_gradient_on_policy_and_finite_far_from_it(name):
    (new, _, advantages, mask), function = inputs(0), find_loss(AlgorithmConfig(), name)
    near, _ = function(logprobs=new, old_logprobs=new.detach(), advantages=advantages, mask=mask)
    torch.testing.assert_close(gradient(near, new), -advantages.where(mask, 0))
    old = new.detach().float() - 500
    far, _ = function(logprobs=new.float(), old_logprobs=old, advantages=advantages.float(), mask=mask)
    assert far.isfinite().all() and gradient(far, new).isfinite().all()


@pytest.mark.parametrize("name", sorted(LOSSES.built_in))
def test_a_trajectory_without_an_advantage_can_be_skipped_by_every_built_in_loss(name):
    (new, old, _, mask), function = inputs(0), find_loss(AlgorithmConfig(), name)
    loss, metrics = function(logprobs=new, old_logprobs=old, advantages=torch.zeros_like(old), mask=mask)
    assert not loss.any() and not gradient(loss, new).any()
    assert not any(values[mask].any() for values in metrics.values())


def test_kl_estimators_average_to_the_exact_divergence():
    p, q = torch.tensor([[0.5, 0.3, 0.2]]), torch.tensor([[0.45, 0.3, 0.25]])
    exact, mask = float((p * (p / q).log()).sum()), torch.ones(1, 3, dtype=torch.bool)
    k1, k2, k3 = (losses.kl(p.log(), q.log(), mask, name) for name in ("k1", "k2", "k3"))
    assert float((p * k1).sum()) == pytest.approx(exact, rel=1e-4)
    assert float((p * k3).sum()) == pytest.approx(exact, rel=1e-4)
    assert float(k2[0, 0]) == pytest.approx(math.log(0.5 / 0.45) ** 2 / 2, rel=1e-4)
    assert k1.min() < 0 <= k3.min()


def test_a_value_gains_nothing_by_moving_past_its_clip():
    values = torch.tensor([[0.1, 0.9, -0.9]], requires_grad=True)
    given = values, torch.zeros(1, 3), torch.ones(1, 3), torch.ones(1, 3, dtype=torch.bool)
    loss = losses.value_loss(*given, clip=0.2)
    assert loss[0].tolist() == pytest.approx([0.9**2 / 2, 0.8**2 / 2, 1.9**2 / 2])
    assert gradient(loss, values)[0].tolist() == pytest.approx([-0.9, 0, -1.9])
    assert losses.value_loss(*given, clip=None)[0, 1].item() == pytest.approx(0.1**2 / 2)


@pytest.mark.parametrize(("mode", "expected"), [("token_mean", 0.1), ("sequence_mean", 0.5), ("fixed_length", 1 / 40)])
def test_one_costly_token_and_nine_free_ones_in_separate_micro_batches(mode, expected):
    aggregate = losses.Aggregation(mode, tokens=10, trajectories=2, length=20)
    parts = [torch.ones(1, 1), torch.zeros(1, 9)]
    assert sum(float(aggregate(part, part > -1)) for part in parts) == pytest.approx(expected)


@pytest.mark.parametrize("mode", ["token_mean", "sequence_mean", "fixed_length"])
@pytest.mark.parametrize("seed", range(5))
def test_the_shares_of_any_split_add_up_to_the_whole(mode, seed):
    _, values, _, mask = inputs(seed)
    aggregate = losses.Aggregation(mode, int(mask.sum()), len(mask), 7)
    owners = torch.tensor(random.Random(seed).choices(range(3), k=len(mask)))
    total = sum(aggregate(values[owners == part], mask[owners == part]) for part in range(3))
    torch.testing.assert_close(total, aggregate(values, mask))


@pytest.mark.parametrize(
    ("schedule", "floor", "expected"),
    [
        ("constant", 0, [0.5, 1, 1, 1, 1, 1]),
        ("linear", 0, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", 0.2, [0.5, 1, 1, 0.8828, 0.6, 0.3172]),
    ],
)
def test_schedules_warm_up_then_decay_and_never_waste_a_step(schedule, floor, expected):
    assert [lr_factor(step, 6, schedule, 2, floor) for step in range(1, 7)] == pytest.approx(expected, abs=1e-4)
