"""A PEFT adapter's folder, and the settings of a run that starts from one. Loads no torch."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rltrain.errors import InputError, describe

if TYPE_CHECKING:
    from rltrain.config.schema.model import ModelConfig

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS, PICKLED_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
INITIAL_ADAPTER = "initial_adapter"
"""In a checkpoint's `policy`: a copy of the adapter that the run began with."""
ADAPTER_FILES = ("adapter_model.*", "*.json", "*.jinja", "*.txt", "*.model", "*.crc32")
"""With its tokenizer, and without a trainer's state."""
BASE_QUANTIZATION = "base_quantization.json"
"""Beside what was trained on a quantised base: the arguments of transformers' `BitsAndBytesConfig` for that base."""
_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}

_ANY_VALUE = {
    # Which layers have adapters, and their sizes and scales.
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # These change nothing in a loaded model, or nothing without another option. A run has no dropout.
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode", "task_type"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size"),
}
_SOME_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "nora"),  # Others, such as PiSSA, rewrite the base.
}
"""With `_ANY_VALUE`, the options of PEFT's under which training can go on. Any other has to be off."""


def is_adapter(path: str | Path) -> bool:
    return os.path.isfile(Path(os.path.expanduser(path), ADAPTER_CONFIG))


def adopt_adapter(model: ModelConfig) -> None:
    """An adapter as `model.path` stands for its base model, and for itself as `model.lora.init`."""
    lora = model.lora
    if model.path and is_adapter(folder := local_adapter(model.path)):
        if lora.init:
            raise InputError("model.path and model.lora.init both name an adapter. Set model.path to its base model.")
        lora.init, model.path = folder, base_of(folder)
    if not lora.init:
        return
    lora.init = local_adapter(lora.init)
    if option := untrainable_option(lora.init):
        raise InputError(f"{lora.init} uses {option}, and only plain LoRA can be continued. {merge_advice(lora.init)}")
    stored = read_options(lora.init)
    try:
        rank, alpha = int(stored["r"]), float(stored["lora_alpha"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{lora.init}: {ADAPTER_CONFIG} does not describe a LoRA adapter. {describe(error)}") from None
    if stored.get("use_rslora"):
        alpha *= math.sqrt(rank)  # It scales by alpha / sqrt(rank).
    lora.continue_adapter(rank, alpha)
    if model.quantization is None:
        model.fill("quantization", base_quantization(lora.init))


def record_nf4_base(folder: Path) -> None:
    (folder / BASE_QUANTIZATION).write_text(json.dumps(_NF4) + "\n")


def base_quantization(folder: str) -> Literal["nf4"] | None:
    """Of the base that an adapter, or a merged model, is known to have been trained on."""
    if not os.path.isfile(file := Path(os.path.expanduser(folder), BASE_QUANTIZATION)):
        return None
    try:
        if json.loads(file.read_bytes()) == _NF4:
            return "nf4"
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file}. {describe(error)}") from None
    raise InputError(f"{file} should hold {json.dumps(_NF4)}, the only quantisation that rltrain trains on.")


def model_at(model: ModelConfig, path: str) -> ModelConfig:
    """These settings for another model or adapter, such as a teacher. Its adapter and its quantisation are its own."""
    other = model.model_copy(update={"path": path, "lora": type(model.lora)(), "quantization": None})
    adopt_adapter(other)
    return other


def frozen_model(model: ModelConfig, path: str | None, teaches: bool) -> ModelConfig:
    """What a frozen engine group serves. The policy's own base is quantised as the policy's is, but as a teacher."""
    if not path:
        return model
    named = model_at(model, path)
    if path == model.path and not teaches:
        named.quantization = model.quantization
    return named


def read_options(folder: str) -> dict[str, Any]:
    """Of an adapter for a causal language model, of any kind."""
    path = Path(os.path.expanduser(folder))
    for names in ([ADAPTER_CONFIG], [ADAPTER_WEIGHTS, PICKLED_WEIGHTS]):
        if not any(os.path.isfile(path / name) for name in names):
            raise InputError(f"{folder} is not a LoRA adapter's folder: it has no {names[0]}.")
    try:
        stored = dict(json.loads((path / ADAPTER_CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path / ADAPTER_CONFIG} does not describe an adapter. {describe(error)}") from None
    if (task := stored.get("task_type")) not in (None, "CAUSAL_LM"):
        raise InputError(f"{folder} is an adapter for the task {task}, not for a causal language model.")
    return stored


def untrainable_option(folder: str) -> str | None:
    """The first of its options that is not understood. Such an adapter can only be merged."""
    for name, value in read_options(folder).items():
        if value and name not in _ANY_VALUE and value not in _SOME_VALUES.get(name, ()):
            return f"{name}={value}" if isinstance(value, str) else name
    return None


def merge_advice(folder: str) -> str:
    return f"Merge it into its base with `rltrain export {folder} --merge --to DIR`, and use that model."


def base_of(path: str) -> str:
    """The model that an adapter names. Any other model is its own base."""
    if not is_adapter(path):
        return path
    stored = read_options(path)
    if not (base := stored.get("base_model_name_or_path")):
        raise InputError(f"{path} names no base model. Set it as model.lora.init, beside a model.path.")
    if (revision := stored.get("revision")) not in (None, "", "main") and not os.path.isdir(base):
        raise InputError(
            f"{path} was trained on revision {revision} of {base}. Download that with `hf download {base} --revision "
            f"{revision} --local-dir DIR`, and set DIR as model.path, beside the adapter as model.lora.init."
        )
    return str(base)


def local_adapter(name: str) -> str:
    """For an adapter on the Hub, the folder that it is downloaded to. Any other name stays as it is."""
    if os.path.exists(os.path.expanduser(name)) or name.count("/") != 1 or name.startswith((".", "/", "~")):
        return name
    import huggingface_hub as hub

    def is_cached(file: str) -> bool:
        return isinstance(hub.try_to_load_from_cache(name, file), str)

    try:
        # What was downloaded before needs no network.
        if not is_cached(ADAPTER_CONFIG) and (is_cached("config.json") or not hub.file_exists(name, ADAPTER_CONFIG)):
            return name
    except Exception:  # Loading it as a model will meet the same failure, and explain it.
        return name
    try:
        return hub.snapshot_download(name, allow_patterns=list(ADAPTER_FILES), ignore_patterns=["*/*"])
    except Exception as error:
        raise InputError(f"Cannot download the adapter {name}. {describe(error)}") from None
