import random

import pytest

from rltrain.models.tree import build_tree


@pytest.mark.parametrize("seed", range(30))
def test_a_tree_holds_each_prefix_once_and_a_token_sees_exactly_its_own_past(seed):
    draw = random.Random(seed)
    sequences = [draw.choices(range(3), k=draw.randint(1, 7)) for _ in range(draw.randint(1, 15))]
    tree = build_tree(sequences)
    prefixes = {tuple(sequence[:length]) for sequence in sequences for length in range(1, len(sequence) + 1)}
    assert len(tree.tokens) == len(prefixes)
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence
        assert tree.positions[path].tolist() == list(range(len(sequence)))
        for depth, node in enumerate(path):
            assert tree.ancestors(node).tolist() == path[:depth].tolist()
