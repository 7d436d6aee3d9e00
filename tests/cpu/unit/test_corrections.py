"""Weights and masks for a sampler that differs from the trainer, against plain loops and TRL's own loss."""

import ast
import math
import re
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from own_loop import PROMPTS, flat, gradients, oracle_gradients

import rltrain
from rltrain import InputError
from rltrain.algorithms import corrections
from rltrain.algorithms.batch import Targets
from rltrain.algorithms.losses import Aggregation
from rltrain.algorithms.registry import find_loss
from rltrain.backends.protocol import Outputs
from rltrain.config.load import load_config
from rltrain.learning.objectives import PolicyLoss

ROOT = Path(__file__).parents[3]


def algorithm_of(overrides):
    return load_config({"model.path": "m", "data.train": "d"}, overrides.split()).algorithm


def test_each_function_equals_its_formula_and_ignores_padding():
    generator = torch.Generator().manual_seed(0)
    mask = torch.arange(7) < torch.randint(1, 8, (24, 1), generator=generator)
    log_ratio = (0.5 * torch.randn(24, 7, generator=generator)).where(mask, torch.nan)
    rows = [row[own].exp().tolist() for row, own in zip(log_ratio, mask, strict=True)]
    ratios = {
        "token": [rho for row in rows for rho in row],
        "sequence": [math.prod(row) for row in rows for _ in row],
        "geometric": [math.prod(row) ** (1 / len(row)) for row in rows for _ in row],
    }
    for level, function in corrections.MASKS.items():
        assert min(ratios[level]) < 0.8 and max(ratios[level]) > 1.3
        assert function(log_ratio, mask, 0.8, 1.3)[mask].tolist() == [0.8 <= rho <= 1.3 for rho in ratios[level]]
    for level in ("token", "sequence"):
        weights, cut = corrections.truncated_importance(log_ratio, mask, 1.5, level)
        assert weights[mask].tolist() == pytest.approx([min(rho, 1.5) for rho in ratios[level]], rel=1e-5)
        assert cut[mask].tolist() == [rho > 1.5 for rho in ratios[level]]


def test_a_product_beyond_the_range_of_a_float_is_still_on_the_right_side_of_its_bounds():
    log_ratio = torch.tensor([[0.05], [-0.05], [0.05]]).repeat(1, 40_000)
    log_ratio[2, 20_000:] = -0.05
    mask = torch.ones_like(log_ratio, dtype=torch.bool)
    weights, _ = corrections.truncated_importance(log_ratio, mask, 3, "sequence")
    assert weights[:, -1].tolist() == pytest.approx([3, 0, 1], abs=1e-2)
    assert corrections.sequence_mask(log_ratio, mask, 1e-300, 1e300)[:, -1].tolist() == [False, False, True]
    assert corrections.sequence_mask(log_ratio, mask, 0, 3)[:, -1].tolist() == [False, True, True]
    assert corrections.geometric_mask(log_ratio, mask, 0.96, 1.06)[:, -1].tolist() == [True, False, True]


@pytest.fixture(scope="module")
def trl_loss():
    """`GRPOTrainer._compute_loss`, compiled alone from the installed source: importing its module would load vLLM."""
    source = Path(find_spec("trl").origin).with_name("trainer") / "grpo_trainer.py"
    nodes = ast.walk(ast.parse(source.read_bytes()))
    [method] = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == "_compute_loss"]
    names = {"torch": torch, "math": math, "nanmin": torch.min, "nanmax": torch.max}
    exec(compile(ast.Module([method], []), source, "exec"), names)
    return names["_compute_loss"]


@pytest.mark.parametrize(("loss_type", "aggregation"), [("bnpo", "token_mean"), ("grpo", "sequence_mean")])
@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
def test_the_settings_that_the_docs_give_for_trls_modes_have_its_loss_and_gradient(
    trl_loss, mode, loss_type, aggregation
):
    low = 0.6 if "mask" in mode else 0
    [settings] = re.findall(rf"^\| `{mode}` \| `(.*)` \|", (ROOT / "docs/trl.md").read_text("utf-8"), re.M)
    settings = settings.replace("H", "1.5").replace("L", str(low))
    config = algorithm_of(f"{settings} algorithm.aggregation={aggregation} algorithm.kl.coef=0.1")
    generator = torch.Generator().manual_seed(1)
    mask = torch.arange(6) < torch.tensor([[6], [1], [4], [5], [2], [6], [3], [4]])
    old = -3 + torch.randn(8, 6, generator=generator)
    new, sampler, reference = (old + scale * torch.randn(8, 6, generator=generator) for scale in (0.2, 0.5, 0.3))
    sampler[0, 2], advantages, ids = torch.nan, torch.randn(8, generator=generator), mask.long()
    new.requires_grad_()

    trainer = SimpleNamespace(
        _get_per_token_logps_and_entropies=lambda *_, **__: (new, torch.zeros(8, 6), None),
        _metrics={"eval": defaultdict(list)},
        _entropy_bonus_enabled=False,
        accelerator=SimpleNamespace(gather=lambda x: x, reduce=lambda x, reduction: x, device="cpu"),
        args=SimpleNamespace(use_bias_correction_kl=False, delta=None),
        model=SimpleNamespace(training=False),
        aux_loss_enabled=False,
        top_entropy_quantile=1.0,
        off_policy_mask_threshold=None,
        importance_sampling_level="token",
        loss_type=loss_type,
        beta=0.1,
        epsilon_low=0.2,
        epsilon_high=0.2,
        use_vllm=True,
        vllm_importance_sampling_correction=True,
        vllm_importance_sampling_mode=mode,
        vllm_importance_sampling_clip_min=low or None,
        vllm_importance_sampling_clip_max=1.5,
    )
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], ids)
    inputs |= {"old_per_token_logps": old, "sampling_per_token_logps": sampler, "ref_per_token_logps": reference}
    expected = trl_loss(trainer, None, inputs | {"advantages": advantages})

    targets = Targets(mask, sampler, advantages[:, None].repeat(1, 6), old, reference).ragged()
    objective = PolicyLoss(config, targets, Aggregation(aggregation, int(mask.sum()), 8, 6), find_loss(config))
    loss, metrics = objective(Outputs(mask, new, None, ids))
    assert 0 < metrics["correction/masked" if low else "correction/truncated"] < 1
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(one, new)[0] for one in (loss, expected)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm.mask.token=2", r"algorithm.mask.token: should be \[low, high\]"),
        ("algorithm.mask.token=[0.5]", r"algorithm.mask.token: should be \[low, high\]"),
        ("algorithm.mask.sequence=[2,0.5]", "0 <= low <= 1 <= high"),
        ("algorithm.mask.geometric=[-0.001,0.001]", "0 <= low <= 1 <= high"),
        ("algorithm.mask.geometric=[1,1]", "0 <= low <= 1 <= high"),
        ("algorithm.tis_level=sequence algorithm.tis_cap=null", "tis_level has no effect"),
        ("algorithm.mask.token=[0.5,2] critic.only=true", "mask.token has no effect with critic.only"),
    ],
)
def test_bounds_that_would_mask_an_exact_sampler_and_idle_settings_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        algorithm_of(overrides)


def open_session(models, **algorithm):
    settings = {"model.path": models(), "optim": {"lr": 1e-2, "max_grad_norm": None}, "rollout.max_new_tokens": 6}
    return rltrain.Session(settings | {"check.on_breach": "warn", "algorithm": algorithm})


def sample_with_errors(session, deviation, shift=0.0):
    """Trajectories whose recorded log-probs are off, and each token's p_trainer / p_sampler."""
    trajectories, generator, ratios = flat(session.sample(PROMPTS, n=4)), np.random.default_rng(0), []
    for trajectory in trajectories:
        errors, segment = generator.normal(shift, deviation, trajectory.sampled_count), trajectory.segments[0]
        segment.logprobs[segment.loss_mask] -= errors.astype(np.float32)
        ratios.append(np.exp(errors))
    return trajectories, ratios


@pytest.mark.parametrize("calls", [[12], [3, 1, 8]])
def test_however_calls_are_split_the_gradient_counts_all_tokens_and_the_metrics_those_that_train(
    models, tmp_path, calls
):
    advantages = [0, 0, 0, 1, -1, 0, 2, 0, -0.5, 1, 1, -2]
    with open_session(models, tis_cap=1.2, mask={"token": [0.6, 1.6], "geometric": [0.85, 1.15]}) as session:
        trajectories, ratios = sample_with_errors(session, 0.4)
        for count, end in zip(calls, np.cumsum(calls), strict=True):
            session.forward_backward(trajectories[end - count : end], advantages[end - count : end])
        metrics, actual = session.optim_step(), gradients(session, tmp_path)
    expected, scaled = defaultdict(list), []
    for rho, advantage in zip(ratios, advantages, strict=True):
        token = (rho < 0.6) | (rho > 1.6)
        geometric = np.full(len(rho), not 0.85 <= rho.prod() ** (1 / len(rho)) <= 1.15)
        weight = np.minimum(rho, 1.2) * ~(token | geometric)
        scaled.append(weight * advantage)
        own = {"masked_token": token, "masked_geometric": geometric, "masked": token | geometric}
        for name, values in (own | {"truncated": rho > 1.2, "weight": weight}).items():
            expected[f"correction/{name}"] += list(values) if advantage else []
    assert all(0 < np.mean(values) < 1 for values in expected.values())
    assert {name: metrics[name] for name in expected} == pytest.approx(
        {name: np.mean(values) for name, values in expected.items()}, rel=1e-4
    )
    tiny.assert_same_tensors(actual, oracle_gradients(models(), trajectories, scaled))


def test_in_a_sessions_second_epoch_the_masks_compare_the_present_policy_with_the_sampler(models):
    with open_session(models, mask={"token": [0.7, 1.4]}, clip=100) as session:
        trajectories = flat(session.sample(PROMPTS, n=4))
        session.forward_backward(trajectories, [1] * 12)
        assert session.optim_step()["correction/masked"] == 0
        sampled = np.concatenate([trajectory.sampled_logprobs for trajectory in trajectories])
        rho = np.exp(np.concatenate(session.logprobs(trajectories)) - sampled)
        kept = (rho >= 0.7) & (rho <= 1.4)
        metrics = session.forward_backward(trajectories, [1] * 12).metrics
    assert 0 < kept.mean() < 1 and metrics["correction/masked"] == pytest.approx(1 - kept.mean())
    assert metrics["loss/policy"] == pytest.approx(-(rho * kept).mean(), rel=1e-4)


def test_tokens_written_by_hand_do_not_dilute_the_geometric_mean(models):
    with open_session(models, mask={"geometric": [0.8, 1.25]}) as session:
        [trajectory, *_], _ = sample_with_errors(session, 0, shift=0.25)
        trajectory.segments[0].loss_mask[1:] = True
        assert session.forward_backward([trajectory], [1]).metrics["correction/masked"] == 1


@pytest.mark.parametrize(
    ("algorithm", "warning"),
    [
        ({"mask": {"token": [0.01, 9], "sequence": [0.5, 2]}}, "left 100% .* Widen algorithm.mask.sequence"),
        ({"tis_level": "sequence"}, "weights average .* Set algorithm.tis_level=token"),
        ({}, None),
    ],
)
def test_a_correction_that_leaves_nearly_nothing_is_named_once_even_if_most_groups_tie(
    models, capsys, algorithm, warning
):
    with open_session(models, **algorithm) as session:
        for _ in range(2):
            trajectories, _ = sample_with_errors(session, 0, shift=-1.5)
            longest = max(trajectories, key=lambda trajectory: trajectory.sampled_count)
            session.forward_backward(trajectories, [float(trajectory is longest) for trajectory in trajectories])
            session.optim_step()
    said = [line for line in capsys.readouterr().err.splitlines() if "an update's" in line]
    assert [bool(re.search(f"Step 1: .*{warning}", line)) for line in said] == [True] * bool(warning)
