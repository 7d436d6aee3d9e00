"""Which of a model's modules decode with the CPU's kernels, and their `forward` for that.

The replacements are in place only during a forward pass of the decoder, so training never meets them. They read the
modules' own weights at each call, and keep no copy.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from rltrain.models.fusion import fused_forwards
from rltrain.models.kernels.cpu import operators
from rltrain.models.network import Network
from rltrain.models.paged_attention import PagedKernels


def suits_cpu_kernels(network: Network) -> bool:
    """They are for fp32. A narrower model would never earn back the time that loading them takes."""
    embedding = network.model.get_input_embeddings().weight
    return operators.is_plain(embedding) and embedding.shape[1] >= operators.LEAST_WIDTH


def cpu_kernels(network: Network) -> PagedKernels:
    forwards = fused_forwards(network.language, operators)
    for module in network.model.modules():
        if forward := _projection(module):
            forwards[module] = forward
    return PagedKernels(operators.write, operators.paged_attention, forwards)


def _projection(module: Any) -> Callable[..., Tensor] | None:
    if type(module) is nn.Linear and operators.is_plain(module.weight):
        return partial(_linear, module._parameters)
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    if module.lora_variant or len(adapters := list(module.lora_A)) != 1:
        return None
    layers = module.base_layer, module.lora_A[adapters[0]], module.lora_B[adapters[0]]
    if not all(_projection(layer) and not (layer._forward_hooks or layer._forward_pre_hooks) for layer in layers):
        return None
    return partial(_lora, module, adapters, *(layer._parameters for layer in layers))


def _linear(parameters: dict[str, Any], x: Tensor) -> Tensor:
    return operators.linear(x, parameters["weight"], parameters["bias"])


def _lora(
    layer: Any, adapters: list[str], base: dict[str, Any], a: dict[str, Any], b: dict[str, Any], x: Tensor
) -> Tensor:
    if layer.training or layer.disable_adapters or layer.merged or layer.active_adapters != adapters:
        output: Tensor = type(layer).forward(layer, x)
        return output
    return operators.linear(_linear(a, x), b["weight"], b["bias"], layer.scaling[adapters[0]], _linear(base, x))
