import random

import pytest
import tiny

from rltrain.backends.batching import micro_batches
from rltrain.models.network import Network
from rltrain.models.tree import build_tree, tree_size


@pytest.mark.parametrize("seed", range(30))
def test_a_tree_holds_each_prefix_once_and_a_token_sees_exactly_its_own_past(seed):
    draw = random.Random(seed)
    sequences = [draw.choices(range(3), k=draw.randint(1, 7)) for _ in range(draw.randint(1, 15))]
    tree = build_tree(sequences)
    prefixes = {tuple(sequence[:length]) for sequence in sequences for length in range(1, len(sequence) + 1)}
    assert len(tree.tokens) == tree_size(sequences) == len(prefixes)
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence
        assert tree.positions[path].tolist() == list(range(len(sequence)))
        for depth, node in enumerate(path):
            assert tree.ancestors(node).tolist() == path[:depth].tolist()


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("seed", range(15))
def test_micro_batches_hold_each_trajectory_once_within_the_budget_and_keep_a_group_that_fits(seed, tuned):
    trajectories = tiny.make_trajectories(seed, groups=6, agents=True)
    random.Random(seed).shuffle(trajectories)
    budget, network = random.Random(seed).randint(5, 120), Network(None, tuned)

    def cost(indices):
        return network.cost([segment for index in indices for segment in trajectories[index].segments])

    batches = micro_batches(trajectories, budget, network.cost)
    assert sorted(index for batch in batches for index in batch) == list(range(len(trajectories)))
    assert all(cost(batch) <= budget or len(batch) == 1 for batch in batches)
    for group in range(6):
        members = {index for index, trajectory in enumerate(trajectories) if trajectory.group == group}
        assert cost(members) > budget or any(members <= set(batch) for batch in batches)
