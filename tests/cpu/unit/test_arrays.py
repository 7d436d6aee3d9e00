"""Trajectories hold arrays. What is computed from them is compared with loops over plain lists."""

import json
import pickle
import random
from itertools import groupby
from statistics import fmean

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlgym
from rltrain import InputError
from rltrain.models.tree import build_tree, routed_keys
from rltrain.rollout.filters import ScoredGroup, load_filter
from rltrain.rollout.summary import staleness, summarize
from rltrain.runs import rollout_files
from rltrain.types import Segment, StopReason, Trajectory


def make_lists(draw):
    """One segment's columns. Log-probs are exact in float32, as an engine's are, and rewards are not."""
    mask = [False, *(draw.random() < 0.6 for _ in range(draw.randint(0, 9))), True, *[False] * draw.randint(0, 2)]
    return {
        "token_ids": [draw.choice([0, 255, 256, 150_000]) for _ in mask],
        "loss_mask": mask,
        "logprobs": [-draw.randint(1, 99) / 32 if sampled else 0.0 for sampled in mask],
        "versions": [draw.randint(3, 5) if sampled else -1 for sampled in mask],
        "rewards": [draw.random() for _ in mask] if draw.random() < 0.5 else None,
    }


def make(seed):
    draw = random.Random(seed)
    lists = [make_lists(draw) for _ in range(draw.randint(1, 3))]
    return Trajectory([Segment(**own) for own in lists], 1e8 + 1, StopReason.STOP, 0, 0, response="said"), lists


def sampled(lists, name):
    columns = [(own[name] or [0.0] * len(own["loss_mask"]), own["loss_mask"]) for own in lists]
    return [value for values, mask in columns for value, is_sampled in zip(values, mask, strict=True) if is_sampled]


def count_turns(lists):
    return sum(is_sampled for own in lists for is_sampled, _ in groupby(own["loss_mask"]))


@pytest.mark.parametrize("seed", range(10))
def test_a_trajectory_gives_the_values_at_its_sampled_tokens(seed):
    trajectory, lists = make(seed)
    *rewards, last = sampled(lists, "rewards")
    for _ in range(2):  # Adding the trajectory's reward must not change the segment's.
        assert trajectory.sampled_rewards.tolist() == [*rewards, last + (1e8 + 1)]
    assert trajectory.sampled_ids.tolist() == sampled(lists, "token_ids")
    assert trajectory.sampled_logprobs.tolist() == sampled(lists, "logprobs")
    assert trajectory.sampled_versions.tolist() == sampled(lists, "versions")
    assert json.dumps([trajectory.turns, trajectory.sampled_count]) == f"[{count_turns(lists)}, {len(rewards) + 1}]"
    for segment, own in zip(trajectory.segments, lists, strict=True):
        last_sampled = max(i for i, is_sampled in enumerate(own["loss_mask"]) if is_sampled)
        assert segment.context.tolist() == own["token_ids"][:last_sampled]


def test_metrics_are_plain_numbers():
    trajectories, lists = zip(*map(make, range(10)), strict=True)
    everything = [own for segments in lists for own in segments]
    metrics = json.loads(json.dumps(summarize(trajectories) | staleness(trajectories, step=7)))
    assert metrics["entropy"] == -fmean(sampled(everything, "logprobs"))
    assert metrics["staleness/mean"] == fmean(6 - version for version in sampled(everything, "versions"))
    assert (metrics["staleness/max"], metrics["episode/turns"]) == (3, count_turns(everything) / 10)


def test_a_segment_pickles_in_thirteen_bytes_a_token_and_compares_by_value():
    segment = Segment.from_turn([5] * 1000, [6] * 9000, [-0.5] * 9000, [0] * 9000)
    data = pickle.dumps(segment)
    copy = pickle.loads(data)
    assert len(data) < 13 * 10_000 + 1000 and copy == segment
    copy.logprobs[-1] = 0
    assert copy != segment


def test_a_segment_whose_lists_differ_in_length_is_refused():
    with pytest.raises(ValueError, match="logprobs should have one entry for each of its 3 tokens"):
        Segment([1, 2, 3], [False, True, True], [-1.0, -1.0], [-1, 0, 0])


FILTER = """
import copy, dataclasses, json, pathlib
from rltrain.types import Trajectory

def keep(trajectories, responses):
    [t] = trajectories
    first = t.segments[0]
    assert isinstance(t, Trajectory) and copy.deepcopy(t) == t == dataclasses.replace(t)
    start = first.loss_mask.index(True)
    seen = {
        "segments": [dataclasses.asdict(segment) for segment in t.segments],
        "sampled": [t.sampled_ids, t.sampled_logprobs, t.sampled_versions, t.sampled_rewards[:-1]],
        "joined": first.token_ids[:start] + first.context[start:] + t.sampled_ids[:1] * 2,
        "counts": [t.turns, t.sampled_count, sum(first.loss_mask), len(first.sampled_positions + [0])],
        "responses": responses,
    }
    pathlib.Path(__file__).with_suffix(".json").write_text(json.dumps(seen))
    return t.sampled_ids != [] and bool(first.token_ids)
"""


@pytest.mark.parametrize("seed", range(3))
def test_a_users_filter_gets_lists(tmp_path, seed):
    (tmp_path / "lists.py").write_text(FILTER)
    trajectory, lists = make(seed)
    assert load_filter(f"{tmp_path / 'lists.py'}:keep", 60)(ScoredGroup(rlgym.Task([]), [trajectory]))
    ids, mask = lists[0]["token_ids"], lists[0]["loss_mask"]
    expected = [sampled(lists, name) for name in ("token_ids", "logprobs", "versions", "rewards")]
    assert json.loads((tmp_path / "lists.json").read_text()) == {
        "segments": [own | {"experts": None, "images": [], "sampling_masks": None} for own in lists],
        "sampled": [*expected[:3], expected[3][:-1]],
        "joined": ids[: len(mask) - 1 - mask[::-1].index(True)] + expected[0][:1] * 2,
        "counts": [count_turns(lists), len(expected[0]), sum(mask), sum(mask) + 1],
        "responses": ["said"],
    }


def test_a_rollout_file_holds_exactly_what_the_arrays_did(tmp_path):
    trajectories, lists = zip(*map(make, range(10)), strict=True)
    rollout_files.write(path := tmp_path / "step_1.parquet", trajectories, None, 1.0)
    stored = pq.read_table(path, columns=["token_ids", "loss_mask", "logprobs", "versions", "token_rewards"])
    assert [[*row.values()] for row in stored.to_pylist()] == [[*own.values()] for each in lists for own in each]
    read = rollout_files.read(path)
    assert read == list(trajectories) and read[0].segments[0].token_ids.flags.writeable


def write_foreign(path, **changes):
    """In the types that Arrow infers from Python's values."""
    row = {"token_ids": [4, 5], "loss_mask": [0, 1], "logprobs": [0, -0.5], "versions": [-1, 0], "token_rewards": None}
    row |= {"trajectory": 0, "reward": 1, "group": 0, "row": 0, "stop_reason": "stop"}
    pq.write_table(pa.Table.from_pylist([row | changes]), path)
    return path


def test_another_programs_file_may_have_wider_types(tmp_path):
    [trajectory] = rollout_files.read(write_foreign(tmp_path / "step_1.parquet", logprobs=[0, -0.1]))
    assert trajectory.segments == [Segment([4, 5], [False, True], [0, -0.1], [-1, 0])]


@pytest.mark.parametrize(
    "changes", [{"token_ids": [4, 2**32 + 5]}, {"token_ids": [4, 5.5]}, {"token_ids": None}, {"versions": [None, 0]}]
)
def test_a_value_that_an_array_cannot_hold_is_refused(tmp_path, changes):
    with pytest.raises(InputError, match="cannot read"):
        rollout_files.read(write_foreign(tmp_path / "step_1.parquet", **changes))


@pytest.mark.parametrize("seed", range(10))
def test_tokens_share_a_node_only_where_their_experts_are_the_same_too(seed):
    draw = np.random.default_rng(seed)
    sequences = [draw.choice([1, 256, 65_537], draw.integers(1, 5)).astype(np.int32) for _ in range(40)]
    experts = [draw.choice([-1, 0], (len(own), 2, 1), p=[0.1, 0.9]).astype(np.int16) for own in sequences]
    keys = list(map(routed_keys, sequences, experts))
    tree, nodes = build_tree(sequences, keys), {}
    for tokens, chosen, path in zip(sequences, experts, tree.paths, strict=True):
        for end, node in enumerate(path, 1):
            assert nodes.setdefault(str([tokens[:end].tolist(), chosen[:end].tolist()]), node) == node
    assert len(set(nodes.values())) == len(nodes) == len(tree.tokens)
