"""Divides a step's batch into mini-batches, each of which is one optimizer step."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from rltrain.config.schema.algorithm import AlgorithmConfig
from rltrain.data.order import derive_seed, permutation
from rltrain.types import Metrics, Trajectory


def minibatches(config: AlgorithmConfig, trajectories: Sequence[Trajectory], seed: int, step: int) -> list[list[int]]:
    """The indices in each, for every epoch in order. A mini-batch holds whole groups."""
    members = defaultdict(list)
    for index, trajectory in enumerate(trajectories):
        members[trajectory.group].append(index)
    groups, result = list(members.values()), []
    size = config.minibatch_size or len(groups)
    for epoch in range(config.update_epochs):
        order = permutation(len(groups), derive_seed(seed, "minibatch", step, epoch))
        for start in range(0, len(groups), size):
            result.append(sorted(index for group in order[start : start + size] for index in groups[group]))
    return result


def count_minibatches(config: AlgorithmConfig, groups: int) -> int:
    return config.update_epochs * math.ceil(groups / (config.minibatch_size or groups or 1))


def mean_metrics(results: Sequence[Metrics]) -> Metrics:
    """Each metric's mean over the mini-batches that have it."""
    values = defaultdict(list)
    for result in results:
        for name, value in result.items():
            if value is not None:
                values[name].append(value)
    return {name: fmean(own) for name, own in values.items()}
