"""What a user's advantage and loss are given, and what the scale of the rewards must not change."""

from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import tiny
import torch
from parity import EXACT

import rltrain
from rltrain import InputError
from rltrain.runs import rollout_files

SUCCESSES = [1, 0, 0, 0, 1, 1, 1, 0, 0, 1, 1, 0]


@pytest.fixture
def replay(models, tmp_path):
    """`replay(name, rewards)` takes one step on three groups of four, and returns the run's folder."""

    def run(name, rewards=SUCCESSES, **changes):
        trajectories = [replace(t, reward=r) for t, r in zip(tiny.make_trajectories(0), rewards, strict=True)]
        rollout_files.write(rollout_files.path_for(tmp_path / f"{name}-rollouts", 1), trajectories, None, 1.0)
        given = {"model.path": models(), "rollout.load": f"{name}-rollouts", "rollout.save": True, "run.dir": name}
        return rltrain.train({**EXACT, **given, **changes})

    return run


def advantages(run):
    return pq.read_table(run / "rollouts").column("advantage").to_pylist()


def own(code):
    Path("mine.py").write_text(code)
    return {f"algorithm.{name}": f"mine.py:{name}" for name in ("advantage", "loss") if f"def {name}(" in code}


def test_arguments_go_by_name_in_any_order(replay):
    code = """
def advantage(groups, rewards, scale=1.0):
    totals = rewards.sum(1)
    return scale * (totals - totals.view(3, 4).mean(1)[groups])

def loss(advantages, mask, old_logprobs, logprobs):
    mask.zero_()  # Its own copy.
    return -advantages * (logprobs - old_logprobs).exp()
"""
    mine, built_in = replay("mine", **own(code)), replay("built-in", **{"algorithm.advantage": "dr_grpo"})
    assert tiny.read_metrics(built_in)[0]["grad_norm"] > 0.01
    torch.testing.assert_close(tiny.read_weights(mine), tiny.read_weights(built_in), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def loss(log_probs, old_logprobs, advantages, mask): ...", 'its argument "log_probs". Did you mean logprobs'),
        ("def loss(old_logprobs, advantages): ...", 'should take the argument "logprobs"'),
        ("def loss(*tensors): ...", r"nothing supplies its \*args"),
        ("def advantage(r, m, g): ...", 'its argument "r".*go by name: rewards, mask, groups'),
        ("async def advantage(rewards): ...", "should be a plain function"),
    ],
)
def test_a_function_that_cannot_be_called_by_name_is_refused_before_training(replay, code, message):
    with pytest.raises(InputError, match=message):
        replay("run", **own(code))
    assert not Path("run").exists()


@pytest.mark.parametrize(("failure", "success"), [(-1, 1), (-1, 0), (1, 2), (0, 100)])
def test_maxrl_takes_any_two_rewards_as_it_takes_zero_and_one(replay, failure, success):
    run = replay("run", [success if won else failure for won in SUCCESSES], **{"algorithm.advantage": "maxrl"})
    rates = [sum(SUCCESSES[start : start + 4]) / 4 for start in (0, 4, 8)]
    assert advantages(run) == pytest.approx([won / rates[i // 4] - 1 for i, won in enumerate(SUCCESSES)], abs=1e-4)


def test_grpo_sees_differences_of_any_size_but_not_rounding(replay):
    rewards = [1e8 + won for won in (1, 0, 0, 0)] + [0.1 + 0.2, 0.3, 0.3, 0.3] + [5.0] * 4
    assert advantages(replay("large", rewards)) == pytest.approx([1.5, -0.5, -0.5, -0.5] + [0] * 8, abs=1e-4)
    tiny_rewards = [1e-9 * won for won in (1, 0, 0, 0)] * 3
    assert advantages(replay("small", tiny_rewards)) == pytest.approx([1.5, -0.5, -0.5, -0.5] * 3, abs=1e-3)
