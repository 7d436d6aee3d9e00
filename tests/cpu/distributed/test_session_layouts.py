"""The same loop on `rltrain.Session`, by settings alone, on FSDP workers with vLLM and on Megatron."""

import numpy as np
import pytest
import tiny
from own_loop import ADVANTAGES, PROMPTS, assert_grpo_example_updates_as_a_run_does, flat, oracle_gradients
from safetensors.torch import load_file

import rltrain

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]

FSDP = {"trainer.workers": 2}
MEGATRON = {"trainer.backend": "megatron", "trainer.workers": 2}


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({**FSDP, "rollout.engine": "vllm", "rollout.top_p": 0.9}, id="fsdp-vllm", marks=pytest.mark.vllm),
        pytest.param(
            {**MEGATRON, "trainer.parallel.tp": 2, "rollout.top_k": 20}, id="megatron", marks=pytest.mark.megatron
        ),
    ],
)
def test_the_grpo_loop_runs_unchanged_and_makes_the_updates_of_a_run(models, tmp_path, layout):
    assert_grpo_example_updates_as_a_run_does(models(), tmp_path, **layout)


@pytest.mark.parametrize(
    "layout", [pytest.param(FSDP, id="fsdp"), pytest.param(MEGATRON, id="megatron", marks=pytest.mark.megatron)]
)
def test_workers_add_up_a_closures_gradient_over_calls_and_go_back_to_a_checkpoint(models, tmp_path, layout):
    sign = -1
    with rltrain.Session({"model.path": models(), "optim.lr": 1e-2, "rollout.max_new_tokens": 6, **layout}) as session:
        trajectories, start = flat(session.sample(PROMPTS, n=4, seed=1)), session.save(tmp_path / "start")
        for part in (slice(0, 1), slice(1, None)):
            session.forward_backward(
                trajectories[part], ADVANTAGES[part], lambda logprobs, advantages: sign * advantages * logprobs
            )
            session.sample(PROMPTS)
        expected = oracle_gradients(models(), trajectories, ADVANTAGES)
        assert session.optim_step()["grad_norm"] == pytest.approx(
            float(sum(gradient.square().sum() for gradient in expected.values()).sqrt()), rel=1e-4
        )
        [[later], *_] = session.sample(PROMPTS)
        oracle = tiny.load_oracle(session.export(tmp_path / "model"))
        np.testing.assert_allclose(later.sampled_logprobs, tiny.oracle_scores(oracle, later)[0].detach(), atol=1e-4)

        session.load(start)
        again = flat(session.sample(PROMPTS, n=4, seed=1))
        assert [t.response for t in again] == [t.response for t in trajectories]
        assert not load_file(session.save(tmp_path / "again") / "policy/optimizer.safetensors")
