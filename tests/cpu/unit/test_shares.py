"""The driver's plan of micro-batches, and what each worker is sent."""

import pickle
import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
import tiny
import torch

from rltrain.algorithms.batch import RaggedTargets, Targets, padded
from rltrain.backends.batching import Lengths, balanced_rounds, micro_batches
from rltrain.backends.model_part import ShareRecorder
from rltrain.backends.shares import InputSpec, run_pass
from rltrain.types import Segment, StopReason, Trajectory


def computed(trajectories, indices, packing="tree"):
    """How many tokens a model computes, counted the slow way."""
    contexts = [tuple(segment.context.tolist()) for index in indices for segment in trajectories[index].segments]
    if packing == "tree":
        return len({context[: end + 1] for context in contexts for end in range(len(context))})
    return sum(map(len, contexts)) if packing == "concatenated" else len(contexts) * max(map(len, contexts))


@pytest.mark.parametrize("packing", ["tree", "concatenated", "padded"])
def test_the_cost_of_any_trajectories_is_what_a_model_computes_for_them(packing):
    trajectories, draw = tiny.make_trajectories(0, groups=8, vocabulary=3, agents=True), random.Random(0)
    lengths = Lengths(trajectories, packing)
    for _ in range(200):
        indices = draw.sample(range(len(trajectories)), draw.randint(1, 12))
        assert lengths.cost(indices) == computed(trajectories, indices, packing)


def test_a_prefix_is_shared_only_as_far_as_its_experts_and_images_agree_too():
    plain = Segment.from_turn([5, 6, 7, 8], [9, 9], [0.0] * 2, [0] * 2)
    routed, rerouted = (replace(plain, experts=np.zeros((6, 3, 2), np.int16)) for _ in range(2))
    rerouted.experts[2, 1, 1] = 1
    one, another = (replace(plain, images=(image,)) for image in (b"one", b"another"))

    def cost(*segments, with_experts=True):
        trajectories = [Trajectory([segment], 0.0, StopReason.STOP, 0, 0) for segment in segments]
        return Lengths(trajectories, "tree", with_experts).cost(range(len(segments)))

    assert [cost(routed, routed), cost(routed, rerouted), cost(routed, plain)] == [5, 8, 10]
    assert cost(routed, rerouted, with_experts=False) == 5
    assert cost(one, another, one, another) == 10


@pytest.mark.parametrize("packing", ["tree", "padded"])
def test_micro_batches_hold_each_trajectory_once_within_the_budget_and_keep_a_group_that_fits(packing):
    for seed in range(15):
        trajectories, budget = tiny.make_trajectories(seed, groups=6, agents=True), random.Random(seed).randint(5, 120)
        random.Random(seed).shuffle(trajectories)
        batches = micro_batches(trajectories, budget, Lengths(trajectories, packing).cost)
        assert sorted(index for batch in batches for index in batch) == list(range(len(trajectories)))
        assert all(computed(trajectories, batch, packing) <= budget or len(batch) == 1 for batch in batches)
        for group in range(6):
            members = {index for index, trajectory in enumerate(trajectories) if trajectory.group == group}
            assert computed(trajectories, members, packing) > budget or any(members <= set(b) for b in batches)


@pytest.mark.parametrize("packing", ["tree", "padded"])
def test_rounds_hold_each_trajectory_once_within_the_budget(packing):
    for seed in range(20):
        draw = random.Random(seed)
        trajectories = tiny.make_trajectories(seed, draw.randint(1, 8), draw.randint(1, 5), agents=True)
        budget, workers = draw.randint(5, 200), draw.randint(2, 5)
        rounds = balanced_rounds(trajectories, budget, Lengths(trajectories, packing).cost, workers)
        assert all(len(shares) == workers and any(shares) for shares in rounds)
        batches = [batch for shares in rounds for batch in shares if batch]
        assert sorted(index for batch in batches for index in batch) == list(range(len(trajectories)))
        assert all(len(batch) == 1 or computed(trajectories, batch, packing) <= budget for batch in batches)


def test_workers_get_equal_tokens_even_where_lengths_differ_widely():
    trajectories = tiny.make_trajectories(0, groups=24, size=8, longest=300)
    cost = Lengths(trajectories, "tree").cost
    sizes = [list(map(cost, batches)) for batches in balanced_rounds(trajectories, 2048, cost, workers=4)]
    busy, waited_for = sum(map(sum, sizes)), 4 * sum(map(max, sizes))
    assert busy > 0.95 * waited_for and busy < 1.2 * cost(range(len(trajectories)))


@dataclass
class Echo:
    """Checks that its targets are about the tokens that it is called on, and reports "short" for short rows alone."""

    targets: RaggedTargets
    tokens: int
    needs_entropy = False

    def take(self, rows):
        return replace(self, targets=self.targets.take(rows))

    def __call__(self, outputs):
        assert self.targets.pad(outputs.mask).advantages.equal(outputs.token_ids.float())
        metrics = {"id": outputs.scores.sum() / self.tokens}
        if outputs.mask.shape[1] < 8:
            metrics["short"] = 3 * outputs.mask.sum() / self.tokens
        return metrics["id"], metrics


def echo_pass(specs, trajectories):
    """Workers score each token with its id. Returns the result, and the shares as they arrived."""
    ids, arrived = padded([trajectory.sampled_ids for trajectory in trajectories]), []
    mask = padded([[1] * trajectory.sampled_count for trajectory in trajectories]).bool()

    def work(spec, share):
        arrived.append(pickle.loads(pickle.dumps(share)))
        recorder = ShareRecorder(reports=spec.computes_loss)
        for batch in arrived[-1].micro_batches:
            scores = np.concatenate([segment.token_ids[segment.loss_mask] for segment in batch.segments()])
            recorder.record(batch, torch.from_numpy(scores).float(), None)
        return recorder.result

    loss = Echo(Targets(mask, ids, ids).ragged(), int(mask.sum()))
    return run_pass(specs, lambda shares: list(map(work, specs, shares)), trajectories, loss), arrived


@pytest.mark.parametrize("workers", [1, 3, 20])
def test_each_trajectory_reaches_one_worker_and_the_results_come_back_in_order(workers):
    trajectories = tiny.make_trajectories(0, agents=True)
    result, shares = echo_pass([InputSpec("tree", 25, rank, workers) for rank in range(workers)], trajectories)
    assert sorted(row for share in shares for batch in share.micro_batches for row in batch.rows) == list(range(12))
    assert len({len(share.micro_batches) for share in shares}) == 1
    ids = [torch.tensor(trajectory.sampled_ids.tolist(), dtype=torch.float32) for trajectory in trajectories]
    assert result.scores.equal(torch.nn.utils.rnn.pad_sequence(ids, batch_first=True))
    widths = [max(batch.sampled_counts) for share in shares for batch in share.micro_batches if batch.rows]
    assert min(widths) < 8 <= max(widths)
    assert result.metrics == pytest.approx({"id": float(torch.cat(ids).mean()), "short": 3})


def test_a_pipeline_stage_gets_the_experts_of_its_own_layers_and_only_the_last_gets_the_targets():
    trajectories = tiny.make_trajectories(0)
    for [segment] in (trajectory.segments for trajectory in trajectories):
        segment.experts = np.broadcast_to(np.arange(3, dtype=np.int16)[:, None], (len(segment.token_ids), 3, 2))
    stage = InputSpec("tree", 40, pipeline_size=3, computes_loss=False, replays_experts=True)
    stages = [replace(stage, expert_layers=()), replace(stage, expert_layers=(0, 2))]
    stages.append(replace(stage, expert_layers=(1,), computes_loss=True))

    def sent(share):
        batches = [batch for batch in share.micro_batches if batch.rows]
        records = [given.experts for batch in batches for given in batch.inputs if given.experts is not None]
        return {layer for record in records for layer in record.flat}, any(batch.loss for batch in batches)

    assert list(map(sent, echo_pass(stages, trajectories)[1])) == [(set(), False), ({0, 2}, False), ({1}, True)]
    assert list(map(sent, echo_pass([InputSpec("tree", 40)], trajectories)[1])) == [(set(), True)]
