"""Draws slots in proportion to their masses, where a mass is priority ** alpha.

The tree is wide and shallow, since each level costs a few tensor operations whatever its width. A node is always summed
afresh from its children, never adjusted, so no rounding error builds up and an empty branch is exactly 0.
"""

import math
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rltrain.control.replay.arrays import Viewing, zeros
from rltrain.control.replay.sum_constants import FAN, LARGEST, SMALLEST

_TOP = 4096


class SumTree(Viewing):
    """The sums and the minima of the slots' masses, in a tree."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        sizes = [capacity + 1]  # With the ring's spare slot, whose mass stays 0.
        while len(sizes) < 2 or sizes[-1] > _TOP:
            sizes.append(math.ceil(sizes[-1] / FAN))
        *starts, end = accumulate([FAN * math.ceil(size / FAN) for size in sizes], initial=0)
        self._capacity, self._starts = capacity, tuple(starts)
        self.sums = zeros((end,), torch.float64, device)
        """The levels end to end, from the slots up."""
        self._least = zeros((end - starts[1],), torch.float64, device).fill_(math.inf)
        """The least mass above 0 under each node. The slots' own level is left out."""
        self.largest = torch.ones(1, dtype=torch.float64, device=device)
        """So far."""
        self._views = self._view()

    def _view(self) -> tuple[Any, tuple[Any, ...]] | None:
        if not self.sums.is_cpu:
            return None
        try:
            import rltrain.control.replay.sum_loops as loops
        except ImportError:  # Without Numba, the tensor operations serve on the CPU too.
            return None
        return loops, (self.sums.numpy(), self._least.numpy(), self.largest.numpy(), np.array(self._starts))

    def add(self, slots: Any) -> None:
        """Gives them the largest mass. They are a slice, an array or a tensor."""
        if not is_dynamo_compiling() and self._views:
            loops, tree = self._views
            loops.add(*tree, np.arange(slots.start, slots.stop) if isinstance(slots, slice) else slots, self._capacity)
            return
        if isinstance(slots, slice):
            slots = torch.arange(slots.start, slots.stop, device=self.sums.device)
        slots = torch.as_tensor(slots)
        self.sums[slots] = self.largest * (slots < self._capacity)
        self._refresh(slots // FAN)

    def update(self, slots: Tensor, priorities: Tensor, alpha: float, filled: Tensor | int) -> Any:
        """Whether each priority is finite and not negative, and each slot below `filled`. If not, nothing changes."""
        if not is_dynamo_compiling() and self._views:
            loops, tree = self._views
            values = priorities if priorities.dtype == torch.float32 else priorities.double()
            return loops.update(*tree, slots.numpy(), values.numpy(), alpha, filled)
        fine = ((priorities >= 0) & (priorities < math.inf) & (slots >= 0) & (slots < filled)).all()
        slots = slots.where(fine, self._capacity)
        masses = (priorities.double() ** alpha).clamp(SMALLEST, LARGEST).where(fine & (priorities > 0), 0)
        self.sums[slots] = masses
        self.largest.copy_(self.largest.maximum(masses.max()))
        self._refresh(slots // FAN)
        return fine

    def rebuild(self) -> None:
        """After the slots' masses were written directly."""
        for nodes in torch.arange(self._starts[1] // FAN, device=self.sums.device).split(2**14):
            self._refresh(nodes)

    def _refresh(self, nodes: Tensor) -> None:
        """These parents of slots, and all above them."""
        skipped = self._starts[1]
        for children, parents in pairwise(self._starts):
            below = self.sums.view(-1, FAN)[nodes + children // FAN]
            self.sums[nodes + parents] = below.sum(1)
            if children:
                below = self._least.view(-1, FAN)[nodes + (children - skipped) // FAN]
            self._least[nodes + (parents - skipped)] = below.where(below > 0, math.inf).amin(1)
            nodes = nodes // FAN

    def draw(self, n: int, beta: float) -> tuple[Any, Any, Any]:
        """Slots and their importance weights, as arrays or tensors, and whether any mass is above 0, as they assume.

        Each level has a random number of its own: a remainder carried down could round past the last child.
        """
        *lower, top = self._starts
        chances = torch.rand(len(self._starts), n, dtype=torch.float64, device=self.sums.device)
        if not is_dynamo_compiling() and self._views:
            loops, tree = self._views
            return loops.draw(*tree, chances.numpy(), beta)  # type: ignore[no-any-return]
        running, least = self.sums[top:].cumsum(0), self._least[top - self._starts[1] :].min()
        has_mass = running[-1] > 0
        nodes = torch.searchsorted(running, chances[-1] * running[-1], right=True) * has_mass
        for level in reversed(range(len(lower))):
            running = self.sums.view(-1, FAN)[nodes + lower[level] // FAN].cumsum(1)
            nodes = nodes * FAN + (running <= chances[level, :, None] * running[:, -1:]).sum(1) * has_mass
        return nodes, ((least / self.sums[nodes]) ** beta).float(), has_mass
