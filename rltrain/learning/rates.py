"""A step's learning rate."""

import math
from numbers import Real

from rltrain.algorithms.schedules import lr_factor
from rltrain.config.schema.algorithm import OptimConfig
from rltrain.errors import InputError


def rate_at(optim: OptimConfig, peak: float, step: int, steps: int) -> float:
    warmup_steps = optim.warmup_steps or int(optim.warmup_ratio * steps)
    return peak * lr_factor(step, steps, optim.schedule, warmup_steps, optim.min_lr_ratio)


def scheduled_rate(optim: OptimConfig, given: float | None, step: int, steps: int | None) -> float:
    """For a loop of one's own, which may give a rate, and may have no planned end."""
    if given is not None:
        if not (isinstance(given, Real) and 0 <= given < math.inf):
            raise InputError(f"optim_step: lr should be a number of at least 0, not {given!r:.40}.")
        return float(given)
    if steps and step > steps and optim.schedule != "constant":
        raise InputError(
            f"optim_step: the {optim.schedule} schedule ends at trainer.steps={steps}. Raise it, or give lr."
        )
    return rate_at(optim, optim.lr or 0.0, step, steps or step)
