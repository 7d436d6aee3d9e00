"""For libraries that draw from Python's and NumPy's global generators, which all copies would otherwise share."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Inside, the global generators follow from `seed`. Afterwards they go on as if nothing had been drawn."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def drawing_from(rng: np.random.Generator) -> AbstractContextManager[None]:
    return seeded_globals(int(rng.integers(2**31)))
