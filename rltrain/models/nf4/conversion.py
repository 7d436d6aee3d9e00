"""Turns a transformers model into one with an NF4 base, without ever holding all its weights in 16 bits."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.pytorch_utils import Conv1D

from rltrain.models.bitsandbytes_import import import_bitsandbytes
from rltrain.models.nf4.layers import dequantize_while_called, put_weight
from rltrain.models.nf4.weights import Nf4Weight, from_bitsandbytes

Quantize = Callable[[Tensor], Nf4Weight]
Place = tuple[nn.Module, str]
"""A module, and the name of one of its tensors."""


def is_stored_in_nf4(stored: dict[str, Any]) -> bool:
    """Given a config's `stored_quantization`."""
    return bool(stored.get("load_in_4bit")) and stored.get("bnb_4bit_quant_type") == "nf4"


def nf4_places(model: Any, stored: dict[str, Any]) -> list[Place]:
    """The linear layers that transformers would quantise, and the fused experts. Files in NF4 decide for themselves."""
    from transformers.quantizers.base import HfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    as_stored = is_stored_in_nf4(stored)
    named = stored.get("llm_int8_skip_modules") if as_stored else None
    skipped = HfQuantizer.get_modules_to_not_convert(model, named, model._keep_in_fp32_modules)
    places: list[Place] = []
    for path, module in model.named_modules():
        if type(module) in (nn.Linear, Conv1D) and should_convert_module(path, skipped):
            places.append((module, "weight"))
        elif not as_stored:
            places += [(module, name) for name, own in module._parameters.items() if _is_experts(name, own)]
    return places


def _is_experts(name: str, tensor: Tensor | None) -> bool:
    return name in ("gate_up_proj", "up_proj", "down_proj") and tensor is not None and tensor.ndim == 3


@contextmanager
def quantizing_experts(quantize: Quantize, stored: dict[str, Any]) -> Iterator[dict[Place, Nf4Weight]]:
    """Takes each layer's experts as they load. transformers maps other weights from files, but copies these."""
    taken: dict[Place, Nf4Weight] = {}
    thread = threading.get_ident()
    are_final = stored.get("quant_method") in (None, "fp8", "mxfp4")  # Others are dequantised after the load.

    def take(module: nn.Module, name: str, parameter: Tensor) -> None:
        is_loaded = getattr(parameter, "_is_hf_initialized", False) and threading.get_ident() == thread
        if are_final and is_loaded and _is_experts(name, parameter):
            taken[module, name] = quantize(parameter)
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)

    with register_module_parameter_registration_hook(take):
        yield taken


def take_stored_weights(model: Any) -> dict[Place, Nf4Weight]:
    """Of a model that was loaded from NF4 files. It is left with ordinary layers that have no weights."""
    taken: dict[Place, Nf4Weight] = {}
    for path, module in list(model.named_modules()):
        if isinstance(module, import_bitsandbytes().nn.Linear4bit):
            sizes = module.in_features, module.out_features
            with torch.device("meta"):
                layer = Conv1D(*sizes[::-1]) if module.source_cls is Conv1D else nn.Linear(*sizes)
            layer.bias, taken[layer, "weight"] = module.bias, from_bitsandbytes(module.weight)
            model.set_submodule(path, layer)
    model.hf_quantizer.remove_quantization_config(model)
    vars(model).pop("is_loaded_in_4bit", None)  # PEFT chooses its layers by this.
    return taken


def quantize_rest(model: Any, stored: dict[str, Any], taken: dict[Place, Nf4Weight], quantize: Quantize) -> None:
    """Adds to `taken` what the load has left."""
    for module, name in nf4_places(model, stored):
        if (module, name) not in taken:
            weight = module.get_parameter(name)
            taken[module, name] = quantize(weight.T if isinstance(module, Conv1D) else weight)


def put_weights(model: Any, weights: dict[Place, Nf4Weight], dtype: torch.dtype | None) -> None:
    """Gives the model those weights, and its other tensors the `dtype`. Without one, they stay mapped from files."""
    for module in model.modules():
        # In the module's own order, from which PEFT takes the names of its experts' adapters.
        for name in [name for name in module._parameters if (module, name) in weights]:
            put_weight(module, name, weights[module, name], dtype or model.config.dtype)
    experts = {module for module, name in weights if name != "weight"}
    for block in model.modules():
        for held in experts.intersection(block.children()):
            dequantize_while_called(block, held)
    if dtype:
        _cast(model, dtype)


def _cast(model: Any, dtype: torch.dtype) -> None:
    """As if it had been loaded in `dtype`, which would have rounded the weights before they were quantised.

    A model decides which tensors take that dtype, and computes some buffers in it. An empty one shows both.
    """
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        empty = type(model)._from_config(deepcopy(model.config), dtype=dtype)
    wanted, in_fp32 = empty.state_dict(), model._keep_in_fp32_modules_strict or ()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            own = torch.float32 if any(mark in name for mark in in_fp32) else wanted[name].dtype
            tensor.data = tensor.data.to(own, copy=True)  # One view would keep its whole file in memory.
    for name, buffer in empty.named_non_persistent_buffers():
        model.get_buffer(name).data = buffer
    for module in model.modules():
        if hasattr(config := getattr(module, "config", None), "dtype"):
            config.dtype = dtype  # type: ignore[union-attr]
