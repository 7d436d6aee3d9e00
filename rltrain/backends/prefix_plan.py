"""Plans a pass so that a group which needs several micro-batches computes its prompt once, where that saves time."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from rltrain.backends.batching import Lengths, Prefix, balanced_rounds, by_group, spread
from rltrain.types import Trajectory

Rounds = list[list[list[int]]]
"""Indices of trajectories, by round and then by worker."""


@dataclass(frozen=True)
class Stretch:
    """Rounds through which each worker holds one prefix, or none holds any.

    Sharded workers gather each layer together, so all compute their prefixes at once, and send gradients back at once.
    """

    rounds: Rounds
    prefixes: list[Prefix | None] = field(default_factory=list)
    """By worker. None for a worker with nothing to do."""


@dataclass(frozen=True)
class _Group:
    """Trajectories that continue one prefix on one worker."""

    prefix: Prefix
    members: list[tuple[int, int]]
    """Each one's tokens beyond the prefix, and its index. The largest is first."""

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.members)


@dataclass(frozen=True)
class Planner:
    """Divides trajectories into micro-batches of up to `budget` tokens, besides a prefix that is held."""

    trajectories: Sequence[Trajectory]
    lengths: Lengths
    budget: int
    workers: int
    overhead: int | None
    """What a forward pass costs whatever its size, in tokens. None: the model cannot hold a prefix."""

    def plan(self) -> list[Stretch]:
        everything = range(len(self.trajectories))
        groups = [] if self.overhead is None else self._groups_that_gain()
        if not groups:
            return [self._without_prefixes(everything)]
        held = {index for group in groups for _, index in group.members}
        parts = sorted(self._for_all_workers(groups), key=lambda part: part.size, reverse=True)
        plan = [self._holding(parts[start : start + self.workers]) for start in range(0, len(parts), self.workers)]
        plan.append(self._without_prefixes([index for index in everything if index not in held]))
        if self.workers == 1:
            return plan
        # A worker that stays with one group makes the rounds less even, which can cost more than the prefix does.
        return min([self._without_prefixes(everything)], plan, key=self._duration)

    def _groups_that_gain(self) -> list[_Group]:
        groups, alone = [], replace(self, workers=1)
        for members in by_group(self.trajectories):
            if len(members) == 1 or self.lengths.cost(members) <= self.budget:
                continue
            if (prefix := self.lengths.common_prefix(members)) is None:
                continue
            repeats = len(alone._without_prefixes(members).rounds) - 1
            if prefix.length * repeats > (self.overhead or 0):
                sizes = [(self.lengths.cost([index], prefix), index) for index in members]
                groups.append(_Group(prefix, sorted(sizes, reverse=True)))
        return groups

    def _for_all_workers(self, groups: list[_Group]) -> list[_Group]:
        """The largest are divided, until the workers have equally many."""
        parts = [(-float(group.size), 1, number) for number, group in enumerate(groups)]
        heapq.heapify(parts)
        for _ in range(-len(groups) % self.workers):
            _, count, number = parts[0]
            heapq.heapreplace(parts, (-groups[number].size / (count + 1), count + 1, number))
        return [
            _Group(groups[number].prefix, members)
            for _, count, number in parts
            for start in range(count)
            if (members := groups[number].members[start::count])
        ]

    def _holding(self, groups: list[_Group]) -> Stretch:
        """One group for each worker, or fewer."""
        costs = [partial(self.lengths.cost, prefix=group.prefix) for group in groups]
        totals = [cost([index for _, index in group.members]) for group, cost in zip(groups, costs, strict=True)]
        count = max(min(len(g.members), -(-total // self.budget)) for g, total in zip(groups, totals, strict=True))
        while True:
            by_worker = [
                spread([(size, [index]) for size, index in group.members], count, self.budget, cost)
                for group, cost in zip(groups, costs, strict=True)
            ]
            if all(by_worker):
                break
            count += 1 + count // 8
        idle = self.workers - len(groups)
        rounds: Rounds = [[*batches, *[[]] * idle] for batches in zip(*by_worker, strict=True) if any(batches)]
        return Stretch(rounds, [*(group.prefix for group in groups), *[None] * idle])

    def _without_prefixes(self, indices: Sequence[int]) -> Stretch:
        def cost(numbers: list[int]) -> int:
            return self.lengths.cost(indices[number] for number in numbers)

        rounds = balanced_rounds([self.trajectories[index] for index in indices], self.budget, cost, self.workers)
        return Stretch([[[indices[number] for number in batch] for batch in batches] for batches in rounds])

    def _duration(self, plan: list[Stretch]) -> int:
        """In tokens. Each pass lasts as long as its largest micro-batch."""
        passes = []
        for stretch in plan:
            if stretch.prefixes:
                passes.append(max(prefix.length for prefix in stretch.prefixes if prefix))
            prefixes = stretch.prefixes or [None] * self.workers
            passes += [max(map(self.lengths.cost, batches, prefixes)) for batches in stretch.rounds]
        return sum(passes) + len(passes) * (self.overhead or 0)
