"""FSDP workers that hold a prompt across micro-batches, against transformers on whole sequences."""

from contextlib import ExitStack

import pytest
import tiny
import torch
import warm
from long_prompts import BUDGET, count_tokens, make_groups
from parity import EXACT, stored
from weighted_loss import Weighted

from rltrain.backends.model_specs import ModelSpecs
from rltrain.backends.protocol import Compute
from rltrain.config.load import load_config
from rltrain.distributed.cluster import Cluster

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]


@pytest.mark.parametrize(
    ("family", "dtype", "trainer"),
    [
        ("llama", torch.float32, {"workers": 4, "fsdp.shard_size": 2, "parallel.cp": 2}),
        ("gemma4_text", torch.float32, {"workers": 3, "fsdp.reshard": False}),
        ("deepseek_v3", torch.bfloat16, {"workers": 2}),  # Its routers are gathered apart, in fp32.
    ],
    ids=["hybrid in sequence", "gathered once", "bf16"],
)
def test_workers_that_hold_prompts_give_the_gradient_of_whole_sequences(base, models, tmp_path, family, dtype, trainer):
    def watch(actor):
        model = actor._worker._models["policy"].network.model
        actor.counts = count_tokens(model)
        for name, router in model.named_modules():
            if name.endswith(".gate"):
                router._call_impl = router.forward  # As a layer that reads its weights, which runs none of its hooks.

    # Every expert serves every token, so that rounding cannot change the choice.
    path = models(family, **({"num_experts_per_tok": 8, "topk_group": 4} if family == "deepseek_v3" else {}))
    oracle, exact = tiny.load_oracle(path), dtype == torch.float32
    # The second pass ends with a prefix's backward pass, and the first with micro-batches that hold none.
    passes = [make_groups(0, (200, 190, 180, 5), size=6), make_groups(1, (200, 210), size=6)]
    settings = {"model.path": path, "model.gradient_checkpointing": exact, "optim": EXACT["optim"], "trainer": trainer}
    config = load_config({**base, **settings})
    with ExitStack() as stack:
        cluster = Cluster(config, stack)
        cluster.reserve(tmp_path)
        specs = ModelSpecs.of(config, Compute(torch.device("cpu"), dtype, micro_batch_tokens=BUDGET))
        policy = cluster.build_models(specs)["policy"]
        for trajectories in passes:
            scores = [tiny.oracle_scores(oracle, trajectory)[0] for trajectory in trajectories]
            sum(0.01 * (row - 4.5) * own.sum() for row, own in enumerate(scores)).backward()
            expected = torch.nn.utils.rnn.pad_sequence(scores, batch_first=True).detach()
            torch.testing.assert_close(policy.score(trajectories), expected, atol=5e-5 if exact else 0.1, rtol=0)
            warm.in_actors(policy.workers.clients, watch)
            policy.forward_backward(trajectories, Weighted())
            counts = warm.in_actors(policy.workers.clients, lambda actor: actor.counts)
            assert sum(map(sum, counts)) < 0.4 * sum(t.segments[0].context_length for t in trajectories)
        policy.optim_step(0.0)
        policy.save(tmp_path / "after")
    moments = stored(tmp_path / "after", "optimizer")
    wanted = {f"{name}/exp_avg": parameter.grad for name, parameter in oracle.named_parameters()}
    tiny.assert_same_tensors({name: moments[name] for name in wanted}, wanted, 1e-4 if exact else 0.1)
