"""Multi-turn data, with unsampled tokens between the turns and with rewritten contexts, against transformers."""

import random
from contextlib import ExitStack

import pytest
import tiny
import torch
from parity import stored
from reference_models import make_checkpoint
from transformers import AutoConfig

from rltrain import InputError
from rltrain.algorithms.batch import Targets, padded
from rltrain.algorithms.losses import Aggregation
from rltrain.algorithms.registry import find_loss
from rltrain.backends.model_specs import ModelSpecs
from rltrain.backends.protocol import Compute
from rltrain.config.load import load_config
from rltrain.config.schema.algorithm import AlgorithmConfig
from rltrain.distributed.cluster import Cluster
from rltrain.learning.estimator import Estimator
from rltrain.learning.objectives import PolicyLoss
from rltrain.types import Segment, StopReason, Trajectory


def segment(*parts):
    """Its parts are given and sampled in turn."""
    mask = [bool(number % 2) for number, part in enumerate(parts) for _ in part]
    return Segment([token for part in parts for token in part], mask, [-1.0 * m for m in mask], [m - 1 for m in mask])


def episodes():
    draw = random.Random(0)
    prompt, call, result, answer, other, summary = (
        [draw.randrange(len(tiny.TOKENS)) for _ in range(length)] for length in (6, 4, 21, 3, 5, 2)
    )
    cases = [
        [segment(prompt, call, result, answer, summary, other)],
        # The same call with another result, and the same tokens with other ones sampled.
        [segment(prompt, call, other, answer)],
        [segment(prompt + call, result, answer, summary)],
        # A template drops the start of each earlier answer.
        [
            segment(prompt, call),
            segment(prompt + call[2:] + result, answer),
            segment(prompt + call[2:] + result + answer[2:] + summary, other[:1]),
        ],
        # An agent asks the same again, and then starts from a summary.
        [segment(prompt, call), segment(prompt, call), segment(summary[:1], other, answer, call)],
        # A limit ends the episode after an observation.
        [segment(prompt, call[:1], result)],
    ]
    return [Trajectory(segments, 0.0, StopReason.STOP, group=0, row=0) for segments in cases]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), "qwen3")


@pytest.fixture
def assert_like_transformers(base, checkpoint, tmp_path):
    def check(**changes):
        trajectories, oracle = episodes(), tiny.load_oracle(checkpoint)
        advantages = [torch.randn(trajectory.sampled_count) for trajectory in trajectories]
        expected = [tiny.oracle_scores(oracle, trajectory)[0] for trajectory in trajectories]
        # The mean is over a trajectory's sampled tokens, whichever segments they are in.
        torch.stack(
            [-(a * logprobs).mean() for a, logprobs in zip(advantages, expected, strict=True)]
        ).mean().backward()
        wanted = padded([logprobs.tolist() for logprobs in expected])
        targets = Targets(wanted != 0, wanted, padded([row.tolist() for row in advantages]))
        aggregation = Aggregation("sequence_mean", int(targets.mask.sum()), len(trajectories), 1)

        optim = {"betas": [0, 0.9], "max_grad_norm": None}  # AdamW's first moment is then the gradient.
        config = load_config({**base, "model.path": checkpoint, "optim": optim, **changes})
        with ExitStack() as stack:
            site = Cluster(config, stack)
            site.reserve(tmp_path)
            compute = Compute(torch.device("cpu"), torch.float32, micro_batch_tokens=70)
            policy = site.build_models(ModelSpecs.of(config, compute))["policy"]
            torch.testing.assert_close(policy.score(trajectories), wanted, atol=1e-5, rtol=0)
            config = AlgorithmConfig()
            tiny.step(policy, trajectories, PolicyLoss(config, targets.ragged(), aggregation, find_loss(config)), 0.0)
            policy.save(tmp_path / "saved")
        state = stored(tmp_path / "saved", "optimizer")
        gradients = {name.removesuffix("/exp_avg"): t for name, t in state.items() if name.endswith("/exp_avg")}
        tiny.assert_same_tensors(gradients, {name: parameter.grad for name, parameter in oracle.named_parameters()})

    return check


@pytest.mark.parametrize("forward", ["tuned", "plain"])
def test_log_probs_and_gradients_are_those_of_a_plain_loop(assert_like_transformers, forward):
    assert_like_transformers(**{"model.forward": forward})


@pytest.mark.ray
@pytest.mark.usefixtures("cluster")
class TestInWorkers:
    @pytest.mark.parametrize(
        ("backend", "parallel"),
        [
            ("fsdp", None),
            ("fsdp", "cp"),
            *(pytest.param("megatron", kind, marks=pytest.mark.megatron) for kind in ("tp", "pp", "cp")),
        ],
    )
    def test_log_probs_and_gradients_are_those_of_a_plain_loop(self, assert_like_transformers, backend, parallel):
        assert_like_transformers(trainer={"backend": backend, "workers": 2, "parallel": parallel and {parallel: 2}})


@pytest.mark.parametrize("middle", [(0.0, 0.0), (50.0, -70.0)])
def test_gae_at_sampled_tokens_ignores_the_values_between_turns(models, middle):
    """The mask is [1, 0, 0, 1]. A real critic's hidden states are replaced, so that each token has a chosen value."""
    critic = tiny.make_backend(models(), "critic")
    torch.nn.init.constant_(critic._value_head.weight, 1 / critic._value_head.in_features)
    values = torch.tensor([0.25, *middle, 0.5])  # Each comes from the token before its own.
    critic.network.model.model.norm.register_forward_hook(lambda _, __, out: values[:, None].expand_as(out))
    turns = Trajectory([segment([7], [8], [9, 10], [11])], 1.0, StopReason.STOP, group=0, row=0)
    config = AlgorithmConfig(advantage="gae", gamma=0.9, gae_lambda=0.8, normalize=False)
    targets = Estimator(config, tiny.make_backend(models()), critic, None).estimate([turns]).targets
    last = 1.0 - 0.5
    first = 0.9 * 0.5 - 0.25 + 0.9 * 0.8 * last
    assert targets.advantages.tolist() == [pytest.approx([first, last])]
    assert targets.returns.tolist() == [pytest.approx([first + 0.25, 1.0])]


@pytest.mark.megatron
@pytest.mark.parametrize(("kind", "role"), [("qwen3_vl", "policy"), ("idefics3", "policy"), ("qwen3_vl", "teacher")])
def test_megatron_refuses_a_vision_language_model_from_its_config_alone(base, tmp_path, kind, role):
    AutoConfig.for_model(kind).save_pretrained(tmp_path / "sees")
    key = "model.path" if role == "policy" else "distill.teacher"
    config = load_config({**base, "trainer.backend": "megatron", key: tmp_path / "sees"})
    with pytest.raises(InputError, match=rf"vision-language.*the {role}, .*sees, is one \({kind}\).*backend=fsdp"):
        Cluster(config, ExitStack())
