import random
import statistics

import pytest
import torch

from rltrain.algorithms.advantages import discounted_returns, gae, group_relative, whiten

VARIANTS = [{"leave_one_out": out, "divide_by": by} for out in (False, True) for by in (None, "std", "mean")]


def advantages(rewards, groups, **variant):
    return group_relative(torch.tensor(rewards, dtype=torch.float32), torch.tensor(groups), **variant).tolist()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("seed", range(10))
def test_group_advantages_match_a_plain_loop_on_uneven_interleaved_groups(variant, seed):
    draw = random.Random(seed)
    groups = [draw.choice([3, 7, 8, 20, 41]) for _ in range(14)]
    rewards = [draw.choice([0, 1, draw.uniform(-5, 5)]) for _ in groups]
    expected = []
    for index, (reward, group) in enumerate(zip(rewards, groups, strict=True)):
        others = [r for i, r in enumerate(rewards) if groups[i] == group and i != index]
        if not others:
            expected.append(0)
            continue
        value = reward - statistics.mean(others if variant["leave_one_out"] else [reward, *others])
        whole = [reward, *others]
        failure = 0 if all(0 <= r <= 1 for r in whole) else min(whole)
        divisors = {"std": statistics.stdev(whole) + 1e-6, "mean": statistics.mean(whole) - failure + 1e-6, None: 1}
        expected.append(value / divisors[variant["divide_by"]])
    assert advantages(rewards, groups, **variant) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_baselines_are_per_group_and_a_group_of_one_gets_zero(variant):
    low, high, single = advantages([1, 3, 5], [0, 0, 1], **variant)
    assert low == -high < 0
    assert single == 0


def test_normalised_leave_one_out_divides_by_the_whole_groups_deviation():
    result = advantages([0.35] * 7 + [0], [0] * 8, leave_one_out=True, divide_by="std")
    assert result == pytest.approx([0.404] * 7 + [-2.828], abs=1e-3)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("reward", [0.35, 0.1, -1 / 3, 1e-9, 12345.678])
@pytest.mark.parametrize("size", [3, 7, 8])
def test_equal_rewards_give_exactly_zero(variant, reward, size):
    assert advantages([reward] * size, [0] * size, **variant) == [0] * size


def random_tokens(seed):
    generator = torch.Generator().manual_seed(seed)
    rewards, values = torch.randn(2, 5, 9, generator=generator)
    return rewards, values, torch.rand(5, 9, generator=generator) < 0.7


@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (0.9, 0.8), (0.99, 0)])
@pytest.mark.parametrize("seed", range(5))
def test_gae_is_the_discounted_sum_of_errors_over_sampled_tokens_alone(seed, gamma, lam):
    rewards, values, mask = random_tokens(seed)
    result, returns = gae(rewards.where(mask, torch.nan), values.where(mask, torch.nan), mask, gamma, lam)
    for row in range(len(mask)):
        r, v = rewards[row, mask[row]].tolist(), [*values[row, mask[row]].tolist(), 0]
        errors = [r[t] + gamma * v[t + 1] - v[t] for t in range(len(r))]
        expected = [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(r))]
        assert result[row, mask[row]].tolist() == pytest.approx(expected, abs=1e-5)
    torch.testing.assert_close(returns[mask], (result + values)[mask])
    assert not result[~mask].any()


def test_returns_discount_a_final_reward_per_sampled_token():
    mask = torch.tensor([[True, False, True, True, False]])
    assert discounted_returns(torch.tensor([[0.0, 9, 0, 8, 9]]), mask, 0.5).tolist() == [[2, 0, 4, 8, 0]]


@pytest.mark.parametrize("seed", range(5))
def test_whitening_gives_sampled_tokens_mean_zero_and_deviation_one(seed):
    values, _, mask = random_tokens(seed)
    result = whiten(values.where(mask, 1e9) * 3 + 7, mask)
    assert (float(result[mask].mean()), float(result[mask].std())) == pytest.approx((0, 1), abs=1e-5)
    assert not whiten(torch.full_like(values, 0.35), mask).any()


def test_shapes_that_would_broadcast_are_refused():
    rewards, values, mask = random_tokens(0)
    with pytest.raises(ValueError, match="values should have the mask's shape"):
        gae(rewards, values[:, :1], mask, 1, 1)
