"""The default length and learning rate, which follow from the model, the adapter and the data.

docs/benchmarks.md has the sweep behind these numbers.
"""

import math

FEWEST_STEPS = 30
_LARGE_RATE, _LARGE_WIDTH, _LARGE_UPDATES = 1e-6, 4096, 500
"""The field's usual rate, which is for all weights of a model of 7B or more, over a long run."""
_LEAST_WIDTH = 512
_LORA_GAIN, _USUAL_ALPHA, _MOST_ALPHA_GAIN = 10, 32, 4


def default_epochs(steps_per_epoch: int) -> int:
    return math.ceil(FEWEST_STEPS / steps_per_epoch)


def default_lr(width: int, updates: int, lora_alpha: float | None) -> float:
    """Under Adam, an update moves a layer's output in proportion to its width or, in an adapter, to alpha.

    The noise of n updates adds up as the square root of n, so a short run can take larger ones.
    """
    rate = _LARGE_RATE * _LARGE_WIDTH / _clamp(width, _LEAST_WIDTH, _LARGE_WIDTH)
    rate *= math.sqrt(_LARGE_UPDATES / _clamp(updates, FEWEST_STEPS, _LARGE_UPDATES))
    if lora_alpha:
        rate *= _LORA_GAIN * _clamp(_USUAL_ALPHA / lora_alpha, 1 / _MOST_ALPHA_GAIN, _MOST_ALPHA_GAIN)
    return float(f"{rate:.2g}")


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
