"""Plans micro-batches: divides trajectories by a token budget, from their lengths and the prefixes that they share."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rltrain.backends.protocol import Compute
from rltrain.types import Segment, Trajectory

Packing = Literal["tree", "concatenated", "padded"]
"""How a model lays out a micro-batch: as a prefix tree, end to end, or as rows of equal length."""
Cost = Callable[[list[int]], int]
"""From the indices of trajectories, to how many tokens a model computes to score them together."""


def token_budget(compute: Compute) -> int:
    return compute.micro_batch_tokens or (512 if compute.device.type == "cpu" else 8192)


def pass_overhead(compute: Compute) -> int:
    """What a pass costs whatever its size, in tokens: it reads every weight, and adds to every gradient."""
    return 32 if compute.device.type == "cpu" else 1024


class Prefix(NamedTuple):
    """The first tokens of a trajectory's first segment, which other segments continue."""

    row: int
    length: int
    places: frozenset[int]
    """Where those segments are in `Lengths`' order."""


class Lengths:
    """The length of each segment's context, and of the prefixes that segments share. It reads the tokens only once.

    Segments are sorted by their tokens. Then any two share the least of what the neighbours between them share.
    """

    def __init__(self, trajectories: Sequence[Trajectory], packing: Packing, with_experts: bool = False) -> None:
        segments = [segment for trajectory in trajectories for segment in trajectory.segments]
        contexts, self._packing = [segment.context for segment in segments], packing
        order, shared = list(range(len(segments))), [0] * len(segments)
        if packing == "tree":
            order.sort(key=lambda index: (segments[index].images, _sortable(contexts[index])))
            for place, (a, b) in enumerate(pairwise(order)):
                common = _common_length(contexts[a], contexts[b])
                shared[place] = _same_input(segments[a], segments[b], common, with_experts)
        self._lengths = [len(contexts[index]) for index in order]
        self._shared_with_next = np.array(shared)
        places, starts = np.argsort(order).tolist(), [0, *accumulate(len(t.segments) for t in trajectories)]
        self._places: list[list[int]] = [places[start:stop] for start, stop in pairwise(starts)]
        """For each trajectory, where its segments are in the sorted order."""

    def cost(self, indices: Iterable[int], prefix: Prefix | None = None) -> int:
        """A `Cost`, less a `prefix` that is held. With images or experts, a model may find more to share."""
        places = sorted(self._places_of(indices))
        if prefix is None or prefix.places.isdisjoint(places):
            return self._cost(places)
        continuing = self._cost([place for place in places if place in prefix.places]) - prefix.length
        return continuing + self._cost([place for place in places if place not in prefix.places])

    def common_prefix(self, indices: Sequence[int]) -> Prefix | None:
        """What those trajectories begin with. Each keeps a token of its own, so that no micro-batch is empty."""
        anchor = self._places[indices[0]][0]

        def in_common(place: int) -> int:
            between = self._shared_with_next[min(place, anchor) : max(place, anchor)]
            return int(between.min(initial=self._lengths[place] - 1))

        common = {place: in_common(place) for place in self._places_of(indices)}
        opening = min(common[self._places[index][0]] for index in indices)
        # A later turn may write the end of the prompt anew. One that shares little of it starts from nothing.
        length = min(own for own in common.values() if 2 * own >= opening)
        places = frozenset(place for place, own in common.items() if own >= length)
        return Prefix(indices[0], length, places) if length > 0 else None

    def _cost(self, places: list[int]) -> int:
        lengths = [self._lengths[place] for place in places]
        if self._packing == "padded":
            return len(lengths) * max(lengths, default=0)
        return sum(lengths) - sum(self._shared(places))

    def prefixes(self, indices: Iterable[int]) -> list[tuple[int, int]]:
        """Those trajectories' segments in sorted order: each one's number, and what it shares with the one before."""
        places = self._places_of(indices)
        numbers = sorted(range(len(places)), key=places.__getitem__)
        return list(zip(numbers, [0, *self._shared(sorted(places))], strict=False))

    def _places_of(self, indices: Iterable[int]) -> list[int]:
        return [place for index in indices for place in self._places[index]]

    def _shared(self, places: list[int]) -> list[int]:
        """Between each of the ascending `places` and the next."""
        if len(places) < 2:
            return []
        shared: list[int] = np.minimum.reduceat(self._shared_with_next[: places[-1]], places[:-1]).tolist()
        return shared


def _sortable(token_ids: NDArray[np.int32]) -> bytes:
    """Big-endian bytes sort as their numbers do."""
    return token_ids.astype(">i4").tobytes()


def _common_length(a: NDArray[Any], b: NDArray[Any]) -> int:
    """How many leading rows are equal."""
    if not (length := min(len(a), len(b))):
        return 0
    differs = (a[:length] != b[:length]).ravel()
    first = int(differs.argmax())
    return first // (len(differs) // length) if differs[first] else length


def _same_input(a: Segment, b: Segment, common: int, with_experts: bool) -> int:
    """For how many of their `common` leading tokens the hidden states are sure to be equal too."""
    if a.images != b.images:
        return 0
    if not with_experts or (a.experts is None and b.experts is None):
        return common
    return 0 if a.experts is None or b.experts is None else _common_length(a.experts[:common], b.experts[:common])


def micro_batches(trajectories: Sequence[Trajectory], budget: int, cost: Cost) -> list[list[int]]:
    """Indices, by micro-batch. A group stays whole if it fits; a trajectory always does, even over the budget."""
    # By prompt, so that groups with a common beginning meet.
    openings = {trajectory.group: trajectory.segments[0] for trajectory in trajectories}
    prompts = {group: _sortable(first.token_ids[: first.loss_mask.argmax()]) for group, first in openings.items()}
    order = sorted(range(len(trajectories)), key=lambda i: (prompts[trajectories[i].group], trajectories[i].group))
    batches: list[list[int]] = []
    for _, members in groupby(order, lambda index: trajectories[index].group):
        group = list(members)
        for unit in [group] if cost(group) <= budget else [[index] for index in group]:
            if batches and cost(batches[-1] + unit) <= budget:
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

    def divide(members: list[int]) -> list[tuple[int, list[int]]]:
        if (size := cost(members)) <= limit or len(members) == 1:
            return [(size, members)]
        return divide(members[: len(members) // 2]) + divide(members[len(members) // 2 :])

    groups = by_group(trajectories)
    rounds = -(-cost(list(range(len(trajectories)))) // (budget * workers))
    # With units of up to half a micro-batch, the small ones can even out what the large ones leave.
    limit = min(budget, sum(map(cost, groups)) // (rounds * workers)) // 2
    units = sorted((unit for members in groups for unit in divide(members)), reverse=True)
    while True:
        rounds = min(rounds, -(-len(units) // workers))
        if batches := spread(units, rounds * workers, budget, cost):
            return [batches[start : start + workers] for start in range(0, len(batches), workers)]
        rounds += 1 + rounds // 8


def spread(units: list[tuple[int, list[int]]], count: int, budget: int, cost: Cost) -> list[list[int]]:
    """Even micro-batches, or none if so few do not fit. Both they and `units`, of a size and indices, descend."""
    bins: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
    for size, members in units:
        heapq.heapreplace(bins, (bins[0][0] + size, bins[0][1] + members))
    largest_first = sorted(((cost(batch), batch) for _, batch in bins), reverse=True)
    fits = all(len(batch) == 1 or size <= budget for size, batch in largest_first)
    return [batch for _, batch in largest_first] if fits else []


def by_group(trajectories: Sequence[Trajectory]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, trajectory in enumerate(trajectories):
        groups[trajectory.group].append(index)
    return list(groups.values())
