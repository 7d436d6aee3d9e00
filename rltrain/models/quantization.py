"""Checkpoints that are stored quantised. They are dequantised as they load, so that they train as any other."""

import re
from collections.abc import Iterable
from copy import deepcopy
from importlib.util import find_spec
from typing import Any

from rltrain.errors import InputError

_METHODS = {
    "fp8": "accelerate",
    "mxfp4": "accelerate",
    "compressed-tensors": "compressed_tensors",
    "bitsandbytes": "bitsandbytes",
}
"""Those that transformers can undo, and the package that it needs for each."""
_PART_OF_A_WEIGHT = re.compile(r"\.weight[._]\w*(scale|zero_point|g_idx|absmax)")


def stored_quantization(config: Any) -> dict[str, Any]:
    """Given transformers' config. Empty for plain weights."""
    owners = (config, config.get_text_config(decoder=True))
    stored = dict(next(filter(None, (getattr(owner, "quantization_config", None) for owner in owners)), {}))
    if stored.get("load_in_4bit") or stored.get("load_in_8bit"):
        stored["quant_method"] = "bitsandbytes"  # Early checkpoints do not say so.
    return stored


def check_quantization(path: str, stored: dict[str, Any]) -> None:
    """Refuses weights that cannot be dequantised."""
    if not stored:
        return
    method, advice = stored.get("quant_method"), "Use the model that it was quantised from."
    if method not in _METHODS:
        raise InputError(
            f"{path} is quantised with {method or 'an unnamed method'}, and only {', '.join(_METHODS)} can be "
            f"dequantised. {advice}"
        )
    if method == "compressed-tensors" and (feature := _beyond_scales(stored)):
        raise InputError(f"{path} is quantised with {feature}, which transformers does not undo. {advice}")
    if not find_spec(package := _METHODS[method]):
        raise InputError(f"{path} is quantised with {method}. Install the package {package} to dequantise it. {advice}")


def _beyond_scales(stored: dict[str, Any]) -> str | None:
    """transformers 5.25 reads all dense layers by one scheme, and knows nothing of rotations or sparse storage."""
    groups = (stored.get("config_groups") or {}).values()
    dense = [group for group in groups if not any("experts" in target for target in group["targets"])]
    features = {
        "transforms": stored.get("transform_config"),
        "sparse storage": (stored.get("sparsity_config") or {}).get("format", "dense") != "dense",
        "several schemes": any(group.get("weights") != dense[0].get("weights") for group in dense),
    }
    return next((name for name, used in features.items() if used), None)


def asking_to_dequantize(config: Any) -> Any:
    """A copy of transformers' config. Left to itself, it dequantises only where it lacks the kernels, as on a CPU."""
    stored, config = stored_quantization(config), deepcopy(config)
    vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
    config.quantization_config = stored if stored["quant_method"] == "bitsandbytes" else stored | {"dequantize": True}
    return config


def finish_dequantizing(path: str, model: Any, unused: Iterable[str]) -> None:
    """`unused` are the tensors in the files for which the model had no place."""
    modules = dict(model.named_modules())
    for name in sorted(unused):
        if (part := _PART_OF_A_WEIGHT.search(name)) and name[: part.start()] in modules:
            raise InputError(
                f"{path} is quantised in a way that transformers does not undo: it would ignore {name}. "
                "Use the model that it was quantised from."
            )
    if getattr(model, "is_quantized", False):
        model.dequantize()
        model.requires_grad_(True)
        for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit"):  # PEFT chooses its layers by these.
            vars(model).pop(flag, None)
