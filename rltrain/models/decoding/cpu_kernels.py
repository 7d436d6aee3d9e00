"""Which of a model's modules decode with the CPU's kernels, and their `forward` for that.

The replacements are in place only during a forward pass of the decoder, since they have no gradients. They read the
modules' own weights at each call, and keep no copy.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from rltrain.models.cpu import matmul as cpu_matmul
from rltrain.models.decoding.paged_attention import PagedKernels
from rltrain.models.fusion import fused_forwards
from rltrain.models.kernels.cpu import operators
from rltrain.models.kernels.cpu.library import kernels_load
from rltrain.models.kernels.cpu.llama_layer import LlamaLayer
from rltrain.models.kernels.cpu.projection import Projection
from rltrain.models.network import Network

_FEW_ROWS = 64


def suits_cpu_kernels(network: Network) -> bool:
    """They are for fp32. A narrower model would never earn back the time that loading them takes."""
    embedding = network.model.get_input_embeddings().weight
    return operators.is_plain(embedding) and embedding.shape[1] >= operators.LEAST_WIDTH


def cpu_kernels(network: Network) -> PagedKernels:
    modules = list(network.model.modules())
    forwards: dict[nn.Module, Callable[..., Any]] = {m: layer for m in modules if (layer := LlamaLayer.of(m))}
    covered = {inner for layer in forwards for inner in layer.modules()}
    parts = fused_forwards(network.language, operators)
    parts |= {module: projection.forward for module in modules if (projection := Projection.of(module))}
    forwards |= {module: forward for module, forward in parts.items() if module not in covered}
    return PagedKernels(operators.write, operators.paged_attention, forwards, few_tokens=128)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For an engine that has layers of its own: the product kernel where it suits. Not differentiable."""
    is_wide = weight.shape[1] >= operators.LEAST_WIDTH
    is_plain = operators.is_plain(x) and operators.is_plain(weight) and weight.is_contiguous()
    suits = is_wide and is_plain and x.numel() <= _FEW_ROWS * weight.shape[1] and kernels_load()
    return (operators.linear if suits else cpu_matmul.linear)(x, weight, bias)
