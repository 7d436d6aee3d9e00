"""Divides trajectories into micro-batches by a token budget."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby

from rltrain.backends.protocol import Compute
from rltrain.types import Segment, Trajectory

Cost = Callable[[Sequence[Segment]], int]


def token_budget(compute: Compute) -> int:
    return compute.micro_batch_tokens or (512 if compute.device.type == "cpu" else 8192)


def micro_batches(trajectories: Sequence[Trajectory], budget: int, cost: Cost) -> list[list[int]]:
    """Indices, by micro-batch. A group stays whole if it fits; a trajectory always does, even over the budget."""

    def fits(indices: list[int]) -> bool:
        return cost([segment for index in indices for segment in trajectories[index].segments]) <= budget

    # By prompt, so that groups with a common beginning meet.
    prompts = {t.group: t.segments[0].token_ids[: t.segments[0].sampled_positions[0]].tolist() for t in trajectories}
    order = sorted(range(len(trajectories)), key=lambda i: (prompts[trajectories[i].group], trajectories[i].group))
    batches: list[list[int]] = []
    for _, members in groupby(order, lambda index: trajectories[index].group):
        group = list(members)
        for unit in [group] if fits(group) else [[index] for index in group]:
            if batches and fits(batches[-1] + unit):
                batches[-1] += unit
            else:
                batches.append(unit)
    return batches


def balanced_rounds(trajectories: Sequence[Trajectory], budget: int, cost: Cost, workers: int) -> list[list[list[int]]]:
    """Indices, by round and then by worker. A worker's micro-batch may be empty.

    Sharded workers wait for each other at every layer, so it is each round that has to be even, not just the total.
    """
    if workers == 1 or not trajectories:
        return [[batch] for batch in micro_batches(trajectories, budget, cost)]

    def tokens(indices: list[int]) -> int:
        return cost([segment for index in indices for segment in trajectories[index].segments]) if indices else 0

    def divide(members: list[int]) -> list[tuple[int, list[int]]]:
        if (size := tokens(members)) <= limit or len(members) == 1:
            return [(size, members)]
        return divide(members[: len(members) // 2]) + divide(members[len(members) // 2 :])

    groups = defaultdict(list)
    for index, trajectory in enumerate(trajectories):
        groups[trajectory.group].append(index)
    total = tokens(list(range(len(trajectories))))
    rounds = -(-total // (budget * workers))
    # With units of up to half a micro-batch, the small ones can even out what the large ones leave.
    limit = min(budget, sum(map(tokens, groups.values())) // (rounds * workers)) // 2
    units = sorted((unit for members in groups.values() for unit in divide(members)), reverse=True)
    while True:
        rounds = min(rounds, -(-len(units) // workers))
        bins: list[tuple[int, list[int]]] = [(0, []) for _ in range(rounds * workers)]
        for size, members in units:
            heapq.heapreplace(bins, (bins[0][0] + size, bins[0][1] + members))
        sized = sorted(((tokens(batch), batch) for _, batch in bins), reverse=True)
        if all(size <= budget or len(batch) == 1 for size, batch in sized):
            return [[batch for _, batch in sized[start : start + workers]] for start in range(0, len(sized), workers)]
        rounds += 1 + rounds // 8
