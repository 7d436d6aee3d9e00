"""Makes what a user's function draws at random depend on the step alone, so that a resumed run draws the same."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rlgym.control.global_random import seeded_globals


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The global generators. Afterwards they go on where they were, as a program's search over settings needs."""
    with torch.random.fork_rng(devices=[]), seeded_globals(seed):
        torch.manual_seed(seed)
        yield
