"""The default length and learning rate, which follow from the model, the adapter and the data.

docs/benchmarks.md has the sweep behind these numbers.
"""

import math

FEWEST_STEPS = 30
_LARGE_RATE, _LARGE_WIDTH, _LARGE_UPDATES = 1e-6, 4096, 500
"""The field's usual rate, which is for all weights of a model of 7B or more, over a long run."""
_LEAST_WIDTH = 512
_LORA_GAIN, _USUAL_ALPHA, _MOST_ALPHA_GAIN = 10, 32, 4
_SUPERVISED_RATES = {"sft": 1e-5, "dpo": 1e-6}
"""The same for the other kinds, by kind."""
_SUPERVISED_STEPS, _SUPERVISED_EPOCHS = 100, 3


def default_epochs(steps_per_epoch: int) -> int:
    return math.ceil(FEWEST_STEPS / steps_per_epoch)


def supervised_epochs(steps_per_epoch: int) -> int:
    """Small data is repeated, but only a few times: the responses are fixed, and a model soon knows them by heart."""
    return min(math.ceil(_SUPERVISED_STEPS / steps_per_epoch), _SUPERVISED_EPOCHS)


def default_lr(width: int, updates: int, lora_alpha: float | None) -> float:
    """For RL. The noise of n updates adds up as the square root of n, so a short run can take larger ones."""
    rate = _LARGE_RATE * math.sqrt(_LARGE_UPDATES / _clamp(updates, FEWEST_STEPS, _LARGE_UPDATES))
    return _for_model(rate, width, lora_alpha)


def supervised_lr(kind: str, width: int, lora_alpha: float | None) -> float:
    return _for_model(_SUPERVISED_RATES[kind], width, lora_alpha)


def _for_model(large_rate: float, width: int, lora_alpha: float | None) -> float:
    """Under Adam, an update moves a layer's output in proportion to its width or, in an adapter, to alpha."""
    rate = large_rate * _LARGE_WIDTH / _clamp(width, _LEAST_WIDTH, _LARGE_WIDTH)
    if lora_alpha:
        rate *= _LORA_GAIN * _clamp(_USUAL_ALPHA / lora_alpha, 1 / _MOST_ALPHA_GAIN, _MOST_ALPHA_GAIN)
    return float(f"{rate:.2g}")


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
