"""The keys of `algorithm.rollout_correction`: importance weights, and rejection sampling as masks."""

import math

from rltrain.compat.verl.command import Command

_SECTION = "algorithm.rollout_correction"
_MASKS = {"token_k1": "token", "seq_sum_k1": "sequence", "seq_mean_k1": "geometric"}


def translate_correction(command: Command) -> None:
    _weights(command)
    _masks(command)
    command.skip("verl reads it only in bypass_mode", f"{_SECTION}.loss_type")


def _weights(command: Command) -> None:
    key, levels = f"{_SECTION}.rollout_is", {None: None, "token": "token", "sequence": "sequence"}
    command.settings["algorithm.tis_cap"] = None
    if level := command.choose(key, levels, None, "algorithm.tis_level"):
        command.settings["algorithm.tis_level"] = level
        command.copy(f"{key}_threshold", 2.0, "algorithm.tis_cap")
    command.skip("rollout_is is off", f"{key}_threshold")


def _masks(command: Command) -> None:
    key, threshold = f"{_SECTION}.rollout_rs", f"{_SECTION}.rollout_rs_threshold"
    if not (options := list(dict.fromkeys(_items(command.take(key, None, "algorithm.mask", str))))):
        return command.skip("rollout_rs is off", threshold)
    given = _items(command.take(threshold, None, "algorithm.mask", str))
    if not set(options) <= set(_MASKS):
        return command.refuse(key, f"use {', '.join(_MASKS)}. The masks here bound a ratio, and not k2 or k3.")
    if len(given) not in (1, len(options)):
        return command.refuse(threshold, "give one threshold, or one for each of rollout_rs.")
    for option, text in zip(options, given * len(options), strict=False):
        if not (bounds := _bounds(text)):
            return command.refuse(threshold, "write lower_upper, on either side of 1, such as 0.5_2.0.")
        command.settings[f"algorithm.mask.{_MASKS[option]}"] = bounds
    command.notices.append("A masked token stays in the denominator, and in the KL and entropy terms. verl drops it.")


def _items(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]


def _bounds(text: str) -> list[float] | None:
    """verl 0.8 bounds k1 = log(p_sampler / p_trainer), which is the inverse of the ratio here."""
    try:
        *first, upper = map(float, text.split("_", 1))
        lower = first[0] if first else 1 / upper
    except (ValueError, ZeroDivisionError):
        return None
    return [1 / upper, 1 / lower] if 0 < lower <= 1 <= upper < math.inf and lower < upper else None
