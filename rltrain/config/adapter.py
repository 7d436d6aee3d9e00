"""Fills in the settings of a run that starts from an existing LoRA adapter."""

import json
import math
from pathlib import Path
from typing import Any

from rltrain.config.schema.model import ModelConfig
from rltrain.errors import InputError, describe

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias", "alora_invocation_tokens")


def adopt_adapter(model: ModelConfig) -> None:
    """An adapter's folder as `model.path` stands for its base model, and for itself as `model.lora.init`."""
    lora = model.lora
    if model.path and (Path(model.path).expanduser() / ADAPTER_CONFIG).is_file():
        if lora.init:
            raise InputError("model.path and model.lora.init both name an adapter. Set model.path to its base model.")
        lora.init, model.path = model.path, _read(model.path).get("base_model_name_or_path")
        if not model.path:
            raise InputError(f"{lora.init} names no base model. Set it as model.lora.init, beside a model.path.")
    if not lora.init:
        return
    stored = _read(lora.init)
    for name, value in [("rank", stored["r"]), ("alpha", stored["lora_alpha"])]:
        if (given := getattr(lora, name)) and given != value:
            raise InputError(f"model.lora.{name} is {given:g}, but that of {lora.init} is {value:g}. Leave it unset.")
        setattr(lora, name, value)
    if lora.target_modules:
        raise InputError(f"model.lora.target_modules has no effect: {lora.init} decides the layers.")


def _read(folder: str) -> dict[str, Any]:
    path = Path(folder).expanduser()
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not (path / name).is_file():
            raise InputError(f"{folder} is not a LoRA adapter's folder: it has no {name}.")
    try:
        stored: dict[str, Any] = json.loads((path / ADAPTER_CONFIG).read_bytes())
        stored["r"], stored["lora_alpha"] = int(stored["r"]), float(stored["lora_alpha"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path / ADAPTER_CONFIG} does not describe a LoRA adapter. {describe(error)}") from None
    if variant := next((name for name in _VARIANTS if stored.get(name)), None):
        raise InputError(f"{folder} uses {variant}, and only plain LoRA can be continued. Merge it into its base.")
    if stored.get("use_rslora"):
        stored["lora_alpha"] *= math.sqrt(stored["r"])  # It scales by alpha / sqrt(rank).
    return stored
