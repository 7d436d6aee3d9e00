"""Divides trajectories into micro-batches by a token budget."""

from collections.abc import Callable, Sequence
from itertools import groupby

from rltrain.trajectory import Segment, Trajectory


def micro_batches(
    trajectories: Sequence[Trajectory], budget: int, cost: Callable[[Sequence[Segment]], int]
) -> list[list[int]]:
    """Indices, by micro-batch. A group stays whole if it fits; a trajectory always does, even over the budget."""

    def fits(indices: list[int]) -> bool:
        return cost([segment for index in indices for segment in trajectories[index].segments]) <= budget

    # By prompt, so that groups with a common beginning meet.
    prompts = {t.group: t.segments[0].token_ids[: t.segments[0].sampled_positions[0]] for t in trajectories}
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
