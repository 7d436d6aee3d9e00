"""Compares runs that trained on the same saved rollouts."""

import json

import pytest
import tiny
import torch
from safetensors import safe_open
from truncation_oracle import with_masks
from user_code import Total

from rltrain.runs import rollout_files

# With no momentum, AdamW's first moment is the last gradient. A wide epsilon keeps it from amplifying rounding.
EXACT = {"optim": {"betas": [0, 0.9], "eps": 0.01, "lr": 0.02, "max_grad_norm": None}, "check.on_breach": "warn"}


def save_rollouts(folder, temperature=1.0, masked=False):
    """The last step has fewer trajectories than there are workers. If `masked`, the second has sampling masks."""
    for step, shape in enumerate([(5, 3), (7, 3), (1, 2)], 1):
        trajectories = tiny.make_trajectories(step, *shape, agents=True)
        trajectories = with_masks(trajectories) if masked and step == 2 else trajectories
        rollout_files.write(rollout_files.path_for(folder, step), trajectories, None, temperature)
    return folder


def stored(folder, stem):
    """Whole tensors, put together as docs/runs.md describes."""
    pieces = {}
    for path in folder.glob(f"{stem}*.safetensors"):
        with safe_open(path, "pt") as file:
            starts = json.loads((file.metadata() or {}).get("starts", "{}"))
            for name in file.keys():  # noqa: SIM118
                if (tensor := file.get_tensor(name)).ndim and len(tensor):
                    pieces.setdefault(name, {})[starts.get(name, 0)] = tensor
    return {name: torch.cat([tensor for _, tensor in sorted(parts.items())]) for name, parts in pieces.items()}


def assert_same_training(folder, expected, steps=(2, 3), tolerance=1e-5):
    for step in steps:
        for role in (expected / f"checkpoints/step_{step}").glob("*/"):
            state = [stored(run / f"checkpoints/step_{step}" / role.name, "optimizer") for run in (folder, expected)]
            gradients = [{name: value for name, value in s.items() if name.endswith("/exp_avg")} for s in state]
            assert gradients[1] and all(gradient.any() for gradient in gradients[1].values())
            tiny.assert_same_tensors(*gradients)
    weights, wanted = tiny.read_weights(folder), tiny.read_weights(expected)
    tiny.assert_same_tensors({name: weights[name] for name in wanted}, wanted, tolerance)
    for row, other in zip(tiny.read_metrics(folder)[::-1], tiny.read_metrics(expected)[::-1], strict=False):
        row, other = ({key: value for key, value in r.items() if value is not None} for r in (row, other))
        assert row == pytest.approx(other, rel=1e-3, abs=1e-5)


def assert_passes_add_up(policy, path, folder, rest, tolerance=1e-4):
    """Weighted passes give transformers' gradient, whatever is called between them. Needs `EXACT`'s optimizer."""
    trajectories, oracle = tiny.make_trajectories(3, agents=True), tiny.load_oracle(path)
    passes = [(trajectories[:5], 1.0), (trajectories[5:6], 3.0), ([], 1.0), (trajectories[6:], 0.5)]
    sum(0.1 * weight * tiny.oracle_scores(oracle, t)[0].sum() for part, weight in passes for t in part).backward()
    expected = {f"{name}/exp_avg": parameter.grad for name, parameter in oracle.named_parameters()}
    policy.forward_backward(trajectories[:2], Total(7.0))
    rest()
    policy.zero_grad()
    for number, (part, weight) in enumerate(passes):
        policy.forward_backward(part, Total(), weight)
        if number:
            rest()
            policy.send_weights(lambda weights: len(list(weights)))
        if number == 1:
            policy.score(trajectories[:2])
            policy.save(folder / "between")
            policy.export(folder / "model")
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    assert policy.optim_step(0.0, 0.1)["grad_norm"] == pytest.approx(float(norm), rel=tolerance)
    policy.save(folder / "after")
    found = {name: tensor for name, tensor in stored(folder / "after", "optimizer").items() if "_sq" not in name}
    tiny.assert_same_tensors(found, expected, tolerance)
    assert policy.optim_step(0.0)["grad_norm"] == 0


def assert_saved_step_two(run, whole):
    """That alone, and to the bit as the undisturbed run `whole` had it."""
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step_2"]
    roles = [path.name for path in whole.glob("checkpoints/step_2/*/")]
    saved, expected = (
        [stored(folder / "checkpoints/step_2" / role, stem) for role in roles for stem in ("weights", "optimizer")]
        for folder in (run, whole)
    )
    assert expected and all(expected)
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)
