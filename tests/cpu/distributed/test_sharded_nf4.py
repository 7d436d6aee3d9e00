"""A base in NF4 that FSDP workers share, beside an engine with a copy of its own."""

import nf4_oracle
import numpy as np
import pytest
import tiny
import torch
from own_loop import ADVANTAGES, PROMPTS, flat

import rltrain
from rltrain.cli import main

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"), [("qwen3_moe", "float32", 1e-4), ("llama", "bfloat16", 0.06)]
)
def test_two_workers_and_an_engine_compute_what_peft_does(models, tmp_path, family, dtype, tolerance):
    model = {"path": models(family), "dtype": dtype, "quantization": "nf4", "lora": {"rank": 4}}
    settings = {"model": model, "trainer.workers": 2, "optim.lr": 1e-2, "rollout.max_new_tokens": 5}
    with rltrain.Session(settings | {"trainer.fsdp.cpu_offload": dtype == "bfloat16"}) as session:
        for step in range(2):
            adapter, trajectories = session.export(tmp_path / str(step)), flat(session.sample(PROMPTS, n=4))
            checkpoint = session.save(tmp_path / f"saved_{step}")
            session.forward_backward(trajectories, ADVANTAGES, lambda logprobs, advantages: -advantages * logprobs)
            metrics = session.optim_step()
    oracle = nf4_oracle.load(models(family), adapter)
    expected = [tiny.oracle_scores(oracle, trajectory)[0] for trajectory in trajectories]
    sampled = np.concatenate([trajectory.sampled_logprobs for trajectory in trajectories])
    np.testing.assert_allclose(sampled, torch.cat(expected).detach(), atol=tolerance)
    torch.cat([-a * scores for a, scores in zip(ADVANTAGES, expected, strict=True)]).mean().backward()
    norm = torch.cat([p.grad.flatten() for p in oracle.parameters() if p.requires_grad]).norm()
    assert metrics["grad_norm"] == pytest.approx(float(norm), rel=tolerance) and metrics["logprob_gap"] < tolerance
    assert main(["export", str(checkpoint), "--merge", "--to", "merged"]) == 0
    torch.testing.assert_close(tiny.oracle_scores(tiny.load_oracle("merged"), trajectories[0])[0], expected[0])
