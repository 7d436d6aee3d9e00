"""A prompt that is computed once for the micro-batches of its group, against transformers on whole sequences."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import peft
import pytest
import routing_oracle
import tiny
import tiny_vision
import torch
from long_prompts import BUDGET, count_tokens, distinct_prefixes, make_groups
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM
from weighted_loss import Weighted

from rltrain.backends.batching import Lengths
from rltrain.backends.fsdp import Compute, FsdpBackend
from rltrain.backends.prefix_plan import Planner
from rltrain.config.schema.algorithm import OptimConfig
from rltrain.config.schema.model import ModelConfig
from rltrain.models.attention import TreeLayout
from rltrain.models.shared_prefix import SharedPrefix
from rltrain.types import Segment, StopReason, Trajectory

make_backend = partial(tiny.make_backend, tokens=BUDGET)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def assert_as_oracle(backend, trajectories, scores, oracle, with_entropy=False):
    """`scores` are the oracle's, with their graph: log-probs, or values, and then entropies."""
    terms = [first + (entropy if with_entropy else 0) for first, entropy in scores]
    sum(0.01 * (row - 4.5) * own.sum() for row, own in enumerate(terms)).backward()
    expected = torch.nn.utils.rnn.pad_sequence([first.detach() for first, _ in scores], batch_first=True)
    counts = count_tokens(backend.network.model)
    torch.testing.assert_close(backend.score(trajectories), expected, atol=5e-5, rtol=1e-5)
    trained = backend.forward_backward(trajectories, Weighted(with_entropy))
    torch.testing.assert_close(trained.scores, expected, atol=5e-5, rtol=1e-5)
    tiny.assert_same_tensors(gradients(backend.network.model), gradients(oracle))
    whole = sum(trajectory.segments[0].context_length for trajectory in trajectories)
    assert sum(counts) / 2 < 0.6 * whole


@pytest.mark.parametrize(
    ("family", "recomputed"),
    [
        ("llama", False),
        ("llama", True),
        ("gpt2", False),
        ("mistral", False),
        ("deepseek_v3", True),
        ("gemma4_text", False),
        ("gemma4_text", True),
    ],
)
def test_scores_and_gradients_equal_those_of_whole_sequences(models, family, recomputed):
    trajectories, oracle = make_groups(), tiny.load_oracle(models(family))
    backend = make_backend(models(family), temperature=0.7, gradient_checkpointing=recomputed)
    scores = [tiny.oracle_scores(oracle, trajectory, 0.7) for trajectory in trajectories]
    assert_as_oracle(backend, trajectories, scores, oracle, with_entropy=True)


@pytest.mark.parametrize("targets", [["k_proj", "o_proj"], ["down_proj"]], ids=["keys", "frozen first keys"])
def test_an_adapter_gets_the_same_gradient(models, targets):
    backend = make_backend(models(), lora={"rank": 4, "target_modules": targets}, gradient_checkpointing=True)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, init_lora_weights=False)
    oracle, trajectories = peft.get_peft_model(tiny.load_oracle(models()), config).get_base_model(), make_groups()
    backend.network.model.load_state_dict(oracle.state_dict())
    assert_as_oracle(backend, trajectories, [tiny.oracle_scores(oracle, t) for t in trajectories], oracle)


def test_a_critic_gets_the_same_gradient(models):
    backend, oracle, trajectories = make_backend(models(), "critic"), tiny.load_oracle(models()), make_groups()
    head = torch.nn.Linear(32, 1)
    backend._value_head.load_state_dict(head.state_dict())

    def values(segment):
        hidden = oracle.model(torch.tensor(segment.token_ids)[None]).last_hidden_state[0, :-1]
        return head(hidden)[torch.tensor(segment.loss_mask[1:]), 0]

    scores = [(torch.cat([values(segment) for segment in t.segments]), None) for t in trajectories]
    assert_as_oracle(backend, trajectories, scores, oracle)
    tiny.assert_same_tensors(gradients(backend._value_head), gradients(head))


def test_a_recomputed_prefix_replays_its_own_experts(models):
    path, trajectories = models("qwen3_moe"), make_groups()
    table = np.random.default_rng(0).random((100, len(tiny.TOKENS), 2, 4)).argsort()[..., :2].astype(np.int16)
    for segment in (segment for trajectory in trajectories for segment in trajectory.segments):
        segment.experts = table[range(len(segment.token_ids)), segment.token_ids]
    rerouted = trajectories[3].segments[0].experts
    rerouted[60] = (rerouted[60] + 1) % 4  # The group's prefix has to end here.
    compute = Compute(torch.device("cpu"), torch.float32, micro_batch_tokens=BUDGET, routing_replay=True)
    backend = FsdpBackend("policy", path, ModelConfig(gradient_checkpointing=True), OptimConfig(), compute, seed=0)
    oracle = tiny.load_oracle(path)
    scores = [(routing_oracle.replayed_scores(oracle, trajectory), None) for trajectory in trajectories]
    assert_as_oracle(backend, trajectories, scores, oracle)


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_a_prompt_s_pictures_are_encoded_once(tmp_path, monkeypatch, family):
    path, pictures = tiny_vision.make_model(tmp_path, family), tuple(tiny_vision.picture(i, 32) for i in range(2))
    oracle, backend, encoded = tiny_vision.Oracle(path), make_backend(path), []
    trajectories = make_groups(prompts=[oracle.prompt("ab" * 15 + "@c@d", pictures)], agents=False)
    for trajectory in trajectories:
        trajectory.segments[0].images = pictures
    encoder = backend.network.vision_encoder
    features = encoder._features
    monkeypatch.setattr(encoder, "_features", lambda images, like: encoded.extend(images) or features(images, like))
    assert_as_oracle(backend, trajectories, [(oracle.scores(t), None) for t in trajectories], oracle.model)
    assert encoded == 2 * list(pictures)  # Once to score, and once to train.


def test_bf16_gives_fp32_s_gradient_to_its_rounding(models, tmp_path):
    trajectories, oracle = make_groups(), tiny.load_oracle(models())
    sum(0.01 * (i - 4.5) * tiny.oracle_scores(oracle, t)[0].sum() for i, t in enumerate(trajectories)).backward()
    backend = make_backend(models(), dtype=torch.bfloat16, optim={"max_grad_norm": None})
    actual = tiny.take_gradients(backend, lambda: tiny.step(backend, trajectories, Weighted(), 0.0), tmp_path)
    tiny.assert_same_tensors(actual, gradients(oracle), 0.05)


def test_gradients_are_summed_in_fp32():
    """In bf16, 256 + 1 is 256."""
    prefix = SharedPrefix(Segment.from_turn([3], [4], [0.0], [0]))
    hidden = torch.ones(1, 1, dtype=torch.bfloat16, requires_grad=True)
    prefix.hold(hidden, np.arange(1), None)
    for _ in range(512):
        prefix.before(hidden.detach(), np.arange(1, 2))[0].sum().backward()
    prefix.backward(hidden.sum())
    assert hidden.grad == 512


@pytest.mark.parametrize("budget", [1, 16, 30, 80, 1000])
def test_each_token_reaches_the_model_once_whatever_the_budget(models, budget):
    backend, trajectories = make_backend(models(), tokens=budget), make_groups(prompts=[70], size=8, agents=False)
    counts = count_tokens(backend.network.model)
    for run in (backend.score, partial(backend.forward_backward, loss=Weighted())):
        counts.clear()
        run(trajectories)
        assert sum(counts) == distinct_prefixes(trajectories)
        assert len(counts) == 1 if budget == 1000 else counts[0] == 72 and max(counts[1:]) <= max(budget, 11)


def test_no_more_is_saved_at_once_than_for_a_prefix_and_the_budget(models):
    backend = make_backend(models())
    weights = {StorageWeakRef(parameter.untyped_storage()) for parameter in backend.network.model.parameters()}

    def peak(trajectories):
        saved, totals = {}, []

        def note(tensor):
            saved[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
            totals.append(sum(size for own, size in saved.items() if own not in weights and not own.expired()))
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            backend.forward_backward(trajectories, Weighted())
        return max(totals)

    one_sequence = make_groups(prompts=[70 + BUDGET], size=1, agents=False)
    assert peak(make_groups(prompts=[70, 70], size=8, agents=False)) < 1.1 * peak(one_sequence)


def test_a_prompt_of_a_few_tokens_gets_no_pass_of_its_own(models):
    backend, trajectories = make_backend(models(), tokens=1), make_groups(prompts=[3], agents=False)
    counts = count_tokens(backend.network.model)
    backend.score(trajectories)
    assert counts == [trajectory.segments[0].context_length for trajectory in trajectories]


def test_responses_of_one_token_share_their_prompt(models):
    prompt, oracle = list(range(2, 20)) * 3, tiny.load_oracle(models())
    segments = [Segment.from_turn(prompt, [token], [0.0], [0]) for token in (3, 4, 4, 5)]
    trajectories = [Trajectory([segment], 0.0, StopReason.STOP, 0, 0) for segment in segments]
    scores = [tiny.oracle_scores(oracle, trajectory) for trajectory in trajectories]
    assert_as_oracle(make_backend(models()), trajectories, scores, oracle)


def test_a_model_whose_positions_depend_on_the_length_holds_no_prefix(tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 75}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 2.0, **factors}
    path = tiny.make_model(tmp_path, rope_parameters=rope)
    trajectories, oracle = make_groups(prompts=[70], agents=False), AutoModelForCausalLM.from_pretrained(path)
    for scores, trajectory in zip(make_backend(path).score(trajectories), trajectories, strict=True):
        torch.testing.assert_close(scores[: trajectory.sampled_count], tiny.oracle_scores(oracle, trajectory)[0])


class FailsLater(Weighted):
    def __call__(self, outputs):
        if 0 not in self.rows and 1 not in self.rows:
            raise torch.OutOfMemoryError
        return super().__call__(outputs)


@pytest.mark.parametrize("recomputed", [False, True])
def test_a_pass_that_fails_leaves_nothing_held(models, monkeypatch, recomputed):
    backend, trajectories = make_backend(models(), gradient_checkpointing=recomputed), make_groups(prompts=[70])
    attend, seen = TreeLayout.attend, []

    def watched(self, layer, q, k, v, options):
        seen.extend(StorageWeakRef(x.untyped_storage()) for x in (k, v))
        return attend(self, layer, q, k, v, options)

    monkeypatch.setattr(TreeLayout, "attend", watched)
    with pytest.raises(torch.OutOfMemoryError):
        backend.forward_backward(trajectories, FailsLater())
    assert seen and all(storage.expired() for storage in seen)
    oracle = tiny.load_oracle(models())
    assert_as_oracle(backend, trajectories, [tiny.oracle_scores(oracle, t) for t in trajectories], oracle)


def computed(trajectories, prefix):
    """How many tokens a model computes beside that held prefix, counted the slow way."""
    continuing, others = [], []
    for trajectory in trajectories:
        for segment in trajectory.segments:
            context = segment.context.tolist()
            continues = len(context) > len(prefix) > 0 and context[: len(prefix)] == prefix
            (continuing if continues else others).append(replace(trajectory, segments=[segment]))
    return max(0, distinct_prefixes(continuing) - len(prefix)) + distinct_prefixes(others)


def test_a_plan_has_each_trajectory_once_within_the_budget_and_the_workers_in_step():
    held = set()
    for seed in range(60):
        draw = random.Random(seed)
        trajectories = make_groups(seed, [draw.randint(3, 90) for _ in range(draw.randint(1, 6))], draw.randint(1, 7))
        draw.shuffle(trajectories)
        budget, workers, found = draw.randint(5, 80), draw.randint(1, 4), []
        for stretch in Planner(trajectories, Lengths(trajectories, "tree"), budget, workers, overhead=8).plan():
            held |= {workers} if stretch.prefixes else set()
            prefixes = stretch.prefixes or [None] * workers
            tokens = [trajectories[p.row].segments[0].token_ids[: p.length].tolist() if p else [] for p in prefixes]
            for batches in stretch.rounds:
                assert any(batches)
                for batch, prefix in zip(batches, tokens, strict=True):
                    assert len(batch) == 1 or computed([trajectories[index] for index in batch], prefix) <= budget
                    found += batch
        assert sorted(found) == list(range(len(trajectories)))
    assert held == {1, 2, 3, 4}


def test_workers_hold_no_prefix_that_would_make_them_wait_longer_than_it_saves():
    def holds(prompt):
        turns = [([group] * prompt, [9 + i] * n) for group in (2, 3) for i, n in enumerate([200 * group**2] * 4)]
        segments = [Segment.from_turn(prompt, ids, [0.0] * len(ids), [0] * len(ids)) for prompt, ids in turns]
        trajectories = [Trajectory([s], 0.0, StopReason.STOP, int(s.token_ids[0]), 0) for s in segments]
        return any(s.prefixes for s in Planner(trajectories, Lengths(trajectories, "tree"), 100, 2, 8).plan())

    assert not holds(50) and holds(5000)
