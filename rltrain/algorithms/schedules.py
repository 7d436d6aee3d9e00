"""Learning rate schedules."""

import math


def lr_factor(step: int, steps: int, schedule: str, warmup_steps: int, floor: float = 0.0) -> float:
    """The share of the peak rate at `step`, counted from 1.

    Warm-up rises linearly to 1 at `warmup_steps`. Decay starts from 1 on the next step and would reach `floor` on the
    step after the last, so no step has a rate of 0.
    """
    if step <= warmup_steps:
        return step / warmup_steps
    progress = (step - warmup_steps - 1) / (steps - warmup_steps)
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]
    return floor + (1 - floor) * left
